import { expect, test } from 'vitest';
import { proxyAmong } from '../src/main/programs/downloads/windows-proxy.ts';

test.each([
  [null, null, 'https://hub.test', undefined],
  ['proxy:8080', null, 'https://hub.test', 'proxy:8080'],
  ['first:1; second:2', '', 'https://hub.test', 'first:1'],
  ['http=a:1;HTTPS=b:2;ftp=c:3', '', 'https://hub.test', 'b:2'],
  ['http=a:1;https=b:2', '', 'http://hub.test', 'a:1'],
  ['http=a:1', '', 'https://hub.test', undefined],
  ['socks=s:1080', '', 'https://hub.test', 'socks5://s:1080'],
  ['p:1', '*.Corp.test;10.*', 'https://hub.corp.test', undefined],
  ['p:1', '*.corp.test;10.*', 'https://hubxcorp.test', 'p:1'],
  ['p:1', '192.0.2.*', 'http://192.0.2.7:8000', undefined],
  ['p:1', '<local>', 'https://mirror', undefined],
  ['p:1', '<local>;[(', 'https://hub.test', 'p:1'],
  ['p:1', 'https://hub.test:443', 'https://hub.test', undefined],
  ['p:1', 'hub.test:8000', 'https://hub.test', 'p:1'],
])("Windows' proxies %j, bypassed for %j, give %s the proxy %s", (list, bypass, url, proxy) => {
  expect(proxyAmong({ list, bypass }, new URL(url))).toBe(proxy);
});

import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import http from 'node:http';
import path from 'node:path';
import { expect, test } from 'vitest';
import { stageModules } from '../../scripts/package/modules.ts';
import { windowsNode } from '../../scripts/package/node-binary.ts';
import { orSkip } from '../support/available.ts';
import { newFolder, ROOT } from '../support/folders.ts';
import { listen } from '../support/hub-server.ts';
import { compileNsis } from '../support/installer.ts';
import { openWine, windowsPath, wineVersion } from '../support/wine.ts';

const CONNECTIONS =
  'HKCU\\Software\\Microsoft\\Windows\\CurrentVersion\\Internet Settings\\Connections';
const SCRIPT = `function FindProxyForURL(url, host) {
  return host == 'hub.test' ? 'PROXY scripted.test:3128' : 'DIRECT';
}`;

/** As the Settings app stores them. Detection stays off: it would ask the network. */
function storedSettings({ proxy = '', bypass = '', script = '' }) {
  const word = (value: number) => Buffer.from(Uint32Array.of(value).buffer);
  const flags = 1 | (proxy ? 2 : 0) | (script ? 4 : 0);
  const texts = [proxy, bypass, script].flatMap((text) => [word(text.length), Buffer.from(text)]);
  return Buffer.concat([word(0x46), word(1), word(flags), ...texts, Buffer.alloc(32)]);
}

test("under Wine, the proxy comes from Windows' settings: by hand or by a script, and x64 is the right build", async (context) => {
  await orSkip(context, wineVersion);
  const app = newFolder();
  await stageModules(app, { platform: 'win32', arch: 'x64' });
  for (const name of ['dist', 'package.json'])
    fs.cpSync(path.join(ROOT, name), path.join(app, name), { recursive: true });
  const [node, main] = ['node.exe', 'main.js'].map((name) => path.join(app, name));
  fs.copyFileSync((await windowsNode('x64')).file, node);
  fs.copyFileSync(path.join(ROOT, 'test/support/windows-system-main.js'), main);
  const site = await listen(
    http.createServer(({ url }, response) =>
      url === '/proxy.pac' ? response.end(SCRIPT) : response.writeHead(404).end(),
    ),
  );
  const wine = await openWine();
  const proxiesWith = async (settings: object) => {
    const value = ['/t', 'REG_BINARY', '/d', storedSettings(settings).toString('hex'), '/f'];
    const words = ['add', CONNECTIONS, '/v', 'DefaultConnectionSettings', ...value];
    expect(await wine.run('reg', words)).toMatchObject({ code: 0 });
    const addresses = ['https://hub.test', 'https://files.corp.test'];
    const { stdout, stderr } = await wine.run(node, [windowsPath(main), ...addresses]);
    expect(stderr).toBe('');
    const { proxies, ...others } = JSON.parse(stdout);
    expect(others).toEqual({ isWrongBuild: false });
    return proxies;
  };
  const byHand = { proxy: 'http=plain.test:80;https=secure.test:8080', bypass: '*.corp.test' };
  expect(await proxiesWith({})).toEqual([null, null]);
  expect(await proxiesWith(byHand)).toEqual(['secure.test:8080', null]);
  expect(await proxiesWith({ script: `${site}/proxy.pac` })).toEqual(['scripted.test:3128', null]);
  expect(await proxiesWith({ ...byHand, script: `${site}/gone.pac` })).toEqual([
    'secure.test:8080',
    null,
  ]);
});

test('under Wine, each installer refuses the other kind of processor', async (context) => {
  await orSkip(context, () => [wineVersion(), execFileSync('makensis', ['-VERSION'])]);
  const wine = await openWine();
  const exitCode = async (build: string, isOnArm: boolean) => {
    const installer = compileNsis(
      `!include resources/installer/installer.nsh
      ${isOnArm ? '!undef IsNativeARM64\n!define IsNativeARM64 "1 == 1"' : ''}
      Section
        !insertmacro customInit
        SetErrorLevel 0
      SectionEnd`,
      { [build]: '', VERSION: '0' },
    );
    return (await wine.run(installer, ['/S'])).code;
  };
  expect([await exitCode('APP_64', false), await exitCode('APP_64', true)]).toEqual([0, 2]);
  expect([await exitCode('APP_ARM64', false), await exitCode('APP_ARM64', true)]).toEqual([2, 0]);
});

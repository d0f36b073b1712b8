// The proxy that Windows' settings give for an address: by a script, a detected one, or by hand.
import koffi from 'koffi';
import { inSystem32 } from '../../../shared/windows.ts';

const NO_PROXY = 1;
const [AUTO_DETECT, CONFIG_URL] = [1, 2];
const BY_DHCP_OR_DNS = 3;
const SCRIPT_TIMEOUT_MS = 10_000;

/** WINHTTP_CURRENT_USER_IE_PROXY_CONFIG, WINHTTP_AUTOPROXY_OPTIONS and WINHTTP_PROXY_INFO. */
const SETTINGS = koffi.struct({ detects: 'int', script: 'str16', list: 'str16', bypass: 'str16' });
const OPTIONS = koffi.struct({
  flags: 'uint32',
  detection: 'uint32',
  script: 'str16',
  reserved: 'void *',
  alsoReserved: 'uint32',
  logsOn: 'int',
});
const ANSWER = koffi.struct({ access: 'uint32', list: 'str16', bypass: 'str16' });

/** `list` is as in `proxy:8080` or `http=a:80;https=b:443`, and `bypass` as in `*.corp;10.*;<local>`. */
interface ProxyLists {
  readonly list?: string | null;
  readonly bypass?: string | null;
}

interface Settings extends ProxyLists {
  readonly detects?: number;
  readonly script?: string | null;
}

/**
 * It may block for seconds, while Windows looks for a script, so only child programs call it. They
 * ask for a few servers and end, so the strings that Windows allocates are not freed.
 */
export function windowsProxyFor(url: URL): string | undefined {
  const library = koffi.load(inSystem32('winhttp.dll'));
  const settings: Settings = {};
  const out = (type: typeof SETTINGS): ReturnType<typeof koffi.out> =>
    koffi.out(koffi.pointer(type));
  library.func('WinHttpGetIEProxyConfigForCurrentUser', 'int', [out(SETTINGS)])(settings);
  const { detects, script } = settings;
  if (!detects && !script) return proxyAmong(settings, url);

  const open = library.func('void *WinHttpOpen(str16, uint32, str16, str16, uint32)');
  const limit = library.func('int WinHttpSetTimeouts(void *, int, int, int, int)');
  const close = library.func('int WinHttpCloseHandle(void *)');
  const parameters = ['void *', 'str16', koffi.pointer(OPTIONS), out(ANSWER)];
  const resolve = library.func('WinHttpGetProxyForUrl', 'int', parameters);
  const session: unknown = open('Stagecoach', NO_PROXY, null, null, 0);
  limit(session, ...Array<number>(4).fill(SCRIPT_TIMEOUT_MS));
  const options = {
    flags: (detects ? AUTO_DETECT : 0) | (script ? CONFIG_URL : 0),
    detection: detects ? BY_DHCP_OR_DNS : 0,
    ...{ script, reserved: null, alsoReserved: 0, logsOn: 1 },
  };
  const answer: ProxyLists = {};
  const hasAnswered = resolve(session, url.href, options, answer) !== 0;
  close(session);
  // Detection is on by default, and on most networks finds no script.
  return proxyAmong(hasAnswered ? answer : settings, url);
}

/** The proxy for an address, as `HOST:PORT` or a URL. Undefined means a direct connection. */
export function proxyAmong({ list, bypass }: ProxyLists, url: URL): string | undefined {
  if (entriesOf(bypass).some((pattern) => isBypassed(url, pattern))) return undefined;
  const entries = entriesOf(list);
  const named = (scheme: string): string | undefined =>
    entries.find((entry) => entry.startsWith(`${scheme}=`))?.slice(scheme.length + 1);
  const socks = named('socks');
  return (
    named(url.protocol.slice(0, -1)) ??
    entries.find((entry) => !entry.includes('=')) ??
    (socks && `socks5://${socks}`)
  );
}

function entriesOf(list: string | null | undefined): string[] {
  return list?.toLowerCase().match(/[^;\s]+/g) ?? [];
}

function isBypassed({ protocol, hostname, port }: URL, pattern: string): boolean {
  if (pattern === '<local>') return !/[.:]/.test(hostname);
  const source = pattern.replace(/[^\w*]/g, '\\$&').replaceAll('*', '.*');
  const host = `${hostname}:${port || (protocol === 'https:' ? '443' : '80')}`;
  return [hostname, host]
    .flatMap((name) => [name, `${protocol}//${name}`])
    .some((name) => new RegExp(`^${source}$`).test(name));
}

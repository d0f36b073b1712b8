import koffi from 'koffi';
import { callAsync } from '../../../shared/native.ts';
import { sessionInput, type Sensors, type Sessions } from './sensors.ts';

const WTS_ACTIVE = 0;
const WTS_SESSION_INFO_EX = 25;
const WTS_SESSIONSTATE_LOCK = 0;
/** In WTSINFOEXW: the level, padding to 8, the session's id and its state come first. */
const SESSION_FLAGS_OFFSET = 16;
const WTS_SESSION_INFO = koffi.struct({ id: 'uint32', stationName: 'void *', state: 'int' });
/** Input that a program simulates carries its own timestamp, which may lie a little in the future. */
const AHEAD_MS = 60_000;

const kernel = koffi.load('kernel32.dll');
const GetTickCount = kernel.func('uint32 GetTickCount()');
const ProcessIdToSessionId = kernel.func('int ProcessIdToSessionId(uint32, _Out_ uint32 *)');
const WTSGetActiveConsoleSessionId = kernel.func('uint32 WTSGetActiveConsoleSessionId()');
const GetLastInputInfo = koffi.load('user32.dll').func('int GetLastInputInfo(void *)');

const wts = koffi.load('wtsapi32.dll');
const WTSEnumerateSessions = wts.func(
  'int WTSEnumerateSessionsW(void *, uint32, uint32, _Out_ void **, _Out_ uint32 *)',
);
const WTSQuerySessionInformation = wts.func(
  'int WTSQuerySessionInformationW(void *, uint32, int, _Out_ void **, _Out_ uint32 *)',
);
const WTSFreeMemory = wts.func('void WTSFreeMemory(void *)');

function windowsSessions(): Sessions {
  const id: [number] = [0];
  ProcessIdToSessionId(process.pid, id);
  const consoleId = (): number => WTSGetActiveConsoleSessionId() as number;
  return { ownId: id[0], consoleId, ownIdleSeconds, active };
}

export function windowsInput(): Sensors['idleSeconds'] {
  return sessionInput(windowsSessions(), () => performance.now());
}

function ownIdleSeconds(): number | undefined {
  // LASTINPUTINFO: its own size, and a tick count.
  const info = Uint32Array.of(8, 0);
  if (GetLastInputInfo(info) === 0) return undefined;
  // Both counts wrap after 49 days.
  const idleMs = ((GetTickCount() as number) - (info[1] ?? 0)) >>> 0;
  return idleMs > 2 ** 32 - AHEAD_MS ? 0 : idleMs / 1000;
}

async function active(): ReturnType<Sessions['active']> {
  const [list, count]: [[unknown], [number]] = [[null], [0]];
  await callAsync(WTSEnumerateSessions, null, 0, 1, list, count);
  if (!list[0]) return undefined;
  const all = koffi.decode(list[0], WTS_SESSION_INFO, count[0]) as { id: number; state: number }[];
  WTSFreeMemory(list[0]);
  return Promise.all(
    all
      .filter(({ state }) => state === WTS_ACTIVE)
      .map(async ({ id }) => ({ id, isLocked: await isLocked(id) })),
  );
}

async function isLocked(id: number): Promise<boolean> {
  const info: [unknown] = [null];
  if ((await callAsync(WTSQuerySessionInformation, null, id, WTS_SESSION_INFO_EX, info, [0])) === 0)
    return false;
  const flags = koffi.decode(info[0], SESSION_FLAGS_OFFSET, 'int32') as number;
  WTSFreeMemory(info[0]);
  return flags === WTS_SESSIONSTATE_LOCK;
}

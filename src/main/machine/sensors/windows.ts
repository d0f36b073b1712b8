import koffi from 'koffi';
import { callAsync, type NativeFunction } from '../../../shared/native.ts';
import { ignore } from '../../../shared/waiting.ts';
import { othersCpu, type Sensors, type Vigil } from './sensors.ts';
import { windowsInput } from './windows-input.ts';

// Structures are laid out for 64 bits, which is the same on x64 and arm64.

const TH32CS_SNAPPROCESS = 2;
const PROCESS_QUERY_LIMITED_INFORMATION = 0x1000;
/** PROCESSENTRY32W: its size, and where the process's id and its parent's are. */
const ENTRY = { bytes: 568, pid: 8, parent: 32 };
const FILETIME_PER_SECOND = 1e7;

const SYSTEM_POWER_STATUS_BYTES = 12;
const AC_LINE_OFFLINE = 0;

const CONNECTIVITY_HINT_BYTES = 12;
const COST_FIXED = 2;

const DEVICE_NOTIFY_CALLBACK = 2;
const PBT_APMSUSPEND = 4;
const SLEEP_CALLBACK = koffi.pointer(koffi.proto('uint32', ['void *', 'uint32', 'void *']));

const POWER_REQUEST_CONTEXT_SIMPLE_STRING = 1;
const POWER_REQUEST_SYSTEM_REQUIRED = 1;
/** Without this request, Modern Standby suspends the host once the screen is off. */
const POWER_REQUEST_EXECUTION_REQUIRED = 3;
const REASON_CONTEXT = koffi.struct({
  Version: 'uint32',
  Flags: 'uint32',
  SimpleReasonString: 'str16',
  restOfUnion: koffi.array('uint64', 2),
});

const kernel = koffi.load('kernel32.dll');
const CreateToolhelp32Snapshot = kernel.func('intptr CreateToolhelp32Snapshot(uint32, uint32)');
const Process32First = kernel.func('int Process32FirstW(intptr, void *)');
const Process32Next = kernel.func('int Process32NextW(intptr, void *)');
const OpenProcess = kernel.func('intptr OpenProcess(uint32, int, uint32)');
const GetProcessTimes = kernel.func('int GetProcessTimes(intptr, void *, void *, void *, void *)');
const CloseHandle = kernel.func('int CloseHandle(intptr)');
const GetSystemPowerStatus = kernel.func('int GetSystemPowerStatus(void *)');
const PowerCreateRequest = kernel.func('PowerCreateRequest', 'intptr', [
  koffi.pointer(REASON_CONTEXT),
]);
const PowerSetRequest = kernel.func('int PowerSetRequest(intptr, int)');
const PowerClearRequest = kernel.func('int PowerClearRequest(intptr, int)');

const power = koffi.load('powrprof.dll');
const PowerRegister = power.func(
  'uint32 PowerRegisterSuspendResumeNotification(uint32, void *, _Out_ void **)',
);
const PowerUnregister = power.func('uint32 PowerUnregisterSuspendResumeNotification(void *)');

const GetNetworkConnectivityHint = connectivityHint();

export function windowsSensors(): Partial<Sensors> {
  return {
    idleSeconds: windowsInput(),
    isOnBattery,
    isMetered,
    othersCpuSeconds: othersCpu(windowsProcesses),
    onSleep,
    keepAwake,
  };
}

function isOnBattery(): boolean {
  const status = Buffer.alloc(SYSTEM_POWER_STATUS_BYTES);
  return GetSystemPowerStatus(status) !== 0 && status[0] === AC_LINE_OFFLINE;
}

/** Windows has this function since 10 version 2004. */
function connectivityHint(): NativeFunction | undefined {
  try {
    return koffi.load('iphlpapi.dll').func('uint32 GetNetworkConnectivityHint(void *)');
  } catch {
    return undefined;
  }
}

async function isMetered(): Promise<boolean> {
  const hint = Buffer.alloc(CONNECTIVITY_HINT_BYTES);
  if (!GetNetworkConnectivityHint || (await callAsync(GetNetworkConnectivityHint, hint)) !== 0)
    return false;
  // The cost is fixed or variable; or it is near its limit, over it, or roaming.
  return hint.readInt32LE(4) >= COST_FIXED || hint.subarray(8, 11).some((flag) => flag !== 0);
}

function onSleep(listener: () => void): () => void {
  const callback = koffi.register((_context: unknown, event: number) => {
    if (event === PBT_APMSUSPEND) listener();
    return 0;
  }, SLEEP_CALLBACK);
  const subscription = BigUint64Array.of(callback, 0n);
  const handle: unknown[] = [null];
  if (PowerRegister(DEVICE_NOTIFY_CALLBACK, subscription, handle) !== 0) {
    koffi.unregister(callback);
    return ignore;
  }
  return () => {
    // Unregistering waits for a running callback, which needs this thread. So it runs on another.
    callAsync(PowerUnregister, handle[0]).then((status) => {
      if (status === 0) koffi.unregister(callback);
      subscription.fill(0n);
    }, ignore);
  };
}

/** The owner sees the reason in `powercfg /requests`. The screen still turns off. */
function keepAwake(): Vigil {
  const request = PowerCreateRequest({
    Version: 0,
    Flags: POWER_REQUEST_CONTEXT_SIMPLE_STRING,
    SimpleReasonString: 'Stagecoach is available for lending.',
    restOfUnion: [0, 0],
  }) as number;
  if (request === -1) return { isHeld: () => false, release: ignore };
  const granted = [POWER_REQUEST_SYSTEM_REQUIRED, POWER_REQUEST_EXECUTION_REQUIRED].filter(
    (kind) => PowerSetRequest(request, kind) !== 0,
  );
  return {
    isHeld: () => granted.length > 0,
    release() {
      for (const kind of granted) PowerClearRequest(request, kind);
      CloseHandle(request);
    },
  };
}

/** The CPU seconds of this process and of its descendants. */
export function windowsProcesses(): Map<number, number> {
  const all = listProcesses();
  const seconds = new Map<number, number>();
  const visit = (pid: number, parentCreated: bigint): void => {
    const times = seconds.has(pid) ? undefined : timesOf(pid);
    // An orphan still names its dead parent, and one of our processes may have that id by now.
    if (!times || times.created < parentCreated) return;
    seconds.set(pid, times.seconds);
    for (const child of all) if (child.parent === pid) visit(child.pid, times.created);
  };
  visit(process.pid, 0n);
  return seconds;
}

function listProcesses(): { pid: number; parent: number }[] {
  const snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0) as number;
  if (snapshot === -1) return [];
  const entry = Buffer.alloc(ENTRY.bytes);
  entry.writeUInt32LE(ENTRY.bytes);
  const all = [];
  for (let next = Process32First; next(snapshot, entry) !== 0; next = Process32Next)
    all.push({ pid: entry.readUInt32LE(ENTRY.pid), parent: entry.readUInt32LE(ENTRY.parent) });
  CloseHandle(snapshot);
  return all;
}

function timesOf(pid: number): { created: bigint; seconds: number } | undefined {
  const handle = OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION, 0, pid) as number;
  if (handle === 0) return undefined;
  const times = Array.from({ length: 4 }, () => Buffer.alloc(8));
  const isRead = GetProcessTimes(handle, ...times) !== 0;
  CloseHandle(handle);
  const [created = 0n, , system = 0n, user = 0n] = times.map((time) => time.readBigUInt64LE());
  return isRead ? { created, seconds: Number(system + user) / FILETIME_PER_SECOND } : undefined;
}

import koffi from 'koffi';

const TH32CS_SNAPPROCESS = 2;
const PROCESS_QUERY_LIMITED_INFORMATION = 0x1000;
/** PROCESSENTRY32W: its size, and where the process's id and its parent's are. */
const ENTRY = { bytes: 568, pid: 8, parent: 32 };
const FILETIME_PER_SECOND = 1e7;

const kernel = koffi.load('kernel32.dll');
const CreateToolhelp32Snapshot = kernel.func('intptr CreateToolhelp32Snapshot(uint32, uint32)');
const Process32First = kernel.func('int Process32FirstW(intptr, void *)');
const Process32Next = kernel.func('int Process32NextW(intptr, void *)');
const OpenProcess = kernel.func('intptr OpenProcess(uint32, int, uint32)');
const GetProcessTimes = kernel.func('int GetProcessTimes(intptr, void *, void *, void *, void *)');
const CloseHandle = kernel.func('int CloseHandle(intptr)');

/** The CPU seconds of this process and of its descendants. */
export function windowsProcesses(): Map<number, number> {
  const all = listProcesses();
  const seconds = new Map<number, number>();
  const visit = (pid: number, parentCreated: bigint): void => {
    const times = seconds.has(pid) ? undefined : timesOf(pid);
    // An orphan still names its dead parent, whose id may be ours by now.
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

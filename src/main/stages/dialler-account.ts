// Finds out which account owns a connection on loopback. An outside worker's token is not proof enough,
// because any account can read it in the list of processes.
import fs from 'node:fs';
import koffi from 'koffi';

/** One end of a TCP connection on this PC. */
interface End {
  readonly localPort: number;
  readonly remotePort: number;
  readonly isEstablished: boolean;
  /** Whether it is this account's, or that of the system, which can read this account's memory anyway. */
  readonly isTrusted: () => boolean;
}

/** A list that changes while it is read can lack a row. */
const READINGS = 3;

/** Whether the connection from one port of 127.0.0.1 to another is known to be another account's. */
export function isOfAnotherAccount(fromPort: number, toPort: number): boolean {
  if (process.platform !== 'win32' && process.platform !== 'linux') return false;
  let ends: End[] = [];
  const between = (local: number, remote: number): End[] =>
    ends.filter(({ localPort, remotePort }) => localPort === local && remotePort === remote);
  for (let reading = 0; reading < READINGS && between(fromPort, toPort).length === 0; reading++)
    ends = process.platform === 'win32' ? windowsEnds() : linuxEnds();
  const theirs = between(fromPort, toPort);
  // A closed end no longer shows its owner.
  if (theirs.length > 0) return !theirs.every((end) => end.isEstablished && end.isTrusted());
  // The other end is gone; or, if ours stands, it is across WSL's shared loopback. WSL 1 lists none.
  return ends.length > 0 && !between(toPort, fromPort).some((end) => end.isEstablished);
}

function linuxEnds(): End[] {
  // Java dials an IPv4 address from an IPv6 socket.
  const tables = ['/proc/net/tcp', '/proc/net/tcp6'].filter((file) => fs.existsSync(file));
  const rows = tables.flatMap((file) => fs.readFileSync(file, 'utf8').trim().split('\n').slice(1));
  const portOf = (address: string): number => parseInt(address.slice(-4), 16);
  return rows.map((row) => {
    const [, local = '', remote = '', state, , , , user] = row.trim().split(/\s+/);
    return {
      localPort: portOf(local),
      remotePort: portOf(remote),
      isEstablished: state === '01',
      isTrusted: () => [0, process.geteuid?.()].includes(Number(user)),
    };
  });
}

const TCP_TABLE_OWNER_PID_ALL = 5;
const ERROR_INSUFFICIENT_BUFFER = 122;
const MIB_TCP_STATE_ESTAB = 5;
/** MIB_TCPROW_OWNER_PID and its IPv6 twin: their sizes, and their fields' offsets. */
const TABLES = [
  { family: 2, bytes: 24, state: 0, localPort: 8, remotePort: 16, pid: 20 },
  { family: 23, bytes: 56, state: 48, localPort: 20, remotePort: 44, pid: 52 },
];

function windowsEnds(): End[] {
  const list = koffi
    .load('iphlpapi.dll')
    .func(
      'uint32_t GetExtendedTcpTable(void *table, void *bytes, int sort, uint32_t family, int kind, uint32_t reserved)',
    );
  return TABLES.flatMap((row) => {
    const bytes = Uint32Array.of(2 ** 16);
    let [table, status] = [Buffer.alloc(0), ERROR_INSUFFICIENT_BUFFER];
    while (status === ERROR_INSUFFICIENT_BUFFER) {
      table = Buffer.alloc(bytes[0] ?? 0);
      status = list(table, bytes, 0, row.family, TCP_TABLE_OWNER_PID_ALL, 0) as number;
    }
    return Array.from({ length: status === 0 ? table.readUInt32LE(0) : 0 }, (_, index) => {
      const fields = table.subarray(4 + index * row.bytes);
      return {
        localPort: fields.readUInt16BE(row.localPort),
        remotePort: fields.readUInt16BE(row.remotePort),
        isEstablished: fields.readUInt32LE(row.state) === MIB_TCP_STATE_ESTAB,
        isTrusted: () => isOwnProcess(fields.readUInt32LE(row.pid)),
      };
    });
  });
}

const PROCESS_QUERY_LIMITED_INFORMATION = 0x1000;
const TOKEN_QUERY = 8;
const TOKEN_USER = 1;

/** Another account's process can't be opened, or has another security identifier. */
function isOwnProcess(pid: number): boolean {
  const [kernel, security] = [koffi.load('kernel32.dll'), koffi.load('advapi32.dll')];
  const open = kernel.func('uintptr_t OpenProcess(uint32_t access, int inherit, uint32_t id)');
  const close = kernel.func('int CloseHandle(uintptr_t handle)');
  const openToken = security.func('int OpenProcessToken(uintptr_t p, uint32_t access, void *out)');
  const describe = security.func(
    'int GetTokenInformation(uintptr_t token, int kind, void *out, uint32_t bytes, void *used)',
  );
  const userOf = (id: number): Buffer | undefined => {
    const handle: unknown = open(PROCESS_QUERY_LIMITED_INFORMATION, 0, id);
    const [token, used, user] = [new BigUint64Array(1), new Uint32Array(1), Buffer.alloc(256)];
    const isKnown: unknown =
      handle &&
      openToken(handle, TOKEN_QUERY, token) &&
      describe(token[0], TOKEN_USER, user, user.length, used);
    for (const opened of [handle, token[0]]) if (opened) close(opened);
    // The identifier follows a pointer to itself and its attributes.
    return isKnown ? user.subarray(16, used[0]) : undefined;
  };
  const [own, theirs] = [userOf(process.pid), userOf(pid)];
  return own !== undefined && theirs?.equals(own) === true;
}

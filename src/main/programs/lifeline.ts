// A thread of every program, which ends it when the host is gone: the host holds the other end of
// standard input. The program's own thread may be in an endless loop, and hear nothing.
import net from 'node:net';

const end = (): void => void process.kill(process.pid, 'SIGKILL');

new net.Socket({ fd: 0, writable: false }).on('error', end).on('end', end).resume();

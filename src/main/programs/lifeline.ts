// A thread of a program, which ends it when the host is gone or its memory is over the limit. The
// program's own thread may be in an endless loop, and notice nothing.
import fs from 'node:fs';
import net from 'node:net';
import { workerData } from 'node:worker_threads';
import { MIB } from '../../shared/sizes.ts';

const MEMORY_CHECK_MS = 100;

const end = (): void => void process.kill(process.pid, 'SIGKILL');

// The host holds the other end of standard input. On Windows, Node's job object ends its children.
if (process.platform !== 'win32')
  new net.Socket({ fd: 0, writable: false }).on('error', end).on('end', end).resume();

const maxRssMib = workerData as number | undefined;
if (maxRssMib !== undefined) {
  setInterval(() => {
    if (process.memoryUsage.rss() <= maxRssMib * MIB) return;
    fs.writeSync(2, `It took over ${maxRssMib} MiB of memory.\n`);
    end();
  }, MEMORY_CHECK_MS);
}

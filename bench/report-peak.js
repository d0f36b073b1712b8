// Preloaded into each process of an import, to note its peak memory in BENCH_PEAKS. All the while
// rather than at exit, because the import's child process is ended by a signal.
import fs from 'node:fs';
import path from 'node:path';

function note() {
  const file = path.join(process.env.BENCH_PEAKS ?? '.', String(process.pid));
  fs.appendFileSync(file, `${process.resourceUsage().maxRSS * 1024}\n`);
}

setInterval(note, 20).unref();
process.on('exit', note);

// Preloaded into a host, with --expose-gc. Answers each line of input with what the host holds.
import { createInterface } from 'node:readline';

/** @type {string[]} */
const warnings = [];
process.on('warning', ({ name, message }) => warnings.push(`${name}: ${message}`));

createInterface(process.stdin)
  .on('line', () => {
    globalThis.gc?.();
    const { rss, heapUsed, external } = process.memoryUsage();
    const usage = {
      rssBytes: rss,
      heapBytes: heapUsed + external,
      handles: process.getActiveResourcesInfo(),
      warnings: warnings.splice(0),
    };
    console.log(JSON.stringify(usage));
  })
  // A soak that is killed takes its hosts along.
  .on('close', () => process.kill(process.pid));
process.stdin.unref();

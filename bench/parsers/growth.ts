import fs from 'node:fs';
import { Session } from 'node:inspector/promises';
import path from 'node:path';
import v8 from 'node:v8';
import { sum } from '../../src/shared/lists.ts';
import { KIB } from '../../src/shared/sizes.ts';
import { atMost, compare, type Comparison, type Measured } from '../figures.ts';
import type { Options } from '../options.ts';
import type { Parse } from './case.ts';
import { FILE_CASES } from './files.ts';
import { MESSAGE_CASES } from './messages.ts';
import { timeRefusals } from './refusals.ts';

const SCALE = 10;
/** Work that grew with the square would be 100 times as much. */
const MOST_GROWTH = 2 * SCALE;
const SAMPLE_MS = 200;

/** In processor time, which other programs disturb less than the clock. */
async function microseconds(parse: Parse): Promise<number> {
  const [startMs, start] = [performance.now(), process.cpuUsage()];
  let count = 0;
  for (; performance.now() - startMs < SAMPLE_MS; count++) await parse();
  const { user, system } = process.cpuUsage(start);
  return (user + system) / count;
}

/** All that one parse allocates, in the heap and in buffers. Its peak can't be more. */
async function allocatedKib(session: Session, parse: Parse): Promise<number> {
  await session.post('HeapProfiler.collectGarbage');
  const profiler = new v8.GCProfiler();
  profiler.start();
  const before = v8.getHeapStatistics();
  await parse();
  const after = v8.getHeapStatistics();
  const collected = profiler
    .stop()
    .statistics.map(
      ({ beforeGC: { heapStatistics: full }, afterGC: { heapStatistics: swept } }) =>
        full.usedHeapSize - swept.usedHeapSize + full.externalMemory - swept.externalMemory,
    );
  const heapBytes = after.used_heap_size - before.used_heap_size + sum(collected);
  return (heapBytes + after.external_memory - before.external_memory) / KIB;
}

/** Each parser on an input of the usual size, and on one of ten times that. */
export async function measureParsers(folder: string, { rounds }: Options): Promise<Measured> {
  const session = new Session();
  session.connect();
  const measures = { µs: microseconds, KiB: (parse: Parse) => allocatedKib(session, parse) };
  const newFolder = (): string => fs.mkdtempSync(path.join(folder, 'case-'));
  const comparisons: Comparison[] = [];
  for (const [name, make] of Object.entries({ ...MESSAGE_CASES, ...FILE_CASES })) {
    const [large, usual] = [await make(SCALE, newFolder()), await make(1, newFolder())];
    // Compiles the code.
    await microseconds(large);
    for (const [unit, measure] of Object.entries(measures)) {
      const [ofLarge, ofUsual]: [number[], number[]] = [[], []];
      for (let round = 0; round < rounds; round++) {
        ofLarge.push(await measure(large));
        ofUsual.push(await measure(usual));
      }
      const label = `${name}, times ${SCALE}: ${unit}`;
      comparisons.push(compare(label, 'the usual size', ofLarge, ofUsual));
    }
  }
  session.disconnect();
  const growth = Math.max(...comparisons.map(({ ratio }) => ratio));
  const name = `The most that a parser's time or memory grows, for ${SCALE} times the input`;
  return {
    comparisons,
    targets: [atMost(name, growth, MOST_GROWTH)],
    facts: await timeRefusals(folder),
  };
}

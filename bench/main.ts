// npm run bench [-- --json --only PART,PART --threads N --rounds N]
// docs/performance.md describes the method.
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { parseArgs } from 'node:util';
import { measureEventLoop } from './event-loop.ts';
import { describeFigures, joinFigures, type Measured } from './figures.ts';
import { measureGeneration, measureLarge } from './generation.ts';
import { measureImport } from './import.ts';
import { measureLending } from './lending.ts';
import { measureMemory } from './memory.ts';
import { measureParsers } from './parsers/growth.ts';
import { measurePlanning } from './planning.ts';
import { measureQuality } from './quality.ts';
import { measureRecovery } from './recovery.ts';
import { measureServing } from './serving.ts';
import { measureSplit } from './split.ts';

const PARTS = {
  generation: measureGeneration,
  large: measureLarge,
  quality: measureQuality,
  serving: measureServing,
  split: measureSplit,
  import: measureImport,
  memory: measureMemory,
  lending: measureLending,
  stalls: measureEventLoop,
  recovery: measureRecovery,
  planning: measurePlanning,
  parsers: measureParsers,
};

const { values: options } = parseArgs({
  options: {
    json: { type: 'boolean' },
    only: { type: 'string' },
    threads: { type: 'string', default: String(os.availableParallelism()) },
    rounds: { type: 'string', default: '3' },
  },
});
const [threads, rounds] = [Number(options.threads), Number(options.rounds)];

const names = options.only?.split(',') ?? Object.keys(PARTS);
if (names.some((name) => !Object.hasOwn(PARTS, name)))
  throw new Error(`--only takes some of: ${Object.keys(PARTS).join(',')}`);
const parts = Object.entries(PARTS).filter(([name]) => names.includes(name));

const results: Measured[] = [];
for (const [, measure] of parts) {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'stagecoach-bench-'));
  try {
    results.push(await measure(folder, rounds, threads));
  } finally {
    fs.rmSync(folder, { recursive: true, force: true });
  }
}

const measured = {
  machine: { cpu: os.cpus()[0]?.model, threads, node: process.version },
  ...joinFigures(results),
};
console.log(options.json ? JSON.stringify(measured) : describeFigures(measured));

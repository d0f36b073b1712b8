// npm run bench [-- --quick --only PART,PART --instruction-set avx2 --ik-llama PATH --threads N --rounds N --json]
// docs/performance.md describes the method.
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { parseArgs } from 'node:util';
import { measureAdapter } from './adapter.ts';
import { measureBatch } from './batch.ts';
import { measureEmbeddings } from './embeddings.ts';
import { measureEventLoop } from './event-loop.ts';
import { measureExperts, measureExpertsSplit } from './experts.ts';
import { describeFigures, joinFigures, type Measured } from './figures.ts';
import { LARGE, measureGeneration, SMALL } from './generation.ts';
import { measureSmolLmGguf } from './gguf.ts';
import { measureHandOver } from './hand-over.ts';
import { measureImport } from './import.ts';
import { measureLending } from './lending.ts';
import { measureMemory } from './memory.ts';
import type { Options } from './options.ts';
import { measureParsers } from './parsers/growth.ts';
import { measurePhotos } from './photos.ts';
import { measurePlanning } from './planning.ts';
import { measureQualcomm } from './qualcomm.ts';
import { measureQuality } from './quality.ts';
import { measureQuantize } from './quantize.ts';
import { measureHybrid } from './random-hybrid.ts';
import { measureRecovery } from './recovery.ts';
import { measureSecondTurn } from './second-turn.ts';
import { measureSplit } from './split.ts';
import { measureStart } from './start.ts';
import { measureTranscription } from './transcription.ts';
import { measureTwoHosts } from './two-hosts.ts';

/** A part gets an empty folder. */
type Part = (folder: string, options: Options) => Measured | Promise<Measured>;

const QUICK_PARTS: Record<string, Part> = {
  'generation-1.7b': (folder, options) => measureGeneration(LARGE, folder, options),
  'generation-360m': (folder, options) => measureGeneration(SMALL, folder, options),
  batch: measureBatch,
  start: measureStart,
};
const PARTS: Record<string, Part> = {
  ...QUICK_PARTS,
  'gguf-1.7b': measureSmolLmGguf,
  'gguf-hybrid': measureHybrid,
  quantize: measureQuantize,
  'quality-135m': (folder, options) => measureQuality('135M', folder, options),
  'quality-1.7b': (folder, options) => measureQuality('1.7B', folder, options),
  adapter: measureAdapter,
  embeddings: measureEmbeddings,
  transcription: measureTranscription,
  'two-hosts': measureTwoHosts,
  photos: measurePhotos,
  'second-turn': measureSecondTurn,
  'hand-over': measureHandOver,
  split: measureSplit,
  experts: measureExperts,
  'experts-split': (folder, options) => measureExpertsSplit('gpt-oss-20b', folder, options),
  'experts-split-qwen': (folder, options) => measureExpertsSplit('Qwen3-30B-A3B', folder, options),
  import: measureImport,
  memory: measureMemory,
  lending: measureLending,
  stalls: measureEventLoop,
  recovery: measureRecovery,
  planning: measurePlanning,
  parsers: measureParsers,
  qualcomm: measureQualcomm,
};

function countOf(flag: string, text: string): number {
  if (!/^[1-9]\d*$/.test(text)) throw new Error(`--${flag} takes a whole number above 0`);
  return Number(text);
}

const { values: flags } = parseArgs({
  options: {
    quick: { type: 'boolean' },
    only: { type: 'string' },
    'instruction-set': { type: 'string' },
    'ik-llama': { type: 'string' },
    threads: { type: 'string', default: String(os.availableParallelism()) },
    rounds: { type: 'string' },
    json: { type: 'boolean' },
  },
});
const { 'instruction-set': instructionSet, 'ik-llama': ikLlama } = flags;
if (instructionSet !== undefined && instructionSet !== 'avx2')
  throw new Error('--instruction-set takes only avx2');
// Every host and worker inherits it. Without the flag, it must not hold one side back.
if (instructionSet) process.env.STAGECOACH_INSTRUCTION_SET = instructionSet;
else delete process.env.STAGECOACH_INSTRUCTION_SET;
if (ikLlama !== undefined) fs.accessSync(ikLlama, fs.constants.X_OK);

const options: Options = {
  threads: countOf('threads', flags.threads),
  rounds: countOf('rounds', flags.rounds ?? (flags.quick ? '1' : '3')),
  isHeldToAvx2: instructionSet === 'avx2',
  ikLlama: ikLlama && path.resolve(ikLlama),
};
const parts = (flags.only?.split(',') ?? Object.keys(flags.quick ? QUICK_PARTS : PARTS)).map(
  (name) => {
    const measure = Object.hasOwn(PARTS, name) && PARTS[name];
    if (!measure) throw new Error(`--only takes some of: ${Object.keys(PARTS).join(',')}`);
    return { name, measure };
  },
);

// With --json, standard output is for the JSON alone.
const show = flags.json ? console.error : console.log;
const results: Measured[] = [];
for (const { name, measure } of parts) {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'stagecoach-bench-'));
  const startMs = performance.now();
  try {
    const measured = await measure(folder, options);
    results.push(measured);
    const seconds = Math.round((performance.now() - startMs) / 1000);
    show(`\n${name}, in ${seconds} s\n${describeFigures(measured)}\n`);
  } catch (error) {
    // The other parts may take an hour, and don't depend on this one.
    console.error(`${name} failed:`, error);
    process.exitCode = 1;
  } finally {
    fs.rmSync(folder, { recursive: true, force: true });
  }
}

const { threads } = options;
const machine = { cpu: os.cpus()[0]?.model, threads, instructionSet, node: process.version };
if (flags.json) console.log(JSON.stringify({ machine, ...joinFigures(results) }));

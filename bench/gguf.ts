// Stagecoach and llama.cpp on the very same GGUF file.
import fs from 'node:fs';
import path from 'node:path';
import { realCheckpoint } from './checkpoints.ts';
import { Contest } from './contest.ts';
import { coldTrial, type Engine } from './engine.ts';
import { comparePairs, joinFigures, type Measured } from './figures.ts';
import { compareMemory, DECODE, PREFILL, runTrials, type Size } from './generation.ts';
import { copyAndHash, secondsFor } from './import.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { ggufOf } from './peers/gguf.ts';
import { LLAMA_CPP, LLAMA_SETTINGS, startLlama, type LlamaSettings } from './peers/llama.ts';
import { MODEL, stagecoach, startStagecoach } from './stagecoach-engine.ts';

/** llama.cpp pads its cache to a multiple of this many tokens. */
const CONTEXT_STEP = 256;

export interface GgufSize extends Omit<Size, 'shape'> {
  readonly file: string;
  /** llama.cpp can't take recurrent state back by a few tokens, so each trial then needs a new prompt. */
  readonly isRecurrent?: boolean;
  readonly timesImport?: boolean;
  readonly llamaSettings?: readonly LlamaSettings[];
}

function add(home: string, file: string): void {
  stagecoach(home, ['add', file, '--no-private', '--name', MODEL]);
}

/** Leaves the model in `home`. */
function timeImport({ label, file }: GgufSize, home: string, rounds: number): Measured {
  console.error(`Measuring the import of ${label}`);
  const copy = `${home}.copy`;
  const plainCopy = (): void => {
    fs.copyFileSync(file, copy);
    // An import waits for the disk too.
    fs.appendFileSync(copy, '', { flush: true });
  };
  const [ours, plain, hashed]: [number[], number[], number[]] = [[], [], []];
  // The first copy brings the file into the page cache.
  plainCopy();
  while (ours.length < rounds) {
    for (const made of [home, copy]) fs.rmSync(made, { recursive: true, force: true });
    plain.push(secondsFor(plainCopy));
    fs.rmSync(copy);
    hashed.push(secondsFor(() => copyAndHash(file, copy)));
    fs.rmSync(copy);
    ours.push(secondsFor(() => add(home, file)));
  }
  const name = `${label}: import, s`;
  const comparisons = [
    comparePairs(name, 'a copy, until it is on the disk', ours, plain),
    comparePairs(name, 'copy and hash', ours, hashed),
  ];
  return { comparisons, targets: [] };
}

/** Decode, prefill and peak memory. */
export async function measureGguf(
  size: GgufSize,
  folder: string,
  { threads, rounds, isHeldToAvx2 }: Options,
): Promise<Measured> {
  const { label, file, newTokens, lengths } = size;
  const home = path.join(folder, 'home');
  const results = size.timesImport ? [timeImport(size, home, rounds)] : [];
  if (!size.timesImport) add(home, file);
  const longest = Math.max(...lengths.map(({ tokens }) => tokens)) + newTokens;
  const context = Math.ceil(longest / CONTEXT_STEP) * CONTEXT_STEP;

  return owning(async (own) => {
    const conditions = { threads, isHeldToAvx2, context, sequences: 1 };
    const ours = own(await startStagecoach(home, conditions));
    const peers: Engine[] = [];
    for (const settings of size.llamaSettings ?? LLAMA_SETTINGS)
      peers.push(own(await startLlama(file, conditions, settings)));
    // Touches each engine's weights.
    await new Contest(ours, peers).run(coldTrial(16, 8));

    for (const length of lengths) {
      const { tokens, decode, prefill } = length;
      console.error(`Measuring ${label} at ${tokens} tokens`);
      const contest = new Contest(ours, peers);
      if (!size.isRecurrent) await runTrials(contest, length, newTokens, rounds);
      else
        for (let round = 0; round <= rounds; round++)
          await contest.run(coldTrial(tokens, newTokens));
      const name = `${label}: decode at ${tokens} tokens`;
      results.push(contest.figures(name, DECODE, { [LLAMA_CPP]: decode }));
      if (!prefill) continue;
      const targets = { [LLAMA_CPP]: prefill };
      results.push(contest.figures(`${label}: prefill of ${tokens} tokens`, PREFILL, targets));
    }
    return joinFigures([...results, compareMemory(size, ours, peers)]);
  });
}

/** The real SmolLM2-1.7B-Instruct, from llama.cpp's own quantiser. */
export async function measureSmolLmGguf(folder: string, options: Options): Promise<Measured> {
  const size = {
    label: '1.7B Q4_K_M',
    file: await ggufOf(await realCheckpoint('1.7B'), 'Q4_K_M'),
    newTokens: 33,
    lengths: [
      { tokens: 16, decode: 1.1 },
      { tokens: 512, decode: 1.1, prefill: 1.6 },
      { tokens: 2048, decode: 1.1, prefill: 1.6 },
    ],
    memoryTarget: 1.15,
    timesImport: true,
  };
  return measureGguf(size, folder, options);
}

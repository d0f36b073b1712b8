import path from 'node:path';
import { MIB } from '../src/shared/sizes.ts';
import type { Engine, Timing } from './engine.ts';
import { atLeast, compare, type Comparison, type Measured } from './figures.ts';
import { SMOLLM2_360M, writeRandomCheckpoint } from './random-checkpoint.ts';
import { stagecoach, startStagecoach } from './stagecoach-engine.ts';
import { startStockBinding } from './stock-engine.ts';

const PROMPT_LENGTHS = [16, 512, 2048];
const NEW_TOKENS = 33;
const MODEL = 'random-360m';
const AGAINST = 'stock binding';

async function compareEngines(
  ours: Engine,
  stock: Engine,
  roundCount: number,
): Promise<Comparison[]> {
  const decode: Comparison[] = [];
  const prefill: Comparison[] = [];
  for (const length of PROMPT_LENGTHS) {
    console.error(`Measuring at ${length} tokens`);
    const prompt = Array.from({ length }, (_, index) => (index * 7919) % SMOLLM2_360M.vocab_size);
    const trial = { prompt, newTokens: NEW_TOKENS };
    const rounds: [Timing, Timing][] = [];
    // In turn, so that whatever else slows the machine slows both.
    while (rounds.length < roundCount)
      rounds.push([await ours.generate(trial), await stock.generate(trial)]);
    if (rounds.some(([a, b]) => a.tokens.length !== NEW_TOKENS || a.tokens[0] !== b.tokens[0])) {
      throw new Error('The two engines did not compute the same thing');
    }
    const rates = (name: string, rateOf: (timing: Timing) => number): Comparison =>
      compare(
        name,
        AGAINST,
        rounds.map(([a]) => rateOf(a)),
        rounds.map(([, b]) => rateOf(b)),
      );
    decode.push(
      rates(
        `Decode at ${length} tokens, tok/s`,
        ({ decodeMs }) => (1000 * (NEW_TOKENS - 1)) / decodeMs,
      ),
    );
    if (length > 16)
      prefill.push(
        rates(
          `Prefill of ${length} tokens, tok/s`,
          ({ firstTokenMs }) => (1000 * length) / firstTokenMs,
        ),
      );
  }
  const memory = compare(
    'Peak memory, MiB',
    AGAINST,
    [(await ours.peakBytes()) / MIB],
    [(await stock.peakBytes()) / MIB],
  );
  return [...decode, ...prefill, memory];
}

/** Decode, prefill and peak memory on an int4 model, against onnxruntime-node's own binding. */
export async function measureGeneration(
  folder: string,
  rounds: number,
  threads: number,
): Promise<Measured> {
  const home = path.join(folder, 'home');
  writeRandomCheckpoint(path.join(folder, MODEL), SMOLLM2_360M);
  stagecoach(home, ['add', path.join(folder, MODEL), '--quantize', 'int4']);
  const engines: Engine[] = [];
  try {
    const ours = await startStagecoach(home, MODEL, threads);
    engines.push(ours);
    const stock = await startStockBinding(home, MODEL, threads);
    engines.push(stock);
    for (const engine of engines) await engine.generate({ prompt: [1, 2, 3], newTokens: 8 });
    const comparisons = await compareEngines(ours, stock, rounds);
    const ratio = comparisons.find(({ name }) => name.startsWith('Decode at 2048'))?.ratio ?? 0;
    return {
      comparisons,
      targets: [atLeast('Decode at 2048 tokens, against the stock binding', ratio, 2.5)],
    };
  } finally {
    await Promise.all(engines.map((engine) => engine.close()));
  }
}

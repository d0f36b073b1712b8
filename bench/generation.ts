import fs from 'node:fs';
import path from 'node:path';
import type { Shape } from '../src/main/models/families/random.ts';
import { at, uniqueBy } from '../src/shared/lists.ts';
import { MIB } from '../src/shared/sizes.ts';
import { measureBandwidth } from './bandwidth.ts';
import { randomCheckpoint } from './checkpoints.ts';
import { bestOf, runContest, type Entry, type Rate } from './contest.ts';
import { coldTrial, type Engine } from './engine.ts';
import { atLeast, atMost, compare, joinFigures, type Measured } from './figures.ts';
import { owning } from './owned.ts';
import { GENAI, GENAI_BLOCK_SIZES, genaiModelOf, startGenai } from './peers/genai.ts';
import { ggufOf, tensorBytes } from './peers/gguf.ts';
import { LLAMA_CPP, LLAMA_SETTINGS, startLlama } from './peers/llama.ts';
import { peerEngine } from './peers/peer.ts';
import { startStockProcess, STOCK_BINDING } from './peers/stock.ts';
import { SMOLLM2_1700M, SMOLLM2_360M } from './random-checkpoint.ts';
import { addModel, STAGECOACH, startStagecoach, storedBytes } from './stagecoach-engine.ts';

const PROMPT_LENGTHS = [16, 512, 2048];
/** So many that a stream's first and last moments count for little. */
const NEW_TOKENS = 97;
/** The longest trial, rounded up to the 256 tokens to which llama.cpp pads its cache. */
const CONTEXT = 2304;
const MODEL = 'measured';

interface Size {
  readonly label: string;
  readonly shape: Shape;
  readonly withStockBinding: boolean;
  /** The share of the rounds that the longest prompt runs. */
  readonly shareOfLongRounds: number;
}

function targetFor(rate: Rate, peer: string, length: number): number | undefined {
  if (rate === 'prefill') return peer === LLAMA_CPP ? 1 : undefined;
  if (peer === STOCK_BINDING) return length === 2048 ? 2.5 : undefined;
  return peer === LLAMA_CPP ? 0.9 : 1;
}

function compareRates(label: string, entries: Entry[], rate: Rate, length: number): Measured {
  const name = `${label}: ${rate} ${rate === 'decode' ? 'at' : 'of'} ${length} tokens`;
  const ours = bestOf(entries, STAGECOACH, rate);
  const peers = new Set(entries.filter((entry) => entry !== ours).map(({ engine }) => engine.name));
  return joinFigures(
    [...peers].map((peer) => {
      const best = bestOf(entries, peer, rate);
      const against = `${peer} (${best.engine.settings})`;
      const comparison = compare(`${name}, tok/s`, against, ours[rate], best[rate]);
      const target = targetFor(rate, peer, length);
      return {
        comparisons: [comparison],
        targets: target ? [atLeast(`${name}, against ${peer}`, comparison.ratio, target)] : [],
      };
    }),
  );
}

/** Against each peer's leanest settings. */
function compareMemory(label: string, ours: Engine, peers: readonly Engine[]): Measured {
  const peaks = peers
    .map((engine) => ({ ...engine, mib: engine.peakBytes() / MIB }))
    .sort((a, b) => a.mib - b.mib);
  const name = `${label}: peak memory of all processes`;
  return joinFigures(
    uniqueBy(peaks, (peak) => peak.name).map(({ name: peer, settings, mib }) => {
      const against = `${peer} (${settings})`;
      const comparison = compare(`${name}, MiB`, against, [ours.peakBytes() / MIB], [mib]);
      const target = atMost(`${name}, against ${peer}`, comparison.ratio, 1.25);
      return { comparisons: [comparison], targets: peer === LLAMA_CPP ? [target] : [] };
    }),
  );
}

/** The two run one graph. Rounding may turn a narrow lead, but not most of them. */
function checkAgainstStockBinding(contests: readonly Entry[][]): void {
  const agreements = contests.flatMap((entries) => {
    const { timings: theirs } = bestOf(entries, STOCK_BINDING, 'decode');
    const { timings: ours } = bestOf(entries, STAGECOACH, 'decode');
    return ours.map(({ tokens }, round) => tokens[0] === at(theirs, round).tokens[0]);
  });
  if (2 * agreements.filter(Boolean).length < agreements.length)
    throw new Error('Stagecoach and the stock binding did not compute the same thing');
}

/** Each token reads every weight once, so memory's bandwidth caps the rate of a short context. */
async function measureLimits(
  label: string,
  bytesByEngine: Record<string, number>,
  threads: number,
): Promise<Measured> {
  const bytesPerS = await measureBandwidth(threads);
  const limits = Object.entries(bytesByEngine).flatMap(([engine, bytes]) => [
    { name: `${label}: weights of ${engine}, MiB`, value: bytes / MIB },
    { name: `${label}: decode limit of ${engine}, tok/s`, value: bytesPerS / bytes },
  ]);
  const bandwidth = { name: `${label}: memory bandwidth, GB/s`, value: bytesPerS / 1e9 };
  return { comparisons: [], targets: [], facts: [bandwidth, ...limits] };
}

async function measureSize(
  { label, shape, withStockBinding, shareOfLongRounds }: Size,
  folder: string,
  rounds: number,
  threads: number,
): Promise<Measured> {
  const home = path.join(folder, 'home');
  const checkpoint = await randomCheckpoint(label.toLowerCase(), shape);
  const gguf = await ggufOf(checkpoint, 'q4_0');
  const genai = await genaiModelOf(checkpoint, at(GENAI_BLOCK_SIZES, 0));
  addModel(home, checkpoint, MODEL);
  const weights = {
    [STAGECOACH]: await storedBytes(home, MODEL),
    [LLAMA_CPP]: await tensorBytes(gguf),
    [GENAI]: fs.statSync(path.join(genai, 'model.onnx.data')).size,
  };
  const limits = await measureLimits(label, weights, threads);

  return owning(async (own) => {
    const conditions = { threads, context: CONTEXT };
    const ours = own(await startStagecoach(home, MODEL, conditions));
    const peers: Engine[] = [];
    for (const settings of LLAMA_SETTINGS)
      peers.push(own(await startLlama(gguf, conditions, settings)));
    for (const size of GENAI_BLOCK_SIZES)
      peers.push(own(await startGenai(checkpoint, conditions, size)));
    if (withStockBinding) {
      const child = await startStockProcess(home, MODEL, threads);
      peers.push(own(peerEngine(STOCK_BINDING, 'our graph', child)));
    }
    const engines = [ours, ...peers];
    // Loads each model and touches its weights.
    await runContest(engines, [coldTrial(16, 8)]);

    const contests: Entry[][] = [];
    for (const length of PROMPT_LENGTHS) {
      console.error(`Measuring ${label} at ${length} tokens`);
      const count = Math.ceil(rounds * (length === PROMPT_LENGTHS.at(-1) ? shareOfLongRounds : 1));
      const trials = Array.from({ length: count }, () => coldTrial(length, NEW_TOKENS));
      contests.push(await runContest(engines, trials));
    }
    if (withStockBinding) checkAgainstStockBinding(contests);
    const rates = (rate: Rate): Measured[] =>
      contests.map((entries, index) =>
        compareRates(label, entries, rate, at(PROMPT_LENGTHS, index)),
      );
    return joinFigures([
      ...rates('decode'),
      // Sixteen tokens say more about a request's overhead than about prefill.
      ...rates('prefill').slice(1),
      compareMemory(label, ours, peers),
      limits,
    ]);
  });
}

/** Decode, prefill and peak memory in int4, on the shape of SmolLM2-360M. */
export function measureGeneration(
  folder: string,
  rounds: number,
  threads: number,
): Promise<Measured> {
  const size = { label: '360M', shape: SMOLLM2_360M, withStockBinding: true, shareOfLongRounds: 1 };
  return measureSize(size, folder, rounds, threads);
}

/**
 * The same on the shape of SmolLM2-1.7B. The stock binding would copy 0.8 GB for each token, and a
 * round at 2,048 tokens takes minutes on two cores.
 */
export function measureLarge(folder: string, rounds: number, threads: number): Promise<Measured> {
  const size = {
    label: '1.7B',
    shape: SMOLLM2_1700M,
    withStockBinding: false,
    shareOfLongRounds: 2 / 3,
  };
  return measureSize(size, folder, rounds, threads);
}

import path from 'node:path';
import type { Shape } from '../src/main/models/families/random.ts';
import { at, uniqueBy } from '../src/shared/lists.ts';
import { MIB } from '../src/shared/sizes.ts';
import { randomCheckpoint } from './checkpoints.ts';
import { Contest, type Rate } from './contest.ts';
import { coldTrial, warmTrial, type Contestant, type Engine } from './engine.ts';
import { atMost, compare, joinFigures, type Measured } from './figures.ts';
import { limitsAround, type Limits } from './limits.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { GENAI, GENAI_BLOCK_SIZES, startGenai } from './peers/genai.ts';
import { ggufOf } from './peers/gguf.ts';
import { ikLlama } from './peers/ik-llama.ts';
import { LLAMA_CPP, LLAMA_SETTINGS, startLlama } from './peers/llama.ts';
import { SMOLLM2_1700M, SMOLLM2_360M } from './random-checkpoint.ts';
import { makeHome, MODEL, startStagecoach, storedBytes } from './stagecoach-engine.ts';

/** The longest trial, rounded up to the 256 tokens to which llama.cpp pads its cache. */
export const CONTEXT = 2304;
const GENAI_TARGET = 1.15;

/** A prompt's length, and the least ratios to llama.cpp there. */
interface Length {
  readonly tokens: number;
  readonly decode: number;
  /** Sixteen tokens say more about a request's overhead than about prefill, so they have none. */
  readonly prefill?: number;
}

export interface Size {
  readonly label: string;
  readonly shape: Shape;
  /** About a second's worth: short enough that the machine's speed is the same for both sides. */
  readonly newTokens: number;
  readonly lengths: readonly Length[];
  readonly memoryTarget?: number;
}

export const LARGE: Size = {
  label: '1.7B',
  shape: SMOLLM2_1700M,
  newTokens: 33,
  lengths: [
    { tokens: 16, decode: 1.2 },
    { tokens: 512, decode: 1.2, prefill: 2 },
    { tokens: 2048, decode: 1.3, prefill: 2 },
  ],
  memoryTarget: 1.1,
};

export const SMALL: Size = {
  label: '360M',
  shape: SMOLLM2_360M,
  newTokens: 65,
  lengths: [
    { tokens: 16, decode: 1.15 },
    { tokens: 512, decode: 1.15, prefill: 1.8 },
    { tokens: 2048, decode: 1.15, prefill: 1.8 },
  ],
};

export const DECODE: Rate = ({ firstTokenMs, lastTokenMs, laterTokens }) =>
  (1000 * laterTokens) / (lastTokenMs - firstTokenMs);
export const PREFILL: Rate = ({ firstTokenMs }, { prompts, cachedTokens }) =>
  cachedTokens === 0 ? (1000 * at(prompts, 0).length) / firstTokenMs : undefined;

/** The multiply-adds of a prompt's token with the layers' weights. Attention and the head are left out. */
function multiplyAddsOf(shape: Shape): number {
  const { hidden_size: width, intermediate_size: mlpWidth, num_hidden_layers: layers } = shape;
  return layers * width * (2 * width + 2 * keyWidthOf(shape) + 3 * mlpWidth);
}

function keyWidthOf(shape: Shape): number {
  return (shape.hidden_size / shape.num_attention_heads) * shape.num_key_value_heads;
}

/** Of the keys and the values, in float16. */
function cacheBytesOf(shape: Shape, tokens: number): number {
  return tokens * shape.num_hidden_layers * 2 * keyWidthOf(shape) * 2;
}

/** A cold trial gives both rates. Decode's further trials are cheap, so it gets more of them. */
export async function runTrials(
  contest: Contest,
  length: Length,
  newTokens: number,
  rounds: number,
): Promise<void> {
  const first = coldTrial(length.tokens, newTokens);
  await contest.run(first);
  for (let round = 0; round < 2 * Math.max(rounds, 2); round++)
    await contest.run(warmTrial(first), round < 2 ? undefined : contest.contenders(DECODE));
  // The longest prompt takes so long that only the peer with a target repeats it, and less often.
  const isLongest = length.tokens > CONTEXT / 2;
  const repeats = length.prefill ? rounds - Number(isLongest) : 0;
  for (let round = 0; round < repeats; round++) {
    const peers = contest
      .contenders(PREFILL)
      .filter(({ name }) => !isLongest || name === LLAMA_CPP);
    await contest.run(coldTrial(length.tokens, newTokens), peers);
  }
}

/** Against each peer's leanest settings. */
export function compareMemory(
  { label, memoryTarget }: Pick<Size, 'label' | 'memoryTarget'>,
  ours: Engine,
  peers: Engine[],
): Measured {
  const peaks = peers
    .map((engine) => ({ ...engine, mib: engine.peakBytes() / MIB }))
    .sort((a, b) => a.mib - b.mib);
  const name = `${label}: peak memory of all processes`;
  return joinFigures(
    uniqueBy(peaks, (peak) => peak.name).map(({ name: peer, settings, mib }) => {
      const against = `${peer} (${settings})`;
      const comparison = compare(`${name}, MiB`, against, [ours.peakBytes() / MIB], [mib]);
      const target = peer === LLAMA_CPP && memoryTarget;
      return {
        comparisons: [comparison],
        targets: target ? [atMost(`${name}, against ${peer}`, comparison.ratio, target)] : [],
      };
    }),
  );
}

/** Adds our rate as a share of a limit of the machine, which would allow `mostPerS` tokens a second. */
function withShare(measured: Measured, limit: string, mostPerS: number): Measured {
  const { name, stagecoach } = at(measured.comparisons, 0);
  const value = (100 * stagecoach.median) / mostPerS;
  return { ...measured, facts: [{ name: name.replace('tok/s', `% of ${limit}`), value }] };
}

function figuresOf(
  contest: Contest,
  { label, shape, newTokens }: Size,
  { tokens, ...targets }: Length,
  weightBytes: number,
  { set, bytesPerS, multiplyAddsPerS }: Limits,
): Measured {
  const decodeTargets = { [LLAMA_CPP]: targets.decode, [GENAI]: GENAI_TARGET };
  const decode = withShare(
    contest.figures(`${label}: decode at ${tokens} tokens`, DECODE, decodeTargets),
    `memory's ${(bytesPerS / 1e9).toFixed(1)} GB/s`,
    bytesPerS / (weightBytes + cacheBytesOf(shape, tokens + newTokens / 2)),
  );
  if (!targets.prefill) return decode;
  const prefill = withShare(
    contest.figures(`${label}: prefill of ${tokens} tokens`, PREFILL, {
      [LLAMA_CPP]: targets.prefill,
    }),
    `${set}'s peak of ${Math.round(multiplyAddsPerS / 1e9)} G multiply-adds/s`,
    multiplyAddsPerS / multiplyAddsOf(shape),
  );
  return joinFigures([decode, prefill]);
}

/** Decode, prefill and peak memory in int4, on a shape of SmolLM2 with random weights. */
export async function measureGeneration(
  size: Size,
  folder: string,
  { threads, rounds, isHeldToAvx2, ikLlama: ikProgram }: Options,
): Promise<Measured> {
  const { label, shape, newTokens } = size;
  const home = path.join(folder, 'home');
  const checkpoint = await randomCheckpoint(label.toLowerCase(), shape);
  const gguf = await ggufOf(checkpoint);
  await makeHome(home, checkpoint);
  const weightBytes = await storedBytes(home, MODEL);

  return owning(async (own) => {
    const conditions = { threads, isHeldToAvx2, context: CONTEXT, sequences: 1 };
    const ours = own(await startStagecoach(home, conditions));
    const engines: Engine[] = [];
    for (const settings of LLAMA_SETTINGS)
      engines.push(own(await startLlama(gguf, conditions, settings)));
    for (const blockSize of GENAI_BLOCK_SIZES)
      engines.push(own(await startGenai(checkpoint, conditions, blockSize)));
    // Touches each engine's weights.
    await new Contest(ours, engines).run(coldTrial(16, 8));

    let peers: Contestant[] = [
      ...engines,
      ...(ikProgram ? [ikLlama(ikProgram, gguf, conditions)] : []),
    ];
    const results: Measured[] = [];
    for (const length of size.lengths) {
      console.error(`Measuring ${label} at ${length.tokens} tokens`);
      const contest = new Contest(ours, peers);
      const limits = await limitsAround(threads, () =>
        runTrials(contest, length, newTokens, rounds),
      );
      results.push(figuresOf(contest, size, length, weightBytes, limits));
      // The size of a block doesn't change attention, so the one that wins a short context goes on alone.
      const strongest = contest.strongest(DECODE);
      peers = peers.filter((peer) => peer.name !== GENAI || strongest.includes(peer));
    }

    const measured = engines.filter((engine) => peers.includes(engine));
    return joinFigures([...results, compareMemory(size, ours, measured)]);
  });
}

import path from 'node:path';
import { Home } from '../src/main/home/home.ts';
import { Host } from '../src/main/host.ts';
import { takesSteps, type DecoderStage } from '../src/main/stages/stage.ts';
import { copyState } from '../src/main/stages/state-transfer.ts';
import { PREFILL_CHUNK_TOKENS } from '../src/shared/decoder/state.ts';
import { at } from '../src/shared/lists.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { ignore } from '../src/shared/waiting.ts';
import { randomCheckpoint } from './checkpoints.ts';
import { newPrompt } from './engine.ts';
import { atMost, comparePairs, joinFigures, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { SMOLLM2_360M } from './random-checkpoint.ts';
import { addModel, MODEL } from './stagecoach-engine.ts';

const TOKENS = 2048;
/** What counts is a layer's state against its arithmetic, so four of a large model's layers do, with few words. */
const FOUR_LAYERS = { ...SMOLLM2_360M, hidden_size: 2560, num_hidden_layers: 4, vocab_size: 1024 };
const SHAPES = {
  '360M': SMOLLM2_360M,
  'Qwen3-4B-layers': {
    ...{ ...FOUR_LAYERS, model_type: 'qwen3', intermediate_size: 9728 },
    ...{ num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128 },
  },
  // Three of the four are recurrent, and all of their state comes with each chunk.
  'Qwen3.5-4B-layers': {
    ...{ ...FOUR_LAYERS, model_type: 'qwen3_5_text', intermediate_size: 9216 },
    ...{ num_attention_heads: 16, num_key_value_heads: 4, head_dim: 256 },
  },
};
type Label = keyof typeof SHAPES;
const SEQUENCE = 'measured';

async function msOf(work: () => Promise<unknown>): Promise<number> {
  const startMs = performance.now();
  await work();
  return performance.now() - startMs;
}

/** Computes and hands over each chunk in turn, so that the computing hides none of the hand-over. */
async function inTurns(
  from: DecoderStage,
  to: DecoderStage,
  prompt: readonly number[],
): Promise<{ prefillMs: number; handOverMs: number }> {
  const times = { prefillMs: 0, handOverMs: 0 };
  await Promise.all([from, to].map((stage) => stage.claim(SEQUENCE)));
  for (let position = 0; position < TOKENS; position += PREFILL_CHUNK_TOKENS) {
    const range = { sequence: SEQUENCE, position, length: PREFILL_CHUNK_TOKENS };
    const tokens = prompt.slice(position, position + range.length);
    const tensors = [tensorOf(at(from.layout.inputs, 0), 'int64', [1, range.length], tokens)];
    times.prefillMs += await msOf(() => from.step([{ ...range, tensors }], 0));
    times.handOverMs += await msOf(() => copyState([from], range, [to], SEQUENCE));
  }
  await Promise.all([from, to].map((stage) => stage.release(SEQUENCE)));
  return times;
}

/** What it costs to move a prompt's state from one worker to another, both with our kernels on the CPU. */
async function measureOn(
  label: Label,
  folder: string,
  { rounds, threads }: Options,
): Promise<Measured> {
  console.error(`Measuring a hand-over for ${label}`);
  addModel(folder, await randomCheckpoint(label.toLowerCase(), SHAPES[label]), MODEL);
  const promptOf = (tokens: number): number[] =>
    newPrompt(tokens).map((token) => token % SHAPES[label].vocab_size);
  const home = new Home(folder);
  const flags = { threads, context: 2 * TOKENS, parallel: 1, device: 'cpu' } as const;
  const unlock = home.tryLock() ?? ignore;
  return owning(async (own) => {
    const host = own(await Host.open({ home, unlock, flags, reach: 'none', log: ignore }));
    const firstTokenMs = async (tokens: number): Promise<number> => {
      const request = { model: MODEL, input_ids: promptOf(tokens), max_tokens: 1 };
      return (await host.call('chat', request)).ttft_ms;
    };
    const onWorkers = async (value: 'shared' | 'separate'): Promise<number> => {
      await host.call('config_set', { key: 'prefill_workers', value });
      // This loads the model, and pages its weights in.
      await firstTokenMs(PREFILL_CHUNK_TOKENS);
      return firstTokenMs(TOKENS);
    };
    const results = [];
    for (let round = 0; round < rounds; round++) {
      const [sharedMs, separateMs] = [await onWorkers('shared'), await onWorkers('separate')];
      const stages = host.stages.list().flatMap((stage) => (takesSteps(stage) ? stage : []));
      const [from, to] = ['prefill', 'decode'].map((role) =>
        stages.find((one) => one.role === role),
      );
      if (!from || !to) throw new Error('The prompt had no worker of its own');
      // Both workers have held a text of this length by now, so neither side pays for new memory.
      results.push({ sharedMs, separateMs, ...(await inTurns(from, to, promptOf(TOKENS))) });
    }
    const name = `${label}: hand-over of ${TOKENS} tokens`;
    const alone = comparePairs(
      `${name}, ms`,
      'their prefill',
      results.map(({ handOverMs }) => handOverMs),
      results.map(({ prefillMs }) => prefillMs),
    );
    const whole = comparePairs(
      `${label}: first token with separate workers, ms`,
      'shared workers',
      results.map(({ separateMs }) => separateMs),
      results.map(({ sharedMs }) => sharedMs),
    );
    return {
      comparisons: [alone, whole],
      targets: [atMost(`${name}, against their prefill`, alone.ratio, 0.05)],
    };
  });
}

export async function measureHandOver(folder: string, options: Options): Promise<Measured> {
  const parts: Measured[] = [];
  for (const label of Object.keys(SHAPES) as Label[])
    parts.push(await measureOn(label, path.join(folder, label), options));
  return joinFigures(parts);
}

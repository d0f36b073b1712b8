// Compares our kernels with the runtime's. A real model would have to load twice for that, so a
// made-up layer stands in for it, in the worker that is about to load the real one.
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { formatFraction } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { seededTensor } from '../../shared/seeded.ts';
import type { Tensor } from '../../shared/tensor.ts';
import type { Blobs } from '../models/blobs.ts';
import { Attention } from '../models/layers/attention.ts';
import { buildDecoder } from '../models/layers/decoder.ts';
import { add, Graph } from '../models/layers/graph.ts';
import { embed, gatedMlp, linear } from '../models/layers/linear.ts';
import { addAndNorm, rmsNorm } from '../models/layers/norms.ts';
import type { Composed } from '../models/lower/for-device.ts';
import { withKernels } from '../models/lower/kernels.ts';
import { exactActivations } from '../models/lower/operators.ts';
import { encodeModel } from '../models/serialization.ts';
import { deviationOf } from './gate.ts';

const WIDTH = 128;
const TOKENS = 64;
const CONTEXT = 192;
/** Rounding activations to int8, and keys and values to float16, accounts for a fifth of this. */
const TOLERANCE = 0.05;
/**
 * For each run, the tokens that each sequence adds: a prompt, a second chunk that reaches a third
 * page of the cache, a draft, one token, and a batch.
 */
const RUNS = [[100], [37], [5], [1], [1, 1]];

/** One layer in both forms. */
export interface TestLayer {
  readonly reference: Composed;
  readonly lowered: Composed;
}

/** A layer as import makes them, with seeded weights of 4 bits, and of 8 in its last product. */
export async function composeTestLayer(blobs: Blobs): Promise<TestLayer> {
  const graph = new Graph('int4', []);
  const heads = { queries: 4, keys: 2, size: 32 };
  const attention = new Attention(graph, heads, { size: 32, positions: CONTEXT, theta: 10_000 });
  const norm = { epsilon: 1e-5 };
  const tables = {
    names: ['in', 'out'],
    isTied: true,
    width: WIDTH,
    vocabularySize: TOKENS,
  } as const;
  const output = graph.layers(embed(graph, tables), 1, (x) => {
    const projected = attention.project(rmsNorm(x, 'first', norm), ['query', 'key', 'value']);
    const mixed = linear(attention.attend(projected), 'mixed', WIDTH);
    const [stream, normed] = addAndNorm(x, mixed, 'second', norm);
    return add(stream, gatedMlp(normed, { gate: 'gate', up: 'up', down: 'down' }, WIDTH), 'output');
  });
  graph.initializers.forEach((one, index, all) => {
    if (!('source' in one)) return;
    const [least, most] = rangeOf(one.name, one.dtype === 'uint8');
    all[index] = seededTensor(one.name, one.dtype, one.shape, least, most);
  });
  const model = await buildDecoder(output, new Map(), blobs);
  const layout: DecoderLayout = {
    ...{ context: CONTEXT, slots: 2, in_place: true, batches: true, logits: null },
    inputs: ['input_ids'],
    outputs: [output.name],
    feeds: [{ name: 'attention_mask', role: 'attention_mask', dtype: 'int64', rank: 2 }],
    state: graph.blocks.flatMap(({ state }) => state),
  };
  const lowered = withKernels(model, layout);
  if (!lowered) throw new RangeError('The test layer has nothing for our kernels');
  const composed = async (
    from: typeof model,
    to: DecoderLayout | undefined,
  ): Promise<Composed> => ({
    graphs: [await encodeModel(from)],
    ...{ layout: to, rewrites: [], shapes: null },
  });
  return {
    reference: await composed(exactActivations(model), layout),
    lowered: await composed(lowered.model, lowered.layout),
  };
}

/** With these, attention and the MLP each add about as much to the output as the embedding does. */
function rangeOf(name: string, isLevels: boolean): [least: number, most: number] {
  if (isLevels) return [0, 256];
  if (!name.endsWith('.scales')) return [-1, 1];
  return name.includes('down') || name.includes('embedding') ? [0.002, 0.004] : [0.02, 0.05];
}

/** The outputs of all tokens of all runs. */
export async function runTestLayer(calls: StageCalls, signal: AbortSignal): Promise<Tensor[]> {
  const positions = [0, 0];
  const outputs: Tensor[] = [];
  for (const row of positions.keys()) await calls.claim(String(row));
  for (const lengths of RUNS) {
    const steps = lengths.map((length, row) => {
      const position = positions[row] ?? 0;
      positions[row] = position + length;
      const ids = seededTensor(`${row}@${position}`, 'int64', [1, length], 0, TOKENS);
      return { sequence: String(row), position, length, tensors: [{ ...ids, name: 'input_ids' }] };
    });
    for (const { tensors } of await calls.step(steps, 0, signal))
      outputs.push(...tensors.map((one) => ({ ...one, name: `step ${outputs.length + 1}` })));
  }
  return outputs;
}

export function checkTestLayer(outputs: readonly Tensor[], expected: readonly Tensor[]): void {
  const { error, how } = deviationOf(outputs, expected);
  if (error <= TOLERANCE) return;
  throw new StagecoachError(
    'numeric_gate_failed',
    `They give wrong results: ${how}. Up to ${formatFraction(TOLERANCE)} is allowed.`,
    'Use --kernels runtime.',
  );
}

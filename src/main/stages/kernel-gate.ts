// Compares our kernels with the runtime's. A real model would have to load twice for that, so a
// made-up layer stands in for it, in the worker that is about to load the real one.
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import type { Sampling } from '../../shared/decoder/step.ts';
import { formatFraction } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { seededTensor } from '../../shared/seeded.ts';
import { halfFromFloat, tensorOf, valuesOf } from '../../shared/tensor-values.ts';
import { DTYPES, findTensor, type Tensor } from '../../shared/tensor.ts';
import type { Blobs } from '../models/blobs.ts';
import { Attention } from '../models/layers/attention.ts';
import { buildDecoder } from '../models/layers/decoder.ts';
import { routedExperts, router } from '../models/layers/experts.ts';
import { add, apply, Graph, sigmoid, split, type Value } from '../models/layers/graph.ts';
import { embed, gatedMlp, head, linear } from '../models/layers/linear.ts';
import { addAndNorm, rmsNorm } from '../models/layers/norms.ts';
import { causalConvolution, gatedDeltaRule } from '../models/layers/recurrent.ts';
import { tiledProduct } from '../models/layers/tiled.ts';
import type { Composed } from '../models/lower/for-device.ts';
import { withKernels } from '../models/lower/kernels.ts';
import { exactActivations } from '../models/lower/operators.ts';
import { declare, graphOf } from '../models/ports.ts';
import { encodeModel } from '../models/serialization.ts';
import { ROUNDED_TYPES } from '../models/weights/quantize.ts';
import {
  partsOf,
  TILE_ROWS,
  TILED_TYPES,
  tiledShape,
  type TiledType,
} from '../models/weights/tiles.ts';
import { deviationOf } from './gate.ts';

const WIDTH = 128;
const TOKENS = 64;
const CONTEXT = 192;
/** Rows of this width aren't stored in tiles, so the layer has the other layout of 4 bits too. */
const EXPERTS = { count: 4, chosen: 2, width: 96, renormalizes: true };
/** Rounding activations to int8 puts ours off by about 4% in this layer. */
const TOLERANCE = 0.1;
/**
 * For each run, the tokens that each sequence adds: a prompt, a second chunk that reaches a third
 * page of the cache, a draft, one token, and a batch.
 */
const RUNS = [[100], [37], [5], [1], [1, 1]];

const GREEDY: Sampling = {
  ...{ temperature: 0, top_k: 0, top_p: 1, min_p: 0, repetition_penalty: 1 },
  ...{ seen: [], bias: [], draw: 0 },
};

/** One layer in both forms. */
export interface TestLayer {
  readonly reference: Composed;
  readonly lowered: Composed;
}

/** A layer with each of the operators that import writes. Its weights are seeded. */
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
    const attended = linear(attention.attend(projected), 'attended', WIDTH);
    const mixed = add(add(attended, recurrentPart(x), 'both'), tiledPart(x), 'mixed');
    const [stream, normed] = addAndNorm(x, mixed, 'second', norm);
    const mlp = gatedMlp(normed, { gate: 'gate', up: 'up', down: 'down' }, WIDTH);
    // The router reads the embedding, which no kernel has rounded, so both choose the same experts.
    const routed = routedExperts(normed, router(x, 'router', EXPERTS.count), 'experts', EXPERTS);
    return add(add(stream, routed, 'routed'), mlp, 'output');
  });
  const logits = head(output, tables);
  graph.initializers.forEach((one, index, all) => {
    if (!('source' in one)) return;
    const { name, dtype, shape } = one;
    const type = TILED_TYPES.find(
      (tiled) => tiled in ROUNDED_TYPES && tiledShape(tiled, 1, WIDTH)[2] === shape.at(-1),
    );
    all[index] = type
      ? seededTiles(name, type, shape, type === 'INT6_64' ? 0.012 : 0.02)
      : seededTensor(name, dtype, shape, ...rangeOf(name, dtype === 'uint8'));
  });
  const model = await buildDecoder(logits, new Map(), blobs);
  graphOf(model).output.push(declare(output.name, DTYPES.float32.onnx, null));
  const layout: DecoderLayout = {
    ...{ context: CONTEXT, slots: 2, in_place: true, batches: true, logits: logits.name },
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

function recurrentPart(x: Value): Value {
  const mixed = causalConvolution(x, 'convolution', 4);
  const [query, key, value] = split(mixed, [WIDTH / 4, WIDTH / 4, WIDTH / 2]);
  const [fading, beta] = split(sigmoid(linear(x, 'gates', 4)), [2, 2]);
  const read = gatedDeltaRule({ query, key, value, decay: apply('Neg', fading), beta }, 16);
  return linear(rmsNorm(read, 'read', { epsilon: 1e-5 }), 'recalled', WIDTH);
}

/** A table of levels, offsets, and a plane of high bits. Each scale keeps its product near its input's size. */
function tiledPart(x: Value): Value {
  const wide = tiledLinear(x, 'IQ4_NL', 2 * WIDTH, 1.3e-3);
  return tiledLinear(tiledLinear(wide, 'Q4_K', 2 * WIDTH, 2.4e-4), 'Q6_K', WIDTH, 4.6e-5);
}

function tiledLinear(x: Value, type: TiledType, width: number, scale: number): Value {
  const tiles = seededTiles(`${type}.weight`, type, tiledShape(type, width, x.width), scale);
  x.graph.initializers.push(tiles);
  const product = tiledProduct(type, width, x.width);
  return { ...apply(x.graph.define(product), x, [tiles.name], type, product.attributes), width };
}

function seededTiles(
  name: string,
  type: TiledType,
  shape: readonly number[],
  scale: number,
): Tensor {
  const tiles = seededTensor(name, 'uint8', shape, 0, 256);
  const halves = new Uint16Array(tiles.data.buffer, tiles.data.byteOffset, tiles.data.length / 2);
  // A block starts with its rows' scales, and then their offsets, which here cancel the middle level.
  const values = partsOf(type).offset ? [scale, -7.5 * scale] : [scale];
  for (let start = 0; start < halves.length; start += at(shape, shape.length - 1) / 2)
    for (const [index, value] of values.entries())
      halves.fill(halfFromFloat(value), start + index * TILE_ROWS, start + (index + 1) * TILE_ROWS);
  return tiles;
}

/** With these, each part of the layer adds about as much to the output as the embedding does. */
function rangeOf(name: string, isLevels: boolean): [least: number, most: number] {
  if (isLevels) return [0, 256];
  if (!name.endsWith('.scales')) return [-1, 1];
  return name.endsWith('down.scales') ? [0.002, 0.004] : [0.01, 0.03];
}

/** The layer's output for every token, and each step's logits and choice. */
export async function runTestLayer(calls: StageCalls, signal: AbortSignal): Promise<Tensor[]> {
  const positions = [0, 0];
  const outputs: Tensor[] = [];
  for (const row of positions.keys()) await calls.claim(String(row));
  for (const lengths of RUNS) {
    const steps = lengths.map((length, row) => {
      const position = positions[row] ?? 0;
      positions[row] = position + length;
      const ids = seededTensor(`${row}@${position}`, 'int64', [1, length], 0, TOKENS);
      const tensors = [{ ...ids, name: 'input_ids' }];
      return { sequence: String(row), position, length, tensors, sampling: GREEDY, logits: true };
    });
    for (const { token, tensors } of await calls.step(steps, 0, signal)) {
      // Rounding may turn a near tie, so the chosen token is compared by its distance from the best.
      const logits = Array.from(valuesOf(findTensor(tensors, 'logits')), Number);
      const behind = Math.max(...logits) - (logits[token ?? -1] ?? NaN);
      const choice = tensorOf('choice', 'float32', [1], [1 + behind]);
      for (const one of [...tensors, choice])
        outputs.push({ ...one, name: `${one.name} ${outputs.length}` });
    }
  }
  return outputs;
}

export function checkTestLayer(outputs: readonly Tensor[], expected: readonly Tensor[]): void {
  const { error, how } = deviationOf(outputs, expected);
  if (error <= TOLERANCE) return;
  throw new StagecoachError(
    'numeric_gate_failed',
    `They give wrong results: ${how()}. Up to ${formatFraction(TOLERANCE)} is allowed.`,
    'Use --kernels runtime.',
  );
}

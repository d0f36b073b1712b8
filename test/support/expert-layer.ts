// One layer of experts with seeded weights, as a stored graph and in plain loops.
import { Readable } from 'node:stream';
import { fillIn } from '../../bench/random-gguf.ts';
import type { Blobs } from '../../src/main/models/blobs.ts';
import { buildDecoder } from '../../src/main/models/layers/decoder.ts';
import {
  PROJECTIONS,
  routedExperts,
  router,
  type Experts,
} from '../../src/main/models/layers/experts.ts';
import { Graph } from '../../src/main/models/layers/graph.ts';
import { declare, graphOf } from '../../src/main/models/ports.ts';
import { storeRows } from '../../src/main/models/weights/convert.ts';
import { storeKept } from '../../src/main/models/weights/kept.ts';
import { dequantize } from '../../src/main/models/weights/native.ts';
import { formatOf } from '../../src/main/models/weights/quantize.ts';
import { rowBytesOf } from '../../src/main/models/weights/source-tensor.ts';
import { sum } from '../../src/shared/lists.ts';
import { seededTensor } from '../../src/shared/seeded.ts';
import { numbersOf, tensorOf } from '../../src/shared/tensor-values.ts';
import { DTYPES, elementCount } from '../../src/shared/tensor.ts';

const SIZES = { count: 6, chosen: 2, width: 96 };

/** What each family asks of the layer. */
export const FORMS: Record<string, Experts> = {
  'softmax over all': { ...SIZES, renormalizes: false },
  renormalised: { ...SIZES, renormalizes: true },
  'biased and clamped': {
    ...{ ...SIZES, renormalizes: true, bias: true },
    activation: { alpha: 1.702, limit: 0.7 },
  },
  'GELU, with scales': { ...SIZES, renormalizes: true, activation: 'gelu', scales: 'scales' },
};

/** `weights` is a quantisation, or the GGUF types of gate, up and down. */
export async function expertLayer(blobs: Blobs, experts: Experts, weights: string | string[]) {
  const types = typeof weights === 'string' ? [] : weights;
  const width = types.some((type) => type.endsWith('_K')) ? 256 : 64;
  const form = types[2]?.endsWith('_K') ? { ...experts, width: 256 } : experts;
  const describe = (found?: Graph['found']) => {
    const graph = new Graph((types.length ? 'none' : weights) as 'none', [], found);
    const x = { graph, name: 'x', width };
    return routedExperts(x, router(x, 'router', form.count), 'experts', form);
  };
  const [values, stored] = [new Map<string, number[]>(), new Map()];
  const { graph } = describe();
  for (const [name, spec] of graph.tensors) {
    const type =
      types[PROJECTIONS.findIndex((one) => name.endsWith(`${one}_proj.weight`))] ?? 'F32';
    const rows = randomRows(name, spec.shape, type, 1.4 / Math.sqrt(width));
    values.set(
      name,
      numbersOf({
        dtype: type === 'F16' ? 'float16' : 'float32',
        data: (await dequantize(rows)).bytes,
      } as never),
    );
    const tensor = { name, shape: spec.shape, spec, pieces: () => Readable.from([rows]) as never };
    if (types.length) stored.set(...(await storeKept(blobs, [tensor]))[0]);
    else stored.set(name, await storeRows(blobs, [tensor], formatOf(spec, graph.quantization)));
  }
  const model = await buildDecoder(describe(stored), stored, blobs);
  graphOf(model).input.push(declare('x', DTYPES.float32.onnx, ['batch', 'tokens', width]));
  return { model, width, plain: (row: number[]) => plainExperts(row, form, values) };
}

function randomRows(name: string, shape: readonly number[], type, spread: number) {
  const [width, length] = [shape.at(-1)!, elementCount(shape)];
  const bytes = Buffer.from(seededTensor(name, 'uint8', [rowBytesOf(type, length)], 0, 256).data);
  if (type === 'F16') {
    const floats = numbersOf(seededTensor(name, 'float32', [length], -spread, spread));
    bytes.set(tensorOf(name, 'float16', [length], floats).data);
  } else fillIn(bytes, { name, type, shape: [1, length], spread });
  return { type, count: length / width, width, bytes };
}

function plainExperts(x: number[], experts: Experts, values: Map<string, number[]>) {
  const project = (input: number[], name: string, rows: number, expert = 0) =>
    Array.from({ length: rows }, (_, row) => {
      const start = (expert * rows + row) * input.length;
      const matrix = values.get(`${name}.weight`)!;
      const bias = values.get(`${name}.bias`)?.[expert * rows + row] ?? 0;
      return sum(input.map((value, at) => value * matrix[start + at])) + bias;
    });
  const { activation } = experts;
  const gated = (gate: number, up: number) => {
    if (activation === 'gelu')
      return (up * gate * (1 + Math.tanh(0.7978846 * (gate + 0.044715 * gate ** 3)))) / 2;
    if (typeof activation !== 'object') return (up * gate) / (1 + Math.exp(-gate));
    const { alpha, limit } = activation;
    const cut = Math.min(gate, limit);
    return ((Math.max(-limit, Math.min(up, limit)) + 1) * cut) / (1 + Math.exp(-alpha * cut));
  };
  const odds = project(x, 'router', experts.count).map(Math.exp);
  const chosen = [...odds.keys()].sort((a, b) => odds[b] - odds[a]).slice(0, experts.chosen);
  const total = sum(experts.renormalizes ? chosen.map((expert) => odds[expert]) : odds);
  const outputs = chosen.map((expert) => {
    const [gate, up] = ['gate', 'up'].map((name) =>
      project(x, `experts.${name}_proj`, experts.width, expert),
    );
    const share = (odds[expert] / total) * (values.get('scales')?.[expert] ?? 1);
    const inner = gate.map((value, at) => gated(value, up[at]));
    return project(inner, 'experts.down_proj', x.length, expert).map((value) => share * value);
  });
  return x.map((_, at) => sum(outputs.map((output) => output[at])));
}

// One layer of experts with seeded weights, as a stored graph and in plain loops.
import { Blobs } from '../../src/main/models/blobs.ts';
import { buildDecoder } from '../../src/main/models/layers/decoder.ts';
import { routedExperts, router, type Experts } from '../../src/main/models/layers/experts.ts';
import { Graph } from '../../src/main/models/layers/graph.ts';
import { declare, graphOf } from '../../src/main/models/ports.ts';
import { storeRows } from '../../src/main/models/weights/convert.ts';
import { formatOf } from '../../src/main/models/weights/quantize.ts';
import { sum } from '../../src/shared/lists.ts';
import { seededTensor } from '../../src/shared/seeded.ts';
import { numbersOf } from '../../src/shared/tensor-values.ts';
import { DTYPES } from '../../src/shared/tensor.ts';

export const WIDTH = 64;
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

export async function expertLayer(blobs: Blobs, experts: Experts, quantization = 'none') {
  const graph = new Graph(quantization as 'none', []);
  const x = { graph, name: 'x', width: WIDTH };
  const y = routedExperts(x, router(x, 'router', experts.count), 'experts', experts);
  const [values, weights] = [new Map<string, number[]>(), new Map()];
  for (const [name, spec] of graph.tensors) {
    const tensor = seededTensor(name, 'float32', spec.shape, -0.3, 0.3);
    values.set(name, numbersOf(tensor));
    const width = spec.shape.at(-1)!;
    const count = tensor.data.length / 4 / width;
    async function* pieces() {
      yield { type: 'F32' as const, count, width, bytes: tensor.data };
    }
    const format = formatOf(spec, graph.quantization);
    weights.set(name, await storeRows(blobs, [{ ...tensor, pieces }], format));
  }
  const model = await buildDecoder(y, weights, blobs);
  graphOf(model).input.push(declare('x', DTYPES.float32.onnx, ['batch', 'tokens', WIDTH]));
  return { model, plain: (row: number[]) => plainExperts(row, experts, values) };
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
    return project(inner, 'experts.down_proj', WIDTH, expert).map((value) => share * value);
  });
  return x.map((_, at) => sum(outputs.map((output) => output[at])));
}

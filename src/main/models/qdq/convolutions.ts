// Changes the filters of convolutions so that they round well. The graph computes the same.
import type { ModelProto, NodeProto, TensorProto } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { bytesOf } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { Flow } from '../cut/flow.ts';
import { Edit, withEdit } from '../lower/edit.ts';
import { attributeNamed, integerAttribute } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { floatWeightsOf, readWeight, shapeOf, writeWeight } from './weights.ts';

/** Each round moves a chain of convolutions nearer to equal ranges. */
const EQUALIZING_ROUNDS = 3;
/** A channel whose weights are smaller than this share of its layer's largest is dead. Scaling it up would only spread its noise. */
const DEAD_SHARE = 1e-3;

/** A convolution's weights, which are changed in place. */
export class Filters {
  /** What it writes, once the batch norm after it is a part of it. */
  output: string;
  private readonly groups: number;

  constructor(
    readonly node: NodeProto,
    readonly shape: readonly number[],
    readonly weights: Float32Array,
    readonly bias: Float32Array,
  ) {
    this.output = at(node.output, 0);
    this.groups = Math.max(integerAttribute(node, 'group'), 1);
  }

  /** The weights that make one channel of its output. */
  row(channel: number): Float32Array {
    const length = this.weights.length / this.bias.length;
    return this.weights.subarray(channel * length, (channel + 1) * length);
  }

  /** Calls `visit` with the index of each weight, the channel that it reads, and the one that it adds to. */
  eachByInput(visit: (index: number, channel: number, row: number) => void): void {
    const [rows = 0, columns = 0] = this.shape;
    const taps = this.weights.length / rows / columns;
    for (let row = 0, index = 0; row < rows; row++) {
      const first = Math.floor(row / (rows / this.groups)) * columns;
      for (let column = 0; column < columns; column++)
        for (let tap = 0; tap < taps; tap++) visit(index++, first + column, row);
    }
  }

  /** Multiplies a channel of its output by `factor`, and adds `shift`. */
  transform(channel: number, factor: number, shift = 0): void {
    this.row(channel).forEach((weight, index, row) => (row[index] = weight * factor));
    this.bias[channel] = at(this.bias, channel) * factor + shift;
  }
}

/** Folds batch norms into the convolutions before them, and equalises the channels between convolutions. */
export async function prepareConvolutions(model: ModelProto, blobs: Blobs): Promise<ModelProto> {
  const graph = graphOf(model);
  const flow = new Flow(graph);
  const stored = floatWeightsOf(graph);
  const onlyReaderOf = (name: string): NodeProto | undefined => {
    const [reader, other] = flow.readersOf(name);
    const isAlone = !other && !graph.output.some((output) => output.name === name);
    return isAlone && reader?.input[0] === name ? reader : undefined;
  };
  const weightsOf = async ({ input }: NodeProto): Promise<Float32Array[] | undefined> => {
    const tensors = input.slice(1).flatMap((name) => (name === '' ? [] : [stored.get(name)]));
    if (!tensors.every((tensor) => tensor !== undefined)) return undefined;
    return Promise.all(tensors.map((tensor) => readWeight(blobs, tensor)));
  };

  const convolutions = new Map<NodeProto | undefined, Filters>();
  const folded = new Set<NodeProto>();
  for (const node of graph.node.filter(({ opType }) => opType === 'Conv')) {
    const [weights, bias] = (await weightsOf(node)) ?? [];
    if (!weights) continue;
    const shape = shapeOf(stored.get(at(node.input, 1)) as TensorProto);
    const filters = new Filters(node, shape, weights, bias ?? new Float32Array(at(shape, 0)));
    convolutions.set(node, filters);
    const norm = onlyReaderOf(filters.output);
    const isNorm = norm?.opType === 'BatchNormalization' && norm.output.length === 1;
    const statistics = isNorm && (await weightsOf(norm));
    if (!statistics) continue;
    foldBatchNorm(filters, norm, statistics);
    folded.add(norm);
  }

  for (let round = 0; round < EQUALIZING_ROUNDS; round++) {
    for (const first of convolutions.values()) {
      const next = onlyReaderOf(first.output);
      const isRelu = next?.opType === 'Relu' || next?.opType === 'LeakyRelu';
      const second = convolutions.get(isRelu ? onlyReaderOf(at(next.output, 0)) : next);
      if (second) equalize(first, second);
    }
  }

  const edit = new Edit();
  for (const node of graph.node.filter((one) => !folded.has(one))) {
    const filters = convolutions.get(node);
    edit.keep(filters ? await storedAsNode(filters, edit, blobs) : node);
  }
  return withEdit(model, edit);
}

function foldBatchNorm(filters: Filters, norm: NodeProto, statistics: Float32Array[]): void {
  const epsilon = attributeNamed(norm, 'epsilon')?.f ?? 1e-5;
  for (const channel of filters.bias.keys()) {
    const [scale = 1, shift = 0, mean = 0, variance = 1] = statistics.map((one) => one[channel]);
    const factor = scale / Math.sqrt(variance + epsilon);
    filters.transform(channel, factor, shift - mean * factor);
  }
  filters.output = at(norm.output, 0);
}

/**
 * Cross-layer equalisation. All of a tensor's weights share one scale, so a channel of small weights
 * would be rounded away. A ReLU lets a factor through, which can thus move from one layer to the next.
 */
function equalize(first: Filters, second: Filters): void {
  // With the bias, or a channel that is all bias would grow out of the others' range.
  const made = first.bias.map((bias, channel) =>
    first.row(channel).reduce((most, weight) => Math.max(most, Math.abs(weight)), Math.abs(bias)),
  );
  const read = new Float32Array(made.length);
  second.eachByInput((index, channel) => {
    read[channel] = Math.max(at(read, channel), Math.abs(at(second.weights, index)));
  });
  const isDead = (sizes: Float32Array): ((channel: number) => boolean) => {
    const least = DEAD_SHARE * sizes.reduce((most, size) => Math.max(most, size), 0);
    return (channel) => at(sizes, channel) <= least;
  };
  const [isUnmade, isUnread] = [isDead(made), isDead(read)];
  const factors = made.map((size, channel) =>
    isUnmade(channel) || isUnread(channel) ? 1 : Math.sqrt(at(read, channel) / size),
  );
  factors.forEach((factor, channel) => first.transform(channel, factor));
  second.eachByInput((index, channel) => {
    second.weights[index] = at(second.weights, index) / at(factors, channel);
  });
}

async function storedAsNode(filters: Filters, edit: Edit, blobs: Blobs): Promise<NodeProto> {
  const { node, output, shape, weights, bias } = filters;
  const store = async (part: string, values: Float32Array, sizes = shape): Promise<string> => {
    const name = `${output}/${part}`;
    const tensor = { name, dtype: 'float32', shape: sizes, data: bytesOf(values) } as const;
    edit.constants.set(name, await writeWeight(blobs, tensor));
    return name;
  };
  const own = [await store('filters', weights), await store('bias', bias, [bias.length])];
  return { ...node, input: [at(node.input, 0), ...own], output: [output] };
}

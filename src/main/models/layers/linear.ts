// Whatever reads a matrix: projections, the MLP, the embedding and the head.
import { at, sum } from '../../../shared/lists.ts';
import {
  formatOf,
  groupsIn,
  zeroPointBytesIn,
  type Format,
  type Precision,
} from '../weights/quantize.ts';
import { apply, silu, type Graph, type Value } from './graph.ts';

export interface LinearOptions {
  /** Whether the config allows a bias. As in transformers, one that the files lack counts as zero. */
  readonly bias?: boolean | null;
  readonly precision?: Precision;
}

export function linear(x: Value, name: string, width: number, options?: LinearOptions): Value {
  return stackedLinear(x, { [name]: width }, options);
}

/** Several projections of `x` in one multiplication, whose result has their outputs side by side. */
export function stackedLinear(
  x: Value,
  widths: Record<string, number>,
  { bias, precision = 'usual' }: LinearOptions = {},
): Value {
  const { graph } = x;
  const name = graph.scoped(at(Object.keys(widths), 0));
  const width = sum(Object.values(widths));
  const expect = (suffix: string, ...columns: number[]): string[] => {
    const stack = Object.keys(widths).map((projection) => graph.scoped(`${projection}.${suffix}`));
    for (const [index, rows] of Object.values(widths).entries())
      graph.tensors.set(at(stack, index), { shape: [rows, ...columns], precision, stack });
    return stack;
  };
  const matrices = expect('weight', x.width);
  graph.block.projections.push({ input: x, matrices });
  const isBiased = bias && graph.found?.has(`${name}.bias`) !== false;
  const matrix = matrixOf(graph, name, matrices, [width, x.width], precision);
  const product = multiplyBy(x, matrix, isBiased ? `${name}/unbiased` : name);
  const biases = isBiased ? expect('bias') : [];
  const scaledBy = matrices.length === 1 ? [...matrices, ...biases] : undefined;
  if (!isBiased) return { ...product, scaledBy };
  const summand = graph.stored(`${name}.bias`, [width], { tensors: biases, piece: 'data' });
  return { ...apply('Add', product, [summand], name), scaledBy };
}

/** The MLP `down(silu(gate(x)) * up(x))`, also called SwiGLU. */
export function gatedMlp(
  x: Value,
  names: { readonly gate: string; readonly up: string; readonly down: string },
  width: number,
  { bias }: Pick<LinearOptions, 'bias'> = {},
): Value {
  // Gate and up stay two multiplications: stacked into one, they were slower.
  const gate = linear(x, names.gate, width, { bias });
  const up = linear(x, names.up, width, { bias });
  const gated = apply('Mul', silu(gate), [up.name], x.graph.scoped('mlp.gated'));
  // The last layer's errors reach the logits with no layer left to average them out.
  const precision = x.graph.layer?.isLast ? 'high' : 'usual';
  return linear({ ...gated, scaledBy: up.scaledBy }, names.down, x.width, { bias, precision });
}

/** The embedding's table and the head's, each with a row for every token. */
export interface Tables {
  readonly names: readonly [embedding: string, head: string];
  readonly isTied: boolean;
  readonly width: number;
  /** The config's figure. Once the files have been read, the rows of their tables count instead. */
  readonly vocabularySize: number;
}

export function embed(graph: Graph, tables: Tables): Value {
  const { name, format, store } = tableOf(graph, tables, 'embedding');
  const { width } = tables;
  if (!format) {
    graph.node('Gather', [store('weight', width), 'input_ids'], [name]);
    return { graph, name, width };
  }
  // A tied head reads the same bytes through an initializer of its own: a Reshape would copy them.
  const levels = store('weight', (width * format.bits) / 8);
  const scales = store('scales', groupsIn(width, format));
  graph.node('com.microsoft:GatherBlockQuantized', [levels, 'input_ids', scales], [name], {
    bits: BigInt(format.bits),
    block_size: BigInt(format.groupSize),
    gather_axis: 0n,
    quantize_axis: 1n,
  });
  return { graph, name, width };
}

export function head(x: Value, tables: Tables): Value {
  return multiplyBy(x, tableOf(x.graph, tables, 'logits'), 'logits');
}

/** Which piece of a stored weight each of a matrix's initializers holds. */
const PIECES = { weight: 'data', scales: 'scales', zero_points: 'zeroPoints' } as const;

interface Matrix {
  readonly name: string;
  readonly rows: number;
  readonly format: Format | undefined;
  /** Adds one of its initializers, whose rows have this shape, and returns that one's name. */
  readonly store: (suffix: keyof typeof PIECES, ...row: number[]) => string;
}

/** A matrix that is made of the rows of one or more of the checkpoint's tensors. */
function matrixOf(
  graph: Graph,
  name: string,
  tensors: string[],
  shape: [number, number],
  precision: Precision,
): Matrix {
  const [rows] = shape;
  const format = formatOf({ shape, precision }, graph.quantization);
  const store: Matrix['store'] = (suffix, ...row) => {
    const source = { tensors, piece: PIECES[suffix] };
    const dtype = format && suffix !== 'scales' ? 'uint8' : 'float32';
    return graph.stored(`${name}.${suffix}`, [rows, ...row], source, dtype);
  };
  return { name, rows, format, store };
}

function tableOf(graph: Graph, tables: Tables, name: 'embedding' | 'logits'): Matrix {
  const { names, isTied, width, vocabularySize } = tables;
  const own = names[name === 'embedding' ? 0 : 1];
  // Of two tied tables a file keeps either. If it has both, each is used, as in transformers 5.
  const stored = names.filter((table) => graph.found?.has(table) ?? table === names[0]);
  const tensor = isTied && stored.length === 1 ? at(stored, 0) : own;
  const rows = graph.found?.get(tensor)?.shape[0] ?? vocabularySize;
  graph.tensors.set(own, { shape: [rows, width], precision: 'table' });
  return matrixOf(graph, name, [tensor], [rows, width], 'table');
}

function multiplyBy(x: Value, { rows, format, store }: Matrix, output: string): Value {
  const columns = x.width;
  if (!format) {
    // With transB, import transposes nothing, and a tied head shares the embedding's file.
    const weight = store('weight', columns);
    return {
      ...apply('com.microsoft:FusedMatMul', x, [weight], output, { transB: 1n }),
      width: rows,
    };
  }
  const { bits, groupSize } = format;
  const groups = groupsIn(columns, format);
  const pieces = [store('weight', groups, (groupSize * bits) / 8), store('scales', groups)];
  if (bits === 4) pieces.push(store('zero_points', zeroPointBytesIn(columns, format)));
  const product = apply('com.microsoft:MatMulNBits', x, pieces, output, {
    K: BigInt(columns),
    N: BigInt(rows),
    bits: BigInt(bits),
    block_size: BigInt(groupSize),
    // Activations in int8: the only level with fast CPU kernels.
    accuracy_level: 4n,
  });
  return { ...product, width: rows };
}

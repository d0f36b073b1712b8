// Whatever reads a matrix: projections, the MLP, the embedding and the head.
import { at, sum } from '../../../shared/lists.ts';
import type { Attributes } from '../nodes.ts';
import {
  formatOf,
  groupsIn,
  zeroPointBytesIn,
  type Format,
  type Precision,
} from '../weights/quantize.ts';
import { runsOf, tiledShape, type TiledType } from '../weights/tiles.ts';
import { apply, gelu, scaled, silu, type Graph, type Value } from './graph.ts';
import { tiledLookup, tiledProduct } from './tiled.ts';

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
  const product = multiplyByStack(x, matrices, precision, isBiased ? `${name}/unbiased` : name);
  const biases = isBiased ? expect('bias') : [];
  const scaledBy = matrices.length === 1 ? [...matrices, ...biases] : undefined;
  if (!isBiased) return { ...product, scaledBy };
  const summand = graph.stored(`${name}.bias`, [width], { tensors: biases, piece: 'data' });
  return { ...apply('Add', product, [summand], name), scaledBy };
}

/** A GGUF file gives a stack's tensors different types, and each type needs a product of its own. */
function multiplyByStack(
  x: Value,
  matrices: readonly string[],
  precision: Precision,
  output: string,
): Value {
  const { graph } = x;
  const runs = runsOf(
    matrices.map((tensor) => {
      const shape = graph.tensors.get(tensor)?.shape ?? [];
      const format = formatIn(graph, tensor, shape, precision);
      return { tensor, shape, type: typeof format === 'string' ? format : undefined };
    }),
  );
  const isMixed = runs.length > 1;
  const products = runs.map((run) => {
    const tensors = run.map(({ tensor }) => tensor);
    const own = at(tensors, 0).replace(/\.weight$/, '');
    for (const { tensor, shape } of run)
      graph.tensors.set(tensor, { shape, precision, stack: tensors });
    const shape = [sum(run.map((one) => at(one.shape, 0))), x.width];
    const matrix = storedMatrix(graph, own, tensors, shape, precision);
    return multiplyBy(x, matrix, isMixed ? `${own}/run` : output);
  });
  const [first = x, ...others] = products;
  if (!isMixed) return first;
  const names = others.map((other) => other.name);
  const width = sum(products.map((product) => product.width));
  return { ...apply('Concat', first, names, output, { axis: -1n }), width };
}

/** The MLP `down(silu(gate(x)) * up(x))`, also called SwiGLU; or the same with a GELU. */
export function gatedMlp(
  x: Value,
  names: { readonly gate: string; readonly up: string; readonly down: string },
  width: number,
  { bias, activation }: Pick<LinearOptions, 'bias'> & { activation?: 'silu' | 'gelu' } = {},
): Value {
  // Gate and up stay two multiplications: stacked into one, they were slower.
  const gate = linear(x, names.gate, width, { bias });
  const up = linear(x, names.up, width, { bias });
  const activated = activation === 'gelu' ? gelu(gate) : silu(gate);
  const gated = apply('Mul', activated, [up.name], x.graph.scoped('mlp.gated'));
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
  const { tensor, rows } = tableOf(graph, tables, 0);
  return rowsOfTokens(graph, 'embedding', tensor, [rows, tables.width]);
}

type Sizes = readonly [rows: number, width: number];

/** Each token's row of a further table, `NAME.weight`. Only the embedding's block has the tokens. */
export function lookUp(graph: Graph, name: string, [usualRows, width]: Sizes): Value {
  const tensor = `${name}.weight`;
  const shape = [graph.found?.get(tensor)?.shape[0] ?? usualRows, width] as const;
  graph.tensors.set(tensor, { shape, precision: 'table' });
  return rowsOfTokens(graph, name, tensor, shape);
}

function rowsOfTokens(graph: Graph, name: string, tensor: string, [rows, width]: Sizes): Value {
  const format = formatIn(graph, tensor, [rows, width], 'table');
  const store = storeFor(graph, name, [tensor]);
  if (typeof format === 'string') {
    const lookup = tiledLookup(format, rows, width);
    const tiles = store('weight', tiledShape(format, rows, width), 'uint8');
    graph.node(graph.define(lookup), [tiles, 'input_ids'], [name], lookup.attributes);
  } else if (format) {
    // A tied head reads the same bytes through an initializer of its own: a Reshape would copy them.
    const levels = store('weight', [rows, (width * format.bits) / 8], 'uint8');
    const scales = store('scales', [rows, groupsIn(width, format)]);
    graph.node('com.microsoft:GatherBlockQuantized', [levels, 'input_ids', scales], [name], {
      bits: BigInt(format.bits),
      block_size: BigInt(format.groupSize),
      gather_axis: 0n,
      quantize_axis: 1n,
    });
  } else {
    graph.node('Gather', [store('weight', [rows, width]), 'input_ids'], [name]);
  }
  return { graph, name, width };
}

/** With a `cap`, each logit becomes `cap * tanh(logit / cap)`. */
export function head(
  x: Value,
  tables: Tables,
  { cap, factor = 1 }: { cap?: number | null; factor?: number } = {},
): Value {
  const { tensor, rows } = tableOf(x.graph, tables, 1);
  const matrix = storedMatrix(x.graph, 'logits', [tensor], [rows, x.width], 'table');
  if (factor !== 1) return scaled(multiplyBy(x, matrix, 'unscaled_logits'), factor, 'logits');
  if (!cap) return multiplyBy(x, matrix, 'logits');
  const shares = apply('Tanh', scaled(multiplyBy(x, matrix, 'uncapped_logits'), 1 / cap));
  return scaled(shares, cap, 'logits');
}

/** The checkpoint's tensor that serves as one of the two tables. */
function tableOf(graph: Graph, tables: Tables, index: 0 | 1): { tensor: string; rows: number } {
  const { names, isTied, width, vocabularySize } = tables;
  // Of two tied tables a file keeps either. If it has both, each is used, as in transformers 5.
  const stored = names.filter((table) => graph.found?.has(table) ?? table === names[0]);
  const tensor = isTied && stored.length === 1 ? at(stored, 0) : names[index];
  const rows = graph.found?.get(tensor)?.shape[0] ?? vocabularySize;
  graph.tensors.set(names[index], { shape: [rows, width], precision: 'table' });
  return { tensor, rows };
}

/** The type that a tensor has kept from its source, or else what quantising makes of it. */
function formatIn(
  graph: Graph,
  tensor: string,
  shape: readonly number[],
  precision: Precision,
): TiledType | Format | undefined {
  return graph.found?.get(tensor)?.type ?? formatOf({ shape, precision }, graph.quantization);
}

/** Which piece of a stored weight each of a matrix's initializers holds. */
const PIECES = { weight: 'data', scales: 'scales', zero_points: 'zeroPoints' } as const;

/** Adds one of a matrix's initializers, and returns that one's name. */
type Store = (suffix: keyof typeof PIECES, shape: number[], dtype?: 'uint8') => string;

function storeFor(graph: Graph, name: string, tensors: readonly string[]): Store {
  return (suffix, shape, dtype) =>
    graph.stored(`${name}.${suffix}`, shape, { tensors, piece: PIECES[suffix] }, dtype);
}

/** A node with this operator and these attributes multiplies its first input by the further ones. */
export interface StoredMatrix {
  readonly rows: number;
  readonly operator: string;
  readonly pieces: string[];
  readonly attributes: Attributes | undefined;
}

/**
 * Adds the initializers of a matrix that is made of the rows of one or more of the checkpoint's tensors.
 * If `shape` is that of several matrices, each piece has their axis first, and a product takes one of them.
 */
export function storedMatrix(
  graph: Graph,
  name: string,
  tensors: readonly string[],
  shape: readonly number[],
  precision: Precision,
): StoredMatrix {
  const [rows = 0, columns = 0] = shape.slice(-2);
  const store = storeFor(graph, name, tensors);
  const format = formatIn(graph, at(tensors, 0), shape, precision);
  if (typeof format === 'string') {
    const product = tiledProduct(format, rows, columns);
    const tiles = [...shape.slice(0, -2), ...tiledShape(format, rows, columns)];
    const pieces = [store('weight', tiles, 'uint8')];
    return { rows, operator: graph.define(product), pieces, attributes: product.attributes };
  }
  if (!format) {
    // With transB, import transposes nothing, and a tied head shares the embedding's file.
    const pieces = [store('weight', [...shape])];
    return { rows, operator: 'com.microsoft:FusedMatMul', pieces, attributes: { transB: 1n } };
  }
  const { bits, groupSize } = format;
  const groups = groupsIn(columns, format);
  const withRows = (...row: number[]): number[] => [...shape.slice(0, -1), ...row];
  const pieces = [
    store('weight', withRows(groups, (groupSize * bits) / 8), 'uint8'),
    store('scales', withRows(groups)),
  ];
  if (bits === 4)
    pieces.push(store('zero_points', withRows(zeroPointBytesIn(columns, format)), 'uint8'));
  const attributes = {
    K: BigInt(columns),
    N: BigInt(rows),
    bits: BigInt(bits),
    block_size: BigInt(groupSize),
    // Activations in int8: the only level with fast CPU kernels.
    accuracy_level: 4n,
  };
  return { rows, operator: 'com.microsoft:MatMulNBits', pieces, attributes };
}

function multiplyBy(x: Value, matrix: StoredMatrix, output: string): Value {
  const { operator, pieces, attributes, rows } = matrix;
  return { ...apply(operator, x, pieces, output, attributes), width: rows };
}

// The layers that vision towers share. A tower's patches come token by token, so the patches that make
// one token are neighbours, and no layer needs to know a picture's shape.
import { DTYPES, type Dtype } from '../../../shared/tensor.ts';
import { TOWER_PORTS, type Patching } from '../pictures.ts';
import type { Attributes } from '../nodes.ts';
import { apply, multiply, reshape, split, type Graph, type Value } from './graph.ts';
import type { Ports } from './stateless.ts';

export interface Patches {
  /** `[1, patches, 3 * side * side]` */
  readonly pixels: Value;
  /** Each patch's place, counted in patches: `[1, patches]`, of integers. */
  readonly rows: Value;
  readonly columns: Value;
  /** How many patches make a token. */
  readonly perToken: number;
}

/** Describes a tower, and returns its ports. */
export function towerPorts(
  graph: Graph,
  { patch, merge, fit }: Patching,
  describe: (patches: Patches) => Value,
): Ports {
  const [perToken, width] = [merge ** 2, 3 * patch ** 2];
  const input = (name: string, ...sizes: number[]): Value =>
    reshaped({ graph, name, width: 1 }, [1, -1, ...sizes], `${name}/flat`);
  const embeddings = describe({
    pixels: input(TOWER_PORTS.patches, width),
    rows: input(TOWER_PORTS.rows),
    columns: input(TOWER_PORTS.columns),
    perToken,
  });
  const tokens = [1, fit.kind === 'square' ? fit.side ** 2 : 'tokens'];
  return {
    inputs: {
      [TOWER_PORTS.patches]: ['float32', [...tokens, perToken, width]],
      [TOWER_PORTS.rows]: ['int64', [...tokens, perToken]],
      [TOWER_PORTS.columns]: ['int64', [...tokens, perToken]],
    },
    outputs: { [TOWER_PORTS.embeddings]: [embeddings, [...tokens, embeddings.width]] },
  };
}

/** Unlike `reshape`, it takes all the sizes. */
export function reshaped(x: Value, shape: number[], name: string): Value {
  const sizes = x.graph.constant(`${name}/shape`, 'int64', shape);
  return { ...apply('Reshape', x, [sizes], name), width: Math.max(shape.at(-1) ?? 1, 1) };
}

/** Applies an operator to `x` and to other values or numbers. The result gets a name that is new. */
export function compute(
  operator: string,
  x: Value,
  others: readonly (Value | string)[] = [],
  attributes?: Attributes,
): Value {
  const { graph } = x;
  const name = graph.scoped(
    `${operator.toLowerCase()}_${graph.blocks.length}_${graph.block.nodes.length}`,
  );
  const names = others.map((other) => (typeof other === 'string' ? other : other.name));
  return apply(operator, x, names, name, attributes);
}

/** A constant without axes, or with one. */
export function numbers(graph: Graph, dtype: Dtype, values: number | number[]): string {
  const name = `constant_${graph.initializers.length}`;
  return graph.constant(name, dtype, [values].flat(), Array.isArray(values) ? [values.length] : []);
}

export const cast = (x: Value, dtype: Dtype): Value =>
  compute('Cast', x, [], { to: BigInt(DTYPES[dtype].onnx) });

/** `x * factor + summand`, of integers. */
export function indexOf(x: Value, factor: number, summand: Value | number): Value {
  const { graph } = x;
  const other = typeof summand === 'number' ? numbers(graph, 'int64', summand) : summand;
  return compute('Add', compute('Mul', x, [numbers(graph, 'int64', factor)]), [other]);
}

/** Reads the table `position_embd.weight`, and returns a function that looks rows of it up. */
export function positionTable(graph: Graph, rows: number, width: number): (index: Value) => Value {
  const name = graph.parameter('position_embd.weight', { shape: [rows, width] });
  return (index) => compute('Gather', { graph, name, width }, [index]);
}

/** The mean of each token's patches. */
export function pooled(x: Value, { perToken }: Patches): Value {
  const grouped = reshaped(x, [1, -1, perToken, x.width], `${x.name}/by_token`);
  return compute('ReduceMean', grouped, [numbers(x.graph, 'int64', [2])], { keepdims: 0n });
}

/**
 * Rotary positions on two axes. A head consists of four quarters, each of which turns by the `rows` or
 * the `columns`. Its values turn against those of the other half, or with `pairsQuarters`, of the next quarter.
 */
export function axialRotary(
  patches: Patches,
  { size, theta, pairsQuarters }: { size: number; theta: number; pairsQuarters: boolean },
  quarters: readonly ('rows' | 'columns')[],
): (projected: Value) => Value {
  const { graph } = patches.pixels;
  const frequencies = Array.from({ length: size / 4 }, (_, pair) => theta ** ((-4 * pair) / size));
  const anglesBy = (axis: 'rows' | 'columns'): Value => {
    const factors = quarters.flatMap((own, quarter) => {
      // The first of a pair takes the sine with a minus, as it does for a negative angle.
      const sign = (pairsQuarters ? quarter % 2 === 0 : quarter < 2) ? -1 : 1;
      return frequencies.map((frequency) => (own === axis ? sign * frequency : 0));
    });
    const places = reshaped(cast(patches[axis], 'float32'), [1, -1, 1, 1], `${axis}/places`);
    return compute('Mul', places, [numbers(graph, 'float32', factors)]);
  };
  const angles = compute('Add', anglesBy('rows'), [anglesBy('columns')]);
  const [cosines, sines] = [compute('Cos', angles), compute('Sin', angles)];
  const widths = new Array<number>(pairsQuarters ? 4 : 2).fill(size / (pairsQuarters ? 4 : 2));
  return (projected) => {
    const { name, width } = projected;
    const heads = reshape(projected, [width / size, size], `${name}/turning`);
    const parts = split(heads, widths);
    const [first = heads, ...others] = parts.map((part, index) => parts[index ^ 1] ?? part);
    const partners = compute('Concat', first, others, { axis: -1n });
    const turned = compute('Add', multiply(heads, cosines), [multiply(partners, sines)]);
    return reshape(turned, [width], `${name}/turned`);
  };
}

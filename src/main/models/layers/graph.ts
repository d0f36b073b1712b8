// The graph that a family describes. Describing it needs no weights, so the same description tells
// which tensors a checkpoint must have, how large the model will be, and what its ONNX decoder is.
import type { Quantization } from '../../../shared/bridge.ts';
import type { StateTensor } from '../../../shared/decoder/state.ts';
import { at } from '../../../shared/lists.ts';
import { tensorOf } from '../../../shared/tensor-values.ts';
import type { Dtype, Tensor } from '../../../shared/tensor.ts';
import type { Attributes } from '../nodes.ts';
import type { BalanceRoles } from '../weights/balance.ts';
import type { Piece, TensorSpec } from '../weights/convert.ts';
import type { TiledType } from '../weights/tiles.ts';
import { FUNCTION_DOMAIN, nameOf, type LocalFunction } from './functions.ts';

/** A tensor that the graph computes, of the shape `[batch, tokens, width]`. */
export interface Value {
  readonly graph: Graph;
  readonly name: string;
  readonly width: number;
  /** The checkpoint's tensors whose row `i` scales element `i` of this value, and nothing else. */
  readonly scaledBy?: readonly string[];
}

/** It becomes a `NodeProto` only when needed, since making those takes most of a description's time. */
export type Node = [operator: string, inputs: string[], outputs: string[], attributes?: Attributes];

/** An initializer whose bytes lie in a file: one piece of some tensors, stacked, or a computed table. */
export interface Stored {
  readonly name: string;
  readonly dtype: Dtype;
  readonly shape: readonly number[];
  readonly source: { tensors: readonly string[]; piece: Piece } | (() => Iterable<Uint8Array>);
}

/** The embedding, one layer, or the head. */
export interface GraphBlock {
  readonly nodes: Node[];
  readonly state: StateTensor[];
  /** The matrices that multiply each value. */
  readonly projections: { input: Value; matrices: readonly string[] }[];
  /** What it hands to the next block. */
  output?: Value;
}

export interface Found {
  readonly shape: readonly number[];
  /** Of a matrix that is stored in tiles, with its source's values. The graph then doesn't round it. */
  readonly type?: TiledType;
}

const newBlock = (): GraphBlock => ({ nodes: [], state: [], projections: [] });

export class Graph {
  readonly blocks = [newBlock()];
  readonly initializers: (Tensor | Stored)[] = [];
  /** The values that later blocks read, beside the output of the block before them. */
  readonly handedOn = new Set<Value>();
  /** Every tensor that the checkpoint may hold, by its name. */
  readonly tensors = new Map<string, TensorSpec>();
  /** The functions that its nodes call, by their names. */
  readonly functions = new Map<string, LocalFunction>();
  /** The layer that is being described. */
  layer: { readonly index: number; readonly isLast: boolean } | undefined;

  constructor(
    readonly quantization: Quantization,
    /** The family's list of the matrices whose inputs are balanced. */
    private readonly balanced: readonly string[],
    /** The tensors that the checkpoint really holds, once its files have been read. */
    readonly found?: ReadonlyMap<string, Found>,
  ) {}

  get block(): GraphBlock {
    return at(this.blocks, this.blocks.length - 1);
  }

  /** Describes `count` layers, each as a block of its own. What follows them is the head. */
  layers(input: Value, count: number, layer: (input: Value, index: number) => Value): Value {
    let stream = input;
    for (let index = 0; index < count; index++) {
      this.endBlock(stream);
      this.layer = { index, isLast: index === count - 1 };
      stream = layer(stream, index);
      for (const name of this.balanced) this.balanceInputOf(this.scoped(`${name}.weight`));
    }
    this.layer = undefined;
    this.endBlock(stream);
    return stream;
  }

  /** Inside a layer, names are relative to that layer. */
  scoped(name: string): string {
    return this.layer ? `layers.${this.layer.index}.${name}` : name;
  }

  /** Adds a node, and returns the name of its first output. */
  node(...node: Node): string {
    this.block.nodes.push(node);
    return at(node[2], 0);
  }

  /** Gives the model a function, and returns the operator that calls it, here or in another function. */
  define(local: LocalFunction): string {
    this.functions.set(nameOf(local), local);
    return `${FUNCTION_DOMAIN}:${nameOf(local)}`;
  }

  /** Adds a node that calls a function. */
  call({
    inputs,
    output,
    ...local
  }: Omit<LocalFunction, 'inputCount'> & { inputs: string[]; output: string }): string {
    const operator = this.define({ ...local, inputCount: inputs.length });
    return this.node(operator, inputs, [output], local.attributes);
  }

  /** Says that a later block reads these, so that their widths are declared where they cross a cut. */
  handOn(...values: Value[]): void {
    for (const value of values) this.handedOn.add(value);
  }

  constant(name: string, dtype: Dtype, values: number[], shape = [values.length]): string {
    this.initializers.push(tensorOf(name, dtype, shape, values));
    return name;
  }

  stored(
    name: string,
    shape: readonly number[],
    source: Stored['source'],
    dtype: Dtype = 'float32',
  ): string {
    this.initializers.push({ name, dtype, shape, source });
    return name;
  }

  /** A tensor of the checkpoint that stays float32. */
  parameter(name: string, spec: TensorSpec): string {
    const tensor = this.scoped(name);
    this.tensors.set(tensor, spec);
    return this.stored(tensor, spec.shape, { tensors: [tensor], piece: 'data' });
  }

  /** Declares recurrent state of this layer, and returns the ports that read and write it. */
  recurrentState(name: string, shape: number[]): { past: string; present: string } {
    const suffix = `${name}.${this.layer?.index ?? 0}`;
    const ports = { past: `past_${suffix}`, present: `present_${suffix}` };
    this.block.state.push({ kind: 'recurrent', ...ports, dtype: 'float32', shape });
    return ports;
  }

  private endBlock(output: Value): void {
    this.block.output = output;
    this.blocks.push(newBlock());
  }

  /**
   * Balancing shrinks a value, and stretches every matrix that reads it to match (weights/balance.ts).
   * That changes the result if anything else reads the value, so a family must not ask for it there.
   */
  private balanceInputOf(measured: string): void {
    const { nodes, projections } = this.block;
    const input = projections.find(({ matrices }) => matrices.includes(measured))?.input;
    if (!input) return;
    const readers = projections.filter((projection) => projection.input === input);
    const readCount = nodes.filter(([, inputs]) => inputs.includes(input.name)).length;
    // A stack whose matrices have different types is read once for each type.
    const stacks = readers.flatMap(({ matrices }) =>
      matrices.map((name) => this.tensors.get(name)?.stack?.[0] ?? name),
    );
    if (!input.scaledBy || readCount > new Set(stacks).size)
      throw new Error(`The input of "${measured}" can't be balanced.`);
    const assign = (name: string, role: BalanceRoles): unknown =>
      Object.assign(this.tensors.get(name) ?? {}, role);
    const stretched = readers.flatMap(({ matrices }) => matrices);
    for (const name of stretched)
      assign(name, { columnsBy: measured, readsAlone: stretched.length === 1 });
    for (const name of input.scaledBy) assign(name, { rowsBy: measured });
  }
}

/** Applies an operator to `x` and to any further inputs. The result is as wide as `x`. */
export function apply(
  operator: string,
  x: Value,
  others: string[] = [],
  name = `${x.name}/${operator.toLowerCase()}`,
  attributes?: Attributes,
): Value {
  x.graph.node(operator, [x.name, ...others], [name], attributes);
  return { graph: x.graph, name, width: x.width };
}

export const add = (a: Value, b: Value, name: string): Value =>
  apply('Add', a, [b.name], a.graph.scoped(name));
export const multiply = (a: Value, b: Value): Value => apply('Mul', a, [b.name]);
export const sigmoid = (x: Value): Value => apply('Sigmoid', x);
export const silu = (x: Value): Value => apply('Mul', x, [sigmoid(x).name], `${x.name}/silu`);
/** The form with tanh. */
export const gelu = (x: Value): Value => apply('com.microsoft:FastGelu', x, [], `${x.name}/gelu`);

export function scaled(x: Value, factor: number, name = `${x.name}/scaled`): Value {
  return apply('Mul', x, [x.graph.constant(`${name}/factor`, 'float32', [factor], [])], name);
}

/** Gives each token's values another shape. The result's width is the last of `sizes`. */
export function reshape(x: Value, sizes: number[], name: string): Value {
  const shape = x.graph.constant(`${name}/shape`, 'int64', [0, 0, ...sizes]);
  return { ...apply('Reshape', x, [shape], name), width: at(sizes, sizes.length - 1) };
}

/** Cuts the last axis into parts of these widths. */
export function split<const Widths extends number[]>(
  { graph, name }: Value,
  widths: Widths,
): { [Index in keyof Widths]: Value } {
  const parts = widths.map((width, index) => ({ graph, name: `${name}/part_${index}`, width }));
  const outputs = parts.map((part) => part.name);
  graph.node('Split', [name, graph.constant(`${name}/widths`, 'int64', widths)], outputs, {
    axis: -1n,
  });
  return parts as { [Index in keyof Widths]: Value };
}

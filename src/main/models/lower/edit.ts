import type { GraphProto, ModelProto, NodeProto, TensorProto } from 'onnx-buf';
import { at, uniqueBy } from '../../../shared/lists.ts';
import { externalDataOf } from '../../../shared/onnx/walk.ts';
import { floatFromHalf, numbersOf, tensorOf } from '../../../shared/tensor-values.ts';
import { dtypeOfOnnx, type Dtype } from '../../../shared/tensor.ts';
import { Flow, writesOf } from '../cut/flow.ts';
import { attributeNamed, inlineTensor, makeNode, type Attributes } from '../nodes.ts';
import { graphOf } from '../ports.ts';

/** The end of a slice that takes all the rest. */
export const TO_THE_END = 2 ** 31 - 1;

/**
 * Collects the nodes of a graph that is being rewritten. Each method returns a tensor's name, and a
 * name that is asked for twice is computed once. It uses operators as they are from opset 11 on.
 */
export class Edit {
  readonly nodes: NodeProto[] = [];
  readonly constants = new Map<string, TensorProto>();
  private readonly made = new Set<string>();

  /** Adds a node as it is. A node that reads weights should keep its name, by which the report of placement finds them. */
  keep(node: NodeProto): string {
    this.nodes.push(node);
    return at(node.output, 0);
  }

  node(operator: string, inputs: string[], output: string, attributes?: Attributes): string {
    // A node of the original may be named after the output that this one takes over.
    const name = `stagecoach/${output}`;
    if (!this.made.has(output))
      this.keep({ ...makeNode(operator, inputs, [output], attributes), name });
    this.made.add(output);
    return output;
  }

  constant(dtype: Dtype, values: number | readonly number[]): string {
    const name = `stagecoach/${dtype}/${JSON.stringify(values)}`;
    if (!this.constants.has(name)) {
      const shape = typeof values === 'number' ? [] : [values.length];
      this.constants.set(name, inlineTensor(tensorOf(name, dtype, shape, [values].flat())));
    }
    return name;
  }

  /** A float32 square matrix with a 1 wherever `isSet` holds. */
  mask(label: string, size: number, isSet: (row: number, column: number) => boolean): string {
    const name = `stagecoach/${label}/${size}`;
    if (!this.constants.has(name)) {
      const values = Array.from({ length: size * size }, (_, index) =>
        Number(isSet(Math.floor(index / size), index % size)),
      );
      this.constants.set(name, inlineTensor(tensorOf(name, 'float32', [size, size], values)));
    }
    return name;
  }

  /** The numbers from `start` up to `end`, which the runtime computes as it loads. */
  range(dtype: Dtype, start: number, end: number): string {
    const limits = [start, end, 1].map((value) => this.constant(dtype, value));
    return this.node('Range', limits, `stagecoach/${dtype}/${start}..${end}`);
  }

  reshape(input: string, output: string, shape: readonly number[]): string {
    return this.node('Reshape', [input, this.constant('int64', shape)], output);
  }

  transpose(input: string, output: string, order: readonly number[]): string {
    return this.node('Transpose', [input], output, { perm: order.map(BigInt) });
  }

  slice(input: string, output: string, axis: number, [start, end, step = 1]: Span): string {
    const limits = [start, end, axis, step].map((value) => this.constant('int64', [value]));
    return this.node('Slice', [input, ...limits], output);
  }
}

export type Span = readonly [start: number, end: number, step?: number];

/**
 * Offers each node of the main graph to `replace`, which adds what takes its place and says so.
 * Returns the same model if nothing was replaced.
 */
export function replaceNodes(
  model: ModelProto,
  replace: (node: NodeProto, edit: Edit) => boolean,
): ModelProto {
  const graph = graphOf(model);
  const edit = new Edit();
  const kept = graph.node.filter((node) => !replace(node, edit) && edit.nodes.push(node));
  return kept.length === graph.node.length ? model : withEdit(model, edit);
}

/** The model with the edit's nodes and perhaps new ports, less what its outputs don't need. */
export function withEdit(
  model: ModelProto,
  edit: Edit,
  changes: Partial<GraphProto> = {},
): ModelProto {
  const graph = { ...graphOf(model), ...changes };
  const needed = new Set(graph.output.map(({ name }) => name));
  const flow = new Flow({ ...graph, node: edit.nodes });
  const used = new Set(flow.ancestors([...needed]));
  for (const node of used) {
    for (const name of [...flow.readsOf(node), ...writesOf(node)]) needed.add(name);
  }
  for (const { name } of graph.input) needed.add(name);
  const isNeeded = ({ name }: { name: string }): boolean => needed.has(name);
  const stored = uniqueBy([...graph.initializer, ...edit.constants.values()], ({ name }) => name);
  return {
    ...model,
    graph: {
      ...graph,
      node: edit.nodes.filter((node) => used.has(node)),
      initializer: stored.filter(isNeeded),
      valueInfo: graph.valueInfo.filter(isNeeded),
    },
  };
}

/** A graph's initializers and `Constant` nodes, by the names that other nodes read them under. */
export function constantsOf(graph: GraphProto): Map<string, TensorProto> {
  const constants = new Map(graph.initializer.map((tensor) => [tensor.name, tensor]));
  for (const node of graph.node) {
    const tensor = node.opType === 'Constant' && attributeNamed(node, 'value')?.t;
    if (tensor) constants.set(node.output[0] ?? '', tensor);
  }
  return constants;
}

/** A constant's elements, if the graph itself holds them. */
export function numbersIn(tensor: TensorProto | undefined): number[] | undefined {
  const dtype = tensor && dtypeOfOnnx(tensor.dataType);
  if (!tensor || !dtype || externalDataOf(tensor)) return undefined;
  const { name, rawData: data, floatData, doubleData, int32Data, int64Data } = tensor;
  if (data.length > 0) return numbersOf({ name, dtype, shape: [], data });
  if (dtype === 'float16') return int32Data.map(floatFromHalf);
  return [...floatData, ...doubleData, ...int32Data, ...int64Data.map(Number)];
}

/** The value of a constant of one element. */
export function scalarIn(tensor: TensorProto | undefined): number | undefined {
  return tensor?.dims.every((size) => size === 1n) ? numbersIn(tensor)?.[0] : undefined;
}

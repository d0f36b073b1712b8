// What no standard operator says in one node is a call of one of the model's own functions. Its body
// has standard operators, so any runtime can run it, and lower/ can put a kernel in the call's place.
import { create } from '@bufbuild/protobuf';
import {
  AttributeProto_AttributeType as AttributeType,
  FunctionProtoSchema,
  NodeProtoSchema,
  type FunctionProto,
  type ModelProto,
  type NodeProto,
} from 'onnx-buf';
import { subgraphsOf } from '../../../shared/onnx/walk.ts';
import { tensorOf } from '../../../shared/tensor-values.ts';
import type { Dtype } from '../../../shared/tensor.ts';
import { inlineTensor, makeNode, type Attributes } from '../nodes.ts';

/** A function of this domain returns one float32 tensor. */
export const FUNCTION_DOMAIN = 'stagecoach.functions';

/** The operator sets of a described graph. */
export const OPSETS = [
  { domain: '', version: 21n },
  { domain: 'com.microsoft', version: 1n },
];
export const FUNCTION_OPSET = { domain: FUNCTION_DOMAIN, version: 1n };

export interface LocalFunction {
  /** What it does, without an underscore. */
  readonly operator: string;
  /** All else that its body depends on, such as sizes. Two functions of one name must be the same. */
  readonly variant: string;
  readonly inputCount: number;
  /** Its calls have these, for lower/ to read. The body doesn't refer to them. */
  readonly attributes?: Attributes;
  /** Adds the nodes, and returns the name of the result. It runs only when the decoder is built. */
  readonly body: (body: Body, inputs: string[]) => string;
}

/** Collects a function's nodes. Each method returns a tensor's name. */
export class Body {
  readonly nodes: NodeProto[] = [];
  private count = 0;

  /** A name that nothing else in the function has. */
  name(): string {
    return `t${this.count++}`;
  }

  node(operator: string, inputs: string[], attributes?: Attributes): string {
    const output = this.name();
    this.nodes.push(makeNode(operator, inputs, [output], attributes));
    return output;
  }

  /** A number is a scalar, and a list is a vector unless `shape` says otherwise. */
  constant(dtype: Dtype, values: number | readonly number[], shape?: number[]): string {
    const [output, all] = [this.name(), [values].flat()];
    const sizes = shape ?? (typeof values === 'number' ? [] : [all.length]);
    const t = inlineTensor(tensorOf(output, dtype, sizes, all));
    const attribute = [{ name: 'value', type: AttributeType.TENSOR, t }];
    this.nodes.push(create(NodeProtoSchema, { opType: 'Constant', output: [output], attribute }));
    return output;
  }

  /** A size of 0 keeps that axis as it is, and one of -1 takes what is left. */
  reshape(input: string, shape: readonly number[]): string {
    return this.node('Reshape', [input, this.constant('int64', shape)]);
  }

  slice(input: string, axis: number, start: number, end: number): string {
    const limits = [start, end, axis].map((value) => this.constant('int64', [value]));
    return this.node('Slice', [input, ...limits]);
  }
}

export function nameOf({ operator, variant }: LocalFunction): string {
  return `${operator}_${variant}`;
}

export function functionProtoOf(local: LocalFunction): FunctionProto {
  const body = new Body();
  const input = Array.from({ length: local.inputCount }, () => body.name());
  const output = [local.body(body, input)];
  return create(FunctionProtoSchema, {
    name: nameOf(local),
    domain: FUNCTION_DOMAIN,
    input,
    output,
    attribute: Object.keys(local.attributes ?? {}),
    node: body.nodes,
    opsetImport: [...OPSETS, FUNCTION_OPSET],
  });
}

/** The `operator` of the function that a node calls. Undefined for any other node. */
export function calledOperator(node: NodeProto | undefined): string | undefined {
  return node?.domain === FUNCTION_DOMAIN ? node.opType.split('_', 1)[0] : undefined;
}

/** The model, less those functions of our domain that its graph doesn't need. */
export function withCalledFunctions(model: ModelProto): ModelProto {
  const unused = new Map(
    model.functions.filter(({ domain }) => domain === FUNCTION_DOMAIN).map((f) => [f.name, f]),
  );
  if (unused.size === 0) return model;
  const lists = [model.graph?.node ?? []];
  for (const nodes of lists) {
    for (const node of nodes) {
      for (const subgraph of subgraphsOf(node)) lists.push(subgraph.node);
      const called = node.domain === FUNCTION_DOMAIN && unused.get(node.opType);
      if (called && unused.delete(node.opType)) lists.push(called.node);
    }
  }
  return { ...model, functions: model.functions.filter((f) => unused.get(f.name) !== f) };
}

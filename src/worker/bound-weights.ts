// Each session on a GPU would upload a copy of its graph's weights. So the weights are taken out of a
// segment's graphs, uploaded once, and given to every run as inputs.
import { create, fromBinary, toBinary } from '@bufbuild/protobuf';
import { GraphProtoSchema, ModelProtoSchema, ValueInfoProtoSchema } from 'onnx-buf';
import type { GraphProto, ModelProto, NodeProto } from 'onnx-buf';
import { at, uniqueBy } from '../shared/lists.ts';
import { declare } from '../shared/onnx/declare.ts';
import { subgraphsOf } from '../shared/onnx/walk.ts';
import { DTYPES, elementCount } from '../shared/tensor.ts';
import { BOUND_WEIGHT } from './node-weights.ts';
import { Allocator } from './runtime/allocator.ts';
import type { Pointer, Runtime } from './runtime/library.ts';
import { openSession, type SessionSettings } from './runtime/open-session.ts';
import type { Held, Session } from './runtime/session.ts';

/** Smaller constants stay in the graphs. Among them are shapes and axes, which providers want at load. */
const LEAST_ELEMENTS = 1024;

interface Weight {
  readonly name: string;
  readonly elementType: number;
  readonly shape: readonly number[];
}

/** The weights of one stage in a device's memory. A name means the same tensor in all of its graphs. */
export class BoundWeights {
  private readonly pointers = new Map<string, Pointer>();
  private readonly allocators: Allocator[] = [];

  constructor(
    private readonly runtime: Runtime,
    private readonly settings: SessionSettings,
  ) {}

  /** Has `open` load one segment's graphs without their weights, and uploads those that are new. */
  async load(
    graphs: readonly Uint8Array[],
    open: (graphs: Uint8Array[]) => Promise<Session[]>,
  ): Promise<void> {
    const models = graphs.map((graph) => fromBinary(ModelProtoSchema, graph));
    const whole = joined(models);
    const names = [...new Set(models.flatMap((model) => constantsReadBy(graphOf(model))))];
    // The runtime folds this graph as it loads it, and so knows the shapes of casts and slices too.
    const outputs = names.map((name) => create(ValueInfoProtoSchema, { name }));
    const ofWeights = encode(at(models, 0), { ...whole, output: outputs });
    const source = await openSession(this.runtime, ofWeights, this.settings);
    try {
      const weights = weightsOf(source, whole);
      const sessions = await open(models.map((model) => takingWeights(model, weights)));
      const writes = weights.flatMap((weight) => this.allocate(weight, sessions) ?? []);
      if (writes.length > 0) await source.run([], undefined, { writes, wanted: [] });
    } finally {
      // DirectML finishes the uploads here.
      source.release();
    }
  }

  /** What each run of a session must be given. */
  inputsOf({ inputs }: Session): Held[] {
    return inputs.flatMap(({ name }) => {
      const pointer = this.pointers.get(name);
      return pointer === undefined ? [] : { name, pointer };
    });
  }

  /** It must come before the sessions' release. */
  release(): void {
    for (const allocator of this.allocators) allocator.release();
  }

  /** Undefined if the weight is there already. It lies where its node runs, which may be the CPU. */
  private allocate(
    { name, elementType, shape }: Weight,
    sessions: readonly Session[],
  ): Held | undefined {
    const reader = sessions.find(({ inputs }) => inputs.some((input) => input.name === name));
    if (!reader || this.pointers.has(name)) return undefined;
    const allocator = new Allocator(reader, name, 'device');
    this.allocators.push(allocator);
    const pointer = allocator.allocate(elementType, shape);
    this.pointers.set(name, pointer);
    return { name, pointer };
  }
}

const graphOf = ({ graph }: ModelProto): GraphProto => graph ?? create(GraphProtoSchema);

function joined(models: readonly ModelProto[]): GraphProto {
  const graphs = models.map(graphOf);
  return {
    ...create(GraphProtoSchema, { name: 'weights' }),
    node: uniqueBy(
      graphs.flatMap(({ node }) => node),
      ({ output }) => output.join(),
    ),
    initializer: uniqueBy(
      graphs.flatMap(({ initializer }) => initializer),
      ({ name }) => name,
    ),
  };
}

/** The tensors that follow from initializers alone, and that a run's nodes read. */
function constantsReadBy({ initializer, node: nodes }: GraphProto): string[] {
  const constants = new Set(initializer.map(({ name }) => name));
  const read: string[] = [];
  for (const node of nodes) {
    const inputs = node.input.filter((name) => name !== '');
    // Quantised weights must stay as small as they are.
    const isFolded = node.opType !== 'DequantizeLinear' && subgraphsOf(node).length === 0;
    if (isFolded && inputs.every((name) => constants.has(name)))
      for (const name of node.output) constants.add(name);
    else read.push(...inputs.filter((name) => constants.has(name)));
  }
  return read;
}

/** The large ones among a session's outputs. An initializer may have a type that ports lack, such as int4. */
function weightsOf({ outputs }: Session, { initializer }: GraphProto): Weight[] {
  const stored = new Map(initializer.map(({ name, dataType }) => [name, dataType]));
  return outputs.flatMap(({ name, type, shape }) => {
    const elementType =
      stored.get(name) ??
      Object.values(DTYPES).find(({ onnxName }) => type === `tensor(${onnxName})`)?.onnx;
    const isKnown = elementType !== undefined && shape.every((size) => typeof size === 'number');
    return isKnown && elementCount(shape) >= LEAST_ELEMENTS ? { name, elementType, shape } : [];
  });
}

function takingWeights(model: ModelProto, weights: readonly Weight[]): Uint8Array {
  const graph = graphOf(model);
  const read = new Set(constantsReadBy(graph));
  const inputs = weights
    .filter(({ name }) => read.has(name))
    .map(({ name, elementType, shape }) => ({
      ...declare(name, elementType, shape),
      docString: BOUND_WEIGHT,
    }));
  return encode(model, { ...graph, input: [...graph.input, ...inputs] });
}

/** Leaves out what the outputs don't need, given the inputs. */
function encode(model: ModelProto, graph: GraphProto): Uint8Array {
  const given = new Set(graph.input.map(({ name }) => name));
  const needed = new Set(graph.output.map(({ name }) => name));
  const isWanted = (name: string): boolean => needed.has(name) && !given.has(name);
  const node: NodeProto[] = [];
  for (const next of graph.node.toReversed()) {
    if (!next.output.some(isWanted)) continue;
    // A node with several outputs may still be needed for one that is not an input.
    node.push({ ...next, output: next.output.map((one) => (given.has(one) ? `${one}/own` : one)) });
    for (const name of readsOf(next)) needed.add(name);
  }
  const initializer = graph.initializer.filter(({ name }) => isWanted(name));
  const pruned = { ...graph, node: node.reverse(), initializer };
  return toBinary(ModelProtoSchema, { ...model, graph: pruned });
}

function readsOf(node: NodeProto): string[] {
  const inner = subgraphsOf(node).flatMap((graph) => graph.node.flatMap(readsOf));
  return [...node.input.filter((name) => name !== ''), ...inner];
}

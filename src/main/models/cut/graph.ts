import type { GraphProto, ModelProto, NodeProto, TensorProto } from 'onnx-buf';
import { at, sum } from '../../../shared/lists.ts';
import { externalDataOf, subgraphsOf } from '../../../shared/onnx/walk.ts';
import { DTYPES, dtypeOfOnnx } from '../../../shared/tensor.ts';
import { graphOf } from '../ports.ts';
import { elementTypes } from './element-types.ts';
import { extractBlocks, Uncuttable } from './extract.ts';
import { Flow, writesOf } from './flow.ts';
import { tensorSizes } from './tensor-sizes.ts';

/** Enough places to balance any number of stages that a network will use. */
const MAX_BLOCKS = 64;
/** A graph's cost is the bytes of its weights. All its nodes together add this share to that. */
const NODE_SHARE = 0.05;

export interface Piece {
  readonly model: ModelProto;
  /** How much crosses the cut before it, relative to the graph's other cuts. */
  readonly width: number;
}

interface Gap {
  /** The cut is just before the node at this index. */
  readonly index: number;
  readonly width: number;
  /** How much of the graph's cost lies before it, from 0 to 1. */
  readonly share: number;
}

/** Cuts any graph into blocks, at the narrowest place within each 64th of its weights. */
export function cutGraph(model: ModelProto): Piece[] {
  const graph = graphOf(model);
  const flow = new Flow(graph);
  const outputs = graph.output.map(({ name }) => name);
  const unmade = outputs.find((name) => !flow.producerOf(name));
  if (unmade !== undefined) throw new Uncuttable(`no node makes its output "${unmade}"`);

  // What doesn't vary follows from constants alone, so each block computes its own copy.
  const stored = new Set(graph.initializer.map(({ name }) => name));
  const inputs = graph.input
    .map(({ name }) => name)
    .filter((name) => model.irVersion >= 4n || !stored.has(name));
  const varying = flow.descendants([
    ...inputs,
    ...outputs,
    ...graph.node.filter(mayBeRandom).flatMap(writesOf),
  ]);
  const spine = flow
    .ancestors(outputs)
    .filter((node) => writesOf(node).some((name) => varying.has(name)));

  const cuts = narrowestOfEachShare(gapsOf(graph, flow, spine));
  if (cuts.length === 0)
    throw new Uncuttable('it has no place where only plain tensors would cross');
  const groups = [0, ...cuts.map(({ index }) => index)].map((start, block) =>
    spine.slice(start, cuts[block]?.index),
  );
  return extractBlocks(model, groups).map((block, index) => ({
    model: block,
    width: cuts[index - 1]?.width ?? 0,
  }));
}

/** Two copies of such a node could give two results. */
function mayBeRandom(node: NodeProto): boolean {
  const isStandard = ['', 'ai.onnx', 'com.microsoft'].includes(node.domain);
  return (
    !isStandard ||
    /Random|Bernoulli|Multinomial|Dropout/.test(node.opType) ||
    subgraphsOf(node).length > 0
  );
}

function gapsOf(graph: GraphProto, flow: Flow, spine: readonly NodeProto[]): Gap[] {
  const types = elementTypes(graph);
  const sizes = tensorSizes(graph);
  const lastReader = flow.lastReaders(spine);
  const costs = costsOf(graph, flow, spine);
  const total = sum(costs);
  // A tensor that the stage protocol can't carry rules a cut out.
  const crossing = { bytes: 0, uncarried: 0 };
  const count = (name: string, sign: 1 | -1): void => {
    const dtype = dtypeOfOnnx(types.get(name) ?? 0);
    if (dtype) crossing.bytes += sign * (sizes.get(name) ?? 1) * DTYPES[dtype].bytes;
    else crossing.uncarried += sign;
  };
  const live = new Set<string>();
  let before = 0;
  return spine.flatMap((node, index) => {
    const gap =
      index > 0 && crossing.uncarried === 0
        ? { index, width: Math.max(crossing.bytes, 0), share: before / total }
        : [];
    before += at(costs, index);
    for (const name of flow.readsOf(node)) {
      if (lastReader.get(name) === node && live.delete(name)) count(name, -1);
    }
    for (const name of writesOf(node).filter((written) => lastReader.has(written))) {
      live.add(name);
      count(name, 1);
    }
    return gap;
  });
}

/** The bytes of the weights that each node is the first to need, and a little for the node itself. */
function costsOf(graph: GraphProto, flow: Flow, spine: readonly NodeProto[]): number[] {
  const bytesOf = (tensor: TensorProto | undefined): number =>
    (tensor && externalDataOf(tensor)?.length) ?? 0;
  const uncounted = new Map(graph.initializer.map((tensor) => [tensor.name, bytesOf(tensor)]));
  const onSpine = new Set(spine);
  let pending = 0;
  const weights = flow.ancestors(spine.flatMap(writesOf)).flatMap((node) => {
    const nested = subgraphsOf(node).flatMap(({ initializer }) => initializer);
    pending += sum([...nested, ...node.attribute.map(({ t }) => t)].map(bytesOf));
    for (const name of flow.readsOf(node)) {
      pending += uncounted.get(name) ?? 0;
      uncounted.delete(name);
    }
    if (!onSpine.has(node)) return [];
    const bytes = pending;
    pending = 0;
    return bytes;
  });
  const nodeCost = Math.max((sum(weights) * NODE_SHARE) / spine.length, 1);
  return weights.map((bytes) => bytes + nodeCost);
}

function narrowestOfEachShare(gaps: readonly Gap[]): readonly Gap[] {
  if (gaps.length < MAX_BLOCKS) return gaps;
  const best = new Map<number, Gap>();
  for (const gap of gaps) {
    const share = Math.floor(gap.share * (MAX_BLOCKS - 1));
    // Of equally narrow gaps, the last keeps an activation function with the operator that it is fused into.
    if (gap.width <= (best.get(share)?.width ?? Infinity)) best.set(share, gap);
  }
  return [...best.values()];
}

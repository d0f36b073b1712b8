import type { GraphProto, NodeProto } from 'onnx-buf';
import { at, greatest, least } from '../../../shared/lists.ts';
import { SKIP_NORMS, splitSkipNorm } from '../nodes.ts';
import type { DecoderPorts } from './decoder-ports.ts';
import { Uncuttable } from './extract.ts';
import { Flow, writesOf } from './flow.ts';

const readsOnlyShape = ({ opType }: NodeProto): boolean => opType === 'Shape' || opType === 'Size';

/** The tensors that depend on which tokens a step has, and not only on how many. */
export function tokenValues(
  flow: Flow,
  { tokenInput }: Pick<DecoderPorts, 'tokenInput'>,
): Set<string> {
  return flow.descendants([tokenInput.name], (node) => !readsOnlyShape(node));
}

/**
 * What a decoder computes from its tokens for later layers, without the first layer's state needing it:
 * the rows of a second table, and all that follows from them before any state does. These belong to the
 * embedding's block, since no other block gets the tokens.
 */
export function laterInputsOf(flow: Flow, { tokenInput, layers }: DecoderPorts): Set<string> {
  const ofFirstLayer = new Set(flow.ancestors(at(layers, 0).map(({ present }) => present)));
  const lookups = flow
    .readersOf(tokenInput.name)
    .filter((node) => !readsOnlyShape(node) && !ofFirstLayer.has(node));
  if (lookups.length === 0) return new Set();
  const ofState = flow.descendants(layers.flat().map(({ past }) => past));
  return flow.descendants(
    lookups.flatMap(writesOf),
    (node) => !readsOnlyShape(node) && !flow.readsOf(node).some((name) => ofState.has(name)),
  );
}

/** A place to cut: just before the spine's node at `index`. */
interface Gap {
  readonly index: number;
  /** How many tensors would cross. */
  readonly width: number;
  /** Whether what crosses is the residual stream. */
  readonly isResidual: boolean;
  /** Whether the next node, a fused sum and norm, must be split in two for a cut here. */
  readonly needsSplit: boolean;
}

/**
 * Groups a decoder's nodes into embedding, layers and head, by data flow alone.
 *
 * The spine is the nodes that depend on which tokens a step has. Masks, positions and constants don't,
 * so they are in no group, and each block computes its own. A node that reads only the shape of an
 * activation or of a state stays in that tensor's block, and its small result crosses the later cuts.
 */
export function groupByLayer(
  graph: GraphProto,
  ports: DecoderPorts,
): { graph: GraphProto; groups: NodeProto[][] } {
  const flow = new Flow(graph);
  const tokens = ports.tokenInput.name;
  const values = tokenValues(flow, ports);
  const pastsOf = ports.layers.map((state) =>
    flow.descendants(
      state.map(({ past }) => past),
      (node) => !readsOnlyShape(node) && !writesOf(node).some((name) => values.has(name)),
    ),
  );
  const pasts = new Set(pastsOf.flatMap((names) => [...names]));
  const laterInputs = [...laterInputsOf(flow, ports)];
  const spine = spineOf(
    flow,
    ports,
    laterInputs,
    (name) => values.has(name),
    (name) => pasts.has(name),
  );
  const gaps = gapsOf(flow, spine, values, tokens);

  const indexOf = new Map(spine.map((node, index) => [node, index]));
  const indexesOf = (nodes: readonly (NodeProto | undefined)[]): number[] =>
    nodes.flatMap((node) => (node && indexOf.get(node)) ?? []);
  const embedding = [
    ...flow.readersOf(tokens),
    ...laterInputs.map((name) => flow.producerOf(name)),
  ];
  const cuts = [...ports.layers, undefined].map((state, layer) => {
    const presentsBefore = ports.layers[layer - 1]?.map(({ present }) => flow.producerOf(present));
    const after = greatest(indexesOf(presentsBefore ?? embedding));
    const pastReaders = [...(pastsOf[layer] ?? [])].flatMap((name) => flow.readersOf(name));
    const until = state ? least(indexesOf(pastReaders)) : spine.length - 1;
    return bestGap(gaps.slice(after + 1, until + 1), state === undefined, layer);
  });
  return splitAt(graph, spine, cuts);
}

function spineOf(
  flow: Flow,
  ports: DecoderPorts,
  laterInputs: readonly string[],
  isValue: (name: string) => boolean,
  isPast: (name: string) => boolean,
): NodeProto[] {
  const tokens = ports.tokenInput.name;
  const results = [...ports.layers.flat().map(({ present }) => present), ports.logits.name];
  const isRead = new Set(flow.ancestors(results));
  // The tokens' shape is read first, so that no block after the embedding needs the tokens.
  const tokenShapes = flow
    .readersOf(tokens)
    .filter((node) => readsOnlyShape(node) && isRead.has(node));
  const needed = laterInputs.filter((name) =>
    flow.readersOf(name).some((node) => isRead.has(node)),
  );
  const valuesFirst = (node: NodeProto): string[] =>
    flow.readsOf(node).toSorted((a, b) => Number(isValue(b)) - Number(isValue(a)));
  return flow
    .ancestors([...tokenShapes.flatMap(writesOf), ...needed, ...results], valuesFirst)
    .filter((node) =>
      flow.readsOf(node).some((name) => isValue(name) || (isPast(name) && readsOnlyShape(node))),
    );
}

function gapsOf(
  flow: Flow,
  spine: readonly NodeProto[],
  values: ReadonlySet<string>,
  tokens: string,
): Gap[] {
  const lastReader = flow.lastReaders(spine);
  const live = new Set([tokens]);
  const isSum = (name: string): boolean =>
    flow.producerOf(name, 'Add')?.input.every((input) => values.has(input)) ?? false;
  /** Some layers end by multiplying the stream with a constant. */
  const isScaledSum = (name: string): boolean => {
    const factors = flow.producerOf(name, 'Mul')?.input.filter((input) => values.has(input));
    return factors?.length === 1 && factors.every(isSum);
  };
  return spine.map((node, index) => {
    const [first = '', second = ''] = node.input;
    const needsSplit =
      Object.hasOwn(SKIP_NORMS, node.opType) &&
      live.size === 2 &&
      [first, second].every((name) => live.has(name) && lastReader.get(name) === node);
    const [oldest = ''] = live;
    const gap = {
      index,
      width: needsSplit ? 1 : live.size,
      isResidual: needsSplit || isSum(oldest) || isScaledSum(oldest),
      needsSplit,
    };
    for (const name of flow.readsOf(node)) {
      if (lastReader.get(name) === node) live.delete(name);
    }
    for (const name of writesOf(node)) {
      if (values.has(name) && lastReader.has(name)) live.add(name);
    }
    return gap;
  });
}

/**
 * Between the states of two layers, the fewest tensors are live at two places: before the MLP and after
 * it. Usually that is the residual stream alone. The later place is the end of the layer.
 */
function bestGap(candidates: readonly Gap[], isHead: boolean, layer: number): Gap {
  const leastWidth = least(candidates.map(({ width }) => width));
  const narrowest = candidates.filter(({ width }) => width === leastWidth);
  const gap = narrowest.findLast(({ isResidual }) => isResidual) ?? narrowest.at(isHead ? 0 : -1);
  if (!gap) throw new Uncuttable(`nothing separates layer ${layer} from what comes before it`);
  return gap;
}

function splitAt(
  graph: GraphProto,
  spine: readonly NodeProto[],
  cuts: readonly Gap[],
): { graph: GraphProto; groups: NodeProto[][] } {
  const groups = [0, ...cuts.map(({ index }) => index)].map((start, block) =>
    spine.slice(start, cuts[block]?.index),
  );
  const replacements = new Map<NodeProto, NodeProto[]>();
  cuts.forEach(({ index, needsSplit }, block) => {
    if (!needsSplit) return;
    // The sum stays in the earlier block, so that one tensor crosses the cut rather than two.
    const { sums, norm } = splitSkipNorm(at(spine, index));
    at(groups, block).push(...sums);
    at(groups, block + 1)[0] = norm;
    replacements.set(at(spine, index), [...sums, norm]);
  });
  const node = graph.node.flatMap((original) => replacements.get(original) ?? original);
  return { graph: { ...graph, node }, groups };
}

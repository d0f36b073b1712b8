import type { GraphProto, ModelProto, NodeProto } from 'onnx-buf';
import type { FeedInfo } from '../../../shared/decoder/layout.ts';
import { isKv, isStatic, type StateTensor } from '../../../shared/decoder/state.ts';
import type { TensorInfo } from '../../../shared/tensor.ts';
import { GQA_INPUT, withWindows } from '../lower/windows.ts';
import type { Block } from '../manifest.ts';
import { graphOf, infoOf, portsOfGraph } from '../ports.ts';
import { fixedSizes, type DecoderPorts } from './decoder-ports.ts';
import { extractBlocks, Uncuttable } from './extract.ts';
import { mayExceedFloat16 } from './float16-range.ts';
import { Flow } from './flow.ts';
import { keepLastLogits, LOGITS_FROM } from './last-logits.ts';
import { groupByLayer, laterInputsOf, tokenValues } from './layer-boundaries.ts';
import { sharedCachesOf } from './shared-caches.ts';
import { tensorSizes } from './tensor-sizes.ts';

/** A block's graph, with what the manifest declares of it. */
type CutBlock = { readonly model: ModelProto } & Pick<Block, 'layers' | 'state' | 'activations'>;

interface CutDecoder {
  readonly blocks: readonly CutBlock[];
  readonly feeds: readonly FeedInfo[];
  readonly inPlace: boolean;
  readonly batches: boolean;
  readonly exceedsFloat16: boolean;
  readonly notes: readonly string[];
}

/** Cuts a decoder into its embedding, its layers and its head, or says why it stays whole. */
export function cutDecoder(
  original: ModelProto,
  ports: DecoderPorts,
  hiddenSize?: number,
): CutDecoder {
  const notes: string[] = [];
  const flow = new Flow(graphOf(original));
  const state = ports.layers.flat();
  const inPlace = state.filter(isKv).every((tensor) => isExtendedInPlace(flow, tensor));
  if (!inPlace) {
    notes.push(
      'Its attention is not fused (GroupQueryAttention), so its cache is copied at every token: ' +
        'it slows down as the text grows, and needs up to three times the cache memory.',
    );
  }
  if (ports.takesOneToken) {
    notes.push(
      'It was exported for one token at a time, so it reads a prompt as slowly as it writes.',
    );
  }
  const trimsItself = ports.feeds.some(({ role }) => role === 'logits_to_keep');
  const trimmed = trimsItself ? undefined : keepLastLogits(original, ports);
  if (!trimsItself && !trimmed) {
    notes.push('Its head has no plain projection, so a prompt costs the logits of all its tokens.');
  }
  const model = trimmed ?? original;
  const feeds = trimmed ? [...ports.feeds, LOGITS_FROM] : ports.feeds;

  let blocks: CutBlock[] = [{ model, layers: ports.layers.length, state, activations: [] }];
  try {
    blocks = cutByLayer(model, ports, hiddenSize);
  } catch (error) {
    if (!(error instanceof Uncuttable)) throw error;
    notes.push(`It can't be cut (${error.message}), so it runs whole, on one worker of this PC.`);
  }
  if (inPlace) {
    const withSharing = sharedCachesOf(flow.graph.node);
    blocks = blocks.map((block) => ({
      ...block,
      state: withWindows(block.model, block.state).map(withSharing),
    }));
  }
  // Some exports also pass a tensor's shape across a cut, and that can't be split among a batch's rows.
  const passesOnlyRows = blocks
    .slice(0, -1)
    .every(
      (block) =>
        graphOf(block.model).output.length === block.state.length + block.activations.length,
    );
  const batches = inPlace && passesOnlyRows && takesUnequalRows(flow, ports);
  return { blocks, feeds, inPlace, batches, exceedsFloat16: mayExceedFloat16(flow.graph), notes };
}

function cutByLayer(model: ModelProto, ports: DecoderPorts, hiddenSize?: number): CutBlock[] {
  const results = new Set([
    ports.logits.name,
    ...ports.layers.flat().map(({ present }) => present),
  ]);
  const whole = graphOf(model);
  const needed: GraphProto = {
    ...whole,
    output: whole.output.filter(({ name }) => results.has(name)),
  };
  const { graph, groups } = groupByLayer(needed, ports);
  const pasts = new Set(ports.layers.flat().map(({ past }) => past));
  const flow = new Flow(graph);
  const [perToken, laterInputs] = [tokenValues(flow, ports), laterInputsOf(flow, ports)];
  // Static state doesn't depend on the tokens, so no group has what computes it yet.
  ports.layers.forEach((state, layer) => {
    const makers = state.filter(isStatic).flatMap(({ present }) => flow.producerOf(present) ?? []);
    groups[layer + 1]?.push(...makers);
  });
  const sizes = tensorSizes(graph);
  return extractBlocks({ ...model, graph }, groups).map((block, index) => {
    const state = [...(ports.layers[index - 1] ?? [])];
    const { inputs, outputs } = portsOfGraph(block);
    const own = new Set(index === 0 ? [ports.tokenInput.name] : state.map(({ past }) => past));
    const foreign = inputs.find(
      ({ name }) => (pasts.has(name) || name === ports.tokenInput.name) && !own.has(name),
    );
    if (foreign) throw new Uncuttable(`"${foreign.name}" is read outside its own block`);
    if (!state.every(({ present }) => outputs.some(({ name }) => name === present))) {
      throw new Uncuttable(`the state of layer ${index - 1} is written outside that layer`);
    }
    const activations = outputs
      .filter(({ name }) => perToken.has(name) && !results.has(name))
      .map(({ name, dtype, shape }) => {
        if (!dtype) throw new Uncuttable(`the tensor "${name}" has a type that can't be sent`);
        if (laterInputs.has(name) && !fixedSizes(shape, 2))
          throw new Uncuttable(`"${name}" comes from the tokens, and has no declared size`);
        // Most exporters declare no inner shapes. What crosses is then the residual stream.
        return { name, dtype, shape: fixedSizes(shape, 2) ?? [hiddenSize ?? sizes.get(name) ?? 1] };
      });
    return { model: block, layers: Math.min(state.length, 1), state, activations };
  });
}

/** One buffer can be both past and present only for fused attention, which takes the length from the mask. */
function isExtendedInPlace(flow: Flow, { past, present }: StateTensor): boolean {
  const [reader, ...others] = flow.readersOf(past);
  const isFused = reader?.opType === 'GroupQueryAttention' && reader.output.includes(present);
  return isFused && others.length === 0 && flow.readersOf(present).length === 0;
}

/**
 * Whether sequences of different lengths can share a run. The mask then pads the shorter rows at their
 * ends. So the graph must learn each row's length by summing the mask, and may use the mask's width only
 * as attention's total length. A convolution that took the mask's last columns would blank those rows.
 */
export function takesUnequalRows(
  flow: Flow,
  ports: Pick<DecoderPorts, 'tokenInput' | 'feeds'>,
): boolean {
  const isSingleRow = ({ shape }: TensorInfo): boolean => shape?.[0] === 1 && shape.length > 1;
  if (flow.graph.input.map(infoOf).some(isSingleRow)) return false;
  if (ports.feeds.some(({ role }) => role === 'cache_position')) return false;
  const perToken = tokenValues(flow, ports);
  const computesWithTokens = ({ output }: NodeProto): boolean =>
    output.some((name) => perToken.has(name));
  const masks = ports.feeds.filter(({ role }) => role === 'attention_mask').map(({ name }) => name);
  const padded = flow.descendants(masks, (node) => {
    const countsRows = node.opType === 'ReduceSum' && masks.includes(node.input[0] ?? '');
    return !countsRows && !computesWithTokens(node);
  });
  return flow.graph.node
    .filter(computesWithTokens)
    .every((node) =>
      node.opType === 'GroupQueryAttention'
        ? node.input.every((name, index) => index === GQA_INPUT.length || !padded.has(name))
        : !flow.readsOf(node).some((name) => padded.has(name)),
    );
}

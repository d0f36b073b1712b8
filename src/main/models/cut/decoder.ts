import type { GraphProto, ModelProto } from 'onnx-buf';
import type { FeedInfo } from '../../../shared/decoder/layout.ts';
import type { KvTensor } from '../../../shared/decoder/state.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { declare, graphOf } from '../ports.ts';
import type { DecoderPorts } from './decoder-ports.ts';
import { extractBlocks, Uncuttable } from './extract.ts';
import { Flow } from './flow.ts';
import { keepLastLogits, LOGITS_FROM } from './last-logits.ts';
import { groupByLayer } from './layer-boundaries.ts';

export interface CutDecoder {
  readonly blocks: readonly { model: ModelProto; caches: readonly KvTensor[] }[];
  readonly feeds: readonly FeedInfo[];
  readonly inPlace: boolean;
  readonly batches: boolean;
  readonly notes: readonly string[];
}

/** Cuts a decoder into its embedding, its layers and its head, or says why it stays whole. */
export function cutDecoder(original: ModelProto, ports: DecoderPorts): CutDecoder {
  const notes: string[] = [];
  const flow = new Flow(graphOf(original));
  const inPlace = ports.layers.flat().every((cache) => isExtendedInPlace(flow, cache));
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
  const trimmed = trimsItself ? undefined : withLastLogits(original, ports);
  if (!trimsItself && !trimmed) {
    notes.push('Its head has no plain projection, so a prompt costs the logits of all its tokens.');
  }
  const model = trimmed ?? original;
  const feeds = trimmed ? [...ports.feeds, LOGITS_FROM] : ports.feeds;

  let blocks: CutDecoder['blocks'] = [{ model, caches: ports.layers.flat() }];
  try {
    blocks = cutByLayer(model, ports);
  } catch (error) {
    if (!(error instanceof Uncuttable)) throw error;
    notes.push(`It can't be cut (${error.message}), so it runs whole, on one worker of this PC.`);
  }
  const carriesOneTensor = blocks.every(
    (block) => graphOf(block.model).output.length === block.caches.length + 1,
  );
  const batches = inPlace && carriesOneTensor && takesUnequalRows(flow, ports);
  return { blocks, feeds, inPlace, batches, notes };
}

function withLastLogits(
  model: ModelProto,
  { logits, tokenInput }: DecoderPorts,
): ModelProto | undefined {
  // Before opset 10, Slice takes no inputs.
  const opset = model.opsetImport.find(({ domain }) => domain === '' || domain === 'ai.onnx');
  if (logits.shape?.length !== 3 || !logits.dtype || (opset?.version ?? 0n) < 10n) return undefined;
  const graph = keepLastLogits(graphOf(model), logits.name, tokenInput.name);
  if (!graph) return undefined;
  const shortened = declare(logits.name, DTYPES[logits.dtype].onnx, logits.shape.with(1, null));
  const input = [...graph.input, declare(LOGITS_FROM.name, DTYPES.int64.onnx, [1])];
  const output = graph.output.map((value) => (value.name === logits.name ? shortened : value));
  return { ...model, graph: { ...graph, input, output } };
}

function cutByLayer(model: ModelProto, ports: DecoderPorts): CutDecoder['blocks'] {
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
  return extractBlocks({ ...model, graph }, groups).map((block, index) => {
    const caches = ports.layers[index - 1] ?? [];
    const { input, output } = graphOf(block);
    const own = new Set(index === 0 ? [ports.tokenInput.name] : caches.map(({ past }) => past));
    const foreign = input.find(
      ({ name }) => (pasts.has(name) || name === ports.tokenInput.name) && !own.has(name),
    );
    if (foreign) throw new Uncuttable(`"${foreign.name}" is read outside its own block`);
    if (!caches.every(({ present }) => output.some(({ name }) => name === present))) {
      throw new Uncuttable(`the cache of layer ${index - 1} is written outside that layer`);
    }
    return { model: block, caches };
  });
}

/** Only fused attention learns a sequence's length from the mask, and not from the cache's shape. */
function isExtendedInPlace(flow: Flow, { past, present }: KvTensor): boolean {
  const [reader, ...others] = flow.readersOf(past);
  const isFused = reader?.opType === 'GroupQueryAttention' && reader.output.includes(present);
  return isFused && others.length === 0 && flow.readersOf(present).length === 0;
}

/** Whether rows of different lengths can share a run: the mask must only be counted and measured. */
function takesUnequalRows(flow: Flow, { feeds }: DecoderPorts): boolean {
  return feeds.every(({ name, role }) =>
    role === 'attention_mask'
      ? flow.readersOf(name).every(({ opType }) => opType === 'ReduceSum' || opType === 'Shape')
      : role === 'position_ids' || role === 'logits_to_keep',
  );
}

import type { ModelProto, ValueInfoProto } from 'onnx-buf';
import type { Frame } from '../../../shared/decoder/fixed-feeds.ts';
import type { DecoderLayout, FixedFeed } from '../../../shared/decoder/layout.ts';
import {
  isKv,
  isRecurrent,
  type KvTensor,
  type StateTensor,
} from '../../../shared/decoder/state.ts';
import { HIDDEN_STATE } from '../../../shared/decoder/step.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { nodesIn, subgraphsOf } from '../../../shared/onnx/walk.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { elementTypes } from '../cut/element-types.ts';
import { Flow } from '../cut/flow.ts';
import type { LanguageManifest } from '../manifest.ts';
import { renameTensors } from '../nodes.ts';
import { declare, elementTypeOf, graphOf, infoOf } from '../ports.ts';
import { FixedEdit, plainAttention, plainDeltaRule, unfixable } from './attention.ts';
import { attentionOnCpu } from './cpu-attention.ts';
import { constantsOf, TO_THE_END, withEdit } from './edit.ts';
import type { Needs } from './needs.ts';

interface FixedGraph {
  readonly model: ModelProto;
  readonly feeds: FixedFeed[];
}

/** Makes a stage's graph take `frame.tokens` tokens of one sequence, and a cache of fixed length. */
export function fixDecoder(
  model: ModelProto,
  manifest: LanguageManifest,
  layout: DecoderLayout,
  frame: Frame,
  needs: Needs,
): FixedGraph {
  if (manifest.exceeds_float16 && (needs.float16 === true || needs.choosesFloat16))
    throw tooLarge();
  checkFixable(model, manifest, layout);
  if (needs.float16) checkHalvable(model);
  const graph = graphOf(model);
  const edit = new FixedEdit(frame, layout.context);
  const constants = constantsOf(graph);
  const types = elementTypes(graph);
  const recurrent = layout.state.filter(isRecurrent);
  const cacheAt = (name: string | undefined): KvTensor | undefined =>
    layout.state.filter(isKv).find(({ past }) => past === name);
  const countsLogits = new Flow(graph).descendants(
    layout.feeds.filter(({ role }) => role.startsWith('logits_')).map(({ name }) => name),
  );
  const aliases = manifest.in_place ? new Map<string, string>() : padOnTheLeft(edit, layout);
  for (const original of graph.node) {
    const node = renameTensors(original, (name) => aliases.get(name) ?? name);
    const [data = '', start = '', , pastKeys, pastValues] = node.input;
    const [keys, values] = [cacheAt(pastKeys), cacheAt(pastValues)];
    const state = recurrent.find(({ past }) => past === node.input[3]);
    if (node.opType === 'GroupQueryAttention' && keys && values) {
      if (frame.writer === 'cpu') attentionOnCpu(edit, node, keys);
      else plainAttention(edit, node, [keys, values], constants, needs.readsCacheApart);
    } else if (node.opType === 'LinearAttention' && state) {
      plainDeltaRule(edit, node, state, types.get(data) ?? DTYPES[state.dtype].onnx);
    } else if (node.opType === 'Slice' && countsLogits.has(start) && !countsLogits.has(data)) {
      const last = edit.feed({ role: 'last_token', dtype: 'int32' });
      edit.node('Gather', [data, last], node.output[0] ?? '', { axis: 1n });
    } else {
      edit.keep(node);
    }
  }
  for (const cache of manifest.in_place ? [] : layout.state.filter(isKv)) {
    const longer = aliases.get(cache.present) ?? '';
    edit.store(cache, edit.slice(longer, `${longer}/fresh`, 2, [frame.context, TO_THE_END]));
  }
  for (const { name, role, dtype } of layout.feeds) {
    if (role === 'position_ids' || role === 'rotary_rows')
      edit.feed({ name, role: 'positions', dtype });
  }
  return declarePorts(model, edit, manifest, layout);
}

function checkFixable(model: ModelProto, manifest: LanguageManifest, layout: DecoderLayout): void {
  if (![...layout.inputs, ...layout.outputs].every((name) => tokenShapeOf(manifest, name))) {
    throw unfixable(
      'its stages pass on more than their activations, so only the whole of it can be',
    );
  }
  const loop = nodesIn(model).find(({ opType }) => opType === 'Scan' || opType === 'Loop');
  if (loop) throw unfixable(`it goes through the tokens in a ${loop.opType}`);
  if (manifest.in_place) return;
  for (const role of ['attention_mask', 'position_ids']) {
    if (manifest.feeds.some((feed) => feed.role === role)) continue;
    throw unfixable(
      `its attention is not fused, and it has no input "${role}" to pad the cache by`,
    );
  }
  const odd = graphOf(model).node.find(
    (node) => node.opType === 'GroupQueryAttention' || subgraphsOf(node).length > 0,
  );
  if (odd) throw unfixable(`it has ${odd.opType} beside attention that is not fused`);
}

/** It is refused for every stage, since the head's gets the same stream as the layers. */
function tooLarge(): StagecoachError {
  return new StagecoachError(
    'architecture_unsupported',
    "This device computes in float16, and this model's hidden states can be too large for that.",
    'Use --device auto, which then takes another device.',
  );
}

/** Refuses what float16 gets wrong only in a long text, which the gate's short text can't reveal. */
function checkHalvable(model: ModelProto): void {
  const graph = graphOf(model);
  const inputs = graph.input.map(({ name }) => name);
  const varying = new Flow(graph).descendants(inputs, ({ opType }) => opType !== 'Shape');
  for (const { opType, input } of graph.node) {
    if (opType === 'LinearAttention')
      throw unfixable("its linear attention would gather float16's rounding errors in its state");
    if ((opType === 'Cos' || opType === 'Sin') && varying.has(input[0] ?? ''))
      throw unfixable(
        'it computes its rotary angles at every step, which float16 is too coarse for',
      );
  }
}

/** One token's shape in a tensor that enters or leaves a stage. Undefined if it has no row for each token. */
function tokenShapeOf(
  { token_input, blocks }: LanguageManifest,
  name: string,
): number[] | undefined {
  if (name === token_input.name) return [];
  return blocks.flatMap(({ activations }) => activations).find((info) => info.name === name)?.shape;
}

/**
 * Attention that is not fused stays as it is, and sees the fixed cache as transformers sees a text
 * padded on the left: that keeps the distances which a sliding window measures. Returns the new
 * names of the caches inside the graph.
 */
function padOnTheLeft(edit: FixedEdit, { state, feeds }: DecoderLayout): Map<string, string> {
  const { context, tokens } = edit.frame;
  const aliases = new Map<string, string>();
  for (const { past, present } of state.filter(isKv)) {
    const order = edit.feed({ role: 'order', dtype: 'int32' });
    aliases.set(past, edit.node('Gather', [past, order], `${past}/padded`, { axis: 2n }));
    aliases.set(present, `${present}/padded`);
  }
  for (const { name, role, dtype } of feeds) {
    if (role === 'attention_mask') edit.feed({ name, role: 'padded_mask', dtype });
    if (role === 'cache_position') aliases.set(name, edit.range(dtype, context, context + tokens));
  }
  return aliases;
}

function declarePorts(
  model: ModelProto,
  edit: FixedEdit,
  manifest: LanguageManifest,
  { inputs, outputs, state, logits }: DecoderLayout,
): FixedGraph {
  const { tokens, context, writer } = edit.frame;
  const graph = graphOf(model);
  const reshaped = (value: ValueInfoProto, shape: number[] | null): ValueInfoProto =>
    declare(value.name, elementTypeOf(value) ?? 0, shape);
  const declareState = (name: string, tensor: StateTensor, positions: number): ValueInfoProto => {
    const length = writer === 'cpu' ? null : positions;
    const shape = isKv(tensor) ? [tensor.heads, length, tensor.size] : tensor.shape;
    return declare(name, DTYPES[tensor.dtype].onnx, [1, ...shape]);
  };
  const output = [
    ...graph.output
      .filter(({ name }) => name === logits || name === HIDDEN_STATE || outputs.includes(name))
      .map((value) => reshaped(value, null)),
    ...state.map((tensor) =>
      declareState(tensor.present, tensor, writer === 'graph' ? context : tokens),
    ),
  ];
  // The exporter's inner shapes describe a cache that grows, so they are dropped.
  const pruned = withEdit(model, edit, { input: [], output, valueInfo: [] });
  const flow = new Flow(graphOf(pruned));
  const isRead = ({ name }: { name: string }): boolean => flow.readersOf(name).length > 0;
  const feeds = [...edit.feeds.values()].filter(isRead);
  const input = [
    ...graph.input
      .filter(({ name }) => inputs.includes(name))
      .map((value) => reshaped(value, [1, tokens, ...(tokenShapeOf(manifest, value.name) ?? [])])),
    ...state.map((tensor) => declareState(tensor.past, tensor, context)),
    ...feeds.map((feed) => edit.declareFeed(feed)),
  ];
  const supplied = new Set([...input, ...graph.initializer].map(({ name }) => name));
  const missing = graph.input.map(infoOf).find((port) => isRead(port) && !supplied.has(port.name));
  if (missing) throw unfixable(`it computes with "${missing.name}" outside its attention`);
  return { model: { ...pruned, graph: { ...graphOf(pruned), input } }, feeds };
}

import type { ModelProto, NodeProto, ValueInfoProto } from 'onnx-buf';
import type { Frame } from '../../../shared/decoder/fixed-feeds.ts';
import type { DecoderLayout, FixedFeed } from '../../../shared/decoder/layout.ts';
import { isKv, type KvTensor } from '../../../shared/decoder/state.ts';
import { HIDDEN_STATE } from '../../../shared/decoder/step.ts';
import { subgraphsOf } from '../../../shared/onnx/walk.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { Flow } from '../cut/flow.ts';
import type { LanguageManifest } from '../manifest.ts';
import { declare, elementTypeOf, graphOf, infoOf } from '../ports.ts';
import { plainAttention } from './attention.ts';
import { constantsOf, TO_THE_END, withEdit } from './edit.ts';
import { FixedEdit, unfixable } from './fixed-frame.ts';

export interface FixedGraph {
  readonly model: ModelProto;
  readonly feeds: FixedFeed[];
}

/** Makes a stage's graph take `frame.tokens` tokens of one sequence, and a cache of fixed length. */
export function fixDecoder(
  model: ModelProto,
  manifest: LanguageManifest,
  layout: DecoderLayout,
  frame: Frame,
): FixedGraph {
  checkFixable(model, manifest, layout);
  const graph = graphOf(model);
  const edit = new FixedEdit(frame);
  const constants = constantsOf(graph);
  const cacheAt = (name: string | undefined): KvTensor | undefined =>
    layout.state.filter(isKv).find(({ past }) => past === name);
  const countsLogits = new Flow(graph).descendants(
    layout.feeds.filter(({ role }) => role.startsWith('logits_')).map(({ name }) => name),
  );
  const aliases = manifest.in_place ? undefined : padOnTheLeft(edit, layout);
  for (const original of graph.node) {
    const node = aliases ? renamed(original, aliases) : original;
    const [data = '', start = '', , pastKeys, pastValues] = node.input;
    const [keys, values] = [cacheAt(pastKeys), cacheAt(pastValues)];
    if (node.opType === 'GroupQueryAttention' && keys && values) {
      plainAttention(edit, node, [keys, values], constants);
    } else if (node.opType === 'Slice' && countsLogits.has(start) && !countsLogits.has(data)) {
      const last = edit.feed({ role: 'last_token', dtype: 'int32' });
      edit.node('Gather', [data, last], node.output[0] ?? '', { axis: 1n });
    } else {
      edit.keep(node);
    }
  }
  for (const cache of aliases ? layout.state.filter(isKv) : []) {
    const longer = aliases?.get(cache.present) ?? '';
    edit.store(cache, edit.slice(longer, `${longer}/fresh`, 2, [frame.context, TO_THE_END]));
  }
  for (const { name, role, dtype } of layout.feeds) {
    if (role === 'position_ids') edit.feed({ name, role: 'positions', dtype });
  }
  return declarePorts(model, edit, manifest, layout);
}

function checkFixable(model: ModelProto, manifest: LanguageManifest, layout: DecoderLayout): void {
  if (layout.inputs.length !== 1 || layout.outputs.length > 1) {
    throw unfixable('its stages pass on more than a hidden state, so only the whole of it can be');
  }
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

function renamed(node: NodeProto, aliases: ReadonlyMap<string, string>): NodeProto {
  const rename = (name: string): string => aliases.get(name) ?? name;
  return { ...node, input: node.input.map(rename), output: node.output.map(rename) };
}

function declarePorts(
  model: ModelProto,
  edit: FixedEdit,
  manifest: LanguageManifest,
  { inputs, outputs, state, logits }: DecoderLayout,
): FixedGraph {
  const caches = state.filter(isKv);
  const { tokens, context, writer } = edit.frame;
  const graph = graphOf(model);
  const reshaped = (value: ValueInfoProto, shape: number[] | null): ValueInfoProto =>
    declare(value.name, elementTypeOf(value) ?? 0, shape);
  const declareCache = (name: string, cache: KvTensor, positions: number): ValueInfoProto =>
    declare(name, DTYPES[cache.dtype].onnx, [1, cache.heads, positions, cache.size]);
  const output = [
    ...graph.output
      .filter(({ name }) => name === logits || name === HIDDEN_STATE || outputs.includes(name))
      .map((value) => reshaped(value, null)),
    ...caches.map((cache) =>
      declareCache(cache.present, cache, writer === 'graph' ? context : tokens),
    ),
  ];
  // The exporter's inner shapes speak of a cache that grows.
  const pruned = withEdit(model, edit, { input: [], output, valueInfo: [] });
  const flow = new Flow(graphOf(pruned));
  const isRead = ({ name }: { name: string }): boolean => flow.readersOf(name).length > 0;
  const feeds = [...edit.feeds.values()].filter(isRead);
  const input = [
    ...graph.input
      .filter(({ name }) => inputs.includes(name))
      .map((value) => {
        const isText = value.name === manifest.token_input.name;
        return reshaped(value, isText ? [1, tokens] : [1, tokens, manifest.hidden_size]);
      }),
    ...caches.map((cache) => declareCache(cache.past, cache, context)),
    ...feeds.map((feed) => edit.declareFeed(feed)),
  ];
  const supplied = new Set([...input, ...graph.initializer].map(({ name }) => name));
  const missing = graph.input.map(infoOf).find((port) => isRead(port) && !supplied.has(port.name));
  if (missing) throw unfixable(`it computes with "${missing.name}" outside its attention`);
  return { model: { ...pruned, graph: { ...graphOf(pruned), input } }, feeds };
}

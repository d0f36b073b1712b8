import type { ModelProto } from 'onnx-buf';
import type { FeedInfo } from '../../../shared/decoder/layout.ts';
import type { KvTensor } from '../../../shared/decoder/state.ts';
import type { Dtype, TensorInfo } from '../../../shared/tensor.ts';
import { portsOfGraph } from '../ports.ts';

/** Cutting goes over a whole graph once for each. */
export const MAX_LAYERS = 1024;

/** What a decoder calls its tensors; `%d` stands for the layer. */
export const USUAL_NAMES = {
  input_ids: 'input_ids',
  attention_mask: 'attention_mask',
  position_ids: 'position_ids',
  past_key_names: 'past_key_values.%d.key',
  past_value_names: 'past_key_values.%d.value',
  logits: 'logits',
  present_key_names: 'present.%d.key',
  present_value_names: 'present.%d.value',
};
export type DecoderNames = typeof USUAL_NAMES;

export interface DecoderPorts {
  readonly tokenInput: { name: string; dtype: Dtype };
  /** Whether the graph declares that a step has one token. */
  readonly takesOneToken: boolean;
  readonly feeds: readonly FeedInfo[];
  /** For each layer, its key cache and its value cache. */
  readonly layers: readonly (readonly KvTensor[])[];
  readonly logits: TensorInfo;
}

/** A graph with past tensors that can't be driven as a language model, and why. */
export class Undrivable extends Error {}

/**
 * Recognises a decoder by its past and present tensors; undefined for any other graph.
 * `shape` gives the sizes that an exporter may leave symbolic.
 */
export function decoderPorts(
  model: ModelProto,
  names: DecoderNames,
  shape: { heads?: number; headSize?: number },
): DecoderPorts | undefined {
  const { inputs, outputs } = portsOfGraph(model);
  const unused = new Map(
    inputs.filter(({ optional }) => !optional).map((input) => [input.name, input]),
  );
  const take = (name: string): TensorInfo | undefined => {
    const input = unused.get(name);
    unused.delete(name);
    return input;
  };
  const cacheOf = (kind: 'key' | 'value', layer: number): KvTensor => {
    const past = names[`past_${kind}_names`].replace('%d', String(layer));
    const present = names[`present_${kind}_names`].replace('%d', String(layer));
    const info = take(past);
    const [, declaredHeads, , declaredSize] = info?.shape ?? [];
    const heads = typeof declaredHeads === 'number' ? declaredHeads : shape.heads;
    const size = typeof declaredSize === 'number' ? declaredSize : shape.headSize;
    if (!outputs.some(({ name }) => name === present))
      throw new Undrivable(`it has no output "${present}"`);
    if (!info?.dtype || info.shape?.length !== 4 || !heads || !size) {
      throw new Undrivable(`"${past}" is not a [batch, heads, tokens, size] tensor of known sizes`);
    }
    return { kind: 'kv', past, present, dtype: info.dtype, heads, size };
  };

  const layers: KvTensor[][] = [];
  while (unused.has(names.past_key_names.replace('%d', String(layers.length)))) {
    if (layers.length === MAX_LAYERS) throw new Undrivable(`it has more than ${MAX_LAYERS} layers`);
    layers.push([cacheOf('key', layers.length), cacheOf('value', layers.length)]);
  }
  if (layers.length === 0) return undefined;

  const tokens = take(names.input_ids);
  const logits = outputs.find(({ name }) => name === names.logits);
  if (!tokens?.dtype) throw new Undrivable(`it has no input "${names.input_ids}"`);
  if (!logits) throw new Undrivable(`it has no output "${names.logits}"`);
  const roles: [string, FeedInfo['role']][] = [
    [names.attention_mask, 'attention_mask'],
    [names.position_ids, 'position_ids'],
    ['cache_position', 'cache_position'],
    ['num_logits_to_keep', 'logits_to_keep'],
    ['logits_to_keep', 'logits_to_keep'],
  ];
  const feeds = roles.flatMap(([name, role]) => {
    const input = take(name);
    const rank = input?.shape?.length ?? 0;
    if (rank > 2) throw new Undrivable(`its input "${name}" has ${rank} dimensions`);
    return input?.dtype ? [{ name, role, dtype: input.dtype, rank }] : [];
  });
  const [unknown] = unused.keys();
  if (unknown !== undefined) throw new Undrivable(`Stagecoach can't supply its input "${unknown}"`);
  return {
    tokenInput: { name: tokens.name, dtype: tokens.dtype },
    takesOneToken: tokens.shape?.[1] === 1,
    feeds,
    layers,
    logits,
  };
}

import type { ModelProto } from 'onnx-buf';
import type { FeedInfo } from '../../../shared/decoder/layout.ts';
import type { StateTensor } from '../../../shared/decoder/state.ts';
import type { Dtype, TensorInfo } from '../../../shared/tensor.ts';
import { portsOfGraph } from '../ports.ts';

/** Cutting goes over the whole graph once for each layer, so their number is limited. */
export const MAX_LAYERS = 1024;

/** What a decoder calls its tensors, under the keys of `genai_config.json`. `%d` stands for the layer. */
export const USUAL_NAMES = {
  input_ids: 'input_ids',
  attention_mask: 'attention_mask',
  position_ids: 'position_ids',
  logits: 'logits',
  past_key_names: 'past_key_values.%d.key',
  present_key_names: 'present.%d.key',
  past_value_names: 'past_key_values.%d.value',
  present_value_names: 'present.%d.value',
  past_conv_names: 'past_conv.%d',
  present_conv_names: 'present_conv.%d',
  past_recurrent_names: 'past_recurrent.%d',
  present_recurrent_names: 'present_recurrent.%d',
};
export type DecoderNames = typeof USUAL_NAMES;

/** The state that a layer may have: attention's, a short convolution's, and linear attention's. */
const STATE_ROLES = ['key', 'value', 'conv', 'recurrent'] as const;

export interface DecoderPorts {
  readonly tokenInput: { name: string; dtype: Dtype };
  /** Whether the graph declares that a step has one token. */
  readonly takesOneToken: boolean;
  readonly feeds: readonly FeedInfo[];
  /** The state of each layer. */
  readonly layers: readonly (readonly StateTensor[])[];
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
  const stateOf = (layer: number): StateTensor[] =>
    STATE_ROLES.flatMap((role) => {
      const past = take(names[`past_${role}_names`].replace('%d', String(layer)));
      const present = names[`present_${role}_names`].replace('%d', String(layer));
      if (!past) return [];
      if (!outputs.some(({ name }) => name === present))
        throw new Undrivable(`it has no output "${present}"`);
      return role === 'key' || role === 'value'
        ? kvTensor(past, present, shape)
        : recurrentTensor(past, present);
    });

  const layers: StateTensor[][] = [];
  for (let state = stateOf(0); state.length > 0; state = stateOf(layers.length)) {
    if (layers.length === MAX_LAYERS) throw new Undrivable(`it has more than ${MAX_LAYERS} layers`);
    layers.push(state);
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

function kvTensor(
  { name: past, dtype, shape }: TensorInfo,
  present: string,
  config: { heads?: number; headSize?: number },
): StateTensor {
  const [, declaredHeads, , declaredSize] = shape ?? [];
  const heads = typeof declaredHeads === 'number' ? declaredHeads : config.heads;
  const size = typeof declaredSize === 'number' ? declaredSize : config.headSize;
  if (!dtype || shape?.length !== 4 || !heads || !size)
    throw new Undrivable(`"${past}" is not a [batch, heads, tokens, size] tensor of known sizes`);
  return { kind: 'kv', past, present, dtype, heads, size };
}

function recurrentTensor({ name: past, dtype, shape }: TensorInfo, present: string): StateTensor {
  const sizes = fixedSizes(shape, 1);
  if (!dtype || !sizes)
    throw new Undrivable(`"${past}" does not declare a fixed size for each axis after the batch`);
  return { kind: 'recurrent', past, present, dtype, shape: sizes };
}

/** The sizes from axis `first` on, if there are any and the graph declares each as a number. */
export function fixedSizes(shape: TensorInfo['shape'], first: number): number[] | undefined {
  const sizes = shape?.slice(first) ?? [];
  const isFixed = sizes.every((size): size is number => typeof size === 'number' && size > 0);
  return isFixed && sizes.length > 0 ? sizes : undefined;
}

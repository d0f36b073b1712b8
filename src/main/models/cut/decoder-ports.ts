import type { ModelProto } from 'onnx-buf';
import { longAfter } from '../../../shared/decoder/feeds.ts';
import type { FeedInfo } from '../../../shared/decoder/layout.ts';
import { ENCODED, type RecurrentTensor, type StateTensor } from '../../../shared/decoder/state.ts';
import type { Dtype, TensorInfo } from '../../../shared/tensor.ts';
import { portsOfGraph } from '../ports.ts';

/** Cutting goes over the whole graph once for each layer, so their number is limited. */
export const MAX_LAYERS = 1024;

/** The input that `withTextPositions` gives a graph in place of its three positions for each token. */
export const TEXT_POSITIONS = 'stagecoach.position_ids';

/** What a decoder calls its tensors, under the keys of `genai_config.json`. */
export const USUAL_NAMES = {
  input_ids: 'input_ids',
  inputs_embeds: 'inputs_embeds',
  attention_mask: 'attention_mask',
  position_ids: 'position_ids',
  logits: 'logits',
};
export type DecoderNames = typeof USUAL_NAMES & Partial<Record<string, string>>;

/**
 * The state that a layer may have, with the exporters' names for its input and its output. `%d` stands
 * for the layer. A `genai_config.json` may give others, under keys such as `past_conv_names`.
 */
const STATE_NAMES = {
  key: [['past_key_values.%d.key', 'present.%d.key']],
  value: [['past_key_values.%d.value', 'present.%d.value']],
  conv: [
    ['past_conv.%d', 'present_conv.%d'],
    ['past.%d.conv', 'present.%d.conv'],
    ['past_key_values.%d.conv_state', 'present.%d.conv_state'],
  ],
  recurrent: [
    ['past_recurrent.%d', 'present_recurrent.%d'],
    ['past.%d.recurrent', 'present.%d.recurrent'],
    ['past_key_values.%d.recurrent_state', 'present.%d.recurrent_state'],
  ],
  cross_key: [['past_cross_key.%d', 'present_cross_key.%d']],
  cross_value: [['past_cross_value.%d', 'present_cross_value.%d']],
};

export interface DecoderPorts {
  readonly tokenInput: { name: string; dtype: Dtype };
  /** Whether the graph declares that a step has one token. */
  readonly takesOneToken: boolean;
  readonly feeds: readonly FeedInfo[];
  /** The state of each layer. */
  readonly layers: readonly (readonly StateTensor[])[];
  readonly logits: TensorInfo;
}

/** Why a graph with past tensors can't be run as a language model. */
export class Undrivable extends Error {}

/**
 * Recognises a decoder by its past and present tensors; undefined for any other graph.
 * `config` gives the sizes of keys and values, which an exporter may leave symbolic.
 */
export function decoderPorts(
  model: ModelProto,
  names: DecoderNames,
  config: { heads?: number; headSize?: number },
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
    Object.entries(STATE_NAMES).flatMap(([role, usual]) => {
      const nameOf = (side: string, pattern = ''): string =>
        (names[`${side}_${role}_names`] ?? pattern).replace('%d', String(layer));
      const pair = usual.find(([pattern]) => unused.has(nameOf('past', pattern)));
      const past = pair && take(nameOf('past', pair[0]));
      const present = nameOf('present', pair?.[1]);
      if (!past) return [];
      if (!outputs.some(({ name }) => name === present))
        throw new Undrivable(`it has no output "${present}"`);
      if (role.startsWith('cross_')) {
        unused.delete(ENCODED);
        return staticTensor(
          past,
          present,
          inputs.find(({ name }) => name === ENCODED),
        );
      }
      return role === 'key' || role === 'value'
        ? kvTensor(past, present, config)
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
    [TEXT_POSITIONS, 'position_ids'],
    [inputs.find(({ name }) => longAfter(name) > 0)?.name ?? '', 'rotary_rows'],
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

function recurrentTensor(
  { name: past, dtype, shape }: TensorInfo,
  present: string,
): RecurrentTensor {
  const sizes = fixedSizes(shape, 1);
  if (!dtype || !sizes)
    throw new Undrivable(`"${past}" does not declare a fixed size for each axis after the batch`);
  return { kind: 'recurrent', past, present, dtype, shape: sizes };
}

function staticTensor(past: TensorInfo, present: string, encoded?: TensorInfo): StateTensor {
  const source = encoded && encoded.dtype === past.dtype && fixedSizes(encoded.shape, 1);
  if (!source) throw new Undrivable(`it has no "${ENCODED}" of a fixed size for "${past.name}"`);
  const { shape, ...ports } = recurrentTensor(past, present);
  const [heads, positions, size, more] = shape;
  if (!heads || !positions || !size || more)
    throw new Undrivable(`"${past.name}" is not a [batch, heads, positions, size] tensor`);
  return { ...ports, kind: 'static', shape: [heads, positions, size], source };
}

/** The sizes from axis `first` on, if there are any and the graph declares each as a number. */
export function fixedSizes(shape: TensorInfo['shape'], first: number): number[] | undefined {
  const sizes = shape?.slice(first) ?? [];
  const isFixed = sizes.every((size): size is number => typeof size === 'number' && size > 0);
  return isFixed && sizes.length > 0 ? sizes : undefined;
}

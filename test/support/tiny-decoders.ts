// One-layer decoders as the exporters write them, with what our own builder never uses.
import type { NodeProto } from 'onnx-buf';
import type { Attributes } from '../../src/main/models/nodes.ts';
import { folderWith } from './folders.ts';
import { longs, nodes, quantizedProduct, scalar, weight } from './graph-text.ts';
import { graph, makeNode, onnx } from './graphs.ts';
import { tinyCheckpoint } from './tiny-checkpoint.ts';

const [HIDDEN, HEADS, GROUPS, SIZE, VOCABULARY, POSITIONS] = [128, 4, 2, 32, 260, 1024];
const [PAST_KEY, PAST_VALUE] = ['past_key_values.0.key', 'past_key_values.0.value'];
const PRESENTS = ['present.0.key', 'present.0.value'];

/** A model's folder, around nodes that make `attended` from `hidden`. */
function decoder(
  layer: NodeProto[],
  constants: ReturnType<typeof weight>[],
  hasPositions: boolean,
) {
  const cache = (length: string) => ['float32', ['batch', GROUPS, length, SIZE]] as never;
  const model = onnx(
    {
      input_ids: ['int64', ['batch', 'tokens']],
      attention_mask: ['int64', ['batch', 'total']],
      ...(hasPositions && { position_ids: ['int64', ['batch', 'tokens']] }),
      [PAST_KEY]: cache('past'),
      [PAST_VALUE]: cache('past'),
    },
    {
      logits: ['float32', ['batch', 'tokens', VOCABULARY]],
      [PRESENTS[0]]: cache('total'),
      [PRESENTS[1]]: cache('total'),
    },
    [
      ...nodes('hidden = Gather embedding input_ids'),
      ...layer,
      ...nodes('sum = Add hidden attended\nlogits = MatMul sum head'),
    ],
    [weight('embedding', VOCABULARY, HIDDEN), weight('head', HIDDEN, VOCABULARY), ...constants],
  );
  const files = tinyCheckpoint({ config: { hidden_size: HIDDEN, num_hidden_layers: 1 } });
  delete files['model.safetensors'];
  return folderWith({ ...files, 'model.onnx': model });
}

const projections = () => [
  weight('to_query', HIDDEN, HEADS * SIZE),
  weight('to_key', HIDDEN, GROUPS * SIZE),
  weight('to_value', HIDDEN, GROUPS * SIZE),
];

interface Fused {
  attributes?: Attributes;
  /** Of a head's 16 pairs, how many turn. */
  pairs?: number;
  /** The attributes of `RotaryEmbedding` nodes before the attention. */
  rotary?: Attributes;
  /** As in Phi: the length from which other tables apply. */
  longFrom?: number;
  sinks?: boolean;
  /** Whether the query's product has 4-bit weights. */
  isQuantized?: boolean;
}

export function fusedDecoder({
  attributes,
  pairs = 16,
  rotary,
  longFrom,
  sinks,
  isQuantized,
}: Fused = {}) {
  const tables = (prefix: string) =>
    ['cos', 'sin'].map((wave) => weight(prefix + wave, POSITIONS, pairs));
  const branch = (prefix: string) =>
    graph(
      {},
      { [`${prefix}cos`]: ['float32', null], [`${prefix}sin`]: ['float32', null] },
      [],
      tables(prefix),
    );
  const choice = [
    makeNode('Greater', ['width', 'long_from'], ['is_long']),
    makeNode('If', ['is_long'], ['cos', 'sin'], {
      then_branch: branch('long_'),
      else_branch: branch('short_'),
    }),
  ];
  const turn = (name: string, heads: number) =>
    makeNode(
      'com.microsoft:RotaryEmbedding',
      [name, 'position_ids', 'cos', 'sin'],
      [`turned_${name}`],
      {
        ...rotary,
        num_heads: BigInt(heads),
      },
    );
  const quantized = quantizedProduct('hidden', 'query', { K: HIDDEN, N: HEADS * SIZE });
  const inputs = [
    ...(rotary ? ['turned_query', 'turned_key'] : ['query', 'key']),
    ...['value', PAST_KEY, PAST_VALUE, 'last', 'total'],
    ...(rotary ? [] : ['cos', 'sin']),
    ...(sinks ? ['', '', 'sinks'] : []),
  ];
  const layer = [
    isQuantized ? quantized.node : makeNode('MatMul', ['hidden', 'to_query'], ['query']),
    ...nodes(
      `key = MatMul hidden to_key
       value = MatMul hidden to_value
       count = ReduceSum attention_mask ones
       before = Sub count ones
       last = Cast before
       mask_shape = Shape attention_mask
       width = Gather mask_shape one
       total = Cast width`,
      { last: { to: 6n }, total: { to: 6n } },
    ),
    ...(longFrom ? choice : []),
    ...(rotary ? [turn('query', HEADS), turn('key', GROUPS)] : []),
    makeNode('com.microsoft:GroupQueryAttention', inputs, ['attended', ...PRESENTS], {
      num_heads: BigInt(HEADS),
      kv_num_heads: BigInt(GROUPS),
      do_rotary: rotary ? 0n : 1n,
      ...attributes,
    }),
  ];
  const constants = [
    ...projections().slice(isQuantized ? 1 : 0),
    ...(isQuantized ? quantized.weights : []),
    ...(longFrom ? [longs('long_from', longFrom)] : tables('')),
    ...(sinks ? [weight('sinks', HEADS)] : []),
    longs('ones', [1]),
    longs('one', 1),
  ];
  return decoder(layer, constants, rotary !== undefined);
}

/**
 * As Optimum exports Mistral: angles made from the positions, a cache that is concatenated, and a
 * mask with a sliding window that is made from the cache's length.
 */
export function unfusedDecoder({ hasPositions = true } = {}) {
  const heads = { perm: [0n, 2n, 1n, 3n] };
  const layer = nodes(
    `past_shape = Shape ${PAST_KEY}
     start = Gather past_shape two
     hidden_shape = Shape hidden
     length = Gather hidden_shape one
     end = Add start length
     rows = Range start end one
     columns = Range zero end one
     column = Unsqueeze rows last_axis
     distance = Sub column columns
     is_before = GreaterOrEqual distance zero
     is_near = Less distance window
     is_text = Cast attention_mask
     is_causal = And is_before is_near
     is_seen = And is_causal is_text
     bias = Where is_seen nothing lowest
     places = ${hasPositions ? 'Identity position_ids' : 'Unsqueeze rows first_axis'}
     place_column = Unsqueeze places last_axis
     place = Cast place_column
     angles = Mul place frequencies
     waves = Cos angles
     placed = Add hidden waves
     query = MatMul placed to_query
     key = MatMul placed to_key
     value = MatMul hidden to_value
     query_heads = Reshape query by_head
     key_heads = Reshape key by_head
     value_heads = Reshape value by_head
     queries = Transpose query_heads
     keys = Transpose key_heads
     values = Transpose value_heads
     ${PRESENTS[0]} = Concat ${PAST_KEY} keys
     ${PRESENTS[1]} = Concat ${PAST_VALUE} values
     all_keys = Concat ${PRESENTS[0]} ${PRESENTS[0]}
     all_values = Concat ${PRESENTS[1]} ${PRESENTS[1]}
     key_columns = Transpose all_keys
     products = MatMul queries key_columns
     scores = Mul products scale
     masked = Add scores bias
     shares = Softmax masked
     mixed = MatMul shares all_values
     by_token = Transpose mixed
     attended = Reshape by_token flat`,
    {
      is_text: { to: 9n },
      place: { to: 1n },
      ...Object.fromEntries(['queries', 'keys', 'values', 'by_token'].map((name) => [name, heads])),
      ...Object.fromEntries(PRESENTS.map((name) => [name, { axis: 2n }])),
      all_keys: { axis: 1n },
      all_values: { axis: 1n },
      key_columns: { perm: [0n, 1n, 3n, 2n] },
    },
  );
  const constants = [
    ...projections(),
    weight('frequencies', HIDDEN),
    ...Object.entries({
      zero: 0,
      one: 1,
      two: 2,
      window: 20,
      last_axis: [-1],
      first_axis: [0],
    }).map(([name, value]) => longs(name, value)),
    longs('by_head', [0, 0, -1, SIZE]),
    longs('flat', [0, 0, -1]),
    scalar('nothing', 0),
    scalar('lowest', -3.4e38),
    scalar('scale', 0.02),
  ];
  return decoder(layer, constants, hasPositions);
}

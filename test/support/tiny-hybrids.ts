// Decoders of three layers, in the forms of the published hybrids: linear attention after a short
// convolution, attention, and a convolution alone.
import type { NodeProto } from 'onnx-buf';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { longs, nodes, weight } from './graph-text.ts';
import { graph, makeNode, onnx } from './graphs.ts';
import { tinyCheckpoint } from './tiny-checkpoint.ts';

export const [HIDDEN, VOCABULARY] = [32, 260];
const [HEADS, SIZE, WIDTH] = [2, 16, 3];
const STEPS = ['batch', 'tokens'];
const TO_CHANNELS = { perm: [0n, 2n, 1n] };

export interface Hybrid {
  /** The input and the output of a layer's `conv` or `recurrent` state. */
  names?: (kind: string, layer: number) => [string, string];
  /** Plain operators and a `Scan`, in place of the runtime's fused operators. */
  isPlain?: boolean;
  /** Whether the convolutions blank their input by the mask's last columns. */
  slicesMask?: boolean;
  /** Whether layer 0 has only its convolution, as in LFM2. */
  lacksLinearAttention?: boolean;
  /** Whether the head also reads the embedding, so that two tensors cross each later cut. */
  hasSkip?: boolean;
  /** Whether the graph takes `inputs_embeds` and `num_logits_to_keep`. */
  takesEmbeddings?: boolean;
}

function convolution(input: string, output: string, [past, present]: string[], form: Hybrid) {
  const [masked, channels, mixed] = ['masked', 'channels', 'mixed'].map(
    (part) => `${output}_${part}`,
  );
  const fused = makeNode(
    'com.microsoft:CausalConvWithState',
    [channels, 'kernel', 'kernel_bias', past],
    [mixed, present],
    { activation: 'silu' },
  );
  const plain = nodes(
    `${output}_all = Concat ${past} ${channels}
     ${present} = Slice ${output}_all state_start end axis_2
     ${mixed} = Conv ${output}_all kernel kernel_bias`,
    { [`${output}_all`]: { axis: 2n }, [mixed]: { group: BigInt(HIDDEN) } },
  );
  return [
    ...nodes(
      `${masked} = ${form.slicesMask ? `Mul ${input} is_text` : `Identity ${input}`}
       ${channels} = Transpose ${masked}`,
      { [channels]: TO_CHANNELS },
    ),
    ...(form.isPlain ? plain : [fused]),
    makeNode('Transpose', [mixed], [output], TO_CHANNELS),
  ];
}

/** Makes `remembered` from `convolved`. Two value heads share one head of queries and keys. */
function linearAttention([past, present]: string[], { isPlain }: Hybrid): NodeProto[] {
  if (isPlain) {
    const state = ['float32', null] as never;
    const body = graph(
      { old: state, token: state },
      { next: state, read: state },
      nodes(`column = Reshape token as_column
             faded = Mul old half
             next = Add faded column
             first = Slice next axis_0 axis_1 axis_3
             read = Flatten first`),
    );
    const attributes = { body, num_scan_inputs: 1n, scan_input_axes: [1n], scan_output_axes: [1n] };
    return [makeNode('Scan', [past, 'convolved'], [present, 'remembered'], attributes)];
  }
  return [
    ...nodes(`linear_query = MatMul convolved to_linear_query
              long_key = MatMul convolved to_linear_key
              linear_key = LpNormalization long_key
              raw_decay = MatMul convolved to_decay
              raw_rate = MatMul convolved to_rate`),
    makeNode(
      'com.microsoft:LinearAttentionGate',
      ['raw_decay', 'decay_bias', 'decay_scale', 'raw_rate'],
      ['decay', 'rate'],
    ),
    makeNode(
      'com.microsoft:LinearAttention',
      ['linear_query', 'linear_key', 'convolved', past, 'decay', 'rate'],
      ['recalled', present],
      { q_num_heads: 1n, kv_num_heads: BigInt(HEADS) },
    ),
    ...nodes('remembered = com.microsoft:GatedRMSNorm recalled head_norm inputs_embeds'),
  ];
}

/** Makes `attended` from `after_0`, with three positions for each token. */
function attention(): NodeProto[] {
  const sections = { mrope_section: [2n, 1n, 1n], mrope_layout: 1n };
  const rotary = { ...sections, num_heads: BigInt(HEADS), rotary_embedding_dim: 8n };
  return [
    ...nodes(
      `query = MatMul after_0 to_query
       key = MatMul after_0 to_key
       turned_query = com.microsoft:MRotaryEmbedding query position_ids cos sin
       turned_key = com.microsoft:MRotaryEmbedding key position_ids cos sin
       count = ReduceSum attention_mask axis_1
       before = Sub count axis_1
       last = Cast before
       mask_shape = Shape attention_mask
       width = Gather mask_shape one
       total = Cast width`,
      { turned_query: rotary, turned_key: rotary, last: { to: 6n }, total: { to: 6n } },
    ),
    makeNode(
      'com.microsoft:GroupQueryAttention',
      [
        'turned_query',
        'turned_key',
        'after_0',
        'past_key_values.1.key',
        'past_key_values.1.value',
        'last',
        'total',
      ],
      ['attended', 'present.1.key', 'present.1.value'],
      { num_heads: BigInt(HEADS), kv_num_heads: BigInt(HEADS) },
    ),
  ];
}

export function hybridGraph(form: Hybrid = {}) {
  const { names = (kind, layer) => [`past_${kind}.${layer}`, `present_${kind}.${layer}`] } = form;
  const state = [
    ...[0, 2].map((layer) => [names('conv', layer), [HIDDEN, WIDTH - 1]] as const),
    ...(form.lacksLinearAttention ? [] : [[names('recurrent', 0), [HEADS, SIZE, SIZE]] as const]),
    ...['key', 'value'].map(
      (kind) =>
        [
          [`past_key_values.1.${kind}`, `present.1.${kind}`],
          [HEADS, 'positions', SIZE],
        ] as const,
    ),
  ];
  const statePorts = (side: number) =>
    Object.fromEntries(
      state.map(([pair, sizes]) => [
        pair[side],
        [
          'float32',
          ['batch', ...sizes.map((size) => (size === 'positions' ? `positions_${side}` : size))],
        ],
      ]),
    );
  const maskColumns = nodes(
    `position_shape = Shape position_ids
     length = Slice position_shape axis_2 axis_3
     first_column = Neg length
     columns = Slice attention_mask first_column end axis_1
     column_numbers = Cast columns
     is_text = Unsqueeze column_numbers axis_2`,
    { column_numbers: { to: 1n } },
  );
  const trimming = `first_kept = Neg num_logits_to_keep
                    start = Unsqueeze first_kept axis_0
                    kept = Slice normed start end axis_1`;
  const all = [
    ...(form.takesEmbeddings ? [] : nodes('inputs_embeds = Gather table input_ids')),
    ...(form.slicesMask ? maskColumns : []),
    ...convolution('inputs_embeds', 'convolved', names('conv', 0), form),
    ...(form.lacksLinearAttention
      ? nodes('remembered = Identity convolved')
      : linearAttention(names('recurrent', 0), form)),
    ...nodes('after_0 = Add inputs_embeds remembered'),
    ...attention(),
    ...nodes('after_1 = Add after_0 attended'),
    ...convolution('after_1', 'blended', names('conv', 2), form),
    ...nodes(`after_2 = Add after_1 blended
              normed = ${form.hasSkip ? 'Mul after_2 inputs_embeds' : 'Tanh after_2'}
              ${form.takesEmbeddings ? trimming : 'kept = Identity normed'}
              logits = MatMul kept head`),
  ];
  const constants = [
    weight('table', VOCABULARY, HIDDEN),
    ...[weight('head', HIDDEN, VOCABULARY), weight('head_norm', SIZE)],
    ...[weight('kernel', HIDDEN, 1, WIDTH), weight('kernel_bias', HIDDEN)],
    ...['to_query', 'to_key'].map((name) => weight(name, HIDDEN, HIDDEN)),
    ...['to_linear_query', 'to_linear_key'].map((name) => weight(name, HIDDEN, SIZE)),
    ...['to_decay', 'to_rate'].map((name) => weight(name, HIDDEN, HEADS)),
    weight('decay_bias', HEADS),
    inlineTensor(tensorOf('decay_scale', 'float32', [HEADS], [-0.01, -3])),
    inlineTensor(tensorOf('half', 'float32', [], [0.5])),
    ...['cos', 'sin'].map((name) => weight(name, 512, 4)),
    ...[0, 1, 2, 3].map((axis) => longs(`axis_${axis}`, [axis])),
    ...[longs('one', 1), longs('end', [2 ** 31]), longs('state_start', [1 - WIDTH])],
    longs('as_column', [0, HEADS, SIZE, 1]),
  ];
  const inputs = {
    ...(form.takesEmbeddings
      ? { inputs_embeds: ['float32', [...STEPS, HIDDEN]], num_logits_to_keep: ['int64', []] }
      : { input_ids: ['int64', STEPS] }),
    attention_mask: ['int64', ['batch', 'total']],
    position_ids: ['int64', [3, ...STEPS]],
    ...statePorts(0),
  };
  const outputs = { logits: ['float32', ['batch', 'kept', VOCABULARY]], ...statePorts(1) };
  return onnx(inputs as never, outputs as never, all, constants);
}

/** The graph for a decoder that takes embeddings. It takes pictures too, and reuses a name of the decoder's. */
export function embeddingGraph() {
  return onnx(
    { input_ids: ['int64', STEPS], image_features: ['float32', ['patches', HIDDEN]] },
    { inputs_embeds: ['float32', [...STEPS, HIDDEN]] },
    nodes('kernel = Concat table image_features\ninputs_embeds = Gather kernel input_ids', {
      kernel: { axis: 0n },
    }),
    [weight('table', VOCABULARY, HIDDEN)],
  );
}

/** A tokenizer, a config that nests the decoder's settings as Qwen3.5's does, and `graphs`. */
export function hybridFiles(graphs: Record<string, unknown>) {
  const files = Object.entries(tinyCheckpoint()).filter(([name]) => name.startsWith('tokenizer'));
  const text_config = { hidden_size: HIDDEN, max_position_embeddings: 512, eos_token_id: 258 };
  return { ...Object.fromEntries(files), 'config.json': { text_config }, ...graphs };
}

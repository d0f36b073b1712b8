// Most of Qwen3.5's layers are Gated DeltaNets, and the others have gated attention.
import { z } from 'zod';
import { unzipHeads, type Attention } from '../layers/attention.ts';
import {
  apply,
  multiply,
  reshape,
  sigmoid,
  silu,
  split,
  type Graph,
  type Value,
} from '../layers/graph.ts';
import { linear } from '../layers/linear.ts';
import { headNorm, type Norm } from '../layers/norms.ts';
import { causalConvolution, gatedDeltaRule } from '../layers/recurrent.ts';
import {
  allowOnly,
  attentionOf,
  configSchema,
  family,
  layerType,
  MAX_HEAD_SIZE,
  maybeNested,
  size,
  unsupported,
  width,
} from './family.ts';
import { rowRange, zeroCentered, type GgufForm, type TensorRule } from './gguf.ts';
import { llama, llamaDecoder, type Branch } from './llama.ts';
import { qwen3_5Tower } from './towers/qwen3_5.ts';

export const textSchema = configSchema.extend({
  num_key_value_heads: width.default(4),
  full_attention_interval: size.default(4),
  linear_conv_kernel_dim: size.min(2).max(64).default(4),
  linear_num_key_heads: width.default(16),
  linear_key_head_dim: size.max(MAX_HEAD_SIZE).default(128),
  linear_num_value_heads: width.default(32),
  linear_value_head_dim: size.max(MAX_HEAD_SIZE).default(128),
  attn_output_gate: z.boolean().nullish(),
  output_gate_type: z.string().nullish(),
  /** Not transformers' setting: the columns of `out_proj` have the value heads in GGUF's order. */
  tiled_value_heads: z.boolean().default(false),
});
type Config = z.infer<typeof textSchema>;

/**
 * transformers puts the value heads of one key head side by side. GGUF has the first value head of
 * every key head, then the second of each, and so on. This finds the rows, of which a head has `size`.
 */
function tiledRows(config: Config, size: number): number[] {
  const { linear_num_key_heads: keyHeads, linear_num_value_heads: heads } = config;
  const group = heads / keyHeads;
  return rowRange(0, heads).flatMap((head) =>
    rowRange(((head % group) * keyHeads + Math.floor(head / group)) * size, size),
  );
}

/** For Ollama's files, which may have no chat template. */
const TEMPLATE = String.raw`
{%- macro call(name, values) %}
  {{- '<tool_call>\n<function=' ~ name ~ '>\n' }}
  {%- for key, value in values | items %}
    {{- '<parameter=' ~ key ~ '>\n' ~ (value if value is string else value | tojson) ~ '\n</parameter>\n' }}
  {%- endfor %}
  {{- '</function>\n</tool_call>' }}
{%- endmacro %}

{%- set has_system = messages[0].role == 'system' %}
{%- if has_system or tools %}
  {{- '<|im_start|>system\n' }}
  {%- if tools %}
    {{- '# Tools\n\nYou can call these functions:\n\n<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>\n\n' }}
    {{- 'Write a call in this form, with every required parameter, and write nothing after your calls:\n\n' }}
    {{- call('NAME', {'PARAMETER': 'VALUE'}) ~ '\n\nIf no function helps, just answer.' ~ ('\n\n' if has_system) }}
  {%- endif %}
  {{- (messages[0].content | trim if has_system) ~ '<|im_end|>\n' }}
{%- endif %}

{#- Only the messages since the last question keep their thoughts. #}
{%- set seen = namespace(question=-1) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages %}
  {%- set text = message.content | trim %}
  {%- if message.role == 'tool' %}
    {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' }}
    {{- '\n<tool_response>\n' ~ text ~ '\n</tool_response>' }}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- elif message.role != 'system' %}
    {{- '<|im_start|>' ~ message.role ~ '\n' }}
    {{- '<think>\n' ~ message.reasoning_content | trim ~ '\n</think>\n\n' if loop.index0 > seen.question }}{{ text }}
    {%- for one in message.tool_calls %}
      {{- ('\n\n' if text) if loop.first else '\n' }}{{ call(one.function.name, one.function.arguments) }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false) }}
{%- endif %}`;

export const qwen3_5Gguf = {
  architectures: ['qwen35'],
  config(metadata) {
    metadata.ignore('rope.dimension_sections');
    // Only Ollama writes these.
    metadata.ignore('mrope_sections', 'rope.mrope_section', 'rope.mrope_interleaved');
    metadata.allowOnly('ssm.v_head_reordered', true);
    const heads = metadata.number('ssm.time_step_rank');
    const values = metadata.number('ssm.inner_size');
    return {
      full_attention_interval: metadata.number('full_attention_interval'),
      layer_types: metadata
        .perLayer('attention.recurrent_layers')
        ?.map((isRecurrent) => (isRecurrent ? 'linear_attention' : 'full_attention')),
      linear_conv_kernel_dim: metadata.number('ssm.conv_kernel'),
      linear_num_key_heads: metadata.number('ssm.group_count'),
      linear_key_head_dim: metadata.number('ssm.state_size'),
      linear_num_value_heads: heads,
      linear_value_head_dim: values && heads && values / heads,
      tiled_value_heads: true,
    };
  },
  tensors(config) {
    const keyRows = 2 * config.linear_num_key_heads * config.linear_key_head_dim;
    const values = (): number[] => tiledRows(config, config.linear_value_head_dim);
    const afterKeys = (): number[] => [
      ...rowRange(0, keyRows),
      ...values().map((row) => keyRows + row),
    ];
    const perHead = (name: string): TensorRule => ({ name, rows: () => tiledRows(config, 1) });
    return {
      output_norm: zeroCentered('norm'),
      attn_norm: zeroCentered('input_layernorm'),
      post_attention_norm: zeroCentered('post_attention_layernorm'),
      attn_q_norm: zeroCentered('self_attn.q_norm'),
      attn_k_norm: zeroCentered('self_attn.k_norm'),
      attn_qkv: { name: 'linear_attn.in_proj_qkv', rows: afterKeys },
      ssm_conv1d: { name: 'linear_attn.conv1d', rows: afterKeys },
      attn_gate: { name: 'linear_attn.in_proj_z', rows: values },
      ssm_alpha: perHead('linear_attn.in_proj_a'),
      ssm_beta: perHead('linear_attn.in_proj_b'),
      'ssm_dt.bias': perHead('linear_attn.dt_bias'),
      ssm_dt: perHead('linear_attn.dt_bias'),
      ssm_a: { ...perHead('linear_attn.A_log'), values: (rate) => Math.log(-rate) },
      ssm_norm: 'linear_attn.norm',
      ssm_out: { name: 'linear_attn.out_proj', columns: values },
    };
  },
  tokenizer: () => ({ chatTemplate: TEMPLATE }),
} satisfies GgufForm<Config>;

export const qwen3_5 = family({
  modelTypes: ['qwen3_5', 'qwen3_5_text'],
  schema: maybeNested(textSchema),
  prefix: /^model\.(language_model\.)?/,
  unneeded: { 'its vision tower': /^visual\./, 'its multi-token prediction head': /^mtp\./ },
  balanced: [...llama.balanced, 'linear_attn.in_proj_qkv'],
  gguf: qwen3_5Gguf,
  tower: qwen3_5Tower,
  describe: (graph, config) => describeQwen3_5(graph, config),
});

export function describeQwen3_5(graph: Graph, config: Config, mlp?: Branch): Value {
  allowOnly('attn_output_gate', config.attn_output_gate, true);
  allowOnly('output_gate_type', config.output_gate_type, 'silu', 'swish');
  // A picture's tokens have three rotary positions (towers/qwen3_5.ts). For text, the three are equal.
  const attention = attentionOf(graph, config, { headSize: 256, rotatedShare: 0.25 });
  const norm = { epsilon: config.rms_norm_eps, isZeroCentered: true };
  const mixTokens: Branch = (x, index) => {
    const type = layerType(config, index, 'full_attention', 'linear_attention');
    const attends = type
      ? type === 'full_attention'
      : (index + 1) % config.full_attention_interval === 0;
    return attends ? gatedAttention(x, attention, norm, config) : gatedDeltaNet(x, config);
  };
  return llamaDecoder(graph, config, norm, mixTokens, mlp);
}

function gatedAttention(x: Value, attention: Attention, norm: Norm, config: Config): Value {
  const { queries, keys, size } = attention.heads;
  const bias = config.attention_bias;
  const project = (name: string, heads: number): Value =>
    linear(x, `self_attn.${name}`, heads * size, { bias, precision: 'sensitive' });
  const [query, gate] = unzipHeads(project('q_proj', 2 * queries), size);
  const attended = attention.attend([
    attention.rotate(query, (heads) => headNorm(heads, 'self_attn.q_norm', size, norm)),
    attention.rotate(project('k_proj', keys), (heads) =>
      headNorm(heads, 'self_attn.k_norm', size, norm),
    ),
    project('v_proj', keys),
  ]);
  return linear(multiply(attended, sigmoid(gate)), 'self_attn.o_proj', x.width, { bias });
}

function gatedDeltaNet(x: Value, config: Config): Value {
  const { linear_num_key_heads: keyHeads, linear_key_head_dim: keySize } = config;
  const { linear_num_value_heads: heads, linear_value_head_dim: valueSize } = config;
  if (heads % keyHeads !== 0)
    throw unsupported(
      'linear_num_key_heads',
      keyHeads,
      `only divisors of the ${heads} value heads`,
    );
  const [keys, values] = [keyHeads * keySize, heads * valueSize];
  const projected = linear(x, 'linear_attn.in_proj_qkv', 2 * keys + values, {
    precision: 'sensitive',
  });
  const mixed = causalConvolution(projected, 'linear_attn.conv1d', config.linear_conv_kernel_dim);
  const [query, key, value] = split(silu(mixed), [keys, keys, values]);

  // An error in these two small matrices would compound in the state from token to token.
  const beta = sigmoid(linear(x, 'linear_attn.in_proj_b', heads, { precision: 'exact' }));
  const step = linear(x, 'linear_attn.in_proj_a', heads, { precision: 'exact' });
  const stepBias = x.graph.parameter('linear_attn.dt_bias', { shape: [heads] });
  const rate = x.graph.parameter('linear_attn.A_log', {
    shape: [heads],
    transform: (log) => -Math.exp(log),
  });
  const decay = apply('Mul', apply('Softplus', apply('Add', step, [stepBias])), [rate]);

  const recalled = gatedDeltaRule({ query, key, value, decay, beta }, keySize);
  // Unlike the family's other norms, this one multiplies by its weight as it is stored.
  const normed = headNorm(recalled, 'linear_attn.norm', valueSize, {
    epsilon: config.rms_norm_eps,
  });
  const gated = multiply(normed, silu(linear(x, 'linear_attn.in_proj_z', values)));
  // All heads share the norm's weight, so this input can't be balanced. It gets more bits instead.
  const isTiled = config.tiled_value_heads && heads > keyHeads;
  const input = isTiled ? tile(gated, [keyHeads, heads / keyHeads, valueSize]) : gated;
  return linear(input, 'linear_attn.out_proj', x.width, { precision: 'high' });
}

/** Puts the value heads into the order of `tiledRows`. */
function tile(x: Value, sizes: [keyHeads: number, group: number, size: number]): Value {
  const grouped = reshape(x, sizes, `${x.name}/grouped`);
  const swapped = apply('Transpose', grouped, [], undefined, { perm: [0n, 1n, 3n, 2n, 4n] });
  return reshape(swapped, [x.width], `${x.name}/tiled`);
}

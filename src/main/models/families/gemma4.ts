// Gemma 4 is a Gemma 3 with plain norms, normed values, and larger heads in its full layers. The small
// sizes add an input for each layer, and their later layers attend to earlier layers' keys and values.
// The large ones take their full layers' keys as values too, and one has experts beside each MLP.
import { z } from 'zod';
import { at } from '../../../shared/lists.ts';
import type { Attention } from '../layers/attention.ts';
import { routedExperts, router } from '../layers/experts.ts';
import {
  add,
  apply,
  gelu,
  multiply,
  scaled,
  split,
  type Graph,
  type Value,
} from '../layers/graph.ts';
import { linear, lookUp } from '../layers/linear.ts';
import { eachHead, headNorm, normalize, plainNorm, rmsNorm, type Norm } from '../layers/norms.ts';
import {
  allowOnly,
  attentionOf,
  configSchema,
  expertCount,
  family,
  MAX_HEAD_SIZE,
  maybeNested,
  size,
  unsupported,
  width,
} from './family.ts';
import {
  attentionBranch,
  cappedHead,
  checkGemma,
  geluMlp,
  gemmaSchema,
  gemmaTraits,
  GGUF_NORMS,
  hasWindow,
  patternIn,
  scaledEmbedding,
} from './gemma3.ts';
import type { GgufForm, Metadata, Settings } from './gguf.ts';
import { ropeSchema } from './rope.ts';
import { gemma4Tower } from './towers/gemma4.ts';

const USUAL_ROPES = {
  sliding_attention: ropeSchema.parse({ rope_theta: 10_000 }),
  full_attention: ropeSchema.parse({
    rope_type: 'proportional',
    partial_rotary_factor: 0.25,
    rope_theta: 1_000_000,
  }),
};

const headsSchema = z.looseObject({
  head_dim: size.optional(),
  num_key_value_heads: width.optional(),
});

const textSchema = gemmaSchema.extend({
  vocab_size: size.default(262_144),
  num_hidden_layers: configSchema.shape.num_hidden_layers.default(30),
  sliding_window: size.default(512),
  use_bidirectional_attention: z.string().nullish(),
  pad_token_id: z.int().nonnegative().catch(0),
  // The full layers' heads. Newer versions of transformers write them by the layers' numbers instead.
  global_head_dim: size.nullable().default(512),
  num_global_key_value_heads: width.nullish(),
  per_layer_config: z.record(z.string().regex(/^\d+$/), headsSchema).nullish(),
  attention_k_eq_v: z.boolean().default(false),
  num_kv_shared_layers: z.int().nonnegative().default(0),
  use_double_wide_mlp: z.boolean().default(false),
  hidden_size_per_layer_input: z.int().min(0).max(MAX_HEAD_SIZE).nullable().default(256),
  vocab_size_per_layer_input: z.int().nonnegative().nullable().default(262_144),
  enable_moe_block: z.boolean().default(false),
  num_experts: expertCount.nullish(),
  top_k_experts: size.nullish(),
  moe_intermediate_size: width.nullish(),
  /** The first published configs' name for `moe_intermediate_size`. */
  expert_intermediate_size: width.nullish(),
});
type Config = z.infer<typeof textSchema>;

/** The 12B's type has neither inputs for its layers nor experts, and other defaults. */
function withUnifiedDefaults(given: Settings): Settings {
  if (!String(given.model_type).startsWith('gemma4_unified')) return given;
  const defaults = {
    max_position_embeddings: 262_144,
    sliding_window: 1024,
    use_bidirectional_attention: 'vision',
  };
  return { ...defaults, ...given, hidden_size_per_layer_input: 0, enable_moe_block: false };
}

/** For Ollama's files, which have no chat template. */
const TEMPLATE = String.raw`
{%- macro literal(value, is_schema=false) %}
  {%- if value is string %}<|"|>{{ value }}<|"|>
  {%- elif value is mapping %}
    {{- '{' }}
    {%- for key, inner in value | dictsort %}
      {%- set is_type = is_schema and key == 'type' and inner is string %}
      {{- ',' if not loop.first }}{{ key }}:{{ literal(inner | upper if is_type else inner, is_schema) }}
    {%- endfor %}
    {{- '}' }}
  {%- elif value is sequence %}[{% for item in value %}{{ ',' if not loop.first }}{{ literal(item, is_schema) }}{% endfor %}]
  {%- else %}{{ value | tojson }}
  {%- endif %}
{%- endmacro %}

{%- set has_system = messages[0].role == 'system' %}
{{- bos_token }}
{%- if has_system or tools or enable_thinking %}
  {{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking) ~ (messages[0].content | trim if has_system) }}
  {%- for tool in (tools or []) | map(attribute='function') %}
    {{- '<|tool>declaration:' ~ tool.name ~ '{description:' ~ literal(tool.description or '') }}
    {{- ',parameters:' ~ literal(tool.parameters, true) if tool.parameters }}{{ '}<tool|>' }}
  {%- endfor %}
  {{- '<turn|>\n' }}
{%- endif %}

{#- Calls, their results and the answer make one turn. Only the latest one keeps its thoughts. #}
{%- set seen = namespace(question=-1, calls=[]) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages %}
  {%- if message.role == 'tool' %}
    {%- for call in (seen.calls | selectattr('id', 'equalto', message.tool_call_id) | list)[:1] %}
      {{- '<|tool_response>response:' ~ call.function.name ~ literal({'value': message.content}) ~ '<tool_response|>' }}
    {%- endfor %}
  {%- elif not (loop.first and has_system) %}
    {%- if message.role != 'assistant' or not seen.calls %}
      {{- ('<turn|>\n' if seen.calls) ~ '<|turn>' ~ message.role | replace('assistant', 'model') ~ '\n' }}
    {%- endif %}
    {%- set seen.calls = message.tool_calls or [] %}
    {{- '<|channel>thought\n' ~ message.reasoning ~ '\n<channel|>' if message.reasoning and loop.index0 > seen.question }}
    {{- message.content | trim }}
    {%- for call in seen.calls %}
      {{- '<|tool_call>call:' ~ call.function.name ~ literal(call.function.arguments) ~ '<tool_call|>' }}
    {%- else %}{{ '<turn|>\n' }}
    {%- endfor %}
  {%- endif %}
{%- endfor %}
{{- '<|turn>model\n' if add_generation_prompt and not seen.calls }}`;

const gguf: GgufForm<Config> = {
  architectures: ['gemma4'],
  config(metadata, usual) {
    const { layer_types: types = [] } = patternIn(metadata);
    const localSize = metadata.number('attention.key_length_swa') ?? usual.head_dim;
    metadata.allowOnly('attention.value_length_swa', localSize);
    metadata.allowOnly('rope.dimension_count_swa', localSize);
    const keyHeads = metadata.perLayer('attention.head_count_kv');
    const heads = types?.map((type, index) => ({
      head_dim: type === 'full_attention' ? usual.head_dim : localSize,
      num_key_value_heads: keyHeads?.[index],
    }));
    const widths = metadata.perLayer('feed_forward_length');
    const firstFull = types?.indexOf('full_attention');
    return {
      layer_types: types,
      sliding_window: metadata.number('attention.sliding_window'),
      per_layer_config: Object.fromEntries(heads?.entries() ?? []),
      attention_k_eq_v: !metadata.shapeOf(`blk.${firstFull}.attn_v.weight`),
      num_kv_shared_layers: metadata.number('attention.shared_kv_layers'),
      use_double_wide_mlp: widths?.at(-1) !== widths?.[0],
      hidden_size_per_layer_input: metadata.number('embedding_length_per_layer_input') ?? 0,
      vocab_size_per_layer_input: metadata.shapeOf('per_layer_token_embd.weight')?.[0],
      enable_moe_block: Boolean(usual.num_experts),
      top_k_experts: usual.num_experts_per_tok,
      final_logit_softcapping: metadata.number('final_logit_softcapping'),
      rope_parameters: {
        sliding_attention: { rope_theta: metadata.number('rope.freq_base_swa') },
        full_attention: fullRopeIn(metadata, ropeSchema.parse(usual.rope_parameters ?? {})),
      },
    };
  },
  tensors: () => ({
    ...GGUF_NORMS,
    'layer_output_scale.weight': 'layer_scalar',
    per_layer_token_embd: 'embed_tokens_per_layer',
    per_layer_model_proj: 'per_layer_model_projection',
    per_layer_proj_norm: 'per_layer_projection_norm',
    inp_gate: 'per_layer_input_gate',
    proj: 'per_layer_projection',
    post_norm: 'post_per_layer_input_norm',
    ffn_gate_inp: 'router.proj',
    'ffn_gate_inp.scale': 'router.scale',
    'ffn_down_exps.scale': 'router.per_expert_scale',
    // Ollama's name for the same.
    'ffn_gate_inp.per_expert_scale': 'router.per_expert_scale',
    ffn_gate_exps: 'experts.gate_proj',
    ffn_up_exps: 'experts.up_proj',
    ffn_down_exps: 'experts.down_proj',
    pre_ffw_norm_2: 'pre_feedforward_layernorm_2',
    post_ffw_norm_1: 'post_feedforward_layernorm_1',
    post_ffw_norm_2: 'post_feedforward_layernorm_2',
  }),
  tokenizer: () => ({ addsSpace: 'never', chatTemplate: TEMPLATE }),
};

/** A GGUF file stops the pairs that don't turn by dividing their frequencies by a huge factor. */
function fullRopeIn(metadata: Metadata, usual: Settings): Settings {
  const factors = metadata.factors('rope_freqs') ?? [];
  const turning = factors.filter((factor) => factor === 1).length;
  if (turning === 0 || factors.slice(turning).some((factor) => factor < 1e20)) return usual;
  // Half a pair more, so that rounding down gives the same number again.
  const share = Math.min((turning + 0.5) / factors.length, 1);
  const { rope_theta, factor } = usual;
  return { rope_type: 'proportional', partial_rotary_factor: share, rope_theta, factor };
}

export const gemma4 = family({
  modelTypes: ['gemma4', 'gemma4_text', 'gemma4_unified', 'gemma4_unified_text'],
  schema: maybeNested(z.preprocess(withUnifiedDefaults, textSchema)),
  ...gemmaTraits,
  gguf,
  tower: gemma4Tower,
  describe(graph, config) {
    checkGemma(config);
    // With "vision", only the tokens of a picture see those after them.
    allowOnly('use_bidirectional_attention', config.use_bidirectional_attention, 'vision');
    const norm = { epsilon: config.rms_norm_eps };
    const kinds = kindsOfLayers(graph, config);
    const firstSharing = config.num_hidden_layers - config.num_kv_shared_layers;
    /** The latest keys and values of the windowed layers, and of the full ones. */
    const latest = new Map<Kind['window'], KeysAndValues>();
    const embedded = scaledEmbedding(graph, config);
    const inputs = inputsOfLayers(embedded, config, norm);
    const hidden = graph.layers(embedded, config.num_hidden_layers, (x, index) => {
      const kind = at(kinds, index);
      const shares = index >= firstSharing;
      let stream = attentionBranch(x, config, norm, (normed) => {
        const query = queryOf(normed, kind.attention, config, norm);
        const pair = shares
          ? sharedKeysAndValues(normed, kind, latest.get(kind.window), config)
          : keysAndValuesOf(normed, kind, config, norm);
        latest.set(kind.window, pair);
        return kind.attention.attend([query, pair.key, pair.value], kind.window);
      });
      const widening = shares && config.use_double_wide_mlp ? 2 : 1;
      const dense = geluMlp(stream, widening * config.intermediate_size, norm);
      const mlp = config.enable_moe_block ? withExperts(dense, stream, config, norm) : dense;
      stream = add(stream, rmsNorm(mlp, 'post_feedforward_layernorm', norm), 'mlp_residual');
      const input = inputs[index];
      if (input) stream = add(stream, gatedInput(stream, input, norm), 'input_residual');
      if (graph.found?.has(graph.scoped('layer_scalar')) === false) return stream;
      const scalar = graph.parameter('layer_scalar', { shape: [1] });
      return apply('Mul', stream, [scalar], graph.scoped('output'));
    });
    return cappedHead(hidden, config, norm);
  },
});

/** How a layer attends. Null is no window. */
interface Kind {
  readonly attention: Attention;
  readonly window: number | null;
}

interface KeysAndValues {
  readonly attention: Attention;
  readonly key: Value;
  readonly value: Value;
}

function kindsOfLayers(graph: Graph, config: Config): Kind[] {
  const byLayer = Object.entries(config.per_layer_config ?? {});
  const listed = new Map(byLayer.map(([index, heads]) => [Number(index), heads]));
  for (const [index, heads] of byLayer) {
    const other = Object.keys(heads).find((key) => !(key in headsSchema.shape));
    if (other !== undefined)
      throw unsupported(`per_layer_config.${index}.${other}`, heads[other], 'only heads by layer');
  }
  const ofFullLayers = {
    head_dim: config.global_head_dim ?? undefined,
    num_key_value_heads: config.attention_k_eq_v ? config.num_global_key_value_heads : undefined,
  };
  const made = new Map<string, Attention>();
  return Array.from({ length: config.num_hidden_layers }, (_, index) => {
    // transformers makes the last layer a full one, whatever the config says.
    const isWindowed = hasWindow(config, index, 6) && index < config.num_hidden_layers - 1;
    const type = isWindowed ? 'sliding_attention' : 'full_attention';
    const own = config.per_layer_config || isWindowed ? listed.get(index) : ofFullLayers;
    const settings = {
      head_dim: own?.head_dim ?? config.head_dim,
      num_key_value_heads: own?.num_key_value_heads ?? config.num_key_value_heads,
      rope_parameters: config.rope_parameters?.[type] ?? USUAL_ROPES[type],
      rope_theta: USUAL_ROPES[type].rope_theta,
      rope_scaling: null,
    };
    const key = JSON.stringify(settings);
    // The norms of queries and keys set the size of the scores.
    const attention = made.get(key) ?? attentionOf(graph, { ...config, ...settings }, { scale: 1 });
    made.set(key, attention);
    return { attention, window: isWindowed ? config.sliding_window : null };
  });
}

function project(x: Value, name: string, width: number, config: Config): Value {
  return linear(x, `self_attn.${name}`, width, {
    bias: config.attention_bias,
    precision: 'sensitive',
  });
}

function queryOf(x: Value, attention: Attention, config: Config, norm: Norm): Value {
  const { queries, size } = attention.heads;
  return attention.rotate(project(x, 'q_proj', queries * size, config), (query) =>
    headNorm(query, 'self_attn.q_norm', size, norm),
  );
}

function keysAndValuesOf(x: Value, kind: Kind, config: Config, norm: Norm): KeysAndValues {
  const { attention, window } = kind;
  const { keys, size } = attention.heads;
  const key = project(x, 'k_proj', keys * size, config);
  const value =
    config.attention_k_eq_v && window === null
      ? apply('Identity', key, [], x.graph.scoped('self_attn.v_proj'))
      : project(x, 'v_proj', keys * size, config);
  return {
    attention,
    key: attention.rotate(key, (heads) => headNorm(heads, 'self_attn.k_norm', size, norm)),
    value: eachHead(value, size, (heads) => plainNorm(heads, norm.epsilon)),
  };
}

/** An earlier layer's keys and values, which so become activations that cross the cuts between the two. */
function sharedKeysAndValues(
  x: Value,
  { attention }: Kind,
  earlier: KeysAndValues | undefined,
  config: Config,
): KeysAndValues {
  if (earlier?.attention !== attention) {
    const supported = 'only sharing layers that follow a layer of their own kind';
    throw unsupported('num_kv_shared_layers', config.num_kv_shared_layers, supported);
  }
  const { graph } = x;
  // The published files still hold this layer's own tensors, which nothing reads.
  const matrix = { shape: [earlier.key.width, x.width] };
  graph.tensors.set(graph.scoped('self_attn.k_proj.weight'), matrix);
  graph.tensors.set(graph.scoped('self_attn.v_proj.weight'), matrix);
  graph.tensors.set(graph.scoped('self_attn.k_norm.weight'), { shape: [attention.heads.size] });
  graph.handOn(earlier.key, earlier.value);
  return earlier;
}

/**
 * Each layer's own input, from a second table and from the embedding. All are made in the embedding's
 * block, so the tokens stay there, and a stage is sent the inputs of its own layers alone.
 */
function inputsOfLayers(embedded: Value, config: Config, norm: Norm): Value[] {
  const { graph } = embedded;
  const { hidden_size_per_layer_input: size, num_hidden_layers: count } = config;
  if (!size) return [];
  const rows = config.vocab_size_per_layer_input ?? 0;
  if (rows < config.vocab_size)
    throw unsupported('vocab_size_per_layer_input', rows, 'only a row for every token');
  const ofTokens = lookUp(graph, 'embed_tokens_per_layer', [rows, count * size]);
  const projected = linear(embedded, 'per_layer_model_projection', count * size, {
    precision: 'high',
  });
  // transformers first divides by the root of the hidden size. A norm undoes that, but for its epsilon.
  const epsilon = norm.epsilon * config.hidden_size;
  const normed = headNorm(projected, 'per_layer_projection_norm', size, { epsilon });
  const both = add(normed, scaled(ofTokens, Math.sqrt(size)), 'per_layer_inputs');
  const inputs = split(scaled(both, Math.SQRT1_2), new Array<number>(count).fill(size));
  graph.handOn(...inputs);
  return inputs;
}

/** What a layer's own input adds to the residual stream. */
function gatedInput(stream: Value, input: Value, norm: Norm): Value {
  // These two matrices are small, and nothing balances them.
  const options = { precision: 'high' } as const;
  const gate = gelu(linear(stream, 'per_layer_input_gate', input.width, options));
  const projected = linear(multiply(gate, input), 'per_layer_projection', stream.width, options);
  return rmsNorm(projected, 'post_per_layer_input_norm', norm);
}

/** The router, the experts and the MLP each read the stream through a norm of their own. */
function withExperts(dense: Value, stream: Value, config: Config, norm: Norm): Value {
  const { graph } = stream;
  const { num_experts: count, top_k_experts: chosen } = config;
  const width = config.moe_intermediate_size ?? config.expert_intermediate_size;
  if (!count || !width)
    throw unsupported(
      count ? 'moe_intermediate_size' : 'num_experts',
      null,
      'only experts of a stated size',
    );
  if (!chosen || chosen > count) throw unsupported('top_k_experts', chosen, `only 1 to ${count}`);
  const scale = graph.parameter('router.scale', {
    shape: [stream.width],
    transform: (stored) => stored / Math.sqrt(stream.width),
  });
  const forRouter = normalize(stream, scale, norm.epsilon, graph.scoped('router.input'));
  const routed = routedExperts(
    rmsNorm(stream, 'pre_feedforward_layernorm_2', norm),
    router(forRouter, 'router.proj', count),
    'experts',
    {
      count,
      chosen,
      width,
      renormalizes: true,
      activation: 'gelu',
      scales: 'router.per_expert_scale',
    },
  );
  return add(
    rmsNorm(dense, 'post_feedforward_layernorm_1', norm),
    rmsNorm(routed, 'post_feedforward_layernorm_2', norm),
    'mlp_and_experts',
  );
}

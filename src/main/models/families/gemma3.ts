// Gemma 3 has a norm after each of a layer's two branches, as well as before it. Most layers attend to
// a window, and the others to the whole text, each kind with its own rotation.
import { z } from 'zod';
import { add, scaled, type Graph, type Value } from '../layers/graph.ts';
import { embed, gatedMlp, head, linear } from '../layers/linear.ts';
import { headNorm, rmsNorm, type Norm } from '../layers/norms.ts';
import {
  allowOnly,
  attentionOf,
  configSchema,
  family,
  layerType,
  maybeNested,
  positions,
  QUERY_KEY_VALUE,
  size,
  tablesOf,
  unsupported,
  width,
} from './family.ts';
import { USUAL_TENSORS, zeroCentered, type GgufForm, type Metadata } from './gguf.ts';
import { llama } from './llama.ts';
import { ropeSchema } from './rope.ts';
import { gemma3Tower } from './towers/gemma3.ts';

const GELU = 'gelu_pytorch_tanh';
const positive = z.number().positive();

/** What Gemma 3 and 4 share. A published config leaves out whatever has its default. */
export const gemmaSchema = configSchema.extend({
  hidden_size: width.default(2304),
  intermediate_size: width.default(9216),
  num_attention_heads: width.default(8),
  num_key_value_heads: width.default(4),
  head_dim: size.default(256),
  max_position_embeddings: positions.default(131_072),
  tie_word_embeddings: z.boolean().default(true),
  hidden_act: z.string().default(GELU),
  hidden_activation: z.string().nullish(),
  attn_logit_softcapping: z.number().nullish(),
  final_logit_softcapping: positive.nullish(),
  rope_parameters: ropeSchema
    .extend({ sliding_attention: ropeSchema.nullish(), full_attention: ropeSchema.nullish() })
    .nullish(),
});
type GemmaConfig = z.infer<typeof gemmaSchema>;

export const gemmaTraits = {
  // Only `hidden_activation` counts. Older configs also have a `hidden_act`, which may say "gelu".
  activations: [GELU, 'gelu'],
  prefix: /^(model\.)?(language_model\.)?(model\.)?/,
  unneeded: {
    'its vision tower': /^(vision_tower|vision_embedder|embed_vision|multi_modal_projector)\./,
    'its audio tower': /^(audio_tower|embed_audio)\./,
  },
  // The norms after the branches read results, which balancing leaves as they are.
  balanced: llama.balanced,
};

/** The norms of a layer, by their names in a GGUF file. */
export const GGUF_NORMS = {
  attn_norm: USUAL_TENSORS.attn_norm,
  attn_q_norm: USUAL_TENSORS.attn_q_norm,
  attn_k_norm: USUAL_TENSORS.attn_k_norm,
  post_attention_norm: 'post_attention_layernorm',
  ffn_norm: 'pre_feedforward_layernorm',
  post_ffw_norm: 'post_feedforward_layernorm',
  output_norm: USUAL_TENSORS.output_norm,
};

const textSchema = gemmaSchema.extend({
  vocab_size: size.default(262_208),
  num_hidden_layers: configSchema.shape.num_hidden_layers.default(26),
  query_pre_attn_scalar: positive.default(256),
  sliding_window: size.nullable().default(4096),
  sliding_window_pattern: size.nullish(),
  rope_local_base_freq: positive.nullish(),
  use_bidirectional_attention: z.boolean().nullish(),
});
type Config = z.infer<typeof textSchema>;

/** The published sizes' numbers of layers. GGUF files leave out what differs between them. */
const LAYERS_OF = { '1B': 26, '4B': 34, '12B': 48, '27B': 62 };

/** For Ollama's files, which have none. The model knows no system turn, so that text opens the first one. */
const TEMPLATE = `{{ bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
  {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\\n' }}
  {%- if has_system and loop.first %}{{ messages[0].content + '\\n\\n' }}{% endif %}
  {{- (message.content or '') | trim + '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}`;

const gguf: GgufForm<Config> = {
  architectures: ['gemma3'],
  config(metadata, usual) {
    const layers = metadata.layerCount;
    const { hidden_size, num_attention_heads, head_dim = 256 } = usual;
    const local = metadata.number('rope.local.freq_base');
    // Ollama's files lack the stretch of the larger sizes, and give the 1B a cap that it doesn't have.
    const isOllamas = local !== undefined || usual.rms_norm_eps === undefined;
    const isStretched = isOllamas && layers > LAYERS_OF['1B'] && isPublishedSize(layers);
    const cap = metadata.number('final_logit_softcapping');
    const window = metadata.number('attention.sliding_window');
    return {
      query_pre_attn_scalar:
        layers === LAYERS_OF['27B'] ? Number(hidden_size) / Number(num_attention_heads) : head_dim,
      final_logit_softcapping: cap && !(isOllamas && layers === LAYERS_OF['1B']) ? cap : null,
      ...(window
        ? { sliding_window: window, ...patternIn(metadata) }
        : { sliding_window_pattern: 1 }),
      rope_theta: metadata.number('rope.global.freq_base'),
      rope_local_base_freq: metadata.number('rope.freq_base_swa') ?? local,
      rope_parameters: {
        full_attention: {
          ...(isStretched && { type: 'linear', factor: 8 }),
          ...ropeSchema.parse(usual.rope_parameters ?? {}),
        },
      },
    };
  },
  tensors: () =>
    Object.fromEntries(Object.entries(GGUF_NORMS).map(([own, name]) => [own, zeroCentered(name)])),
  tokenizer: () => ({ addsSpace: 'never', chatTemplate: TEMPLATE }),
};

export const gemma3 = family({
  modelTypes: ['gemma3', 'gemma3_text'],
  schema: maybeNested(textSchema),
  ...gemmaTraits,
  gguf,
  tower: gemma3Tower,
  describe(graph, config) {
    checkGemma(config);
    allowOnly('use_bidirectional_attention', config.use_bidirectional_attention, false);
    const { sliding_attention: local, full_attention: global } = config.rope_parameters ?? {};
    const scale = config.query_pre_attn_scalar ** -0.5;
    // The older settings, `rope_theta` and `rope_scaling`, are those of the full layers.
    const stretched = config.rope_scaling && { ...global, ...config.rope_scaling };
    const full = attentionOf(
      graph,
      { ...config, rope_parameters: global, rope_scaling: stretched },
      { scale, theta: 1_000_000 },
    );
    const localTheta = config.rope_local_base_freq;
    const windowed = attentionOf(
      graph,
      { ...config, rope_parameters: local, rope_scaling: null, rope_theta: localTheta },
      { scale },
    );
    const norm = { epsilon: config.rms_norm_eps, isZeroCentered: true };
    const bias = config.attention_bias;
    const embedded = scaledEmbedding(graph, config);
    const hidden = graph.layers(embedded, config.num_hidden_layers, (x, index) => {
      const isWindowed = hasWindow(config, index, config.sliding_window_pattern ?? 6);
      const attention = isWindowed ? windowed : full;
      const stream = attentionBranch(x, config, norm, (normed) => {
        const projected = attention.project(normed, QUERY_KEY_VALUE, {
          bias,
          query: (query) => headNorm(query, 'self_attn.q_norm', config.head_dim, norm),
          key: (key) => headNorm(key, 'self_attn.k_norm', config.head_dim, norm),
        });
        return attention.attend(projected, isWindowed ? config.sliding_window : null);
      });
      const mlp = geluMlp(stream, config.intermediate_size, norm);
      return add(stream, rmsNorm(mlp, 'post_feedforward_layernorm', norm), 'output');
    });
    return cappedHead(hidden, config, norm);
  },
});

function isPublishedSize(layers: number): boolean {
  return Object.values(LAYERS_OF).includes(layers);
}

/** Which layers of a GGUF file have the window: a flag for each, or the length of a repeating pattern. */
export function patternIn(
  metadata: Metadata,
): Pick<Config, 'layer_types' | 'sliding_window_pattern'> {
  const flags = z.array(z.union([z.boolean(), z.number()]));
  const pattern = metadata.read('attention.sliding_window_pattern', z.union([size, flags]));
  if (!Array.isArray(pattern)) return { sliding_window_pattern: pattern };
  return { layer_types: pattern.map((flag) => (flag ? 'sliding_attention' : 'full_attention')) };
}

export function checkGemma(config: GemmaConfig): void {
  allowOnly('hidden_activation', config.hidden_activation, GELU, 'gelu_new');
  // Gemma 2 had this cap. transformers reads it and doesn't apply it, whereas vLLM does.
  allowOnly('attn_logit_softcapping', config.attn_logit_softcapping, null);
  const rope = config.rope_parameters;
  const hasKinds = rope?.sliding_attention ?? rope?.full_attention;
  if (!hasKinds && (rope?.rope_theta ?? rope?.factor))
    throw unsupported('rope_parameters', rope, 'only a rotation for each of the "layer_types"');
}

/** Without `layer_types`, the last layer of each `pattern` attends to the whole text. */
export function hasWindow(config: GemmaConfig, index: number, pattern: number): boolean {
  const type = layerType(config, index, 'full_attention', 'sliding_attention');
  return type ? type === 'sliding_attention' : (index + 1) % pattern !== 0;
}

/** The table stays as it is, since the head reads it too. */
export function scaledEmbedding(graph: Graph, config: GemmaConfig): Value {
  return scaled(embed(graph, tablesOf(config)), Math.sqrt(config.hidden_size));
}

/** The residual stream after attention, which `attend` computes up to its last projection. */
export function attentionBranch(
  x: Value,
  { attention_bias: bias }: GemmaConfig,
  norm: Norm,
  attend: (normed: Value) => Value,
): Value {
  const attended = attend(rmsNorm(x, 'input_layernorm', norm));
  const mixed = linear(attended, 'self_attn.o_proj', x.width, { bias });
  return add(x, rmsNorm(mixed, 'post_attention_layernorm', norm), 'residual');
}

/** The MLP, with the norm before it. */
export function geluMlp(stream: Value, width: number, norm: Norm): Value {
  const normed = rmsNorm(stream, 'pre_feedforward_layernorm', norm);
  const { ffn_gate: gate, ffn_up: up, ffn_down: down } = USUAL_TENSORS;
  return gatedMlp(normed, { gate, up, down }, width, { activation: 'gelu' });
}

export function cappedHead(hidden: Value, config: GemmaConfig, norm: Norm): Value {
  const cap = config.final_logit_softcapping;
  return head(rmsNorm(hidden, 'norm', norm), tablesOf(config), { cap });
}

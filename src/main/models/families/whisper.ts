// Whisper (Radford et al., 2022): an encoder that hears one window of sound, and a decoder that writes
// what was said in it. Each is a graph of its own. Distil-Whisper and turbo only have fewer decoder layers.
import { z } from 'zod';
import { MAX_LAYERS } from '../cut/decoder-ports.ts';
import { Attention } from '../layers/attention.ts';
import { asTokens, convolution } from '../layers/convolution.ts';
import { attendToEncoded } from '../layers/cross-attention.ts';
import { ACTIVATIONS, layerNorm, plainMlp, selfAttention } from '../layers/encoder.ts';
import { add, apply, type Graph, type Value } from '../layers/graph.ts';
import { embed, head, linear } from '../layers/linear.ts';
import type { Ports } from '../layers/stateless.ts';
import { size, unsupported, width } from './family.ts';
import { activationOf } from './stateless.ts';

export const WHISPER = 'whisper';
export const FEATURES = 'input_features';

const EPSILON = 1e-5;

/** The defaults are transformers'. */
export const whisperSchema = z.object({
  d_model: width.default(384),
  num_mel_bins: size.max(256).default(80),
  vocab_size: size.default(51_865),
  activation_function: z.string().default('gelu'),
  max_source_positions: size.max(6000).default(1500),
  max_target_positions: size.min(8).max(8192).default(448),
  encoder_layers: size.max(MAX_LAYERS).default(4),
  encoder_attention_heads: width.default(6),
  encoder_ffn_dim: width.default(1536),
  decoder_layers: size.max(MAX_LAYERS).default(4),
  decoder_attention_heads: width.default(6),
  decoder_ffn_dim: width.default(1536),
  tie_word_embeddings: z.boolean().default(true),
});
export type WhisperConfig = z.infer<typeof whisperSchema>;

/** A tensor's name in one of the two graphs, after `encoder.` or `decoder.`. */
export function identify(stored: string): string {
  return stored.replace(
    /^(model\.)?(encoder\.|decoder\.)?/,
    (_, __, half?: string) => half ?? 'decoder.',
  );
}

export function describeEncoder(graph: Graph, config: WhisperConfig): Ports {
  const { d_model: hidden, num_mel_bins: bins, max_source_positions: positions } = config;
  const { queries: heads } = headsOf(config, 'encoder_attention_heads');
  const convolve = (x: Value, name: string, stride: number): Value =>
    ACTIVATIONS.gelu(convolution(x, name, hidden, { kernel: [3], stride, padding: 1, bias: true }));
  const features = { graph, name: FEATURES, width: bins };
  const frames = asTokens(convolve(convolve(features, 'conv1', 1), 'conv2', 2));
  const table = graph.parameter('embed_positions.weight', { shape: [positions, hidden] });
  const last = graph.layers(apply('Add', frames, [table]), config.encoder_layers, (x) => {
    const normed = layerNorm(x, 'self_attn_layer_norm', EPSILON);
    const attended = selfAttention(normed, projectionsOf('self_attn'), { heads });
    return withMlp(add(x, attended, 'attended'), config, config.encoder_ffn_dim);
  });
  const encoded = layerNorm(last, 'layer_norm', EPSILON);
  return {
    inputs: { [FEATURES]: ['float32', [1, bins, 2 * positions]] },
    outputs: { last_hidden_state: [encoded, [1, positions, hidden]] },
  };
}

/** Returns the logits. */
export function describeDecoder(graph: Graph, config: WhisperConfig): Value {
  const { d_model: hidden, max_source_positions: positions } = config;
  const heads = headsOf(config, 'decoder_attention_heads');
  const attention = new Attention(graph, heads, undefined);
  const tables = {
    names: ['embed_tokens.weight', 'proj_out.weight'],
    isTied: config.tie_word_embeddings,
    width: hidden,
    vocabularySize: config.vocab_size,
  } as const;
  const table = graph.parameter('embed_positions.weight', {
    shape: [config.max_target_positions, hidden],
  });
  const places = graph.node('Gather', [table, 'position_ids'], ['places']);
  const embedded = apply('Add', embed(graph, tables), [places]);
  // The keys have no bias in the files, and so get none.
  const project = (x: Value, name: string): Value =>
    linear(x, name, hidden, { bias: true, precision: 'sensitive' });
  const last = graph.layers(embedded, config.decoder_layers, (x) => {
    const [query, key, value, output] = projectionsOf('self_attn');
    const normed = layerNorm(x, 'self_attn_layer_norm', EPSILON);
    const attended = attention.attend([
      project(normed, query),
      project(normed, key),
      project(normed, value),
    ]);
    const stream = add(x, linear(attended, output, hidden, { bias: true }), 'attended');
    const asking = layerNorm(stream, 'encoder_attn_layer_norm', EPSILON);
    const heard = attendToEncoded(asking, projectionsOf('encoder_attn'), heads.queries, positions);
    return withMlp(add(stream, heard, 'heard'), config, config.decoder_ffn_dim);
  });
  return head(layerNorm(last, 'layer_norm', EPSILON), tables);
}

function withMlp(x: Value, config: WhisperConfig, mlpWidth: number): Value {
  const activation = activationOf('activation_function', config.activation_function);
  const normed = layerNorm(x, 'final_layer_norm', EPSILON);
  return add(x, plainMlp(normed, ['fc1', 'fc2'], mlpWidth, activation), 'output');
}

function projectionsOf(name: string): [query: string, key: string, value: string, output: string] {
  return [`${name}.q_proj`, `${name}.k_proj`, `${name}.v_proj`, `${name}.out_proj`];
}

function headsOf(
  config: WhisperConfig,
  setting: `${'encoder' | 'decoder'}_attention_heads`,
): Attention['heads'] {
  const count = config[setting];
  const headSize = config.d_model / count;
  if (headSize % 8 === 0) return { queries: count, keys: count, size: headSize };
  throw unsupported(setting, count, 'only heads whose size is a multiple of 8');
}

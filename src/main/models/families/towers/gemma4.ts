// Gemma 4's tower has layers like those of its text model, and takes a picture in its own shape. The
// 12B, which transformers calls unified, has no layers: it projects one large patch for each token.
import { z } from 'zod';
import { attendToAll, layerNorm } from '../../layers/encoder.ts';
import { add, apply, multiply, scaled, type Value } from '../../layers/graph.ts';
import { linear } from '../../layers/linear.ts';
import { eachHead, headNorm, plainNorm, rmsNorm } from '../../layers/norms.ts';
import {
  axialRotary,
  compute,
  indexOf,
  numbers,
  pooled,
  positionTable,
  type Patches,
} from '../../layers/patches.ts';
import { allowOnly, unsupported, type Config as TextConfig } from '../family.ts';
import { activationOf } from '../stateless.ts';
import {
  coloursOf,
  isGguf,
  layerCount,
  namedToken,
  read,
  side,
  towerWidth,
  usualSettingsOf,
  type TowerForm,
} from './tower.ts';

interface Text extends TextConfig {
  readonly use_bidirectional_attention?: string | null;
  readonly hidden_size_per_layer_input: number | null;
  readonly pad_token_id: number;
}

const visionSchema = z.object({
  hidden_size: towerWidth.default(768),
  intermediate_size: towerWidth.default(3072),
  num_hidden_layers: layerCount.default(16),
  num_attention_heads: towerWidth.default(12),
  num_key_value_heads: towerWidth.nullish(),
  head_dim: z.int().min(4).max(4096).default(64),
  hidden_activation: z.string().default('gelu_pytorch_tanh'),
  rms_norm_eps: z.number().positive().default(1e-6),
  rope_parameters: z.object({ rope_theta: z.number().positive().nullish() }).nullish(),
  pooling_kernel_size: side.default(3),
  patch_size: side.default(16),
  position_embedding_size: towerWidth.default(10_240),
  use_clipped_linears: z.boolean().default(false),
  standardize: z.boolean().default(false),
  // The unified model's
  mm_embed_dim: towerWidth.default(3840),
  mm_posemb_size: towerWidth.default(1120),
  is_gguf: isGguf,
});
type Config = z.infer<typeof visionSchema>;

const processorSchema = z.object({ max_soft_tokens: z.int().positive().default(280) });

export const gemma4Tower: TowerForm<Text> = {
  names: [
    [/^(model\.)?(vision_tower\.(encoder\.)?|vision_embedder\.|embed_vision\.)/, ''],
    [/^(multimodal_embedder\.)?embedding_projection\./, 'mm.input_projection.'],
    [/^(patch_embedder\.input_proj|patch_dense)\./, 'patch_embd.'],
    [/^(patch_embedder\.position_embedding_table|pos_embedding)$/, 'position_embd.weight'],
    [/^patch_ln([12])\./, 'patch_norm.$1.'],
    [/^pos_norm\./, 'patch_norm.3.'],
    ['.linear.', '.'],
    ['.self_attn.o_proj.', '.attn_out.'],
    [/\.self_attn\.(\w)_proj\./, '.attn_$1.'],
    [/\.self_attn\.(\w)_norm\./, '.attn_$1_norm.'],
    [/\.mlp\.(\w+)_proj\./, '.ffn_$1.'],
    ['.input_layernorm.', '.ln1.'],
    ['.post_attention_layernorm.', '.attn_post_norm.'],
    ['.pre_feedforward_layernorm.', '.ln2.'],
    ['.post_feedforward_layernorm.', '.ffn_post_norm.'],
    // Ollama also keeps the bounds of all its clipped matrices in one tensor.
    [/^clamp_data$/, ''],
  ],
  projectors: ['gemma4v', 'gemma4uv'],
  filesOf(projector, text) {
    const [, positions, width] = projector.shapeOf('position_embd.weight') ?? [];
    const isUnified = projector.shapeOf('patch_norm.1.weight') !== undefined;
    const vision_config = {
      ...(isUnified ? { is_gguf: true } : usualSettingsOf(projector)),
      patch_size: projector.get('patch_size'),
      head_dim: projector.shapeOf('layers.0.attn_q_norm.weight')?.[0],
      rms_norm_eps: projector.get('attention.layer_norm_epsilon'),
      pooling_kernel_size: projector.get('projector.scale_factor'),
      position_embedding_size: positions,
      use_clipped_linears: projector.shapeOf('layers.0.attn_q.input_min') !== undefined,
      standardize: projector.shapeOf('std_bias') !== undefined,
      mm_embed_dim: width,
      mm_posemb_size: positions,
    };
    // No file says so, but of the published sizes only the two with inputs for their layers are causal.
    const use_bidirectional_attention = text.hidden_size_per_layer_input ? null : 'vision';
    const model_type = isUnified ? 'gemma4_unified' : 'gemma4';
    return { config: { model_type, vision_config, use_bidirectional_attention }, processor: {} };
  },
  build({ config: json, processor, tokenizer }, text) {
    const config = read(visionSchema, json.vision_config);
    const { max_soft_tokens: tokens } = read(processorSchema, processor, 'processor_config.json');
    const { patch_size: patch, pooling_kernel_size: merge } = config;
    const isUnified = json.model_type === 'gemma4_unified';
    const attention = text.use_bidirectional_attention ?? json.use_bidirectional_attention;
    return {
      patching: {
        fit: { kind: 'fill', tokens },
        ...(isUnified ? { patch: patch * merge, merge: 1 } : { patch, merge }),
        channels_last: !config.is_gguf,
        ...coloursOf(processor, { filter: 'bicubic', normalizes: false }),
      },
      text: {
        placeholder: namedToken(tokenizer, 'image_token', '<|image|>'),
        begin: namedToken(tokenizer, 'boi_token', '<|image>'),
        end: namedToken(tokenizer, 'eoi_token', '<image|>'),
        margin: '',
      },
      // The layers' own inputs come partly from the tokens.
      filler: text.pad_token_id,
      // For the unified model, transformers does as for the others only with a static cache.
      bidirectional: attention !== 'vision' ? undefined : isUnified ? 'all' : 'windowed',
      describe(patches) {
        const states = (isUnified ? projected : encoded)(patches, config);
        const normed = plainNorm(states, config.rms_norm_eps);
        return linear(normed, 'mm.input_projection', text.hidden_size);
      },
    };
  },
};

/** A learned position for the column and one for the row. Their tables follow each other, or alternate. */
function withPositions(x: Value, patches: Patches, count: number, alternates = false): Value {
  const lookUp = positionTable(x.graph, 2 * count, x.width);
  const [step, offset] = alternates ? [2, 1] : [1, count];
  const ofColumn = lookUp(indexOf(patches.columns, step, 0));
  const both = compute('Add', ofColumn, [lookUp(indexOf(patches.rows, step, offset))]);
  return add(x, both, 'embedded');
}

function projected(patches: Patches, config: Config): Value {
  const norm = (x: Value, index: number): Value => layerNorm(x, `patch_norm.${index}`, 1e-5);
  const dense = linear(norm(patches.pixels, 1), 'patch_embd', config.mm_embed_dim, { bias: true });
  return norm(withPositions(norm(dense, 2), patches, config.mm_posemb_size, !config.is_gguf), 3);
}

function encoded(patches: Patches, config: Config): Value {
  const { graph } = patches.pixels;
  const { hidden_size: width, num_attention_heads: heads, head_dim: size } = config;
  allowOnly('vision_config.num_key_value_heads', config.num_key_value_heads, heads);
  if (size % 4 !== 0) throw unsupported('vision_config.head_dim', size, 'only multiples of 4');
  const activation = activationOf('vision_config.hidden_activation', config.hidden_activation);
  const norm = { epsilon: config.rms_norm_eps };
  const project = config.use_clipped_linears ? clippedLinear : linear;
  const theta = config.rope_parameters?.rope_theta ?? 100;
  const turn = axialRotary(patches, { size, theta, pairsQuarters: true }, [
    ...(['columns', 'columns', 'rows', 'rows'] as const),
  ]);
  const centred = compute('Sub', scaled(patches.pixels, 2), [numbers(graph, 'float32', 1)]);
  const ofPixels = linear(centred, 'patch_embd', width, { precision: 'exact' });
  const embedded = withPositions(ofPixels, patches, config.position_embedding_size);
  const hidden = graph.layers(embedded, config.num_hidden_layers, (x) => {
    const normed = rmsNorm(x, 'ln1', norm);
    const turned = (name: string): Value =>
      turn(headNorm(project(normed, name, heads * size), `${name}_norm`, size, norm));
    const values = project(normed, 'attn_v', heads * size);
    const value = eachHead(values, size, (head) => plainNorm(head, norm.epsilon));
    const attended = attendToAll([turned('attn_q'), turned('attn_k'), value], { heads, scale: 1 });
    const mixed = rmsNorm(project(attended, 'attn_out', width), 'attn_post_norm', norm);
    const stream = add(x, mixed, 'residual');
    const inner = rmsNorm(stream, 'ln2', norm);
    const widened = (name: string): Value => project(inner, name, config.intermediate_size);
    const gated = multiply(activation(widened('ffn_gate')), widened('ffn_up'));
    return add(stream, rmsNorm(project(gated, 'ffn_down', width), 'ffn_post_norm', norm), 'output');
  });
  const tokens = scaled(pooled(hidden, patches), Math.sqrt(width));
  if (!config.standardize) return tokens;
  const weight = (name: string): string => graph.parameter(name, { shape: [width] });
  return apply('Mul', apply('Sub', tokens, [weight('std_bias')]), [weight('std_scale')]);
}

/** The small sizes' towers were trained with bounds on what enters each matrix, and on what leaves it. */
function clippedLinear(x: Value, name: string, width: number): Value {
  const { graph } = x;
  const clip = (value: Value, place: string): Value => {
    const bounds = ['min', 'max'].map((bound) =>
      graph.parameter(`${name}.${place}_${bound}`, { shape: [1] }),
    );
    return apply('Clip', value, bounds, graph.scoped(`${name}/clipped_${place}`));
  };
  return clip(linear(clip(x, 'input'), name, width), 'output');
}

// Gemma 3's tower is SigLIP, a ViT for squares of one size. Each token is the mean of a square of patches.
import { z } from 'zod';
import { layerNorm, plainMlp, selfAttention } from '../../layers/encoder.ts';
import { add, apply, type Value } from '../../layers/graph.ts';
import { linear } from '../../layers/linear.ts';
import { rmsNorm } from '../../layers/norms.ts';
import { indexOf, pooled, positionTable, type Patches } from '../../layers/patches.ts';
import { allowOnly, unsupported, type Config as Text } from '../family.ts';
import { activationOf } from '../stateless.ts';
import {
  coloursOf,
  isGguf,
  layerCount,
  namedToken,
  normalizingOf,
  read,
  side,
  towerWidth,
  usualSettingsOf,
  type TowerForm,
} from './tower.ts';

const visionSchema = z.object({
  hidden_size: towerWidth.default(768),
  intermediate_size: towerWidth.default(3072),
  num_hidden_layers: layerCount.default(12),
  num_attention_heads: towerWidth.default(12),
  num_channels: z.int().nullish(),
  image_size: z.int().min(1).max(4096).default(224),
  patch_size: side.default(16),
  hidden_act: z.string().default('gelu_pytorch_tanh'),
  layer_norm_eps: z.number().positive().default(1e-6),
  is_gguf: isGguf,
  /** Not transformers' setting: the first GGUF files call an MLP's first matrix `ffn_down`. */
  swaps_mlp: z.boolean().default(false),
});
type Config = z.infer<typeof visionSchema>;

const configSchema = z.object({
  vision_config: visionSchema,
  mm_tokens_per_image: z.int().positive().default(256),
});

export const gemma3Tower: TowerForm<Text> = {
  names: [
    [/^(model\.)?vision_tower\.(vision_model\.)?(embeddings\.|encoder\.)?/, ''],
    // SigLIP's own head, which Gemma doesn't use.
    [/^head\..*/, ''],
    [/^((model\.)?multi_modal_projector|mm)\.mm_/, 'mm.'],
    ['input_projection_weight', 'input_projection.weight'],
    [/^(patch|position)_embedding\./, '$1_embd.'],
    ['post_layernorm.', 'post_ln.'],
    [/\.layer_norm([12])\./, '.ln$1.'],
    [/\.self_attn\.(\w+)_proj\./, '.attn_$1.'],
    ['.attn_output.', '.attn_out.'],
    ['.mlp.fc1.', '.ffn_up.'],
    ['.mlp.fc2.', '.ffn_down.'],
  ],
  projectors: ['gemma3'],
  filesOf(projector) {
    const usual = usualSettingsOf(projector);
    const image_size = projector.get('image_size');
    const vision_config = {
      ...usual,
      image_size,
      layer_norm_eps: projector.get('attention.layer_norm_epsilon'),
      swaps_mlp: projector.shapeOf('layers.0.ffn_up.weight')?.[1] !== usual.hidden_size,
    };
    const token = Number(usual.patch_size) * Number(projector.get('projector.scale_factor') ?? 4);
    const config = { vision_config, mm_tokens_per_image: (Number(image_size) / token) ** 2 };
    return { config, processor: normalizingOf(projector) };
  },
  build({ config: json, processor, tokenizer }, text) {
    const { vision_config: config, mm_tokens_per_image: tokens } = read(configSchema, json);
    allowOnly('vision_config.num_channels', config.num_channels, 3);
    const merge = config.image_size / config.patch_size / Math.sqrt(tokens);
    if (!Number.isInteger(merge) || !Number.isInteger(Math.sqrt(tokens)))
      throw unsupported('mm_tokens_per_image', tokens, 'only squares of whole patches');
    const begin = namedToken(tokenizer, 'boi_token', '<start_of_image>');
    const end = namedToken(tokenizer, 'eoi_token', '<end_of_image>');
    return {
      patching: {
        fit: { kind: 'square', side: Math.sqrt(tokens) },
        patch: config.patch_size,
        merge,
        channels_last: false,
        ...coloursOf(processor, { filter: 'bilinear', normalizes: true }),
      },
      text: { placeholder: begin, begin, end, margin: '\n\n' },
      bidirectional: 'all',
      describe: (patches) => describe(patches, config, text.hidden_size),
    };
  },
};

function describe(patches: Patches, config: Config, textWidth: number): Value {
  const { graph } = patches.pixels;
  const { hidden_size: width, layer_norm_eps: epsilon, num_attention_heads: heads } = config;
  const activation = activationOf('vision_config.hidden_act', config.hidden_act);
  const count = config.image_size / config.patch_size;
  const embedded = add(
    linear(patches.pixels, 'patch_embd', width, { bias: true, precision: 'exact' }),
    positionTable(graph, count ** 2, width)(indexOf(patches.rows, count, patches.columns)),
    'embedded',
  );
  const [up, down] = config.swaps_mlp ? ['ffn_down', 'ffn_up'] : ['ffn_up', 'ffn_down'];
  const hidden = graph.layers(embedded, config.num_hidden_layers, (x) => {
    const names = ['attn_q', 'attn_k', 'attn_v', 'attn_out'] as const;
    const stream = add(
      x,
      selfAttention(layerNorm(x, 'ln1', epsilon), names, { heads }),
      'residual',
    );
    const inner = layerNorm(stream, 'ln2', epsilon);
    return add(stream, plainMlp(inner, [up, down], config.intermediate_size, activation), 'output');
  });
  const tokens = pooled(layerNorm(hidden, 'post_ln', epsilon), patches);
  // Both converters to GGUF add the 1 to this norm's weight.
  const normed = rmsNorm(tokens, 'mm.soft_emb_norm', { epsilon, isZeroCentered: !config.is_gguf });
  // Unlike all other matrices, this one has a row for each of its inputs.
  const matrix = graph.parameter('mm.input_projection.weight', { shape: [width, textWidth] });
  return { ...apply('MatMul', normed, [matrix]), width: textWidth };
}

import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { MAX_LAYERS } from '../cut/decoder-ports.ts';
import { MAX_ROW_WIDTH } from './safetensors.ts';

const MAX_HEAD_SIZE = 4096;
/** Positions times head size. Each of the two rotary tables, made in memory, then has 1 GiB. */
const MAX_ROTARY_SIZE = 2 ** 29;

const size = z.int().positive();
const width = size.max(MAX_ROW_WIDTH);
const ropeSchema = z.looseObject({
  rope_type: z.string().nullish(),
  type: z.string().nullish(),
  rope_theta: z.number().positive().nullish(),
  partial_rotary_factor: z.number().nullish(),
  factor: z.number().positive().default(1),
  low_freq_factor: z.number().positive().default(1),
  high_freq_factor: z.number().positive().default(4),
  original_max_position_embeddings: size.nullish(),
});

const configSchema = z.object({
  hidden_size: width,
  intermediate_size: width,
  num_hidden_layers: size.max(MAX_LAYERS),
  num_attention_heads: width,
  num_key_value_heads: width.nullish(),
  head_dim: size.nullish(),
  max_position_embeddings: size.max(2 ** 24).optional(),
  original_max_position_embeddings: size.nullish(),
  attention_bias: z.boolean().nullish(),
  mlp_bias: z.boolean().nullish(),
  rms_norm_eps: z.number().positive().default(1e-6),
  is_causal: z.boolean().nullish(),
  hidden_act: z.string().default('silu'),
  tie_word_embeddings: z.boolean().default(false),
  partial_rotary_factor: z.number().nullish(),
  // transformers 5 writes rope_parameters; earlier versions the other two.
  rope_parameters: ropeSchema.nullish(),
  rope_scaling: z.preprocess(
    (value) => (isDeepStrictEqual(value, {}) ? null : value),
    ropeSchema.nullish(),
  ),
  rope_theta: z.number().positive().nullish(),
  sliding_window: size.nullable().default(4096),
  use_sliding_window: z.boolean().default(false),
  max_window_layers: z.int().default(28),
  layer_types: z.array(z.string()).nullish(),
  quantization_config: z.unknown().optional(),
});
type Config = z.infer<typeof configSchema>;

/** How a family differs from Llama. */
interface Family {
  readonly defaultPositions: number;
  readonly biased?: (config: Config) => string[];
  /** Whether each head's query and key are normalised before they are rotated. */
  readonly headNorms?: boolean;
  readonly defaultHeadSize?: number;
  /** Whether a layer attends only to the last `sliding_window` tokens. */
  readonly slides?: (config: Config, layer: number) => boolean;
}

const slidesInUpperLayers: Family['slides'] = (config, layer) =>
  config.use_sliding_window &&
  (config.layer_types
    ? config.layer_types[layer] === 'sliding_attention'
    : layer >= config.max_window_layers);

const attentionBias = (config: Config): string[] => (config.attention_bias ? ['self_attn'] : []);

const MISTRAL: Family = {
  defaultPositions: 131_072,
  slides: (config, layer) => config.layer_types?.[layer] !== 'full_attention',
};

const FAMILIES = new Map<unknown, Family>([
  [
    'llama',
    {
      defaultPositions: 2048,
      biased: (config) => [...attentionBias(config), ...(config.mlp_bias ? ['mlp'] : [])],
    },
  ],
  ['mistral', MISTRAL],
  // What transformers 5 calls a Mistral with layer_types when it saves one.
  ['ministral', MISTRAL],
  [
    'qwen2',
    {
      defaultPositions: 32_768,
      biased: () => ['q_proj', 'k_proj', 'v_proj'],
      slides: slidesInUpperLayers,
    },
  ],
  [
    'qwen3',
    {
      defaultPositions: 32_768,
      biased: attentionBias,
      headNorms: true,
      defaultHeadSize: 128,
      slides: slidesInUpperLayers,
    },
  ],
]);

export type Rope = z.infer<typeof ropeSchema> & { readonly kind: string; readonly theta: number };

export interface Architecture {
  readonly hiddenSize: number;
  readonly mlpSize: number;
  readonly heads: number;
  readonly keyValueHeads: number;
  readonly headSize: number;
  readonly headNorms: boolean;
  readonly maxPositions: number;
  readonly epsilon: number;
  readonly tiedEmbedding: boolean;
  /** A projection may have a bias if its name holds one of these. */
  readonly biased: readonly string[];
  readonly rope: Rope;
  /** For each layer, how many tokens it attends to, or null for all. */
  readonly windows: readonly (number | null)[];
}

function modelTypeOf(config: unknown): unknown {
  return z.object({ model_type: z.string() }).safeParse(config).data?.model_type;
}

function unsupported(setting: string, value: unknown, supported: string): StagecoachError {
  return new StagecoachError(
    'architecture_unsupported',
    `config.json sets "${setting}" to ${JSON.stringify(value ?? null)}; Stagecoach builds ${supported}.`,
    'Add an ONNX export of this model instead.',
  );
}

/** Reads a checkpoint's config.json, and refuses by name what would change the maths. */
export function architectureOf(json: unknown): Architecture {
  const family = FAMILIES.get(modelTypeOf(json));
  if (!family) throw unsupported('model_type', modelTypeOf(json), [...FAMILIES.keys()].join(', '));
  const config = parseOrThrow(configSchema, json, {
    code: 'config_unreadable',
    subject: 'config.json',
    remedy: 'Use the file that was published with the weights.',
  });
  if (config.quantization_config) {
    throw new StagecoachError(
      'weight_format_unsupported',
      'config.json has a "quantization_config": the weights are quantised for another engine.',
      'Add the original checkpoint; Stagecoach quantises it itself.',
    );
  }
  if (!['silu', 'swish'].includes(config.hidden_act))
    throw unsupported('hidden_act', config.hidden_act, 'only "silu"');
  if (config.is_causal === false) throw unsupported('is_causal', false, 'only causal models');
  const layerType = config.layer_types?.find((type) => !/^(full|sliding)_attention$/.test(type));
  if (layerType !== undefined)
    throw unsupported('layer_types', layerType, '"full_attention" and "sliding_attention"');
  const maxPositions = config.max_position_embeddings ?? family.defaultPositions;
  const heads = config.num_attention_heads;
  const headSize =
    config.head_dim ?? family.defaultHeadSize ?? Math.floor(config.hidden_size / heads);
  if (headSize % 8 !== 0 || headSize < 8 || headSize > MAX_HEAD_SIZE)
    throw unsupported('head_dim', headSize, `multiples of 8, up to ${MAX_HEAD_SIZE}`);
  const mostPositions = Math.floor(MAX_ROTARY_SIZE / headSize);
  if (maxPositions > mostPositions) {
    const supported = `up to ${mostPositions} for heads of ${headSize}`;
    throw unsupported('max_position_embeddings', maxPositions, supported);
  }
  return {
    hiddenSize: config.hidden_size,
    mlpSize: config.intermediate_size,
    heads,
    keyValueHeads: config.num_key_value_heads ?? heads,
    headSize,
    headNorms: family.headNorms ?? false,
    maxPositions,
    epsilon: config.rms_norm_eps,
    tiedEmbedding: config.tie_word_embeddings,
    biased: family.biased?.(config) ?? [],
    rope: ropeOf(config),
    windows: Array.from({ length: config.num_hidden_layers }, (_, layer) =>
      family.slides?.(config, layer) ? config.sliding_window : null,
    ),
  };
}

function ropeOf(config: Config): Rope {
  const rope = config.rope_scaling ?? config.rope_parameters ?? ropeSchema.parse({});
  const kind = rope.rope_type ?? rope.type ?? 'default';
  const setting = config.rope_scaling ? 'rope_scaling' : 'rope_parameters';
  if (!['default', 'linear', 'llama3'].includes(kind))
    throw unsupported(`${setting}.rope_type`, kind, '"default", "linear" and "llama3"');
  const layerType = Object.keys(rope).find((key) => key.endsWith('_attention'));
  if (layerType !== undefined)
    throw unsupported(`${setting}.${layerType}`, rope[layerType], 'one rotation for all layers');
  const partial = rope.partial_rotary_factor ?? config.partial_rotary_factor ?? 1;
  if (partial !== 1) throw unsupported('partial_rotary_factor', partial, 'only 1');
  return {
    ...rope,
    kind,
    theta: rope.rope_theta ?? config.rope_theta ?? 10_000,
    original_max_position_embeddings:
      config.original_max_position_embeddings ?? rope.original_max_position_embeddings,
  };
}

import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { MAX_LAYERS } from '../cut/decoder-ports.ts';
import { MAX_ROW_WIDTH } from './safetensors.ts';

const MAX_HEAD_SIZE = 4096;
/** Positions times head size. Each of the two rotary tables, made in memory, then has 1 GiB. */
const MAX_ROTARY_SIZE = 2 ** 29;

const size = z.int().positive();
const width = size.max(MAX_ROW_WIDTH);
const ropeSchema = z.object({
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
  max_position_embeddings: size.max(2 ** 24).default(2048),
  rms_norm_eps: z.number().positive().default(1e-6),
  is_causal: z.boolean().nullish(),
  hidden_act: z.string().default('silu'),
  tie_word_embeddings: z.boolean().default(false),
  partial_rotary_factor: z.number().nullish(),
  // transformers 5 writes rope_parameters; earlier versions the other two.
  rope_parameters: ropeSchema.nullish(),
  rope_scaling: ropeSchema.nullish(),
  rope_theta: z.number().positive().nullish(),
  sliding_window: size.nullable().default(4096),
  use_sliding_window: z.boolean().default(false),
  max_window_layers: z.int().default(28),
  layer_types: z.array(z.string()).nullish(),
  quantization_config: z.unknown().optional(),
});
type Config = z.infer<typeof configSchema>;

/** How a family differs from Llama. Biases need no entry: each is used where the checkpoint has it. */
interface Family {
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

const FAMILIES = new Map<unknown, Family>([
  ['llama', {}],
  ['mistral', { slides: (config, layer) => config.layer_types?.[layer] !== 'full_attention' }],
  ['qwen2', { slides: slidesInUpperLayers }],
  ['qwen3', { headNorms: true, defaultHeadSize: 128, slides: slidesInUpperLayers }],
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
  if (config.hidden_act !== 'silu')
    throw unsupported('hidden_act', config.hidden_act, 'only "silu"');
  if (config.is_causal === false) throw unsupported('is_causal', false, 'only causal models');
  const heads = config.num_attention_heads;
  const headSize =
    config.head_dim ?? family.defaultHeadSize ?? Math.floor(config.hidden_size / heads);
  if (headSize % 8 !== 0 || headSize < 8 || headSize > MAX_HEAD_SIZE)
    throw unsupported('head_dim', headSize, `multiples of 8, up to ${MAX_HEAD_SIZE}`);
  const mostPositions = Math.floor(MAX_ROTARY_SIZE / headSize);
  if (config.max_position_embeddings > mostPositions) {
    const supported = `up to ${mostPositions} for heads of ${headSize}`;
    throw unsupported('max_position_embeddings', config.max_position_embeddings, supported);
  }
  return {
    hiddenSize: config.hidden_size,
    mlpSize: config.intermediate_size,
    heads,
    keyValueHeads: config.num_key_value_heads ?? heads,
    headSize,
    headNorms: family.headNorms ?? false,
    maxPositions: config.max_position_embeddings,
    epsilon: config.rms_norm_eps,
    tiedEmbedding: config.tie_word_embeddings,
    rope: ropeOf(config),
    windows: Array.from({ length: config.num_hidden_layers }, (_, layer) =>
      family.slides?.(config, layer) ? config.sliding_window : null,
    ),
  };
}

function ropeOf(config: Config): Rope {
  const rope = config.rope_scaling ?? config.rope_parameters ?? ropeSchema.parse({});
  const kind = rope.rope_type ?? rope.type ?? 'default';
  if (!['default', 'linear', 'llama3'].includes(kind)) {
    const setting = config.rope_scaling ? 'rope_scaling' : 'rope_parameters';
    throw unsupported(`${setting}.rope_type`, kind, '"default", "linear" and "llama3"');
  }
  const partial = rope.partial_rotary_factor ?? config.partial_rotary_factor ?? 1;
  if (partial !== 1) throw unsupported('partial_rotary_factor', partial, 'only 1');
  return { ...rope, kind, theta: rope.rope_theta ?? config.rope_theta ?? 10_000 };
}

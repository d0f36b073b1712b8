// What config.json says of rotary positions, with each of transformers' ways to stretch a context.
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { at } from '../../../shared/lists.ts';
import { slowLongWaves, yarn, type Rescale, type Rotary } from '../layers/rotary.ts';
import { allowOnly, unsupported } from './unsupported.ts';

/** Positions times rotated values. Each of the two rotary tables then takes 1 GiB on disk. */
const MAX_ROTARY_SIZE = 2 ** 29;
/** YaRN's factor alone makes no context longer than this. */
const MAX_STRETCHED = 2 ** 20;

const positive = z.number().positive();
export const positions = z
  .int()
  .positive()
  .max(2 ** 24);

export const ropeSchema = z.looseObject({
  rope_type: z.string().nullish(),
  type: z.string().nullish(),
  rope_theta: positive.nullish(),
  partial_rotary_factor: z.number().nullish(),
  factor: positive.nullish(),
  original_max_position_embeddings: z.int().min(2).nullish(),
  attention_factor: positive.nullish(),
  // Llama 3's
  low_freq_factor: positive.default(1),
  high_freq_factor: positive.default(4),
  // YaRN's
  beta_fast: positive.nullish(),
  beta_slow: positive.nullish(),
  mscale: z.number().nonnegative().nullish(),
  mscale_all_dim: z.number().nonnegative().nullish(),
  truncate: z.boolean().default(true),
  // LongRoPE's
  short_factor: z.array(positive).nullish(),
  long_factor: z.array(positive).nullish(),
  /** Not transformers' setting: GGUF files hold Llama 3's scaling as a divisor for each frequency. */
  frequency_factors: z.array(positive).nullish(),
});
type Rope = z.infer<typeof ropeSchema>;

export const rotarySchema = z.object({
  max_position_embeddings: positions.default(32_768),
  original_max_position_embeddings: z.int().min(2).nullish(),
  partial_rotary_factor: z.number().nullish(),
  // transformers 5 writes rope_parameters, and earlier versions write the other two.
  rope_parameters: ropeSchema.nullish(),
  rope_scaling: z.preprocess(
    (value) => (isDeepStrictEqual(value, {}) ? null : value),
    ropeSchema.nullish(),
  ),
  rope_theta: positive.nullish(),
});
type Config = z.infer<typeof rotarySchema>;

/** What a family takes if the config doesn't say. Only with a `rotatedShare` may it rotate part of a head. */
export interface RotaryDefaults {
  readonly theta?: number;
  readonly rotatedShare?: number;
}

interface Stretch extends Pick<Rotary, 'size' | 'theta'> {
  readonly rope: Rope;
  readonly headSize: number;
  /** The context that the model was trained for, and how many times as long its context is now. */
  readonly trained: number;
  readonly factor: number;
}

/** By `rope_type`. */
const KINDS: Record<string, (stretch: Stretch) => Partial<Rotary>> = {
  default: () => ({}),
  linear: ({ rope }) => ({ rescale: (frequency) => frequency / (rope.factor ?? 1) }),
  llama3: ({ rope, factor, trained }) => ({
    rescale: slowLongWaves(factor, trained, [rope.low_freq_factor, rope.high_freq_factor]),
  }),
  yarn({ rope, factor, trained, ...waves }) {
    const turns = [rope.beta_slow ?? 1, rope.beta_fast ?? 32] as const;
    const growth = (weight: number): number => 1 + 0.1 * weight * Math.log(Math.max(factor, 1));
    const { mscale, mscale_all_dim: allDim } = rope;
    return {
      rescale: yarn(waves, factor, trained, turns, rope.truncate),
      amplitude:
        rope.attention_factor ?? (mscale && allDim ? growth(mscale) / growth(allDim) : growth(1)),
    };
  },
  longrope({ rope, size, factor, trained }) {
    const growth = Math.sqrt(1 + Math.log(Math.max(factor, 1)) / Math.log(trained));
    return {
      rescale: dividing(rope, 'short_factor', size),
      long: { after: trained, rescale: dividing(rope, 'long_factor', size) },
      amplitude: rope.attention_factor ?? growth,
    };
  },
  // The pairs and their frequencies are those of a whole head, but only the first pairs turn.
  proportional: ({ rope, size, headSize, theta }) => ({
    spansHead: size < headSize,
    theta: theta ** (size / headSize),
    rescale: (frequency) => frequency / (rope.factor ?? 1),
  }),
};

export function rotaryOf(config: Config, headSize: number, defaults: RotaryDefaults): Rotary {
  const setting = config.rope_scaling ? 'rope_scaling' : 'rope_parameters';
  const rope = config[setting] ?? ropeSchema.parse({});
  const kind = rope.rope_type ?? rope.type ?? 'default';
  allowOnly(`${setting}.rope_type`, kind, ...Object.keys(KINDS));
  const ownRotary = Object.keys(rope).find((key) => key.endsWith('_attention'));
  if (ownRotary !== undefined)
    throw unsupported(`${setting}.${ownRotary}`, rope[ownRotary], 'one rotation for all layers');

  // Someone who adds rope_scaling to a config of transformers 5 means to keep these two.
  const stated = (name: 'rope_theta' | 'partial_rotary_factor'): number | null | undefined =>
    rope[name] ?? config[name] ?? config.rope_parameters?.[name];
  const share = stated('partial_rotary_factor') ?? defaults.rotatedShare ?? 1;
  const spansHead = kind === 'proportional';
  if (!defaults.rotatedShare && !spansHead) allowOnly('partial_rotary_factor', share, 1);
  const size = spansHead ? 2 * Math.floor((headSize * share) / 2) : Math.floor(headSize * share);
  if (size < 2 || share < 0 || share > 1 || size % 2 !== 0)
    throw unsupported('partial_rotary_factor', share, 'only what rotates pairs within a head');
  const positions = config.max_position_embeddings;
  const most = Math.floor(MAX_ROTARY_SIZE / size);
  if (positions > most)
    throw unsupported('max_position_embeddings', positions, `up to ${most} for heads of ${size}`);

  const trained =
    config.original_max_position_embeddings ?? rope.original_max_position_embeddings ?? positions;
  const theta = stated('rope_theta') ?? defaults.theta ?? 10_000;
  const factor = rope.factor ?? positions / trained;
  const stretched = KINDS[kind]?.({ rope, size, theta, headSize, trained, factor });
  const rotary = { size, positions, theta, ...stretched };
  if (rotary.long && rotary.long.after >= positions) return { ...rotary, long: undefined };
  if (!rope.frequency_factors) return rotary;
  const divided = dividing(rope, 'frequency_factors', size);
  return {
    ...rotary,
    rescale: (frequency, pair) => divided(rotary.rescale?.(frequency, pair) ?? frequency, pair),
  };
}

/** Divides each frequency by its own factor. */
function dividing(
  rope: Rope,
  setting: 'short_factor' | 'long_factor' | 'frequency_factors',
  size: number,
): Rescale {
  const factors = rope[setting];
  if (factors?.length !== size / 2)
    throw unsupported(setting, factors, `only one for each of the ${size / 2} pairs`);
  return (frequency, pair) => frequency / at(factors, pair);
}

/** Model cards tell their readers to add YaRN to a config, and leave `max_position_embeddings` as it is. */
export function contextLimitOf(config: Config): number {
  const rope = config.rope_scaling ?? config.rope_parameters;
  const isYarn = (rope?.rope_type ?? rope?.type) === 'yarn';
  const stretched = isYarn
    ? (rope?.original_max_position_embeddings ?? 0) * (rope?.factor ?? 0)
    : 0;
  return Math.max(config.max_position_embeddings, Math.min(Math.floor(stretched), MAX_STRETCHED));
}

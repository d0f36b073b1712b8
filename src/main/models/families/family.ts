// What a family is, and the parts of transformers' config.json and tensor names that families share.
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { MAX_LAYERS } from '../cut/decoder-ports.ts';
import { Attention } from '../layers/attention.ts';
import type { Graph, Value } from '../layers/graph.ts';
import type { Tables } from '../layers/linear.ts';
import { slowLongWaves, type Rotary } from '../layers/rotary.ts';
import { MAX_ROW_WIDTH } from '../weights/source-tensor.ts';

export interface Family<FamilyConfig extends Config = Config> {
  /** The values of `model_type` in config.json that mean this family. */
  readonly modelTypes: readonly string[];
  readonly schema: z.ZodType<FamilyConfig>;
  /**
   * The matrices whose inputs may be balanced for int4. Such an input must come from a norm or from
   * the MLP's gating, and nothing but projections may read it. The graph checks both.
   */
  readonly balanced: readonly string[];
  /** What its tensors' names may begin with in the files, if not just `model.`. */
  readonly prefix?: RegExp;
  /** Published tensors that text doesn't need, by what the owner is told was left out. */
  readonly unneeded?: Readonly<Record<string, RegExp>>;
  /** Describes the model from the tokens to the logits, which it returns. */
  describe(graph: Graph, config: FamilyConfig): Value;
}

/** Only lets the compiler derive the config's type from the schema. */
export const family = <Own extends Config>(description: Family<Own>): Family<Own> => description;

export const QUERY_KEY_VALUE = [
  'self_attn.q_proj',
  'self_attn.k_proj',
  'self_attn.v_proj',
] as const;

export const MAX_HEAD_SIZE = 4096;
/** Positions times rotated values. Each of the two rotary tables then takes 1 GiB on disk. */
const MAX_ROTARY_SIZE = 2 ** 29;

export const size = z.int().positive();
export const width = size.max(MAX_ROW_WIDTH);
export const positions = size.max(2 ** 24);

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

/** A family extends this with its own settings, and with the defaults in which it differs. */
export const configSchema = z.object({
  vocab_size: size.nullish(),
  hidden_size: width,
  intermediate_size: width,
  num_hidden_layers: size.max(MAX_LAYERS),
  num_attention_heads: width,
  num_key_value_heads: width.nullish(),
  head_dim: size.nullish(),
  max_position_embeddings: positions.default(32_768),
  original_max_position_embeddings: size.nullish(),
  attention_bias: z.boolean().nullish(),
  rms_norm_eps: z.number().positive().default(1e-6),
  is_causal: z.boolean().nullish(),
  hidden_act: z.string().default('silu'),
  tie_word_embeddings: z.boolean().default(false),
  layer_types: z.array(z.string()).nullish(),
  partial_rotary_factor: z.number().nullish(),
  // transformers 5 writes rope_parameters, and earlier versions write the other two.
  rope_parameters: ropeSchema.nullish(),
  rope_scaling: z.preprocess(
    (value) => (isDeepStrictEqual(value, {}) ? null : value),
    ropeSchema.nullish(),
  ),
  rope_theta: z.number().positive().nullish(),
});
export type Config = z.infer<typeof configSchema>;

export function unsupported(setting: string, value: unknown, supported: string): StagecoachError {
  return new StagecoachError(
    'architecture_unsupported',
    `config.json sets "${setting}" to ${JSON.stringify(value ?? null)}; Stagecoach builds ${supported}.`,
    'Add an ONNX export of this model instead.',
  );
}

/** Refuses a setting that would change the maths, unless it has one of these values or none. */
export function allowOnly(setting: string, value: unknown, ...allowed: unknown[]): void {
  if (value === undefined || value === null || allowed.includes(value)) return;
  throw unsupported(setting, value, `only ${allowed.map((one) => JSON.stringify(one)).join(', ')}`);
}

/** What `layer_types` says of a layer: one of `known`, or undefined if the config has no such list. */
export function layerType(config: Config, index: number, ...known: string[]): string | undefined {
  const types = config.layer_types;
  if (types && index >= types.length)
    throw unsupported('layer_types', types, 'only what names a type for every layer');
  allowOnly('layer_types', types?.[index], ...known);
  return types?.[index];
}

export function tablesOf(config: Config): Tables {
  return {
    names: ['embed_tokens.weight', 'lm_head.weight'],
    isTied: config.tie_word_embeddings,
    width: config.hidden_size,
    vocabularySize: config.vocab_size ?? 0,
  };
}

/** What a family takes if the config doesn't say. Only with a `rotatedShare` may it rotate part of a head. */
interface Defaults {
  readonly headSize?: number;
  readonly theta?: number;
  readonly rotatedShare?: number;
}

export function attentionOf(graph: Graph, config: Config, defaults: Defaults = {}): Attention {
  const queries = config.num_attention_heads;
  const keys = config.num_key_value_heads ?? queries;
  const size = config.head_dim ?? defaults.headSize ?? Math.floor(config.hidden_size / queries);
  if (size % 8 !== 0 || size < 8 || size > MAX_HEAD_SIZE)
    throw unsupported('head_dim', size, `multiples of 8, up to ${MAX_HEAD_SIZE}`);
  if (queries % keys !== 0)
    throw unsupported('num_key_value_heads', keys, `only divisors of the ${queries} heads`);
  return new Attention(graph, { queries, keys, size }, rotaryOf(config, size, defaults));
}

function rotaryOf(config: Config, headSize: number, defaults: Defaults): Rotary {
  const setting = config.rope_scaling ? 'rope_scaling' : 'rope_parameters';
  const rope = config[setting] ?? ropeSchema.parse({});
  const kind = rope.rope_type ?? rope.type ?? 'default';
  allowOnly(`${setting}.rope_type`, kind, 'default', 'linear', 'llama3');
  const ownRotary = Object.keys(rope).find((key) => key.endsWith('_attention'));
  if (ownRotary !== undefined)
    throw unsupported(`${setting}.${ownRotary}`, rope[ownRotary], 'one rotation for all layers');

  const share = rope.partial_rotary_factor ?? config.partial_rotary_factor ?? defaults.rotatedShare;
  if (!defaults.rotatedShare) allowOnly('partial_rotary_factor', share, 1);
  const size = Math.floor(headSize * (share ?? 1));
  if (size < 2 || size > headSize || size % 2 !== 0)
    throw unsupported('partial_rotary_factor', share, 'only what rotates pairs within a head');
  const positions = config.max_position_embeddings;
  const most = Math.floor(MAX_ROTARY_SIZE / size);
  if (positions > most)
    throw unsupported('max_position_embeddings', positions, `up to ${most} for heads of ${size}`);

  const trained =
    config.original_max_position_embeddings ?? rope.original_max_position_embeddings ?? positions;
  const rescale = {
    linear: (frequency: number): number => frequency / rope.factor,
    llama3: slowLongWaves(rope.factor, trained, [rope.low_freq_factor, rope.high_freq_factor]),
  }[kind];
  const theta = rope.rope_theta ?? config.rope_theta ?? defaults.theta ?? 10_000;
  return { size, positions, theta, rescale };
}

// What a family is, and the parts of transformers' config.json and tensor names that families share.
import { z } from 'zod';
import { MAX_LAYERS } from '../cut/decoder-ports.ts';
import { Attention, type Scores } from '../layers/attention.ts';
import { MOST_EXPERTS } from '../layers/experts.ts';
import type { Graph, Value } from '../layers/graph.ts';
import type { Tables } from '../layers/linear.ts';
import { MAX_ROW_WIDTH } from '../weights/source-tensor.ts';
import type { GgufForm } from './gguf.ts';
import { rotaryOf, rotarySchema, type RotaryDefaults } from './rope.ts';
import type { TowerForm } from './towers/tower.ts';
import { allowOnly, unsupported } from './unsupported.ts';

export { positions } from './rope.ts';
export { allowOnly, unsupported };

export interface Family<FamilyConfig extends Config = Config> {
  /** The values of `model_type` in config.json that mean this family. */
  readonly modelTypes: readonly string[];
  readonly schema: z.ZodType<FamilyConfig>;
  /**
   * The matrices whose inputs may be balanced for int4. Such an input must come from a norm or from
   * the MLP's gating, and nothing but projections may read it. The graph checks both.
   */
  readonly balanced: readonly string[];
  /** The values of `hidden_act` that it builds, if not SiLU. */
  readonly activations?: readonly string[];
  /** What its tensors' names may begin with in the files, if not just `model.`. */
  readonly prefix?: RegExp;
  /** Where the graph has other names than the files. The first that a name contains is replaced. */
  renamed?(config: NoInfer<FamilyConfig>): Readonly<Record<string, string>>;
  /** Projections whose rows the files have in one matrix. Any `gate_up_proj` is known to be such a one. */
  readonly fused?: Readonly<Record<string, readonly string[]>>;
  /** Whether its files alternate the experts' gate and up, and have their floats transposed. */
  readonly interleavesExperts?: boolean;
  /** Published tensors that text doesn't need, by what the owner is told was left out. */
  readonly unneeded?: Readonly<Record<string, RegExp>>;
  /** What GGUF files call its architecture, settings and tensors. */
  readonly gguf?: GgufForm<NoInfer<FamilyConfig>>;
  /** Its vision tower, whose tensors `unneeded` names too. */
  readonly tower?: TowerForm<NoInfer<FamilyConfig>>;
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

export const size = z.int().positive();
export const width = size.max(MAX_ROW_WIDTH);
export const expertCount = z.int().min(0).max(MOST_EXPERTS.count);

/** A family extends this with its own settings, and with the defaults in which it differs. */
export const configSchema = rotarySchema.extend({
  vocab_size: size.nullish(),
  hidden_size: width,
  intermediate_size: width,
  num_hidden_layers: size.max(MAX_LAYERS),
  num_attention_heads: width,
  num_key_value_heads: width.nullish(),
  head_dim: size.nullish(),
  attention_bias: z.boolean().nullish(),
  rms_norm_eps: z.number().positive().default(1e-6),
  is_causal: z.boolean().nullish(),
  hidden_act: z.string().default('silu'),
  tie_word_embeddings: z.boolean().default(false),
  layer_types: z.array(z.string()).nullish(),
});
export type Config = z.infer<typeof configSchema>;

type Nested = Record<string, unknown> & { text_config?: Record<string, unknown> };

/**
 * For a family whose published config may nest the text model's settings beside those of a vision
 * tower. Either level may say that the tables are tied.
 */
export function maybeNested<Own extends Config>(schema: z.ZodType<Own>): z.ZodType<Own> {
  const textSettingsOf = ({ text_config: text, ...outer }: Nested): object => ({
    ...outer,
    ...text,
    ...(outer.tie_word_embeddings === true && { tie_word_embeddings: true }),
  });
  return z.preprocess(textSettingsOf, schema);
}

/** What `layer_types` says of a layer: one of `known`, or undefined if the config has no such list. */
export function layerType(config: Config, index: number, ...known: string[]): string | undefined {
  const types = config.layer_types;
  if (types && index >= types.length)
    throw unsupported('layer_types', types, 'only what names a type for every layer');
  allowOnly('layer_types', types?.[index], ...known);
  return types?.[index];
}

/** How many experts a layer has, and how many of them a token goes through. */
export function choiceOf(count: number, chosen: number): { count: number; chosen: number } {
  const most = Math.min(count, MOST_EXPERTS.chosen);
  if (chosen >= 1 && chosen <= most) return { count, chosen };
  throw unsupported('num_experts_per_tok', chosen, `from 1 to ${most} of the ${count} experts`);
}

export function tablesOf(config: Config): Tables {
  return {
    names: ['embed_tokens.weight', 'lm_head.weight'],
    isTied: config.tie_word_embeddings,
    width: config.hidden_size,
    vocabularySize: config.vocab_size ?? 0,
  };
}

export interface AttentionOptions extends RotaryDefaults, Scores {
  /** What the family takes if the config has no `head_dim`. */
  readonly headSize?: number;
  /** False for layers that are told nothing of positions. */
  readonly rotates?: boolean;
}

/** A model with several kinds of attention calls this for each, before it describes its layers. */
export function attentionOf(
  graph: Graph,
  config: Config,
  options: AttentionOptions = {},
): Attention {
  const queries = config.num_attention_heads;
  const keys = config.num_key_value_heads ?? queries;
  const size = config.head_dim ?? options.headSize ?? Math.floor(config.hidden_size / queries);
  if (size % 8 !== 0 || size < 8 || size > MAX_HEAD_SIZE)
    throw unsupported('head_dim', size, `multiples of 8, up to ${MAX_HEAD_SIZE}`);
  if (queries % keys !== 0)
    throw unsupported('num_key_value_heads', keys, `only divisors of the ${queries} heads`);
  const rotary = options.rotates === false ? undefined : rotaryOf(config, size, options);
  return new Attention(graph, { queries, keys, size }, rotary, options);
}

import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { USUAL_NAMES, type DecoderNames } from '../cut/decoder-ports.ts';
import { samplingDefaultsSchema, type LanguageManifest } from '../manifest.ts';
import { readNear } from './language-files.ts';
import type { ModelFiles } from './model-files.ts';

const size = z.int().positive().nullish();
const tokenIds = z.union([z.int(), z.array(z.int())]).nullish();
/** transformers 5 writes null for what is not set. */
const withoutNulls = (json: unknown): unknown =>
  json instanceof Object && !Array.isArray(json)
    ? Object.fromEntries(Object.entries(json).filter(([, value]) => value !== null))
    : json;
const sampling = z.preprocess(
  withoutNulls,
  z.looseObject({
    ...samplingDefaultsSchema.shape,
    // vLLM's -1 means no limit, as 0 does.
    top_k: z
      .int()
      .transform((count) => Math.max(count, 0))
      .optional(),
    do_sample: z.boolean().optional(),
    eos_token_id: tokenIds,
  }),
);
type Generation = z.infer<typeof sampling>;

/** What transformers samples with where a config doesn't say. */
const USUAL_TOP_K = 50;
/** Settings that change what transformers generates and that Stagecoach lacks, each with the value that turns it off. */
const UNSERVED: Record<string, unknown> = {
  bad_words_ids: [],
  begin_suppress_tokens: [],
  dola_layers: [],
  epsilon_cutoff: 0,
  eta_cutoff: 0,
  exponential_decay_length_penalty: [],
  force_words_ids: [],
  forced_bos_token_id: null,
  forced_eos_token_id: null,
  guidance_scale: 1,
  min_length: 0,
  min_new_tokens: 0,
  no_repeat_ngram_size: 0,
  num_beams: 1,
  penalty_alpha: 0,
  sequence_bias: [],
  stop_strings: [],
  top_h: null,
  typical_p: 1,
  watermarking_config: null,
};

const sizes = {
  hidden_size: size,
  num_attention_heads: size,
  num_key_value_heads: size,
};

const configSchema = z.object({
  ...sizes,
  head_dim: size,
  n_embd: size,
  vocab_size: size,
  max_position_embeddings: size,
  n_positions: size,
  eos_token_id: tokenIds,
});

/** A model that also sees pictures keeps the settings of its decoder under `text_config`. */
const nestedConfigSchema = configSchema
  .extend({ text_config: z.preprocess(withoutNulls, configSchema.nullish()) })
  .transform(({ text_config: text, ...outer }) => ({
    ...outer,
    ...text,
    eos_token_id: outer.eos_token_id ?? text?.eos_token_id,
  }));

const names = z.record(z.string(), z.string()).optional();
const genaiSchema = z.object({
  model: z.object({
    context_length: size,
    vocab_size: size,
    eos_token_id: tokenIds,
    decoder: z.object({ ...sizes, head_size: size, inputs: names, outputs: names }),
    embedding: z.object({ filename: z.string().optional() }).optional(),
  }),
  search: sampling.optional(),
});

/** What the files beside a decoder say of it. */
export interface LanguageFacts {
  readonly names: DecoderNames;
  /** The file that `genai_config.json` names for the graph that embeds the tokens. */
  readonly embeddingFile: string | undefined;
  readonly heads: number | undefined;
  readonly headSize: number | undefined;
  readonly hiddenSize: number | undefined;
  readonly vocabularySize: number | undefined;
  readonly contextLimit: number | undefined;
  readonly endTokens: readonly number[];
  readonly sampling: LanguageManifest['sampling'];
  readonly notes: readonly string[];
}

export async function readLanguageFacts(files: ModelFiles, file: string): Promise<LanguageFacts> {
  const config = await readNear(files, file, 'config.json', nestedConfigSchema);
  const genai = await readNear(files, file, 'genai_config.json', genaiSchema);
  const generation = await readNear(files, file, 'generation_config.json', sampling);
  const decoder = genai?.model.decoder;
  const hiddenSize = decoder?.hidden_size ?? config?.hidden_size ?? config?.n_embd ?? undefined;
  const queryHeads = config?.num_attention_heads ?? undefined;
  // Older models keep these settings in config.json.
  const defaults =
    generation ?? genai?.search ?? (await readNear(files, file, 'config.json', sampling)) ?? {};
  return {
    names: { ...USUAL_NAMES, ...decoder?.inputs, ...decoder?.outputs },
    embeddingFile: genai?.model.embedding?.filename,
    heads: decoder?.num_key_value_heads ?? config?.num_key_value_heads ?? queryHeads,
    headSize:
      decoder?.head_size ??
      config?.head_dim ??
      (hiddenSize && queryHeads && hiddenSize / queryHeads),
    hiddenSize,
    vocabularySize: genai?.model.vocab_size ?? config?.vocab_size ?? undefined,
    contextLimit:
      genai?.model.context_length ??
      config?.max_position_embeddings ??
      config?.n_positions ??
      undefined,
    endTokens: [generation, genai?.model, config].flatMap((source) => source?.eos_token_id ?? []),
    sampling: samplingOf(defaults),
    notes: unservedIn(defaults),
  };
}

/** As in transformers, a model is greedy unless its config asks for sampling. */
function samplingOf(generation: Generation): LanguageManifest['sampling'] {
  const { repetition_penalty, suppress_tokens: suppressed } = generation;
  const sampling = generation.do_sample
    ? samplingDefaultsSchema.parse({ top_k: USUAL_TOP_K, ...generation })
    : { temperature: 0, repetition_penalty };
  return { ...sampling, suppress_tokens: suppressed?.length ? suppressed : undefined };
}

function unservedIn(generation: Generation): string[] {
  const names = Object.keys(UNSERVED).filter(
    (name) => name in generation && !isDeepStrictEqual(generation[name], UNSERVED[name]),
  );
  return names.length === 0
    ? []
    : [`Stagecoach doesn't apply these settings of its generation config: ${names.join(', ')}.`];
}

// What onnxruntime-genai's `genai_config.json` says of how a model's graphs run. Its session and provider
// options can name libraries to load and files to write, so they are only looked at, and never passed on.
import path from 'node:path';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { PORTABLE_REMEDY } from '../../../shared/precompiled.ts';
import { deviceSchema, type Device } from '../../../shared/protocol/providers.ts';
import { ignore } from '../../../shared/waiting.ts';
import { MAX_LAYERS } from '../cut/decoder-ports.ts';
import { besideFile, type ModelFiles } from './model-files.ts';

export const GENAI_CONFIG = 'genai_config.json';
/** Published pipelines have up to a dozen. */
const MAX_PARTS = 64;
const MAX_CHUNK_TOKENS = 8192;

const optionsSchema = z.record(z.string(), z.unknown());
const sessionSchema = z
  .looseObject({ provider_options: z.array(z.record(z.string(), optionsSchema)).nullish() })
  .nullish();

const partSchema = z.object({
  filename: z.string().min(1),
  run_on_prompt: z.boolean().default(true),
  run_on_token_gen: z.boolean().default(true),
  output_names_forwarder: z.record(z.string(), z.string()).default({}),
  session_options: sessionSchema,
});
export type ConfiguredPart = z.infer<typeof partSchema>;

const decoderSchema = z.object({
  filename: z.string().optional(),
  num_hidden_layers: z.int().positive().max(MAX_LAYERS),
  session_options: sessionSchema,
  sliding_window: z
    .object({
      window_size: z.int().positive(),
      pad_value: z.int().min(0).max(255).default(0),
      alignment: z.enum(['left', 'right']).default('right'),
      slide_key_value_cache: z.boolean().default(true),
      slide_inputs: z.boolean().default(true),
    })
    .refine(
      (window) => !window.slide_inputs || window.window_size <= MAX_CHUNK_TOKENS,
      `its window_size is over ${MAX_CHUNK_TOKENS}`,
    )
    .optional(),
  // Olive writes all parts into one object, and others write an object for each.
  pipeline: z
    .array(z.record(z.string(), partSchema))
    .default([])
    .transform((groups) => groups.flatMap((group) => Object.values(group)))
    .refine((parts) => parts.length <= MAX_PARTS, `it has more than ${MAX_PARTS} parts`),
});

const configSchema = z.object({
  model: z.object({ decoder: decoderSchema }),
  search: z.object({ past_present_share_buffer: z.boolean().optional() }).optional(),
});

export interface GenaiConfig extends Omit<z.infer<typeof decoderSchema>, 'filename' | 'pipeline'> {
  readonly file: string;
  /** Their `filename` is a name among the model's files. A model of one graph has one. */
  readonly parts: readonly ConfiguredPart[];
  readonly sharesBuffer: boolean;
}

export async function readGenaiConfig(files: ModelFiles, file: string): Promise<GenaiConfig> {
  const { model, search } = parseOrThrow(configSchema, await files.json(file), {
    code: 'config_unreadable',
    subject: GENAI_CONFIG,
    remedy: 'Use the file that was published with the model.',
  });
  const { filename, pipeline, ...decoder } = model.decoder;
  const listed = pipeline.length > 0 || !filename ? pipeline : [partSchema.parse({ filename })];
  const parts = listed.map((part) => ({ ...part, filename: besideFile(file, part.filename) }));
  return { ...decoder, file, parts, sharesBuffer: search?.past_present_share_buffer ?? false };
}

const outlineSchema = z.object({
  model: z.object({
    type: z.unknown().optional(),
    decoder: z.looseObject({ pipeline: z.unknown().optional() }),
  }),
});

/** The config beside a graph, or in a folder above it, if that describes a pipeline. */
export async function pipelineConfigNear(
  files: ModelFiles,
  graph: string,
): Promise<string | undefined> {
  const file = files.near(graph, GENAI_CONFIG);
  if (file === undefined) return undefined;
  // A config that can't be parsed must not make a pipeline pass for some graphs that happen to lie together.
  const json = await files.json(file);
  const { type, decoder } = outlineSchema.safeParse(json).data?.model ?? {};
  const hasParts = Array.isArray(decoder?.pipeline) && decoder.pipeline.length > 0;
  return type === 'decoder-pipeline' || hasParts ? file : undefined;
}

/** The same for a graph that was named by itself: only if the pipeline lists it. */
export async function pipelineWith(files: ModelFiles, graph: string): Promise<string | undefined> {
  const file = await pipelineConfigNear(files, graph).catch(ignore);
  const config = file === undefined ? file : await readGenaiConfig(files, file);
  return config?.parts.some(({ filename }) => filename === graph) ? file : undefined;
}

/** The options that a config has for any provider. */
function providerOptionsOf({ session_options: main, parts }: GenaiConfig): Record<string, unknown> {
  const sessions = [main, ...parts.map((part) => part.session_options)];
  const providers = sessions.flatMap((session) => session?.provider_options ?? []);
  const options = providers.flatMap((provider) => Object.values(provider));
  return Object.fromEntries(options.flatMap((one) => Object.entries(one)));
}

/** The type of device that a config asks OpenVINO or Qualcomm's provider for. */
export function deviceIn(config: GenaiConfig): Device | undefined {
  const options = providerOptionsOf(config);
  const words = [options.device_type, options.backend_type, options.backend_path].join(' ');
  return deviceSchema.safeParse(/npu|gpu|cpu/.exec(words.toLowerCase().replace('htp', 'npu'))?.[0])
    .data;
}

/** Whether OpenVINO is to keep the keys and values. */
export function isStateful(config: GenaiConfig): boolean {
  return providerOptionsOf(config).enable_causallm === 'True';
}

/** The longest prompt that the publisher had Intel's NPU compile for. */
export function promptLimitIn(config: GenaiConfig): number | undefined {
  const { load_config: text } = providerOptionsOf(config);
  const found = typeof text === 'string' && /"MAX_PROMPT_LEN"\s*:\s*"?([1-9]\d{0,6})\b/.exec(text);
  return found ? Number(found[1]) : undefined;
}

/** Throws for a model that needs a maker's own runtime. The config tells, so no weights are fetched first. */
export async function refuseOwnRuntimes(files: ModelFiles, graph: string): Promise<void> {
  const file = files.near(graph, GENAI_CONFIG);
  const config = file === undefined ? file : await readGenaiConfig(files, file).catch(ignore);
  if (!config?.parts.some(({ filename }) => filename === graph)) return;
  const sessions = JSON.stringify([config.session_options, config.parts]);
  const refuse = (needs: string): StagecoachError =>
    new StagecoachError(
      'weight_format_unsupported',
      `"${path.posix.basename(graph)}" ${needs}, which Stagecoach does not load.`,
      PORTABLE_REMEDY,
    );
  if (/"(RyzenAI|external_ep_libray|external_data_file)":|onnx_custom_ops/i.test(sessions))
    throw refuse(
      "is one of AMD's Ryzen AI models for the NPU or for hybrid mode. It needs the operators in AMD's own runtime",
    );
  if (/"genie_model":"True"/i.test(sessions)) throw refuse("needs Qualcomm's Genie runtime");
}

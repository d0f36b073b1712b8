// What a vision tower is, and the settings that towers share. A tower's graph has the names that
// llama.cpp gives the tensors, less the `v.` before them, and with `layers.N` for `blk.N`.
import { z } from 'zod';
import { parseOrThrow } from '../../../../shared/errors.ts';
import { filterSchema } from '../../../../shared/task-settings.ts';
import type { Value } from '../../layers/graph.ts';
import type { Patches } from '../../layers/patches.ts';
import type { Patching, Pictures } from '../../pictures.ts';
import type { Settings } from '../gguf.ts';

/** A model's files that say how it takes pictures, as transformers has them. */
export interface TowerFiles {
  /** The whole config.json. */
  readonly config: Settings;
  readonly processor: Settings;
  readonly tokenizer: Settings;
}

/** A tower in a GGUF file: in an `mmproj`, or in Ollama's file of the whole model. */
export interface Projector {
  /** Keys are given without `clip.vision.`, or what Ollama has in its place. */
  get(key: string): unknown;
  /** A key of the text model, without its architecture's name. */
  ofText(key: string): unknown;
  /** By a tensor's name in the graph. The outermost axis comes first. */
  shapeOf(tensor: string): readonly number[] | undefined;
}

/** A family's tower. `Text` is the config of its text model. */
export interface TowerForm<Text> {
  /** Each pattern, in turn, is replaced in the name that a checkpoint or Ollama has for a tensor. */
  readonly names: readonly (readonly [pattern: RegExp | string, replacement: string])[];
  /** The values of a GGUF file's `projector_type` that mean this tower. */
  readonly projectors: readonly string[];
  filesOf(projector: Projector, text: Text): Omit<TowerFiles, 'tokenizer'>;
  /** Refuses, by its name, any setting that would change the maths. */
  build(files: TowerFiles, text: Text): Tower;
}

/** One model's tower. */
export interface Tower extends Omit<Pictures, 'embedded'> {
  /** Describes the tower from its patches to the embeddings of their tokens, which it returns. */
  describe(patches: Patches): Value;
}

export const layerCount = z.int().min(1).max(256);
export const side = z.int().min(1).max(64);
/** A limit of its own, since describing a tower makes lists of this length. */
export const towerWidth = z.int().min(1).max(65_536);
/** Not transformers' setting: the weights are in the layout that llama.cpp's converter gives them. */
export const isGguf = z.boolean().default(false);

export function read<Schema extends z.ZodType>(
  schema: Schema,
  json: unknown,
  subject = 'config.json',
): z.output<Schema> {
  const remedy = 'Use the file that was published with the weights.';
  return parseOrThrow(schema, json, { code: 'config_unreadable', subject, remedy });
}

const forChannels = z.union([
  z.array(z.number()).length(3),
  z.number().transform((value) => [value, value, value]),
]);

const colourSchema = z.object({
  resample: z.int().min(0).max(5).nullish(),
  do_rescale: z.boolean().nullish(),
  rescale_factor: z.number().nullish(),
  do_normalize: z.boolean().nullish(),
  image_mean: forChannels.nullish(),
  image_std: forChannels.nullish(),
});

/** How a processor resamples, and scales a pixel's bytes. These towers' all have a mean and a deviation of 0.5, or none. */
export function coloursOf(
  processor: Settings,
  usual: { readonly filter: Patching['filter']; readonly normalizes: boolean },
): Pick<Patching, 'filter' | 'scale' | 'offset'> {
  const given = read(colourSchema, processor, 'preprocessor_config.json');
  const factor = given.do_rescale === false ? 1 : (given.rescale_factor ?? 1 / 255);
  const normalizes = given.do_normalize ?? usual.normalizes;
  const channels = [0, 1, 2].map((channel) => ({
    mean: normalizes ? (given.image_mean?.[channel] ?? 0.5) : 0,
    deviation: normalizes ? (given.image_std?.[channel] ?? 0.5) : 1,
  }));
  return {
    filter: filterSchema.options[given.resample ?? -1] ?? usual.filter,
    scale: channels.map(({ deviation }) => factor / deviation),
    offset: channels.map(({ mean, deviation }) => -mean / deviation),
  };
}

/** One of the tokens that tokenizer_config.json names, such as `boi_token`. */
export function namedToken(tokenizer: Settings, name: string, usual: string): string {
  const tokens = z.looseObject({ [name]: z.string() });
  const places = [
    tokenizer,
    tokenizer.extra_special_tokens,
    tokenizer.model_specific_special_tokens,
  ];
  const found = places.map((place) => tokens.safeParse(place).data?.[name]).find(Boolean);
  return found ?? usual;
}

/** The settings that GGUF files and transformers have for most towers. */
export function usualSettingsOf(projector: Projector): Settings {
  return {
    is_gguf: true,
    hidden_size: projector.get('embedding_length'),
    // One of an MLP's matrices tells this in all files, whichever way round they name the two.
    intermediate_size: Math.max(0, ...(projector.shapeOf('layers.0.ffn_up.weight') ?? [])),
    num_hidden_layers: projector.get('block_count'),
    num_attention_heads: projector.get('attention.head_count'),
    patch_size: projector.get('patch_size'),
  };
}

export function normalizingOf(projector: Projector): Settings {
  return { image_mean: projector.get('image_mean'), image_std: projector.get('image_std') };
}

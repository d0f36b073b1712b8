// Imports a Whisper checkpoint: a language model with an encoder, and what its files say of transcribing.
import { z } from 'zod';
import type { Quantization } from '../../../shared/bridge.ts';
import { tokenId } from '../../../shared/decoder/step.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { languageNamed } from '../../../shared/languages.ts';
import { ignore } from '../../../shared/waiting.ts';
import {
  describeDecoder,
  describeEncoder,
  identify,
  WHISPER,
  whisperSchema,
  type WhisperConfig,
} from '../families/whisper.ts';
import { buildDecoder } from '../layers/decoder.ts';
import type { LanguageManifest } from '../manifest.ts';
import {
  FFT_SAMPLES,
  FRAME_SAMPLES,
  SAMPLE_RATE,
  type Transcription,
} from '../tasks/transcription.ts';
import type { SourceTensor } from '../weights/source-tensor.ts';
import type { Job } from './job.ts';
import { readNear, tokenizerSchema } from './language-files.ts';
import { importIfDecoder, storeEncoder } from './language.ts';
import type { ModelFiles } from './model-files.ts';
import { tensorsOfCheckpoint } from './stateless-checkpoint.ts';
import { convertStateless, storeDescribed } from './stateless-weights.ts';

/** Its word error rate is that of float32 (docs/families.md). */
const DEFAULT_QUANTIZATION = 'int8';
/** One second. */
const USUAL_LATEST_START = 50;

const tokens = z.array(tokenId).nullish();
const generationSchema = z.object({
  suppress_tokens: tokens,
  begin_suppress_tokens: tokens,
  max_initial_timestamp_index: z.int().nonnegative().nullish(),
  is_multilingual: z.boolean().nullish(),
  language: z.string().nullish(),
  forced_decoder_ids: z.array(z.array(z.int().nullable())).nullish(),
});

/** Each of these is the same for every Whisper, and the media program knows no other. */
const preprocessorSchema = z.object({
  sampling_rate: z.literal(SAMPLE_RATE).optional(),
  hop_length: z.literal(FRAME_SAMPLES).optional(),
  n_fft: z.literal(FFT_SAMPLES).optional(),
});

export async function isWhisper(files: ModelFiles, file: string): Promise<boolean> {
  const config = await files.jsonNear(file, 'config.json').catch(ignore);
  return z.object({ model_type: z.literal(WHISPER) }).safeParse(config).success;
}

export async function importWhisper(
  job: Job,
  file: string,
  quantization: Quantization = DEFAULT_QUANTIZATION,
): Promise<LanguageManifest> {
  const { files } = job;
  const config =
    (await readNear(files, file, 'config.json', whisperSchema)) ?? whisperSchema.parse({});
  const transcription = await readTranscription(files, file, config);
  const tensors = await tensorsOfCheckpoint(job, file, identify);
  const half = (prefix: string): SourceTensor[] =>
    tensors
      .filter(({ name }) => name.startsWith(prefix))
      .map((tensor) => ({ ...tensor, name: tensor.name.slice(prefix.length) }));
  const encoder = await convertStateless(job, half('encoder.'), quantization, (graph) =>
    describeEncoder(graph, config),
  );
  const { result: logits, weights } = await storeDescribed(
    job,
    half('decoder.'),
    quantization,
    (graph) => describeDecoder(graph, config),
  );
  const decoder = await importIfDecoder(job, await buildDecoder(logits, weights, job.blobs), file);
  if (!decoder.kind) throw unreadable(decoder.notes.join(' '));
  return {
    ...decoder,
    notes: [
      `Built from safetensors, with ${quantization === 'none' ? 'float32' : quantization} weights.`,
    ],
    context_limit: config.max_target_positions,
    end_tokens: [transcription.end],
    sampling: {},
    encoder: await storeEncoder(job, encoder),
    transcription,
  };
}

/** The special tokens are found by their texts, since fine-tuned models often lack the configs' lists. */
async function readTranscription(
  files: ModelFiles,
  file: string,
  config: WhisperConfig,
): Promise<Transcription> {
  await readNear(files, file, 'preprocessor_config.json', preprocessorSchema);
  const own = await readNear(files, file, 'generation_config.json', generationSchema);
  // Older checkpoints have the lists of suppressed tokens in config.json.
  const generation = own ?? (await readNear(files, file, 'config.json', generationSchema)) ?? {};
  const tokenizer = await readNear(files, file, 'tokenizer.json', tokenizerSchema);
  if (!tokenizer) throw unreadable(`There is no tokenizer.json beside "${file}".`);
  const idOf = (...names: string[]): number => {
    const found = tokenizer.added_tokens.find(({ content }) =>
      names.includes(content.slice(2, -2)),
    );
    if (found && found.id < config.vocab_size) return found.id;
    throw unreadable(`tokenizer.json has no token <|${names.join('|> or <|')}|>.`);
  };
  const [start, translate] = [idOf('startoftranscript'), idOf('translate')];
  const languages = tokenizer.added_tokens
    .filter(({ id }) => id > start && id < translate)
    .map(({ id, content }) => ({ code: content.slice(2, -2), token: id }));
  // The vocabulary of the English models has one token fewer.
  const isMultilingual = generation.is_multilingual ?? config.vocab_size !== 51_864;
  // A model that was tuned on one language is made to use it. config.json forces English on them all.
  const forced = own?.forced_decoder_ids?.find(([place]) => place === 1)?.[1];
  const usual = own?.language
    ? languageNamed(languages, own.language)
    : languages.find(({ token }) => token === forced);
  return {
    mel_bins: config.num_mel_bins,
    frames: 2 * config.max_source_positions,
    start,
    end: idOf('endoftext'),
    previous: idOf('startofprev'),
    no_speech: idOf('nospeech', 'nocaptions'),
    no_timestamps: idOf('notimestamps'),
    latest_start: generation.max_initial_timestamp_index ?? USUAL_LATEST_START,
    multilingual: isMultilingual
      ? { languages, usual: usual?.code, transcribe: idOf('transcribe'), translate }
      : undefined,
    suppressed: generation.suppress_tokens ?? [],
    not_first: generation.begin_suppress_tokens ?? [],
  };
}

function unreadable(message: string): StagecoachError {
  const remedy = 'Put the tokenizer.json of the Whisper that it was tuned from beside its weights.';
  return new StagecoachError('config_unreadable', message, remedy);
}

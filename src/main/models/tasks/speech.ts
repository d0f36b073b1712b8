import { z } from 'zod';
import { blobSchema } from '../blob-ref.ts';

const MAX_VOICES = 10_000;
const MAX_SYMBOLS = 10_000;

const name = z.string().min(1).max(200);
const id = z.int().min(0).max(1_000_000);
const scale = z.number().min(0).max(10);
/** eSpeak's name for a language. It is looked up as a file's name. */
const language = z.string().regex(/^[a-z][a-z\d-]{0,39}$/i);

const piper = z.object({
  type: z.literal('piper'),
  /** Null for a voice that reads letters, not phonemes. */
  language: language.nullable(),
  noise_scale: scale,
  length_scale: scale.positive(),
  noise_w: scale,
  /** Runs of phonemes that are one symbol to it, such as "aɪ". */
  clusters: z.array(z.string().min(2).max(16)).max(1000),
  voices: z
    .array(z.object({ name, speaker: id }))
    .min(1)
    .max(MAX_VOICES),
});

const kokoro = z.object({
  type: z.literal('kokoro'),
  style_size: z.int().min(1).max(4096),
  /** A voice's file has a row of `style_size` float32 for each length that a sentence can have. */
  voices: z
    .array(z.object({ name, language, styles: blobSchema }))
    .min(1)
    .max(MAX_VOICES),
});

export const textToSpeech = z.object({
  name: z.literal('text-to-speech'),
  sampling_rate: z.int().min(4000).max(192_000),
  /** The ids of each phoneme. */
  symbols: z.array(z.tuple([z.string().max(16), z.array(id).max(8)])).max(MAX_SYMBOLS),
  /** The first of its voices is the default. */
  synthesizer: z.discriminatedUnion('type', [piper, kokoro]),
});
export type SpeechTask = z.infer<typeof textToSpeech>;

// What a manifest says of a model that transcribes: the size of its windows, and its special tokens.
import { z } from 'zod';
import { tokenId } from '../../../shared/decoder/step.ts';

/** Every Whisper hears 16 kHz, in frames of 10 ms. Its encoder gives a row, and a timestamp, for every two. */
export const SAMPLE_RATE = 16_000;
export const FRAME_SAMPLES = 160;
/** A frame's spectrum is taken over this many samples. */
export const FFT_SAMPLES = 400;
export const FRAMES_PER_TIMESTAMP = 2;

const tokens = z.array(tokenId).max(4096);

export const transcriptionSchema = z.object({
  mel_bins: z.int().min(1).max(256),
  /** How many frames the encoder takes: 3,000 in published models. */
  frames: z.int().min(2).max(12_000),
  start: tokenId,
  end: tokenId,
  /** What a prompt follows. */
  previous: tokenId,
  no_speech: tokenId,
  /** The timestamps follow this token. */
  no_timestamps: tokenId,
  /** How many timestamps after 0 the first segment of a window may start. */
  latest_start: z.int().nonnegative(),
  /** Absent if it knows only English. */
  multilingual: z
    .object({
      languages: z
        .array(z.object({ code: z.string().regex(/^[\w-]{1,16}$/), token: tokenId }))
        .min(1)
        .max(255),
      /** The code of the one to use unless a request says. Without it, the language is detected. */
      usual: z.string().max(16).optional(),
      transcribe: tokenId,
      translate: tokenId,
    })
    .optional(),
  /** These are never written; and these not first. */
  suppressed: tokens,
  not_first: tokens,
});
export type Transcription = z.infer<typeof transcriptionSchema>;

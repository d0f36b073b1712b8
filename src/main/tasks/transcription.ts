// The task automatic-speech-recognition: writes down what a recording says, or that in English.
import { z } from 'zod';
import type { Transcript } from '../../shared/tasks.ts';
import { mapAhead } from '../../shared/waiting.ts';
import { isDecoder, type Manifest } from '../models/manifest.ts';
import { mediaFileSchema, task } from './task.ts';
import {
  transcribe,
  THRESHOLDS,
  type Transcribed,
  type Transcribing,
  type Wishes,
} from './transcription/transcriber.ts';

/** As many recordings of one request run together as a route usually has slots. */
const AT_ONCE = 4;

export const languageSchema = z.string().min(1).max(100);
export const promptSchema = z.string().max(20_000);
export const temperatureSchema = z.number().min(0).max(2);
export const NO_WORD_TIMES = 'Stagecoach gives the times of segments, and not of words';

/** What transformers' `generate` takes. A threshold of null turns its check off. */
const generation = {
  language: languageSchema.nullish(),
  task: z.enum(['transcribe', 'translate']).nullish(),
  prompt: promptSchema.nullish(),
  temperature: z.union([temperatureSchema, z.array(temperatureSchema).min(1).max(10)]).nullish(),
  condition_on_prev_tokens: z.boolean().nullish(),
  max_new_tokens: z.int().positive().nullish(),
  num_beams: z.literal(1, 'Stagecoach has no beam search, so it must be 1').nullish(),
  compression_ratio_threshold: z.number().nullish(),
  logprob_threshold: z.number().nullish(),
  no_speech_threshold: z.number().nullish(),
};

/** Hugging Face's clients nest those under one of two names. */
const parametersSchema = z.strictObject({
  ...generation,
  return_timestamps: z.boolean(`${NO_WORD_TIMES}, so it must be true or false`).optional(),
  generate_kwargs: z.strictObject(generation).optional(),
  generation_parameters: z.strictObject(generation).optional(),
});

export function transcribes(manifest: Manifest): manifest is Transcribing {
  return isDecoder(manifest) && !!manifest.transcription && !!manifest.encoder;
}

export const TRANSCRIPTION = task({
  name: 'automatic-speech-recognition',
  takes: 'sound',
  input: mediaFileSchema,
  parameters: parametersSchema,
  supports: transcribes,
  describe: ({ transcription: { multilingual } }) => ({
    languages: multilingual?.languages.map(({ code }) => code),
  }),
  run(job, files, parameters) {
    const wishes = wishesOf(parameters);
    return mapAhead(files, AT_ONCE, async (file) =>
      transcriptOf(await transcribe(job, file, wishes), wishes.needsTimes),
    );
  },
});

export function transcriptOf({ segments, language }: Transcribed, withTimes = false): Transcript {
  const chunks = segments.map(({ text, start, end }) => ({
    text,
    timestamp: [start, end] as const,
  }));
  return { text: chunks.map(({ text }) => text).join(''), ...(withTimes && { chunks }), language };
}

function wishesOf(parameters: z.infer<typeof parametersSchema>): Wishes {
  const said = {
    ...parameters,
    ...parameters.generation_parameters,
    ...parameters.generate_kwargs,
  };
  const threshold = (given: number | null | undefined, usual: number, off: number): number =>
    given === undefined ? usual : (given ?? off);
  return {
    language: said.language ?? undefined,
    translates: said.task === 'translate',
    prompt: said.prompt ?? undefined,
    goesOn: said.condition_on_prev_tokens ?? undefined,
    needsTimes: said.return_timestamps,
    temperatures:
      typeof said.temperature === 'number' ? [said.temperature] : (said.temperature ?? undefined),
    maxTokens: said.max_new_tokens ?? undefined,
    thresholds: {
      compression: threshold(said.compression_ratio_threshold, THRESHOLDS.compression, Infinity),
      logprob: threshold(said.logprob_threshold, THRESHOLDS.logprob, -Infinity),
      noSpeech: threshold(said.no_speech_threshold, THRESHOLDS.noSpeech, Infinity),
    },
  };
}

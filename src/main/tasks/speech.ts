// Reads a text aloud, sentence by sentence, with a Piper voice or with Kokoro.
import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { SPEECH_FORMATS, SPEECH_TYPES } from '../../shared/speech.ts';
import type { Speech } from '../../shared/tasks.ts';
import { tensorOf, valuesOf } from '../../shared/tensor-values.ts';
import type { Tensor } from '../../shared/tensor.ts';
import type { SpeechTask } from '../models/tasks/speech.ts';
import type { Clause } from '../programs/gpl/espeak.ts';
import { hasTask, task, type TaskJob, type WithTask } from './task.ts';

type Job = TaskJob<WithTask<'text-to-speech'>>;
type Synthesizer<Type> = Extract<SpeechTask['synthesizer'], { type: Type }>;

/** About two hours of speech. */
const MAX_CHARACTERS = 100_000;
/** About 25 s of speech. A run's memory grows with its length, and Kokoro takes no more than 510. */
const MOST_PHONEMES = 400;
const NAMES_IN_A_MESSAGE = 20;
/** Clients send one of these whatever the model. Kokoro has voices that are named after some. */
const OPENAI_VOICES =
  'alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse'.split(' ');
/** Kokoro's English voices were trained without these phonemes, which eSpeak has for foreign names. */
const KOKORO_ENGLISH: Readonly<Record<string, string>> = { r: 'ɹ', x: 'k', ɬ: 'l', ʲ: 'j' };

export const speechTextSchema = z.string().max(MAX_CHARACTERS);
export const speechParametersSchema = z.strictObject({
  voice: z.union([z.string().max(200), z.int().transform(String)]).optional(),
  speed: z.number().min(0.25).max(4).default(1),
  format: z.enum(SPEECH_FORMATS).default('wav'),
});
type Parameters = z.infer<typeof speechParametersSchema>;

/** A model with one of its voices, at one speed. */
interface Speaker {
  /** Null if it reads letters. */
  readonly language: string | null;
  /** Splits phonemes into the model's symbols. */
  readonly symbolsOf: (phonemes: string) => string[];
  /** Takes the ids of each symbol. */
  readonly inputsOf: (ids: readonly (readonly number[])[]) => Tensor[];
  /** Whether each sentence is brought to full volume. */
  readonly normalizes: boolean;
}

function voiceNamed<Voice extends { name: string }>(
  voices: readonly Voice[],
  wanted?: string,
): Voice {
  const exact = voices.find(({ name }) => name === wanted);
  if (exact) return exact;
  if (wanted === undefined || OPENAI_VOICES.includes(wanted))
    return voices.find(({ name }) => wanted && name.endsWith(`_${wanted}`)) ?? at(voices, 0);
  const names = voices.slice(0, NAMES_IN_A_MESSAGE).map(({ name }) => name);
  const more = voices.length > names.length ? `, and ${voices.length - names.length} more` : '';
  const remedy = `Its voices are: ${names.join(', ')}${more}.`;
  throw new StagecoachError(
    'invalid_request',
    `The model has no voice "${wanted}".`,
    remedy,
    'voice',
  );
}

function piper(
  synthesizer: Synthesizer<'piper'>,
  symbols: ReadonlyMap<string, readonly number[]>,
  { inputs }: Job['model']['manifest'],
  { voice, speed }: Parameters,
): Speaker {
  const { speaker } = voiceNamed(synthesizer.voices, voice);
  const [start = [], pad = [], end = []] = ['^', '_', '$'].map((sign) => symbols.get(sign));
  const scales = [synthesizer.noise_scale, synthesizer.length_scale / speed, synthesizer.noise_w];
  const clusters = synthesizer.clusters.toSorted((a, b) => b.length - a.length);
  const escaped = clusters.map((cluster) => cluster.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&'));
  const symbol = new RegExp([...escaped, '.'].join('|'), 'gsu');
  return {
    language: synthesizer.language,
    symbolsOf: (phonemes) => phonemes.normalize('NFD').match(symbol) ?? [],
    inputsOf(ids) {
      const padded = [...[start, ...ids].flatMap((one) => [...one, ...pad]), ...end];
      return [
        tensorOf('input', 'int64', [1, padded.length], padded),
        tensorOf('input_lengths', 'int64', [1], [padded.length]),
        tensorOf('scales', 'float32', [scales.length], scales),
        tensorOf('sid', 'int64', [1], [speaker]),
      ].filter((tensor) => inputs.some(({ name }) => name === tensor.name));
    },
    normalizes: true,
  };
}

async function kokoro(
  { voices, style_size: size }: Synthesizer<'kokoro'>,
  { blobs }: Job,
  { voice, speed }: Parameters,
): Promise<Speaker> {
  const { language, styles } = voiceNamed(voices, voice);
  const table = await blobs.read(styles.hash);
  const rowBytes = 4 * size;
  const replacements = language.startsWith('en') ? KOKORO_ENGLISH : {};
  return {
    language,
    symbolsOf: (phonemes) => Array.from(phonemes, (one) => replacements[one] ?? one),
    inputsOf(ids) {
      const start = Math.min(ids.length * rowBytes, table.length - rowBytes);
      const padded = [0, ...ids.flat(), 0];
      return [
        tensorOf('input_ids', 'int64', [1, padded.length], padded),
        {
          name: 'style',
          dtype: 'float32',
          shape: [1, size],
          data: table.subarray(start, start + rowBytes),
        },
        tensorOf('speed', 'float32', [1], [speed]),
      ];
    },
    normalizes: false,
  };
}

/** The phonemes of each sentence, with their punctuation, as piper-tts writes them. */
export function sentencesOf(clauses: readonly Clause[]): string[] {
  const sentences = [''];
  for (const { phonemes, mark, endsSentence } of clauses) {
    const gap = mark !== '' && !endsSentence ? ' ' : '';
    sentences.push(`${sentences.pop() ?? ''}${phonemes}${mark}${gap}`);
    if (endsSentence) sentences.push('');
  }
  return sentences.filter((sentence) => /\p{L}/u.test(sentence));
}

/** Breaks up a sentence that is too long for one run: after a clause if it can, or else after a word. */
function* runsOf(symbols: readonly string[]): Generator<readonly string[]> {
  let start = 0;
  while (symbols.length - start > MOST_PHONEMES) {
    const head = symbols.slice(start, start + MOST_PHONEMES);
    const places = [/[,;:]/, / /].map((sign) => 1 + head.findLastIndex((one) => sign.test(one)));
    const length = places.find((place) => place > MOST_PHONEMES / 4) ?? MOST_PHONEMES;
    yield head.slice(0, length);
    start += length;
  }
  yield symbols.slice(start);
}

async function samplesOf(job: Job, speaker: Speaker, inputs: Tensor[]): Promise<Float32Array> {
  const samples = Float32Array.from(valuesOf(at(await job.run(inputs), 0)) as Float32Array);
  const peak = samples.reduce((most, sample) => Math.max(most, Math.abs(sample)), 0);
  if (!Number.isFinite(peak)) {
    const remedy = 'Add its float32 graph, or use another voice.';
    throw new StagecoachError(
      'runtime_error',
      'The model gave samples that are not numbers.',
      remedy,
    );
  }
  return speaker.normalizes && peak > 1e-8 ? samples.map((sample) => sample / peak) : samples;
}

/** Hands on the file's bytes as they are made, and gives its sampling rate. */
export async function speak(
  job: Job,
  text: string,
  parameters: Parameters,
  onBytes: (bytes: Uint8Array) => unknown,
): Promise<number> {
  const { manifest } = job.model;
  const { synthesizer, sampling_rate: rate } = manifest.task;
  const symbols = new Map(manifest.task.symbols);
  const speaker =
    synthesizer.type === 'piper'
      ? piper(synthesizer, symbols, manifest, parameters)
      : await kokoro(synthesizer, job, parameters);
  const { language } = speaker;
  const sentences = language
    ? sentencesOf(await job.media.run('phonemize', { text, language }, job.signal))
    : text.split(/(?<=[.?!])\s+/);
  const runs = sentences
    .flatMap((sentence) => [
      ...runsOf(speaker.symbolsOf(sentence).filter((one) => symbols.has(one))),
    ])
    .filter((run) => /\p{L}/u.test(run.join('')));
  if (runs.length === 0) {
    const message = 'The text has nothing that this voice can say.';
    throw new StagecoachError('invalid_request', message, 'Give it some words.', 'input');
  }
  return job.media.session(job.model.id, job.signal, async (operate) => {
    const fileRate = await operate('beginRecording', { format: parameters.format, rate });
    for (const [index, run] of runs.entries()) {
      const inputs = speaker.inputsOf(run.map((one) => symbols.get(one) ?? []));
      const samples = await samplesOf(job, speaker, inputs);
      await onBytes(await operate('addToRecording', { samples }));
      job.onProgress({ text: `Speaking: ${index + 1} of ${runs.length} sentences` });
    }
    await onBytes(await operate('endRecording', undefined));
    return fileRate;
  });
}

export const SPEECH = task({
  name: 'text-to-speech',
  takes: 'text',
  input: speechTextSchema,
  parameters: speechParametersSchema,
  supports: hasTask('text-to-speech'),
  describe: (manifest) => ({ voices: manifest.task.synthesizer.voices.map(({ name }) => name) }),
  async run(job, texts, parameters) {
    const results: Speech[] = [];
    for (const text of texts) {
      const chunks: Uint8Array[] = [];
      const rate = await speak(job, text, parameters, (bytes) => chunks.push(bytes));
      const type = SPEECH_TYPES[parameters.format];
      results.push({ audio: Buffer.concat(chunks), content_type: type, sampling_rate: rate });
    }
    return results;
  },
});

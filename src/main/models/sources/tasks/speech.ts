// Reads a Piper voice from its .onnx.json, and Kokoro from its tokenizer and its voices' files.
import fs from 'node:fs';
import path from 'node:path';
import { z } from 'zod';
import { MIB } from '../../../../shared/sizes.ts';
import { textToSpeech as taskSchema, type SpeechTask } from '../../tasks/speech.ts';
import { Unserved, type Clues, type TaskReader } from './reader.ts';

type Read = Omit<SpeechTask, 'name'>;

/** The defaults are piper-tts's. */
const piperSchema = z.object({
  dataset: z.string().min(1).catch('default'),
  audio: z.object({ sample_rate: z.number() }),
  espeak: z.object({ voice: z.string() }).optional(),
  phoneme_type: z.string().default('espeak'),
  phoneme_id_map: z.record(z.string(), z.array(z.number())),
  inference: z
    .object({
      noise_scale: z.number().default(0.667),
      length_scale: z.number().default(1),
      noise_w: z.number().default(0.8),
    })
    .prefault({}),
  num_speakers: z.int().max(10_000).default(1),
  speaker_id_map: z.record(z.string(), z.number()).nullish(),
  default_speaker_id: z.number().default(0),
  vowel_clusters: z.array(z.array(z.string())).nullish(),
});
const tokenizerSchema = z.object({ model: z.object({ vocab: z.record(z.string(), z.number()) }) });

const KOKORO_RATE = 24_000;
/** By the first letter of a voice's name. Its Japanese and Chinese voices don't speak eSpeak's phonemes. */
const KOKORO_LANGUAGES: Readonly<Record<string, string>> = {
  ...{ a: 'en-us', b: 'en', e: 'es', f: 'fr' },
  ...{ h: 'hi', i: 'it', p: 'pt-br' },
};
/** Its makers' choice. */
const KOKORO_DEFAULT = 'af_heart';
const MAX_VOICE_BYTES = 16 * MIB;

const takes = ({ inputs }: Clues, ...names: string[]): boolean =>
  names.every((name) => inputs.some((port) => port.name === name));
const isPiper = (clues: Clues): boolean => takes(clues, 'input', 'input_lengths', 'scales');
const isKokoro = (clues: Clues): boolean => takes(clues, 'input_ids', 'style', 'speed');

function parse<Value>(schema: z.ZodType<Value>, json: unknown, file: string): Value {
  const { data, error } = schema.safeParse(json);
  if (!error) return data;
  throw new Unserved(`${file} has no usable "${error.issues[0]?.path.join('.') ?? ''}"`);
}

async function readPiper({ job: { files }, file }: Clues): Promise<Read> {
  // Browsers save "voice.onnx.json" as "voice.json" too.
  const names = [`${file}.json`, file.replace(/\.onnx$/i, '.json')];
  const found =
    names.find((name) => name !== file && files.has(name)) ?? files.near(file, 'config.json');
  if (found === undefined)
    throw new Unserved(`${path.posix.basename(file)}.json, which must lie beside it, is missing`);
  const config = parse(piperSchema, await files.json(found), path.posix.basename(found));
  // Some trainers wrote the name of Python's constant.
  const type = config.phoneme_type.replace(/^PhonemeType\./, '').toLowerCase();
  const language = type === 'espeak' ? config.espeak?.voice : null;
  if (type !== 'text' && !language)
    throw new Unserved(`it needs phonemes of the type "${type}", and only eSpeak's can be made`);
  if (language === 'ar')
    throw new Unserved('it speaks Arabic, for which another model must first add the vowels');
  const named = new Map(
    Object.entries(config.speaker_id_map ?? {}).map(([name, id]) => [id, name]),
  );
  const voices = Array.from({ length: Math.max(config.num_speakers, 1) }, (_, speaker) => ({
    name: named.get(speaker) ?? (config.num_speakers > 1 ? String(speaker) : config.dataset),
    speaker,
  }));
  voices.unshift(...voices.splice(config.default_speaker_id, 1));
  const clusters = (config.vowel_clusters ?? []).map((phonemes) => phonemes.join(''));
  return {
    sampling_rate: config.audio.sample_rate,
    symbols: Object.entries(config.phoneme_id_map),
    synthesizer: {
      type: 'piper',
      language: language ?? null,
      ...config.inference,
      clusters,
      voices,
    },
  };
}

async function readKokoro({ job: { files, blobs }, file, inputs }: Clues): Promise<Read> {
  const size = inputs.find(({ name }) => name === 'style')?.shape?.at(-1);
  const tokenizer = files.near(file, 'tokenizer.json');
  if (tokenizer === undefined) throw new Unserved('its tokenizer.json is missing');
  if (typeof size !== 'number') throw new Unserved('its input "style" has no fixed size');
  const { vocab } = parse(tokenizerSchema, await files.json(tokenizer), 'tokenizer.json').model;
  const folder = path.posix.join(path.posix.dirname(tokenizer), 'voices');
  const voices = [];
  for (const voiceFile of files.list()) {
    const { dir, name, ext } = path.posix.parse(voiceFile);
    const language = /^.[fm](_|$)/.test(name) ? KOKORO_LANGUAGES[name.charAt(0)] : 'en-us';
    if (dir !== folder || ext !== '.bin' || !language) continue;
    const bytes = files.sizeOf(voiceFile);
    if (bytes === 0 || bytes > MAX_VOICE_BYTES || bytes % (4 * size) !== 0)
      throw new Unserved(`${voiceFile} is not a table with rows of ${size} float32`);
    const styles = await blobs.write([await fs.promises.readFile(await files.open(voiceFile))]);
    voices.push({ name, language, styles });
  }
  if (voices.length === 0)
    throw new Unserved(
      `its voices are missing, which are files such as voices/${KOKORO_DEFAULT}.bin`,
    );
  voices.sort((a, b) => Number(b.name === KOKORO_DEFAULT) - Number(a.name === KOKORO_DEFAULT));
  return {
    sampling_rate: KOKORO_RATE,
    symbols: Object.entries(vocab).map(([symbol, id]) => [symbol, [id]]),
    synthesizer: { type: 'kokoro', style_size: size, voices },
  };
}

export const textToSpeech: TaskReader = {
  name: 'text-to-speech',
  recognizes: (clues) => isPiper(clues) || isKokoro(clues),
  async read(clues) {
    const read = await (isPiper(clues) ? readPiper(clues) : readKokoro(clues));
    return parse(taskSchema, { name: 'text-to-speech', ...read }, 'its description');
  },
};

// Five minutes of speech through whisper-base, against faster-whisper in int8 with greedy decoding.
import fs from 'node:fs';
import path from 'node:path';
import { packagePath } from '../src/main/programs/installation.ts';
import { at } from '../src/shared/lists.ts';
import { cached, recipeOf, sourceOf } from './cache.ts';
import { publishedFolder } from './checkpoints.ts';
import { atLeast, atMost, compare, comparePairs, spreadOf, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { runPythonIn, startPython } from './peers/install.ts';
import { untilChildrenRest } from './process-tree.ts';
import { startServer } from './server.ts';
import { MODEL, stagecoach } from './stagecoach-engine.ts';

const WHISPER_FILES = [
  ...['config.json', 'generation_config.json', 'preprocessor_config.json', 'model.safetensors'],
  ...['tokenizer.json', 'tokenizer_config.json', 'normalizer.json'],
];
const VOICE = 'en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx';
const [TEXT, SECONDS] = ['bench/texts/article.txt', 300];
const PREPARE = 'bench/peers/speech-prepare.py';
/** The name of the peer's environment. */
const SPEECH = 'speech';

/** The fastest counts. Its batches are cut at the pauses that its voice detector finds. */
const PEER_SETTINGS = {
  'its defaults': {},
  'batches of 8': { batch_size: 8 },
};

interface Written {
  readonly seconds: number;
  readonly text: string;
}

/** One request as OpenAI's clients send it. */
async function transcribe(url: string, file: string): Promise<Written> {
  const startMs = performance.now();
  const body = new FormData();
  body.set('model', MODEL);
  body.set('file', await fs.openAsBlob(file));
  const response = await fetch(`${url}/v1/audio/transcriptions`, { method: 'POST', body });
  if (!response.ok) throw new Error(await response.text());
  const { text } = (await response.json()) as { text: string };
  return { seconds: (performance.now() - startMs) / 1000, text };
}

/** A folder with the recording, its text, and the peer's form of the model. */
async function prepare(checkpoint: string): Promise<string> {
  const voice = await publishedFolder('piper', 'rhasspy/piper-voices', [VOICE, `${VOICE}.json`]);
  const recipe = [recipeOf(checkpoint), VOICE, SECONDS, sourceOf(TEXT), sourceOf(PREPARE)];
  return cached('speech', recipe, (folder) => {
    const words = [folder, path.join(voice, VOICE), packagePath(TEXT), `${SECONDS}`, checkpoint];
    return runPythonIn(SPEECH, [packagePath(PREPARE), ...words]);
  });
}

export async function measureTranscription(
  folder: string,
  { threads, rounds }: Options,
): Promise<Measured> {
  const home = path.join(folder, 'home');
  const checkpoint = await publishedFolder('whisper-base', 'openai/whisper-base', WHISPER_FILES);
  const prepared = await prepare(checkpoint);
  const file = path.join(prepared, 'speech.wav');
  const said = fs.readFileSync(path.join(prepared, 'speech.txt'), 'utf8');
  // Its first seconds, so that each side has loaded and run before it is timed.
  const warmUp = path.join(folder, 'start.wav');
  fs.writeFileSync(warmUp, startOf(fs.readFileSync(file)));
  stagecoach(home, ['add', checkpoint, '--name', MODEL]);
  return owning(async (own) => {
    const model = path.join(prepared, 'converted');
    const spellings = path.join(checkpoint, 'normalizer.json');
    const peer = own(await startPython('speech-main.py', { model, spellings, threads }, SPEECH));
    const { url } = own(await startServer(home, { threads, device: 'cpu' }));
    const contestants = [
      { name: '', run: (sound: string) => transcribe(url, sound) },
      ...Object.entries(PEER_SETTINGS).map(([name, settings]) => ({
        name: `faster-whisper (${name})`,
        run: (sound: string) => peer.ask({ file: sound, settings }) as Promise<Written>,
      })),
    ].map((one) => ({ ...one, speeds: [] as number[], errors: [] as number[] }));
    for (const { run } of contestants) await run(warmUp);
    for (let round = 0; round < rounds; round++) {
      for (const { run, speeds, errors } of round % 2 === 0
        ? contestants
        : contestants.toReversed()) {
        await untilChildrenRest();
        const { seconds, text } = await run(file);
        speeds.push(SECONDS / seconds);
        errors.push(100 * Number(await peer.ask({ said, written: text })));
      }
    }

    const ours = at(contestants, 0);
    const rivals = contestants.slice(1).map(({ name, speeds, errors }) => ({
      speed: comparePairs('whisper-base, seconds of speech a second', name, ours.speeds, speeds),
      errors: compare('whisper-base, word error rate in %', name, ours.errors, errors),
    }));
    const fastest = at(
      rivals.toSorted((a, b) => a.speed.ratio - b.speed.ratio),
      0,
    );
    const mostErrors = Number(fastest.errors.baseline.median.toFixed(2));
    const ownErrors = Number(spreadOf(ours.errors).median.toFixed(2));
    return {
      comparisons: rivals.flatMap(({ speed, errors }) => [speed, errors]),
      targets: [
        atLeast('whisper-base, against faster-whisper', fastest.speed.ratio, 1),
        atMost(
          "whisper-base, word error rate in %, against faster-whisper's",
          ownErrors,
          mostErrors,
        ),
      ],
    };
  });
}

/** The first ten seconds of a WAV file with the plain header of 44 bytes. */
function startOf(wav: Buffer): Buffer {
  const start = Buffer.from(wav.subarray(0, 44 + 10 * wav.readUInt32LE(28)));
  start.writeUInt32LE(start.length - 8, 4);
  start.writeUInt32LE(start.length - 44, 40);
  return start;
}

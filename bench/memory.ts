import fs from 'node:fs';
import path from 'node:path';
import type { Quantization } from '../src/shared/bridge.ts';
import { writeRandomCheckpoint, type Shape } from '../src/main/models/families/random.ts';
import { packagePath } from '../src/main/programs/installation.ts';
import { sum } from '../src/shared/lists.ts';
import { MIB } from '../src/shared/sizes.ts';
import type { Status } from '../src/shared/status.ts';
import { publishedFolder } from './checkpoints.ts';
import { atLeast, atMost, compare, joinFigures, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { SMOLLM2_360M } from './random-checkpoint.ts';
import { startServer } from './server.ts';
import { addModel, MODEL, stagecoach } from './stagecoach-engine.ts';

const NEW_TOKENS = 32;
const ALLOWED_RATIO = 1.3;
const ALLOWED_EXTRA_BYTES = 64 * MIB;

interface Case {
  readonly name: string;
  /** A checkpoint with random weights, or a real export that `test:full` leaves in .cache/exports. */
  readonly source: { readonly shape: Shape; readonly quantize: Quantization } | string;
  readonly context: number;
  readonly slots: number;
}

function shaped(hidden: number, mlp: number, layers: number, heads: number, shared: number): Shape {
  return {
    ...SMOLLM2_360M,
    hidden_size: hidden,
    intermediate_size: mlp,
    num_hidden_layers: layers,
    num_attention_heads: heads,
    num_key_value_heads: shared,
  };
}

const SMOLLM2_135M = shaped(576, 1536, 30, 9, 3);
const QWEN2_500M = { ...shaped(896, 4864, 24, 14, 2), vocab_size: 151_936 };
const TINY_LLAMA = {
  ...shaped(2048, 5632, 22, 32, 4),
  vocab_size: 32_000,
  tie_word_embeddings: false,
};

// These three are a few layers at a real width, with a small vocabulary.
const FEW_LAYERS = { ...shaped(1024, 3584, 8, 8, 2), vocab_size: 4096 };
const QWEN3_5 = { ...FEW_LAYERS, model_type: 'qwen3_5_text', linear_num_value_heads: 16 };
const LFM2 = { ...FEW_LAYERS, model_type: 'lfm2', full_attn_idxs: [2, 5] };
const WINDOWED = { ...FEW_LAYERS, model_type: 'mistral', sliding_window: 512 };

const CASES: readonly Case[] = [
  { name: '135M int4', source: { shape: SMOLLM2_135M, quantize: 'int4' }, context: 8192, slots: 1 },
  { name: '360M int8', source: { shape: SMOLLM2_360M, quantize: 'int8' }, context: 1024, slots: 4 },
  { name: '1.1B int4', source: { shape: TINY_LLAMA, quantize: 'int4' }, context: 1024, slots: 2 },
  {
    name: '0.5B float32',
    source: { shape: QWEN2_500M, quantize: 'none' },
    context: 2048,
    slots: 1,
  },
  { name: 'Qwen3.5', source: { shape: QWEN3_5, quantize: 'int4' }, context: 768, slots: 4 },
  { name: 'LFM2', source: { shape: LFM2, quantize: 'int4' }, context: 768, slots: 4 },
  { name: 'windowed', source: { shape: WINDOWED, quantize: 'int4' }, context: 4096, slots: 1 },
  { name: 'genai int4', source: 'genai/cpu_and_mobile/cpu-int4', context: 2048, slots: 2 },
  { name: 'Optimum float32', source: 'optimum', context: 2048, slots: 1 },
];

/** Imports a case's model. False if it is an export that has not been made. */
function add(home: string, folder: string, { source }: Case): boolean {
  if (typeof source === 'string') {
    const exported = packagePath('.cache/exports', source);
    if (fs.existsSync(exported)) stagecoach(home, ['add', exported, '--name', MODEL]);
    return fs.existsSync(exported);
  }
  writeRandomCheckpoint(folder, source.shape);
  addModel(home, folder, MODEL, source.quantize);
  fs.rmSync(folder, { recursive: true });
  return true;
}

/** Tokens from all over the vocabulary, so that they read as much of the embedding as text could. */
function promptFor({ source, context }: Case, slot: number): number[] {
  const { vocab_size: size } = typeof source === 'string' ? SMOLLM2_135M : source.shape;
  return Array.from({ length: context - NEW_TOKENS }, (_, at) => (slot + at * 7919) % size);
}

function againstPeak(name: string, reservedBytes: number, stages: Status['stages']): Measured {
  const peakBytes = sum(stages.map((stage) => stage.peak_rss_bytes));
  const allowedBytes = ALLOWED_RATIO * peakBytes + ALLOWED_EXTRA_BYTES;
  return {
    comparisons: [
      compare(`${name}, MiB`, "its worker's peak", [reservedBytes / MIB], [peakBytes / MIB]),
    ],
    targets: [
      atLeast(`${name}, against the peak`, reservedBytes / peakBytes, 1),
      atMost(`${name}, against 1.3 × the peak + 64 MiB`, reservedBytes / allowedBytes, 1),
    ],
  };
}

async function measureCase(home: string, trial: Case, threads: number): Promise<Measured> {
  const { context, slots } = trial;
  const server = await startServer(home, { threads, context, parallel: slots, device: 'cpu' });
  try {
    stagecoach(home, ['load', MODEL]);
    // Before any run, after which a worker that had outgrown its reservation would have a larger one.
    const { reservations } = (stagecoach(home, ['status']) as Status).memory;
    const reservedBytes = sum(reservations.map((reservation) => reservation.bytes));
    await Promise.all(
      Array.from({ length: slots }, (_, slot) =>
        server.ask({
          model: MODEL,
          input_ids: promptFor(trial, slot),
          max_tokens: NEW_TOKENS,
          ignore_eos: true,
        }),
      ),
    );
    const { stages } = stagecoach(home, ['status']) as Status;
    return againstPeak(
      `Reservation, ${trial.name}, ${slots} × ${context} tokens`,
      reservedBytes,
      stages,
    );
  } finally {
    await server.close();
  }
}

const KOKORO_FILES = ['onnx/model.onnx', 'tokenizer.json'];
const PIPER_FILE = 'en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx';
/** The second is longer, so the reservation must grow. */
const SPOKEN = {
  'a first run': 'The coach leaves at noon.',
  'a longer text':
    'The coach leaves at noon, and reaches the coast before dark if the road is dry.',
};

/** The source of each graph. Kokoro gets a voice of zeros, since memory doesn't depend on the voice. */
async function speechGraphs(folder: string): Promise<Record<string, string>> {
  const piper = await publishedFolder('piper', 'rhasspy/piper-voices', [
    PIPER_FILE,
    `${PIPER_FILE}.json`,
  ]);
  const published = await publishedFolder(
    'kokoro',
    'onnx-community/Kokoro-82M-v1.0-ONNX',
    KOKORO_FILES,
  );
  const kokoro = path.join(folder, 'kokoro');
  fs.cpSync(published, kokoro, { recursive: true });
  fs.mkdirSync(path.join(kokoro, 'voices'));
  fs.writeFileSync(path.join(kokoro, 'voices/af_zero.bin'), new Float32Array(510 * 256));
  return { Piper: path.join(piper, PIPER_FILE), Kokoro: kokoro };
}

/** A graph's reservation after each run, against its worker's peak so far. */
async function measureGraph(
  home: string,
  name: string,
  source: string,
  threads: number,
): Promise<Measured> {
  stagecoach(home, ['add', source, '--name', MODEL]);
  const server = await startServer(home, { threads, device: 'cpu' });
  try {
    return joinFigures(
      Object.entries(SPOKEN).map(([when, text]) => {
        stagecoach(home, ['run', MODEL, '--text', text, '--output', path.join(home, 'said.wav')]);
        const { memory, stages } = stagecoach(home, ['status']) as Status;
        const reservedBytes = sum(memory.reservations.map(({ bytes }) => bytes));
        return againstPeak(`Reservation, ${name}, after ${when}`, reservedBytes, stages);
      }),
    );
  } finally {
    await server.close();
  }
}

/** A language model's first reservation, against its worker's peak with every slot full; and graphs' after a run. */
export async function measureMemory(folder: string, { threads }: Options): Promise<Measured> {
  const results: Measured[] = [];
  const home = path.join(folder, 'home');
  for (const [name, source] of Object.entries(await speechGraphs(folder))) {
    console.error(`Measuring the memory of ${name}`);
    results.push(await measureGraph(home, name, source, threads));
    fs.rmSync(home, { recursive: true, force: true });
  }
  for (const trial of CASES) {
    console.error(`Measuring the memory of ${trial.name}`);
    if (add(home, path.join(folder, 'checkpoint'), trial))
      results.push(await measureCase(home, trial, threads));
    else console.error('Left out: `npm run test:full` makes this export.');
    fs.rmSync(home, { recursive: true, force: true });
  }
  return joinFigures(results);
}

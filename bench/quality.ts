import fs from 'node:fs';
import path from 'node:path';
import { Home } from '../src/main/home/home.ts';
import { Host } from '../src/main/host.ts';
import { isDecoder } from '../src/main/models/manifest.ts';
import { packagePath } from '../src/main/programs/installation.ts';
import { at, greatest, sum } from '../src/shared/lists.ts';
import { MIB } from '../src/shared/sizes.ts';
import { tensorOf, valuesOf } from '../src/shared/tensor-values.ts';
import { findTensor } from '../src/shared/tensor.ts';
import { cached, recipeOf, sourceOf } from './cache.ts';
import { realCheckpoint, tokenizerOf, type RealSize } from './checkpoints.ts';
import { atMost, compare, type Comparison, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { quantize, writeGguf } from './peers/gguf.ts';
import { NODE_LLAMA_CPP_VERSION, runPython } from './peers/install.ts';
import { LLAMA_CPP, startLlama } from './peers/llama.ts';
import { addModel, MODEL, storedBytes } from './stagecoach-engine.ts';

const TEXTS = ['article', 'story', 'code'];
const CONTEXT = 2048;
const CHECKED_TOKENS = 128;
/** With 16-bit weights, llama.cpp rounds activations to bfloat16 and its cache to float16. */
const MOST_DIVERGENCE_IN_16_BITS = 1e-3;

/** A text, with the float32 logits after each of its tokens. */
interface Reference {
  readonly tokens: readonly number[];
  readonly rows: readonly Float32Array[];
}

/** A model's loss: for each text, the divergence after each token. */
interface Loss {
  readonly divergences: readonly number[][];
  readonly weightBytes: number;
}

/** KL(p ‖ q) in nats, from logits. Their exponentials are far inside the range of a double. */
function divergence(p: Float32Array, q: Float32Array): number {
  let [pTotal, qTotal, weightedGap] = [0, 0, 0];
  for (let token = 0; token < p.length; token++) {
    const pLogit = p[token] ?? NaN;
    const qLogit = q[token] ?? NaN;
    const weight = Math.exp(pLogit);
    pTotal += weight;
    qTotal += Math.exp(qLogit);
    weightedGap += weight * (pLogit - qLogit);
  }
  return weightedGap / pTotal + Math.log(qTotal / pTotal);
}

function readRows(file: string, count: number): Float32Array[] {
  const bytes = fs.readFileSync(file);
  const all = new Float32Array(bytes.buffer, bytes.byteOffset, bytes.length / 4);
  const width = all.length / count;
  return Array.from({ length: count }, (_, row) => all.subarray(row * width, (row + 1) * width));
}

function mean(values: readonly number[]): number {
  return sum(values) / values.length;
}

/** From transformers, which shares no code with either side. */
async function referencesOf(checkpoint: string): Promise<Reference[]> {
  const texts = TEXTS.map((name) => sourceOf(`bench/texts/${name}.txt`));
  const encodings = await tokenizerOf(checkpoint).encodeBatch(texts);
  const requestsIn = (folder: string): { tokens: number[]; file: string }[] =>
    encodings.map((encoding, index) => ({
      tokens: encoding.getIds(),
      file: path.join(folder, `${index}.f32`),
    }));
  const script = packagePath('bench/peers/reference-logits.py');
  const recipe = [recipeOf(checkpoint), texts];
  const folder = await cached(`${path.basename(checkpoint)}-logits`, recipe, (target) =>
    runPython(script, checkpoint, JSON.stringify(requestsIn(target))),
  );
  return requestsIn(folder).map(({ tokens, file }) => ({
    tokens,
    rows: readRows(file, tokens.length),
  }));
}

function lossOfGguf(gguf: string, references: Reference[], threads: number): Promise<Loss> {
  return owning(async (own) => {
    const conditions = { threads, context: CONTEXT, sequences: 1, isHeldToAvx2: false };
    const settings = { flashAttention: false, batchSize: 512, mmap: true, repacks: true };
    const { child, weightBytes } = own(await startLlama(gguf, conditions, settings));
    const file = `${gguf}.f32`;
    const divergences: number[][] = [];
    for (const { tokens, rows } of references) {
      await child.ask({ tokens, file });
      divergences.push(
        readRows(file, tokens.length).map((row, index) => divergence(at(rows, index), row)),
      );
    }
    return { divergences, weightBytes };
  });
}

/** Q4_0's loss doesn't depend on our code, so it is kept. */
async function theirLoss(
  checkpoint: string,
  references: Reference[],
  scratch: string,
  threads: number,
): Promise<Loss> {
  const recipe = [
    recipeOf(checkpoint),
    references.map(({ tokens }) => tokens),
    NODE_LLAMA_CPP_VERSION,
  ];
  const folder = await cached(`${path.basename(checkpoint)}-q4_0-loss`, recipe, async (target) => {
    const [floats, quantized] = [path.join(scratch, 'bf16.gguf'), path.join(scratch, 'q4_0.gguf')];
    await writeGguf(checkpoint, floats);
    // A fault in the GGUF file would pass for Q4_0's loss.
    const { tokens, rows } = at(references, 0);
    const control = [{ tokens: tokens.slice(0, CHECKED_TOKENS), rows }];
    const floor = mean((await lossOfGguf(floats, control, threads)).divergences.flat());
    if (!(floor <= MOST_DIVERGENCE_IN_16_BITS))
      throw new Error(`With 16-bit weights, llama.cpp diverges from transformers by ${floor}`);
    await quantize(floats, quantized, 'Q4_0');
    const loss = await lossOfGguf(quantized, references, threads);
    fs.writeFileSync(path.join(target, 'loss.json'), JSON.stringify(loss));
  });
  return JSON.parse(fs.readFileSync(path.join(folder, 'loss.json'), 'utf8')) as Loss;
}

/** On a stage that a host has loaded as it loads any. A step gives only its last token's logits. */
function ourLoss(folder: string, references: Reference[], threads: number): Promise<Loss> {
  return owning(async (own) => {
    const home = new Home(folder);
    const unlock = home.tryLock();
    if (!unlock) throw new Error(`${folder} is in use`);
    const flags = { threads, device: 'cpu' as const };
    const host = own(await Host.open({ home, unlock, flags, reach: 'none', log: console.error }));
    const model = await host.store.model(MODEL);
    const { manifest } = model;
    if (!isDecoder(manifest)) throw new Error(`${MODEL} is no language model`);
    const whole = { start: 0, end: manifest.blocks.length, context: CONTEXT, slots: TEXTS.length };
    const stage = await own(at(host.stages.reserve(model, [whole]), 0)).open();
    const { name, dtype } = manifest.token_input;

    const texts = references.map((reference, index) => ({
      ...reference,
      sequence: at(TEXTS, index),
      divergences: [] as number[],
    }));
    for (const { sequence } of texts) await stage.claim(sequence);
    const longest = greatest(texts.map(({ tokens }) => tokens.length));
    for (let position = 0; position < longest; position++) {
      const going = texts.filter(({ tokens }) => position < tokens.length);
      const steps = going.map(({ sequence, tokens }) => ({
        ...{ sequence, position, length: 1, logits: true },
        tensors: [tensorOf(name, dtype, [1, 1], [at(tokens, position)])],
      }));
      const results = await stage.step(steps, 0);
      going.forEach(({ rows, divergences }, index) => {
        const logits = valuesOf(findTensor(at(results, index).tensors, manifest.logits));
        divergences.push(divergence(at(rows, position), logits as Float32Array));
      });
    }
    const weightBytes = await storedBytes(folder, MODEL);
    return { divergences: texts.map(({ divergences }) => divergences), weightBytes };
  });
}

/** The KL divergence of int4 from float32, and its size, against llama.cpp's Q4_0. */
export async function measureQuality(
  label: RealSize,
  folder: string,
  { threads }: Options,
): Promise<Measured> {
  const checkpoint = await realCheckpoint(label);
  const references = await referencesOf(checkpoint);
  const theirs = await theirLoss(checkpoint, references, folder, threads);
  console.error(`Measuring the divergence from float32 at ${label}`);
  const home = path.join(folder, 'home');
  addModel(home, checkpoint, MODEL);
  const ours = await ourLoss(home, references, threads);

  const compareBy = (name: string, figureOf: (loss: Loss) => number): Comparison =>
    compare(`${label}: ${name}`, LLAMA_CPP, [figureOf(ours)], [figureOf(theirs)]);
  const name = 'KL divergence from float32';
  const whole = compareBy(`${name}, nats`, ({ divergences }) => mean(divergences.flat()));
  const parts = TEXTS.map((text, index) =>
    compareBy(`${name}, ${text}`, ({ divergences }) => mean(at(divergences, index))),
  );
  const size = compareBy('size without the tokenizer, MiB', ({ weightBytes }) => weightBytes / MIB);
  return {
    comparisons: [whole, ...parts, size],
    targets: [
      atMost(`${label}: ${name}, against ${LLAMA_CPP} Q4_0`, whole.ratio, 1),
      atMost(`${label}: size, against ${LLAMA_CPP} Q4_0`, size.ratio, 1.1),
    ],
    facts: [{ name: `${label}: tokens of text`, value: ours.divergences.flat().length }],
  };
}

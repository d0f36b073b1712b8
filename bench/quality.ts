import fs from 'node:fs';
import path from 'node:path';
import { at, sum } from '../src/shared/lists.ts';
import { MIB } from '../src/shared/sizes.ts';
import { cached, recipeOf, sourceOf } from './cache.ts';
import { realCheckpoint, tokenizerOf } from './checkpoints.ts';
import { atMost, compare, type Measured } from './figures.ts';
import { ggufOf, tensorBytes } from './peers/gguf.ts';
import { LLAMA_CPP, startLlamaProcess } from './peers/llama.ts';
import { writeLogits, type LogitsRequest } from './peers/peer.ts';
import { startStockProcess } from './peers/stock.ts';
import { addModel, storedBytes } from './stagecoach-engine.ts';

const TEXTS = ['article', 'story', 'code'];
const CONTEXT = 2048;
const CHECKED_TOKENS = 128;
/** Between two float32 engines, of which llama.cpp keeps its cache in float16. */
const MOST_DIVERGENCE_IN_FLOAT32 = 1e-3;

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

function rowsOf({ tokens, file }: LogitsRequest): Float32Array[] {
  const bytes = fs.readFileSync(file);
  const all = new Float32Array(bytes.buffer, bytes.byteOffset, bytes.length / 4);
  const width = all.length / tokens.length;
  return tokens.map((_, row) => all.subarray(row * width, (row + 1) * width));
}

/** One for each token of `other`. */
function divergences(reference: LogitsRequest, other: LogitsRequest): number[] {
  const rows = rowsOf(reference);
  return rowsOf(other).map((row, index) => divergence(at(rows, index), row));
}

function mean(values: readonly number[]): number {
  return sum(values) / values.length;
}

/** The KL divergence of int4 from float32, and its size, against llama.cpp's Q4_0. */
export async function measureQuality(
  folder: string,
  _rounds: number,
  threads: number,
): Promise<Measured> {
  const home = path.join(folder, 'home');
  const checkpoint = await realCheckpoint();
  const tokenizer = tokenizerOf(checkpoint);
  const encodings = await tokenizer.encodeBatch(
    TEXTS.map((name) => sourceOf(`bench/texts/${name}.txt`)),
  );
  const texts = encodings.map((encoding) => encoding.getIds());
  const requestsIn = (place: string, label: string, lists = texts): LogitsRequest[] =>
    lists.map((tokens, index) => ({ tokens, file: path.join(place, `${label}-${index}.f32`) }));

  const runOurs = async (quantization: 'none' | 'int4'): Promise<LogitsRequest[]> => {
    addModel(home, checkpoint, quantization, quantization);
    const requests = requestsIn(folder, quantization);
    await writeLogits(await startStockProcess(home, quantization, threads), requests);
    return requests;
  };
  const runLlama = async (type: 'f32' | 'q4_0', lists: number[][]): Promise<LogitsRequest[]> => {
    const gguf = await ggufOf(checkpoint, type);
    const recipe = [recipeOf(path.dirname(gguf)), sourceOf('bench/peers/llama-main.js'), lists];
    const place = await cached(`logits-${type}`, recipe, async (target) => {
      const settings = { flashAttention: false, batchSize: 512, useMmap: true };
      const child = await startLlamaProcess(gguf, { threads, context: CONTEXT }, settings);
      await writeLogits(child, requestsIn(target, type, lists));
    });
    return requestsIn(place, type, lists);
  };

  console.error('Measuring the divergence from float32');
  const reference = await runOurs('none');
  // A fault in the GGUF file, or in our float32 graph, would pass for Q4_0's loss.
  const control = await runLlama('f32', [at(texts, 0).slice(0, CHECKED_TOKENS)]);
  const floor = mean(divergences(at(reference, 0), at(control, 0)));
  if (!(floor <= MOST_DIVERGENCE_IN_FLOAT32))
    throw new Error(`In float32, llama.cpp diverges from our graph by ${floor}`);

  const byText = (requests: LogitsRequest[]): number[][] =>
    requests.map((request, index) => divergences(at(reference, index), request));
  const ours = byText(await runOurs('int4'));
  const theirs = byText(await runLlama('q4_0', texts));
  const name = '135M: KL divergence from float32';
  const whole = compare(`${name}, nats`, LLAMA_CPP, [mean(ours.flat())], [mean(theirs.flat())]);
  const parts = TEXTS.map((text, index) =>
    compare(`${name}, ${text}`, LLAMA_CPP, [mean(at(ours, index))], [mean(at(theirs, index))]),
  );
  const size = compare(
    '135M: size without the tokenizer, MiB',
    LLAMA_CPP,
    [(await storedBytes(home, 'int4')) / MIB],
    [(await tensorBytes(await ggufOf(checkpoint, 'q4_0'))) / MIB],
  );
  return {
    comparisons: [whole, ...parts, size],
    targets: [
      atMost(`${name}, against ${LLAMA_CPP}`, whole.ratio, 1),
      atMost(`135M: size, against ${LLAMA_CPP}`, size.ratio, 1.1),
    ],
    facts: [
      { name: '135M: tokens of text', value: texts.flat().length },
      { name: '135M: KL divergence of llama.cpp in float32, nats', value: floor },
    ],
  };
}

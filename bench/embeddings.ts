// Sentences of mixed lengths through all-MiniLM-L6-v2, against sentence-transformers on the CPU.
import path from 'node:path';
import { at, greatest, least } from '../src/shared/lists.ts';
import { sourceOf } from './cache.ts';
import { publishedFolder } from './checkpoints.ts';
import { atLeast, atMost, comparePairs, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { startPython } from './peers/install.ts';
import { untilChildrenRest } from './process-tree.ts';
import { startServer } from './server.ts';
import { MODEL, stagecoach } from './stagecoach-engine.ts';

const MINILM = 'sentence-transformers/all-MiniLM-L6-v2';
const FILES = [
  ...['config.json', 'model.safetensors', 'tokenizer.json', 'tokenizer_config.json'],
  ...['modules.json', 'sentence_bert_config.json', '1_Pooling/config.json'],
];
const SENTENCES = 1000;
const WARM_UP_SENTENCES = 50;
const [FEWEST_WORDS, MOST_WORDS] = [3, 100];
/** Its default, and one on either side. The fastest counts. */
const BATCH_SIZES = [16, 32, 64];

interface Embedded {
  readonly seconds: number;
  readonly vectors: readonly ArrayLike<number>[];
}

/** Runs of the texts' words. As many have 3 to 17 words as have 17 to 100, and they come in no order. */
function mixedSentences(): string[] {
  const words = ['article', 'story'].flatMap((name) =>
    sourceOf(`bench/texts/${name}.txt`).trim().split(/\s+/),
  );
  return Array.from({ length: SENTENCES }, (_, index) => {
    // Multiples of an irrational number spread evenly, and never repeat.
    const [share, place] = [(index * Math.SQRT2) % 1, (index * Math.PI) % 1];
    const count = Math.round(FEWEST_WORDS * (MOST_WORDS / FEWEST_WORDS) ** share);
    const start = Math.floor(place * (words.length - count));
    return words.slice(start, start + count).join(' ');
  });
}

/** One request as OpenAI's clients send it, timed until its vectors are decoded. */
async function embed(url: string, input: readonly string[]): Promise<Embedded> {
  const startMs = performance.now();
  const body = JSON.stringify({ model: MODEL, input, encoding_format: 'base64' });
  const response = await fetch(`${url}/v1/embeddings`, { method: 'POST', body });
  if (!response.ok) throw new Error(await response.text());
  const { data } = (await response.json()) as { data: { embedding: string }[] };
  const vectors = data.map(
    ({ embedding }) => new Float32Array(new Uint8Array(Buffer.from(embedding, 'base64')).buffer),
  );
  return { seconds: (performance.now() - startMs) / 1000, vectors };
}

function largestDifference(ours: Embedded, theirs: Embedded): number {
  return greatest(
    theirs.vectors.map((vector, row) =>
      greatest(
        Array.from(vector, (value, index) => Math.abs(value - (ours.vectors[row]?.[index] ?? 0))),
      ),
    ),
  );
}

export async function measureEmbeddings(
  folder: string,
  { threads, rounds }: Options,
): Promise<Measured> {
  const home = path.join(folder, 'home');
  const checkpoint = await publishedFolder('minilm', MINILM, FILES);
  stagecoach(home, ['add', checkpoint, '--name', MODEL]);
  const sentences = mixedSentences();
  return owning(async (own) => {
    const peer = own(await startPython('sentences-main.py', { folder: checkpoint, threads }));
    const { url } = own(await startServer(home, { threads, device: 'cpu' }));
    const contestants = [
      (texts: string[]) => embed(url, texts),
      ...BATCH_SIZES.map(
        (batchSize) => (texts: string[]) => peer.ask({ texts, batchSize }) as Promise<Embedded>,
      ),
    ].map((run) => ({ run, results: [] as Embedded[] }));
    for (const { run } of contestants) await run(sentences.slice(0, WARM_UP_SENTENCES));
    for (let round = 0; round < rounds; round++) {
      for (const { run, results } of round % 2 === 0 ? contestants : contestants.toReversed()) {
        await untilChildrenRest();
        results.push(await run(sentences));
      }
    }

    const resultsOf = (index: number): Embedded[] => at(contestants, index).results;
    const ratesOf = (index: number): number[] =>
      resultsOf(index).map(({ seconds }) => SENTENCES / seconds);
    const comparisons = BATCH_SIZES.map((size, index) => {
      const against = `sentence-transformers (batches of ${size})`;
      return comparePairs('MiniLM, sentences/s', against, ratesOf(0), ratesOf(index + 1));
    });
    const ratio = least(comparisons.map((comparison) => comparison.ratio));
    const difference = largestDifference(at(resultsOf(0), 0), at(resultsOf(1), 0));
    return {
      comparisons,
      targets: [
        atLeast('MiniLM, against sentence-transformers', ratio, 1.5),
        atMost("MiniLM, the largest difference from its vectors' values", difference, 1e-5),
      ],
    };
  });
}

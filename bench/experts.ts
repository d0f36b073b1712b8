// A mixture of experts: against llama.cpp, and over three hosts of which none could hold it.
import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { at, sum, uniqueBy } from '../src/shared/lists.ts';
import { GIB, MIB } from '../src/shared/sizes.ts';
import { newPrompt } from './engine.ts';
import { atLeast, atMost, comparePairs, type Measured } from './figures.ts';
import { measureGguf } from './gguf.ts';
import { addWatched, IMPORT_MIB } from './import.ts';
import { startNetwork, type Network } from './network.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { holdInPageCache } from './page-cache.ts';
import { LLAMA_SETTINGS } from './peers/llama.ts';
import { peakBytesOfTree, untilChildrenRest } from './process-tree.ts';
import { writeRandomExperts, writeRandomGptOss } from './random-experts.ts';
import { cold, msPerToken, startServer, type Answer, type Server } from './server.ts';
import { complete, MODEL, storedBytes } from './stagecoach-engine.ts';

/** A sixth of the model: three engines with their own copies then fit in 16 GB. */
const FEWER_LAYERS = 8;

export function measureExperts(folder: string, options: Options): Promise<Measured> {
  const file = path.join(folder, 'model.gguf');
  writeRandomExperts(file, 'Q4_K_M', FEWER_LAYERS);
  const size = {
    label: `30B-A3B with ${FEWER_LAYERS} layers, Q4_K_M`,
    file,
    newTokens: 33,
    lengths: [
      { tokens: 16, decode: 1.15 },
      { tokens: 512, decode: 1.15, prefill: 1.6 },
      { tokens: 2048, decode: 1.15, prefill: 1.6 },
    ],
    // Its default. An expert gets only a sixteenth of a batch's tokens.
    llamaSettings: LLAMA_SETTINGS.map((settings) => ({ ...settings, batchSize: 512 })),
  };
  return measureGguf(size, folder, options);
}

/** A token of the first reads more weights, so passing it from host to host counts for less. */
const LARGE = {
  'gpt-oss-20b': writeRandomGptOss,
  'Qwen3-30B-A3B': (file: string): void => writeRandomExperts(file, 'Q3_K_S'),
};
/** No limit: memory alone decides what a host holds. */
const LAYERS = 1000;
const HOST_BYTES = 5 * GIB;
const LEAST_MODEL_GB = 12;
const LEAST_RATIO = 0.85;
const TOKENS = { prompt: 256, answer: 33, beforeLoss: 8 };
/** In each round. */
const TURNS = 4;
/** Memory's speed can drift by a third within seconds, so decoding is timed in many short turns. */
const SHORT = { turns: 24, prompt: 4, answer: 17 };
/** The default context is reserved, as on a user's PCs. */
const FLAGS = { context: 8192, device: 'cpu' };

const blobsAt = ({ home }: Server): string[] =>
  fs.readdirSync(path.join(home, 'blobs')).map((name) => path.join(home, 'blobs', name));

/**
 * A home with the requester's model, whose weights are the very files that the three hosts map. So both
 * sides can take turns on a PC whose memory holds the model only once. Returns those files.
 */
function linkHome(home: string, { requester, lenders }: Network): string[] {
  const files = uniqueBy([...lenders, requester].flatMap(blobsAt), (file) => path.basename(file));
  fs.mkdirSync(path.join(home, 'blobs'), { recursive: true, mode: 0o700 });
  for (const file of files) fs.linkSync(file, path.join(home, 'blobs', path.basename(file)));
  for (const name of ['home.json', 'models.json'])
    fs.copyFileSync(path.join(requester.home, name), path.join(home, name));
  return files;
}

/** Each server's answers. Every other turn runs backwards. */
async function inTurns(
  servers: readonly Server[],
  prompts: readonly number[][],
  tokens: number,
): Promise<Answer[][]> {
  const sides = servers.map((server) => ({ server, answers: [] as Answer[] }));
  for (const [turn, prompt] of prompts.entries()) {
    for (const { server, answers } of turn % 2 ? sides.toReversed() : sides) {
      // That includes the check for damage, which follows a load.
      await untilChildrenRest();
      answers.push(cold(await complete(server, MODEL, prompt, tokens)));
    }
  }
  return sides.map(({ answers }) => answers);
}

const peersOf = ({ route }: Answer): Set<string> =>
  new Set(route.flatMap(({ peer }) => peer?.name ?? []));

/** Kills a lender in the middle of an answer. Its stand-in has just joined, and has none of the weights. */
async function answerWithLoss(network: Network, prompt: number[], usual: Answer): Promise<Answer> {
  await network.addLender(LAYERS);
  const answer = complete(network.requester, MODEL, prompt, TOKENS.answer);
  const lossMs = usual.firstTokenMs + TOKENS.beforeLoss * msPerToken(usual);
  await Promise.race([answer, sleep(lossMs)]);
  process.kill(at(network.lenders, 0).pid ?? NaN, 'SIGKILL');
  return answer;
}

export async function measureExpertsSplit(
  shape: keyof typeof LARGE,
  folder: string,
  { threads, rounds }: Options,
): Promise<Measured> {
  const [file, home] = [path.join(folder, 'model.gguf'), path.join(folder, 'requester')];
  LARGE[shape](file);
  const importBytes = addWatched(home, [file, '--no-private', '--name', MODEL]);
  fs.rmSync(file);
  const modelBytes = await storedBytes(home, MODEL);
  const prompts = Array.from({ length: TURNS * rounds + 1 }, () => newPrompt(TOKENS.prompt));
  const [timed, last] = [prompts.slice(0, -1), at(prompts, prompts.length - 1)];
  const short = Array.from({ length: SHORT.turns * rounds }, () => newPrompt(SHORT.prompt));
  const load = (server: Server): Promise<Answer> =>
    complete(server, MODEL, newPrompt(TOKENS.prompt), 2);

  const { split, alone, decoded, peakBytes, lentBytes, mended } = await owning(async (own) => {
    const network = await startNetwork(own, home, folder, {
      ...{ requesterLayers: LAYERS, lenderLayers: [LAYERS, LAYERS], threads },
      flags: { ...FLAGS, memory: HOST_BYTES },
    });
    const { requester, lenders } = network;
    await load(requester);
    console.error('Measuring three hosts and one');
    const { split, alone, decoded } = await owning(async (own) => {
      const whole = path.join(folder, 'whole');
      own(holdInPageCache(linkHome(whole, network)));
      const single = own(await startServer(whole, { ...FLAGS, threads, memory: '100%' }));
      await load(single);
      const [split = [], alone = []] = await inTurns([requester, single], timed, TOKENS.answer);
      const decoded = await inTurns([requester, single], short, SHORT.answer);
      alone.push(await complete(single, MODEL, last, TOKENS.answer));
      return { split, alone, decoded };
    });
    const peakBytes = [requester, ...lenders].map(({ pid }) => peakBytesOfTree(pid));
    const lentBytes = lenders.flatMap(blobsAt).map((one) => fs.statSync(one).size);
    console.error('Replacing a lender');
    const mended = await answerWithLoss(network, last, at(split, 0));
    return { split, alone, decoded, peakBytes, lentBytes, mended };
  });

  const isReplaced = peersOf(mended).has('lender-3') && !peersOf(mended).has('lender-1');
  if (split.some((answer) => peersOf(answer).size !== 2) || !isReplaced)
    throw new Error('The answers did not take the routes that were meant');
  const compareBy = (
    name: string,
    [ours = [], theirs = []]: readonly Answer[][],
    rate: (answer: Answer) => number,
  ): Measured['comparisons'][number] =>
    comparePairs(
      `${shape} on three hosts: ${name}, tok/s`,
      'one host without a limit',
      ours.map(rate),
      theirs.map(rate),
    );
  const comparisons = [
    compareBy('decode', decoded, (answer) => 1000 / msPerToken(answer)),
    compareBy(
      'prefill',
      [split, alone.slice(0, -1)],
      ({ firstTokenMs }) => (1000 * TOKENS.prompt) / firstTokenMs,
    ),
  ];
  const sameTexts = [...split, mended].filter(({ text }, index) => text === at(alone, index).text);
  const pauseMs = mended.decodeMs - at(split, 0).decodeMs;
  return {
    comparisons,
    targets: [
      atLeast('The model, GB', modelBytes / 1e9, LEAST_MODEL_GB),
      atMost('Peak memory of its import, MiB', importBytes / MIB, IMPORT_MIB),
      ...comparisons.map(({ name, ratio }) =>
        atLeast(name.replace(', tok/s', ''), ratio, LEAST_RATIO),
      ),
      atMost(
        "The highest peak of a host's processes, GiB",
        Math.max(...peakBytes) / GIB,
        HOST_BYTES / GIB,
      ),
      atLeast(
        "Texts that are the one host's, the one with a loss too",
        sameTexts.length,
        prompts.length,
      ),
    ],
    facts: [
      { name: 'What the two lenders fetched together, GB', value: sum(lentBytes) / 1e9 },
      {
        name: 'The pause in which a new lender fetches and loads its layers, s',
        value: pauseMs / 1000,
      },
    ],
  };
}

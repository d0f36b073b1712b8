import path from 'node:path';
import { at } from '../src/shared/lists.ts';
import { randomCheckpoint } from './checkpoints.ts';
import { Contest, type Rate } from './contest.ts';
import { coldTrial, type Conditions, type Contestant, type Engine } from './engine.ts';
import { atMost, joinFigures, type Measured } from './figures.ts';
import { CONTEXT } from './generation.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { holdInPageCache } from './page-cache.ts';
import { ggufOf } from './peers/gguf.ts';
import { LLAMA_CPP, LLAMA_SETTINGS, startLlama } from './peers/llama.ts';
import { untilChildrenRest } from './process-tree.ts';
import { SMOLLM2_1700M } from './random-checkpoint.ts';
import { makeHome, MODEL, stagecoach, startStagecoach } from './stagecoach-engine.ts';

const PROMPT_TOKENS = 16;
const FIRST_TOKEN_MS: Rate = ({ firstTokenMs }) => firstTokenMs;

/** The host runs on, and each request has to start a worker and load the model. */
function unloadedEachTime(ours: Engine, home: string): Contestant {
  return {
    ...ours,
    async generate(trial) {
      stagecoach(home, ['unload', MODEL]);
      await untilChildrenRest();
      return ours.generate(trial);
    },
  };
}

/** Its clock starts before its libraries load. The start of its process is free. */
function startedEachTime(gguf: string, conditions: Conditions, repacks: boolean): Contestant {
  const settings = { ...at(LLAMA_SETTINGS, 0), mmap: true, repacks };
  return {
    name: LLAMA_CPP,
    settings: repacks ? 'mmap' : 'mmap, no repacking',
    generate: (trial) =>
      owning(async (own) => {
        const llama = own(await startLlama(gguf, conditions, settings));
        const timing = await llama.generate(trial);
        return { ...timing, firstTokenMs: llama.loadMs + timing.firstTokenMs };
      }),
  };
}

/**
 * From a stopped worker to a first token, with the files in the page cache. Without repacking,
 * llama.cpp starts sooner and then runs more slowly, so both ways count.
 */
export async function measureStart(
  folder: string,
  { threads, rounds, isHeldToAvx2 }: Options,
): Promise<Measured> {
  const home = path.join(folder, 'home');
  const checkpoint = await randomCheckpoint('1.7b', SMOLLM2_1700M);
  const gguf = await ggufOf(checkpoint);
  await makeHome(home, checkpoint);
  console.error('Measuring the start');
  return owning(async (own) => {
    const conditions = { threads, isHeldToAvx2, context: CONTEXT, sequences: 1 };
    const ours = unloadedEachTime(own(await startStagecoach(home, conditions)), home);
    own(holdInPageCache([gguf]));
    const peers = [true, false].map((repacks) => startedEachTime(gguf, conditions, repacks));
    // Brings the programs' own files into the page cache too.
    await new Contest(ours, peers).run(coldTrial(PROMPT_TOKENS, 1));

    const contest = new Contest(ours, peers);
    for (let round = 0; round <= 2 * rounds; round++)
      await contest.run(coldTrial(PROMPT_TOKENS, 1));
    const name = '1.7B: from a stopped worker to a first token';
    return joinFigures(
      peers.map((peer) => {
        const comparison = contest.compareWith(peer, `${name}, ms`, FIRST_TOKEN_MS);
        const target = atMost(`${name}, against ${comparison.against}`, comparison.ratio, 1);
        return { comparisons: [comparison], targets: [target] };
      }),
    );
  });
}

import path from 'node:path';
import { randomCheckpoint } from './checkpoints.ts';
import { Contest, type Rate } from './contest.ts';
import { coldTrial, type Contestant } from './engine.ts';
import type { Measured } from './figures.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { ggufOf } from './peers/gguf.ts';
import { ikLlama } from './peers/ik-llama.ts';
import { LLAMA_CPP, LLAMA_SETTINGS, startLlama } from './peers/llama.ts';
import { SMOLLM2_1700M } from './random-checkpoint.ts';
import { makeHome, startStagecoach } from './stagecoach-engine.ts';

const AT_ONCE = 8;
const PROMPT_TOKENS = 16;
const NEW_TOKENS = 128;
/** The least that llama.cpp gives a sequence. */
const CONTEXT = 256;

/** From the requests to the last token, prefill included. */
const THROUGHPUT: Rate = ({ lastTokenMs }, { prompts, newTokens }) =>
  (1000 * prompts.length * newTokens) / lastTokenMs;

/**
 * Eight requests at once, against eight sequences that share each of llama.cpp's batches. Each has a
 * cache of its own there, which is 3% faster than a unified one.
 */
export async function measureBatch(
  folder: string,
  { threads, rounds, isHeldToAvx2, ikLlama: ikProgram }: Options,
): Promise<Measured> {
  const home = path.join(folder, 'home');
  const checkpoint = await randomCheckpoint('1.7b', SMOLLM2_1700M);
  const gguf = await ggufOf(checkpoint);
  await makeHome(home, checkpoint);
  console.error('Measuring eight requests at once');
  return owning(async (own) => {
    const conditions = { threads, isHeldToAvx2, context: CONTEXT, sequences: AT_ONCE };
    const ours = own(await startStagecoach(home, conditions));
    const peers: Contestant[] = [];
    for (const settings of LLAMA_SETTINGS)
      peers.push(own(await startLlama(gguf, conditions, settings)));
    await new Contest(ours, peers).run(coldTrial(PROMPT_TOKENS, 2, AT_ONCE));
    if (ikProgram) peers.push(ikLlama(ikProgram, gguf, conditions));

    const contest = new Contest(ours, peers);
    for (let round = 0; round < rounds; round++) {
      const trial = coldTrial(PROMPT_TOKENS, NEW_TOKENS, AT_ONCE);
      await contest.run(trial, round === 0 ? peers : contest.contenders(THROUGHPUT));
    }
    return contest.figures('1.7B: eight requests at once', THROUGHPUT, { [LLAMA_CPP]: 1.5 });
  });
}

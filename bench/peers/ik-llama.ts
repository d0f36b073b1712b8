import { execFile } from 'node:child_process';
import os from 'node:os';
import { promisify } from 'node:util';
import { at } from '../../src/shared/lists.ts';
import type { Conditions, Contestant } from '../engine.ts';

export const IK_LLAMA_CPP = 'ik_llama.cpp Q4_0';

/** The fastest of those tried. `-rtr` repacks the weights as they load. Flash attention is its default. */
const FLAGS = ['-rtr', '-ub', '128'];
/** Its table's columns are PP, TG, B, N_KV, T_PP, S_PP, T_TG and more. */
const RESULT = /^\|(?: +\d+ \|){4} +([\d.]+) \| +[\d.]+ \| +([\d.]+) \|/m;

/**
 * ik_llama.cpp publishes no builds, so this takes the path of its `llama-batched-bench`. That program
 * makes up its own tokens, chooses none, and starts anew for each trial.
 */
export function ikLlama(program: string, gguf: string, conditions: Conditions): Contestant {
  const { threads, context, sequences, isHeldToAvx2 } = conditions;
  return {
    name: IK_LLAMA_CPP,
    settings: FLAGS.join(' ') + (isHeldToAvx2 ? ', as built, not held to AVX2' : ''),
    forgetsPrompts: true,
    async generate({ prompts, newTokens }) {
      const sizes = {
        '-t': threads,
        '-c': sequences * context,
        '-npp': at(prompts, 0).length,
        '-ntg': newTokens - 1,
        '-npl': prompts.length,
      };
      const words = ['-m', gguf, ...FLAGS, ...Object.entries(sizes).flat().map(String)];
      // It writes a log into its working folder.
      const { stdout, stderr } = await promisify(execFile)(program, words, { cwd: os.tmpdir() });
      const result = RESULT.exec(stdout + stderr);
      if (!result) throw new Error(`${program} gave no result. ${stderr}`);
      const firstTokenMs = 1000 * Number(result[1]);
      return {
        firstTokenMs,
        lastTokenMs: firstTokenMs + 1000 * Number(result[2]),
        laterTokens: prompts.length * (newTokens - 1),
      };
    },
  };
}

// llama.cpp as the reference for GGUF files. llama-cpp/reference.py says what a job is.
import path from 'node:path';
import type { TestContext } from 'vitest';
import { installLlamaCpp } from '../../bench/peers/install.ts';
import { sum } from '../../src/shared/lists.ts';
import { orSkip } from './available.ts';
import { meanError } from './family-checks.ts';
import { folderWith, ROOT } from './folders.ts';
import type { TestHost } from './host.ts';
import { referencePython } from './python.ts';

let libraries: Promise<string> | undefined;

export async function askLlamaCpp(context: TestContext, jobs: object[]) {
  libraries ??= referencePython('--version').then(installLlamaCpp);
  const folder = await orSkip(context, () => libraries!);
  const script = path.join(ROOT, 'test/support/llama-cpp/reference.py');
  const list = path.join(folderWith({ 'jobs.json': jobs }), 'jobs.json');
  const results = JSON.parse(await referencePython('-B', script, folder, list));
  for (const { error } of results) if (error) throw new Error(error);
  return results as { logprobs: number[]; exact: number[]; ids: number[][] }[];
}

/** How far a model's log-probabilities, and llama.cpp's own, are on average from the exact ones. */
export async function errorsOf(
  host: TestHost,
  model: string,
  tokens: number[],
  { logprobs, exact },
) {
  const answers = [{ prompt_ids: tokens, output_ids: [] }];
  return {
    ours: await meanError(host, model, { answers, logprobs: exact }),
    theirs: sum(logprobs.map((value, index) => Math.abs(value - exact[index]))) / exact.length,
  };
}

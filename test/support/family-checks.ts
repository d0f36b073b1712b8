// The groups of tiny checkpoints in families/, and how a model is compared with transformers' answers.
import fs from 'node:fs';
import path from 'node:path';
import { expect } from 'vitest';
import { sum } from '../../src/shared/lists.ts';
import { ROOT } from './folders.ts';
import type { TestHost } from './host.ts';
import type { Checkpoints } from './tiny-family.ts';

interface Recorded {
  answers: { prompt_ids: number[]; output_ids: number[] }[];
  /** Of each token after the first, of the last prompt. */
  logprobs: number[];
}

/** Every group's checkpoints, each with what transformers made of it. */
export async function allCheckpoints() {
  const folder = path.join(ROOT, 'test/support/families');
  const all: (Checkpoints[string] & { title: string; recorded: Recorded })[] = [];
  for (const file of fs.readdirSync(folder)) {
    const { CHECKPOINTS } = await import(path.join(folder, file));
    const fixture = path.join(ROOT, 'test/fixtures/families', `${path.parse(file).name}.json`);
    const recorded = JSON.parse(fs.readFileSync(fixture, 'utf8'));
    for (const [title, options] of Object.entries(CHECKPOINTS as Checkpoints))
      all.push({ ...options, title, recorded: recorded[title] });
  }
  return all;
}

/** The prompts run at once, and so in batches. */
export async function expectTokens({ greedy }: TestHost, model: string, { answers }: Recorded) {
  const tokens = answers.map(({ prompt_ids, output_ids }) =>
    greedy(model, prompt_ids, output_ids.length),
  );
  expect(await Promise.all(tokens)).toEqual(answers.map(({ output_ids }) => output_ids));
}

/** How far the log-probabilities of the last prompt are from transformers', on average. */
export async function meanError({ post }: TestHost, model: string, recorded: Recorded) {
  const input_ids = recorded.answers.at(-1)!.prompt_ids;
  const body = { model, input_ids, max_tokens: 0, echo: true, logprobs: 0 };
  const reply = await (await post('/generate', body)).json();
  expect(reply.error).toBeUndefined();
  const ours: number[] = reply.choices[0].logprobs.token_logprobs.slice(1);
  expect(ours).toHaveLength(recorded.logprobs.length);
  return sum(ours.map((value, index) => Math.abs(value - recorded.logprobs[index]))) / ours.length;
}

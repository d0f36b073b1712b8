import { expect } from 'vitest';
import type { TestHost } from './host.ts';
import type { Logprobs } from './reference.ts';

/** Compares an echoed prompt and its answer with transformers'. */
export async function expectLogprobs({ post }: TestHost, model: string, wanted: Logprobs) {
  const response = await post('/generate', {
    model,
    input_ids: wanted.prompt_ids,
    max_tokens: wanted.output_ids.length,
    temperature: 0,
    ignore_eos: true,
    echo: true,
    logprobs: 3,
    token_ids_logprob: [7],
    return_hidden_states: true,
  });
  const reply = await response.json();
  expect(reply).toMatchObject({ choices: [{ output_ids: wanted.output_ids }] });
  const [{ logprobs, hidden_states }] = reply.choices;
  expect([logprobs.token_logprobs[0], logprobs.top_logprobs[0]]).toEqual([null, null]);
  const differences = (ours: number[], theirs: number[]) => {
    expect(ours).toHaveLength(theirs.length);
    return ours.map((value, index) => Math.abs(value - theirs[index]));
  };
  const best = (top: Record<string, number>) =>
    Object.values(top)
      .sort((a, b) => b - a)
      .slice(0, 3);
  const largest = Math.max(
    ...differences(logprobs.token_logprobs.slice(1), wanted.logprobs),
    ...differences(logprobs.top_logprobs.slice(1).flatMap(best), wanted.top_logprobs.flat()),
    ...differences(
      logprobs.token_ids_logprobs.flat().map(({ logprob }) => logprob),
      wanted.logprobs_of_token_7,
    ),
  );
  expect(largest).toBeLessThan(1e-3);
  expect(Math.max(...differences(hidden_states, wanted.hidden_state))).toBeLessThan(1e-3);
}

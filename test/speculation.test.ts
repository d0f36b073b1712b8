import { afterAll, afterEach, describe, expect, test, vi } from 'vitest';
import { DraftCost, Drafter } from '../src/main/engine/drafter.ts';
import { numbersOf, tensorOf } from '../src/shared/tensor-values.ts';
import { Decoder } from '../src/worker/decoder.ts';
import { draftFrom } from './support/drafts.ts';
import { openLender, startHost } from './support/host.ts';
import { killWorker, meddle, overTwoLenders } from './support/network.ts';
import { LONG, SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

afterEach(() => void vi.restoreAllMocks());

describe('an answer with drafts', async () => {
  const host = await startHost({ stages: 2 });
  afterAll(host.close);
  await host.call('add', { source: tinyLlama(), quantize: 'none' });
  const ask = (fields: object) =>
    host.call('chat', { input_ids: SHORT.prompt_ids, max_tokens: 24, ignore_eos: true, ...fields });

  test("is transformers' answer, in fewer steps", async () => {
    await host.call('load', { model: 'tiny' });
    draftFrom(SHORT.output_ids);
    const result = await ask({ temperature: 0 });
    expect(result.output_ids).toEqual(SHORT.output_ids);
    expect(result.accepted_tokens).toBeGreaterThan(12);
    expect(result.guessed_tokens).toBeGreaterThan(result.accepted_tokens);
    expect(result.route[0].runs).toBe(24 - result.accepted_tokens);
  });

  test.each([
    { temperature: 1, top_k: 20, top_p: 0.9 },
    { temperature: 0.7, repetition_penalty: 1.5 },
    {
      temperature: 1,
      logit_bias: { 5: 30, 6: 30, 7: 30 },
      frequency_penalty: 1,
      presence_penalty: 2,
    },
    { temperature: 1, logit_bias: { 5: 30 }, stop_token_ids: [5], min_tokens: 10 },
  ])('draws the same tokens as one without, with %j', async (fields) => {
    const plain = await ask({ ...fields, seed: 3 });
    draftFrom(plain.output_ids);
    const drafting = await ask({ ...fields, seed: 3, speculation: true });
    expect(drafting.accepted_tokens).toBeGreaterThan(0);
    const { output_ids, text, finish_reason } = plain;
    expect(drafting).toMatchObject({ output_ids, text, finish_reason });
  });

  test('ends at a stop string among them', async () => {
    const fields = { temperature: 1, seed: 1, logit_bias: { 97: 40, 98: 40, 99: 40, 100: 40 } };
    const whole = await ask(fields);
    const stop = whole.text.slice(0, 4);
    draftFrom(whole.output_ids);
    const stopped = await ask({ ...fields, stop, speculation: true });
    expect(stopped.accepted_tokens).toBe(5);
    expect(stopped).toMatchObject({ output_ids: whole.output_ids.slice(0, 4), text: '' });
  });

  test.each([{ speculation: false }, { seed: 1 }, { logprobs: true }, { regex: '[a-z]{9}' }])(
    'is not made with %j',
    async (fields) => {
      draftFrom(SHORT.output_ids);
      expect((await ask({ temperature: 0, ...fields })).guessed_tokens).toBe(0);
    },
  );

  test('comes of a text that repeats itself', async () => {
    vi.spyOn(DraftCost.prototype, 'of').mockReturnValue(1);
    const result = await ask({ temperature: 0, logit_bias: { 97: 100 } });
    expect(result.text).toBe('a'.repeat(24));
    expect(result.accepted_tokens).toBeGreaterThan(16);
  });

  test('goes on when a lender is lost', async () => {
    const { a, first } = await overTwoLenders({ speculation: true });
    await openLender(a, { name: 'stand-in', max_layers: 3 });
    draftFrom(LONG.output_ids);
    meddle(first, (_, count) => count === 5 && killWorker(first));
    expect(await a.greedy('tiny', LONG.prompt_ids, 24)).toEqual(LONG.output_ids);
    const { stages } = (await a.status()).routes[0];
    expect(stages.map(({ peer }) => peer?.name)).toContain('stand-in');
  });
});

describe('a whole model on one worker', async () => {
  const host = await startHost({ speculation: false });
  afterAll(host.close);
  await host.call('add', { source: tinyLlama(), quantize: 'none', private: false });
  await host.call('load', { model: 'tiny' });
  const [stage] = host.host.stages.list();
  const ask = (fields: object) =>
    host.call('chat', {
      input_ids: SHORT.prompt_ids,
      max_tokens: 24,
      temperature: 1,
      seed: 5,
      ...fields,
    });

  test.each([
    { top_k: 20, repetition_penalty: 1.5, ignore_eos: true },
    { logit_bias: { 5: 30 }, stop_token_ids: [5], min_tokens: 10 },
    { logit_bias: { 5: 29, 6: 30, 7: 30 }, stop_token_ids: [5], min_tokens: 3 },
  ])('feeds itself tokens, and draws the same ones as step by step, with %j', async (fields) => {
    const step = stage.step.bind(stage);
    // However slow this machine is.
    const spy = vi
      .spyOn(stage, 'step')
      .mockImplementation(([first], ...rest) =>
        step(
          [{ ...first, multiStep: first.multiStep && { ...first.multiStep, ms: 1000 } }],
          ...rest,
        ),
      );
    const { output_ids, text, finish_reason } = await ask(fields);
    expect(spy.mock.calls.length).toBeLessThan(output_ids.length);
    spy.mockClear();
    expect(await ask({ ...fields, logprobs: true })).toMatchObject({
      output_ids,
      text,
      finish_reason,
    });
    expect(spy.mock.calls.length).toBe(output_ids.length);
  });

  test('does so for several answers at once, each to its own end', async () => {
    const requests = [
      { ignore_eos: true, seed: 1 },
      { ignore_eos: true, seed: 2, max_tokens: 19, repetition_penalty: 1.5 },
      { logit_bias: { 5: 30 }, stop_token_ids: [5], min_tokens: 13 },
    ].map((fields) => ({ ...fields, speculation: false }));
    const idsOf = async (fields: object) => (await ask(fields)).output_ids;
    const alone = [];
    for (const fields of requests) alone.push(await idsOf({ ...fields, logprobs: true }));
    const step = stage.step.bind(stage);
    let mostTogether = 0;
    vi.spyOn(stage, 'step').mockImplementation(async (steps, ...rest) => {
      const results = await step(
        steps.map((one) => ({
          ...one,
          multiStep: one.multiStep && { ...one.multiStep, ms: 1000 },
        })),
        ...rest,
      );
      if (results[0].earlier?.length) mostTogether = Math.max(mostTogether, results.length);
      return results;
    });
    expect(await Promise.all(requests.map(idsOf))).toEqual(alone);
    expect(mostTogether).toBeGreaterThan(1);
  });
});

test("a head that gives only its last token's logits checks a draft token by token", async () => {
  const layout = {
    ...{ context: 16, slots: 1, inputs: ['ids'], outputs: [], feeds: [], state: [] },
    ...{ in_place: false, batches: false, logits: 'logits' },
  };
  // Each token is followed by the next higher one.
  const decoder = new Decoder(layout, [], async (_rows, [ids]) => {
    const logits = Array(8)
      .fill(0)
      .with(numbersOf(ids).at(-1)! + 1, 1);
    return [tensorOf('logits', 'float32', [1, 1, 8], logits)];
  });
  await decoder.claim('a');
  const step = {
    ...{ sequence: 'a', position: 0, length: 4 },
    sampling: {
      temperature: 0,
      top_k: 0,
      top_p: 1,
      min_p: 0,
      repetition_penalty: 1,
      seen: [],
      bias: [],
      draw: 0,
    },
    draft: [2, 3, 6].map((token) => ({ token, penalty: 0, draw: 0 })),
    tensors: [tensorOf('ids', 'int32', [1, 4], [1, 2, 3, 6])],
  };
  expect(await decoder.step([step], 0)).toMatchObject([{ earlier: [2, 3], token: 4 }]);
});

describe('the drafter', () => {
  const text = Array.from({ length: 60 }, (_, index) => 100 + index);
  /** A route where a plain step takes `plainMs`, and each further token 2 ms. */
  function routeOf(plainMs: number) {
    const cost = new DraftCost();
    for (let step = 0; step < 40; step++)
      cost.note(step % 5, plainMs + (step % 5 && 2 * (1 + (step % 5))));
    return (count: number) => cost.of(count);
  }
  function after(prompt: number[], answer: number[]) {
    const drafter = new Drafter(prompt);
    for (const token of answer) drafter.add(token);
    return drafter;
  }

  test('copies on from the prompt, and further where steps are slow', () => {
    const drafter = after(text, text.slice(0, 6));
    const [near, far] = [drafter.propose(15, routeOf(8)), drafter.propose(15, routeOf(100))];
    expect(far).toEqual(text.slice(6, 6 + far.length));
    expect(near.length).toBeGreaterThan(0);
    expect(far.length).toBeGreaterThan(near.length);
    expect(drafter.propose(2, routeOf(100))).toHaveLength(2);
  });

  test('knows from the start that a draft reads further experts', () => {
    const lengthWith = (expertShare: number) => {
      const cost = new DraftCost(false, expertShare);
      cost.note(0, 10);
      return after(text, text.slice(0, 3)).propose(15, (count) => cost.of(count)).length;
    };
    expect(lengthWith(0)).toBeGreaterThan(0);
    expect(lengthWith(0.6)).toBe(0);
  });

  test('finds its place again after a changed word', () => {
    const prompt = [7, 1, ...text.slice(0, 9), 7, ...text.slice(9), 7, 2];
    const drafter = after(prompt, [...text.slice(0, 8), 999, 7]);
    expect(drafter.propose(1, routeOf(100))).toEqual([text[9]]);
  });

  test('stops where drafts are wrong or dear, and starts again', () => {
    const wrong = after(text, text.toReversed().slice(0, 40));
    expect(wrong.propose(15, routeOf(100))).toEqual([]);
    for (const token of text.slice(0, 8)) wrong.add(token);
    expect(wrong.propose(15, routeOf(100))).not.toEqual([]);
    expect(wrong.propose(15, routeOf(2))).toEqual([]);
  });
});

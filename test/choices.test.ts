import { afterAll, describe, expect, test } from 'vitest';
import { z } from 'zod';
import * as replies from '../src/main/api/openai/replies.ts';
import { requestSchema } from '../src/main/tasks/text/request.ts';
import { openHost, openLender, startHost, type TestHost } from './support/host.ts';
import { expectLogprobs } from './support/logprobs.ts';
import { LONG, REFERENCE } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const alone = await startHost({
  parallel: 1,
  max_queue: 1,
  prefix_cache: false,
  speculation: false,
});
afterAll(alone.close);
await alone.call('add', { source: tinyLlama(), quantize: 'none' });

const complete = async (body: object, host = alone) =>
  (await host.post('/v1/completions', body)).json();
const eventually = (read: () => unknown) => expect.poll(read, { timeout: 30_000 });
const eventsOf = async (response: Response) =>
  (await response.text())
    .split('\n\n')
    .slice(0, -2)
    .map((event) => JSON.parse(event.slice('data: '.length)));

/** Calls `before` ahead of each step of a host's first stage. */
function watchSteps(
  { host }: TestHost,
  before: (steps: readonly { length: number; tensors: readonly { name: string }[] }[]) => unknown,
) {
  const [stage] = host.stages.list();
  const step = stage.step.bind(stage);
  stage.step = async (...parameters) => {
    await before(parameters[0]);
    return step(...parameters);
  };
  return () => void (stage.step = step);
}

test("log-probabilities and the hidden state are transformers'", async () => {
  await expectLogprobs(alone, 'tiny', REFERENCE.logits.tiny);
});

test('echo with no new tokens scores each of several prompts, at its places in the text', async () => {
  const scored = { echo: true, max_tokens: 0, logprobs: 0 };
  const { choices, usage } = await complete({ ...scored, prompt: ['aé<|end|>b', 'another one'] });
  expect(choices[0]).toMatchObject({
    text: 'aé<|end|>b',
    logprobs: {
      tokens: ['a', 'bytes:\\xc3', 'bytes:\\xa9', '<|end|>', 'b'],
      text_offset: [0, 1, 2, 2, 9],
    },
  });
  expect(choices[1]).toEqual({
    ...(await complete({ ...scored, prompt: 'another one' })).choices[0],
    index: 1,
  });
  expect(usage).toMatchObject({ prompt_tokens: 16, completion_tokens: 0 });
});

test('n choices share one prefill, and each starts from the prompt alone', async () => {
  // With log-probabilities, every token is a step.
  const body = { input_ids: LONG.prompt_ids, max_tokens: 8, ignore_eos: true, n: 3, logprobs: 0 };
  await alone.call('load', { model: 'tiny' });
  let fed = 0;
  const stop = watchSteps(alone, ([{ length }]) => (fed += length));
  const { choices, usage } = await complete({ ...body, temperature: 0 });
  stop();
  expect(choices.map(({ output_ids }) => output_ids)).toEqual(
    Array(3).fill(LONG.output_ids.slice(0, 8)),
  );
  expect([fed, usage.prompt_tokens, usage.completion_tokens]).toEqual([
    300 + 3 * 7 + 2 * 2,
    300,
    24,
  ]);
  const sampled = await complete({ ...body, temperature: 1, seed: 1 });
  expect(new Set(sampled.choices.map(({ text }) => text)).size).toBe(3);
});

test.each([
  ['/v1/chat/completions', replies.chatCompletionSchema, replies.chatCompletionChunkSchema],
  ['/v1/completions', replies.completionSchema, replies.completionChunkSchema],
])(
  "each choice's stream from %s joins to the whole reply, and both fit their schemas",
  async (route, wholeSchema, chunkSchema) => {
    const body = {
      messages: [{ role: 'user', content: 'Hi' }],
      n: 3,
      max_tokens: 60,
      temperature: 1,
      seed: 2,
      logprobs: true,
      stop: ['a', 'e', 'zz'],
    };
    const whole = await (await alone.post(route, body)).json();
    const chunks = await eventsOf(await alone.post(route, { ...body, stream: true }));
    expect(wholeSchema.parse(whole)).toEqual(whole);
    expect(chunks.map((chunk) => chunkSchema.parse(chunk))).toEqual(chunks);
    const logprobsOf = ({ logprobs }) => logprobs?.content ?? logprobs?.token_logprobs ?? [];
    for (const choice of whole.choices) {
      const own = chunks
        .flatMap(({ choices }) => choices)
        .filter(({ index }) => index === choice.index);
      expect(own[0].delta?.role).toBe(choice.message?.role);
      expect(own.map(({ text, delta }) => text ?? delta.content ?? '').join('')).toBe(
        choice.text ?? choice.message.content,
      );
      expect(own.flatMap(logprobsOf)).toEqual(logprobsOf(choice));
      expect(logprobsOf(choice)).toHaveLength(choice.output_ids.length);
      expect(own.at(-1).finish_reason).toBe(choice.finish_reason);
    }
    expect(chunks.at(-1).usage).toEqual(whole.usage);
  },
);

test('the request and the replies can be written as JSON schemas', () => {
  expect(z.toJSONSchema(requestSchema, { io: 'input' }).properties).toMatchObject({
    n: { maximum: 128 },
    tools: { type: 'array' },
  });
  const schemas = Object.values(replies).filter((value) => value instanceof z.ZodType);
  expect(schemas.length).toBeGreaterThan(3);
  for (const schema of schemas) expect(z.toJSONSchema(schema).type).toBe('object');
});

test('a split route gives the same, even if lenders leave, and they see hidden states alone', async () => {
  const a = await openHost({ max_layers: 2 });
  await a.call('add', { source: tinyLlama(), quantize: 'none', private: false });
  const lenders = [await openLender(a), await openLender(a, { name: 'second' })];
  await expectLogprobs(a, 'tiny', REFERENCE.logits.tiny);

  const body = {
    input_ids: REFERENCE.logits.tiny.prompt_ids,
    regex: '[a-z]{12}',
    n: 2,
    seed: 4,
    temperature: 1,
    echo: true,
    logprobs: 0,
  };
  const seen = new Set<string>();
  let steps = 0;
  const busy = lenders.find(({ host }) => host.stages.list().length > 0)!;
  watchSteps(busy, async ([{ tensors, ...step }]) => {
    seen.add(`${Object.keys(JSON.parse(JSON.stringify(step)))} ${tensors.length}`);
    // In the midst of the second choice.
    if (++steps === 22) await busy.call('pause', { minutes: 1 });
  });
  const [split, whole] = [await complete(body, a), await complete(body)];
  expect([steps, [...seen]]).toEqual([22, ['sequence,position,length 1']]);
  expect(split.choices).toMatchObject(
    whole.choices.map(({ text, output_ids, logprobs }) => ({
      text,
      output_ids,
      logprobs: {
        token_logprobs: logprobs.token_logprobs.map((value) => value && expect.closeTo(value, 3)),
      },
    })),
  );

  // A client that leaves in prefill.
  const leaving = new AbortController();
  const other = lenders.find((lender) => lender !== busy)!;
  let chunks = 0;
  watchSteps(other, () => (chunks++, leaving.abort()));
  await expect(
    a.post(
      '/generate',
      { input_ids: Array(1000).fill(7), echo: true, logprobs: 0 },
      { signal: leaving.signal },
    ),
  ).rejects.toThrow();
  await eventually(() => a.host.engine.running).toBe(0);
  const stages = [...(await a.status()).stages, ...(await other.status()).stages];
  expect(stages.map(({ active_sequences }) => active_sequences)).toEqual([0, 0, 0]);
  expect(chunks).toBeLessThan(1000 / 16);
});

describe('the queue', () => {
  test('refuses beyond its bound, and a client that leaves it makes room', async () => {
    const queue = alone.host.engine;
    const body = { prompt: 'Hi', max_tokens: 2 };
    await alone.call('load', { model: 'tiny' });
    let open = () => {};
    const opened = new Promise<void>((resolve) => (open = resolve));
    const stop = watchSteps(alone, () => opened);
    const first = alone.post('/generate', body);
    await eventually(() => queue.running).toBe(1);
    const leaving = new AbortController();
    const second = alone.post('/generate', body, { signal: leaving.signal });
    await eventually(() => queue.waiting).toBe(1);

    const refused = await alone.post('/v1/completions', { ...body, stream: true });
    expect([refused.status, refused.headers.get('retry-after')]).toEqual([429, '1']);
    expect((await refused.json()).error.message).toMatch(/holds 1 of 1/);

    leaving.abort();
    await expect(second).rejects.toThrow();
    await eventually(() => queue.waiting).toBe(0);
    const third = alone.post('/generate', body);
    await eventually(() => queue.waiting).toBe(1);
    open();
    stop();
    expect([(await first).status, (await third).status]).toEqual([200, 200]);
  });
});

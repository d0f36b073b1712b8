import path from 'node:path';
import OpenAI from 'openai';
import { zodFunction, zodResponseFormat } from 'openai/helpers/zod';
import { expect, test } from 'vitest';
import { z } from 'zod';
import { orSkip } from '../support/available.ts';
import { ROOT } from '../support/folders.ts';
import { openHost, openLender } from '../support/host.ts';
import { needsHub, SMOLLM } from '../support/hub-models.ts';
import { expectLogprobs } from '../support/logprobs.ts';
import { python } from '../support/python.ts';
import { REFERENCE } from '../support/reference.ts';

const model = 'SmolLM2-135M-Instruct';
const [{ text: sentence, vector }] = REFERENCE.embeddings;
const capital = { city: expect.toBeOneOf(['Paris', 'Rome']), is_large: expect.any(Boolean) };

const EXPECTED = {
  chat: 'The capital of France is Paris.',
  streamed: 'The capital of France is Paris.',
  streamed_tokens: 7,
  completion: ' four',
  call: ['Capital', capital],
  parsed: capital,
  embedding: vector.map((value) => expect.closeTo(value, 3)),
  refusals: [
    ['NotFoundError', 'model'],
    ['BadRequestError', 'temperature'],
  ],
};

/** As openai-client.py does. */
async function useFromNode(url: string) {
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused', maxRetries: 0 });
  const { completions } = client.chat;
  const messages = [{ role: 'user' as const, content: 'What is the capital of France?' }];
  const chat = { model, messages, temperature: 0, max_tokens: 60 };
  const short = { ...chat, max_tokens: 7 };
  const schema = z.object({ city: z.enum(['Paris', 'Rome']), is_large: z.boolean() });
  const streamed = await completions
    .stream({ ...short, stream_options: { include_usage: true } })
    .finalChatCompletion();
  const tools = [zodFunction({ name: 'Capital', parameters: schema })];
  const { message } = (
    await completions
      .stream({ ...chat, tools, tool_choice: 'required', parallel_tool_calls: false })
      .finalChatCompletion()
  ).choices[0];
  const [call] = message.tool_calls!;
  const result = { role: 'tool' as const, tool_call_id: call.id, content: 'Noted.' };
  const next = await completions.create({
    ...short,
    max_tokens: 2,
    messages: [...messages, message, result],
  });
  expect(next.usage!.prompt_tokens).toBeGreaterThan(streamed.usage!.prompt_tokens + 20);
  const refusal = (changes: object) =>
    completions
      .create({ ...chat, ...changes })
      .catch((error) => [error.constructor.name, error.param]);
  return {
    chat: (await completions.create(short)).choices[0].message.content,
    streamed: streamed.choices[0].message.content,
    streamed_tokens: streamed.usage!.completion_tokens,
    completion: (
      await client.completions.create({
        model,
        prompt: 'One, two, three,',
        max_tokens: 1,
        temperature: 0,
      })
    ).choices[0].text,
    call: [call.function.name, call.function.parsed_arguments],
    parsed: (
      await completions.parse({ ...chat, response_format: zodResponseFormat(schema, 'capital') })
    ).choices[0].message.parsed,
    embedding: (await client.embeddings.create({ model: 'all-MiniLM-L6-v2', input: sentence }))
      .data[0].embedding,
    refusals: [await refusal({ model: 'other' }), await refusal({ temperature: -1 })],
  };
}

test(`OpenAI's clients for Node and Python work with ${SMOLLM} across two hosts`, async (context) => {
  await needsHub(context);
  await orSkip(context, () => python('-c', 'import openai'));
  const a = await openHost({ max_layers: 10, context: 1024 });
  await a.call('add', { source: SMOLLM, quantize: 'none' });
  await a.call('add', { source: 'Xenova/all-MiniLM-L6-v2' });
  await openLender(a);
  const { stages } = await a.call('load', { model });
  expect(stages.map(({ peer }) => peer?.name)).toEqual([undefined, 'lender', undefined]);

  await expectLogprobs(a, model, REFERENCE.logits.real);
  expect.soft(await useFromNode(a.url)).toEqual(EXPECTED);
  const printed = await python(path.join(ROOT, 'test/support/openai-client.py'), a.url, model);
  expect(JSON.parse(printed)).toEqual(EXPECTED);
});

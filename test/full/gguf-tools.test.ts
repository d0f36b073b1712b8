// From a GGUF file's tokens and template to the official client: a call, its result, and the next turn.
import OpenAI from 'openai';
import { afterAll, expect, test } from 'vitest';
import { HELLO, MARKERS, OWN_TEMPLATES, tool } from '../support/chat-formats.ts';
import { startHost } from '../support/host.ts';
import { ggufReciter } from '../support/reciter.ts';

const { call, url, close } = await startHost();
afterAll(close);
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'unused', maxRetries: 0 });
const tools = [tool('weather', { city: { type: 'string' } })];

/** What each family writes. Words after its last token show if the answer fails to end there. */
const ANSWERS = {
  qwen3_5: [
    ...['Let me see.\n', '</think>', '<tool_call>', '\n<function=weather>\n<parameter=city>\n'],
    ...['Bern', '\n</parameter>\n</function>\n', '</tool_call>', '<|im_end|>'],
  ],
  gemma4: [
    ...['<|channel>', 'thought\nLet me see.', '<channel|>', '<|tool_call>', 'call:weather{city:'],
    ...['<|"|>', 'Bern', '<|"|>', '}<tool_call|>', '<|tool_response>'],
  ],
  gpt_oss: [
    ...['assistant', '<|channel|>', 'analysis', '<|message|>', 'Let me see.', '<|end|>'],
    ...['<|start|>', 'assistant', '<|channel|>', 'commentary to=functions.weather '],
    ...['<|constrain|>', 'json', '<|message|>', '{"city": "Bern"}', '<|call|>'],
  ],
};

test.for(Object.entries(ANSWERS))('in the format of %s', async ([model, pieces]) => {
  const special = model === 'qwen3_5' ? ['<|im_start|>', '<|im_end|>'] : MARKERS;
  const source = ggufReciter([...pieces, 'And on.'], OWN_TEMPLATES[model], special);
  await call('add', { source, name: model });
  const request = {
    model,
    messages: HELLO,
    tools,
    max_tokens: 30,
    temperature: 0,
    frequency_penalty: 2,
    reasoning_effort: 'high' as const,
  };
  const called = { name: 'weather', arguments: '{"city": "Bern"}' };
  const expected = { finish_reason: 'tool_calls', message: { tool_calls: [{ function: called }] } };
  const first = await client.chat.completions.create(request);
  const [{ message }] = first.choices;
  expect(first.choices).toMatchObject([expected]);
  expect(message).toMatchObject({ content: null, reasoning_content: 'Let me see.' });
  const streamed = client.chat.completions.stream({ ...request, tool_choice: 'required' });
  expect((await streamed.finalChatCompletion()).choices).toMatchObject([expected]);

  const lengthAfter = async (content: string) => {
    const result = { role: 'tool' as const, tool_call_id: message.tool_calls![0].id, content };
    const messages = [...HELLO, message, result];
    const { usage } = await client.chat.completions.create({ ...request, messages, max_tokens: 1 });
    return usage!.prompt_tokens;
  };
  // Each letter is a token, so this shows that the result reaches the prompt.
  expect((await lengthAfter('Rainy')) - (await lengthAfter('Sun'))).toBe(2);
});

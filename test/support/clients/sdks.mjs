// The official clients for JavaScript, as sdks.py uses those for Python: node sdks.mjs PACKAGES URL MODEL ENCODER
import { createRequire } from 'node:module';
import OpenAI from 'openai';

const [packages, url, model, encoder] = process.argv.slice(2);
const require = createRequire(`${packages}/`);
const { Anthropic } = require('@anthropic-ai/sdk');
const { Ollama } = require('ollama');

const apiKey = 'secret';
const name = 'Capital';
const parameters = {
  type: 'object',
  properties: { city: { enum: ['Paris', 'Rome'] } },
  required: ['city'],
  additionalProperties: false,
};
const question = { role: 'user', content: 'What is the capital of France?' };
const RESULT = 'The capital of France is Paris.';

async function withOpenAi() {
  const { responses } = new OpenAI({ baseURL: `${url}/v1`, apiKey, maxRetries: 0 });
  const common = {
    model,
    temperature: 0,
    tools: [{ type: 'function', name, parameters, strict: true }],
  };
  const first = await responses
    .stream({ ...common, input: [question], tool_choice: { type: 'function', name } })
    .finalResponse();
  const [call] = first.output;
  const input = [{ type: 'function_call_output', call_id: call.call_id, output: RESULT }];
  let text = '';
  const { usage } = await responses
    .stream({ ...common, input, previous_response_id: first.id, max_output_tokens: 40 })
    .on('response.output_text.delta', ({ delta }) => (text += delta))
    .finalResponse();
  const cached = usage.input_tokens_details.cached_tokens;
  const missing = await responses.create({ model: 'other', input: 'Hi' }).catch((error) => error);
  return { call: [call.name, call.parsed_arguments], text, cached, missing: missing.status };
}

async function withAnthropic() {
  const { messages } = new Anthropic({ baseURL: url, apiKey, maxRetries: 0 });
  const common = { model, max_tokens: 40, tools: [{ name, input_schema: parameters }] };
  const { content } = await messages
    .stream({ ...common, messages: [question], tool_choice: { type: 'tool', name } })
    .finalMessage();
  const [call] = content;
  const result = { type: 'tool_result', tool_use_id: call.id, content: RESULT };
  const history = [question, { role: 'assistant', content }, { role: 'user', content: [result] }];
  let text = '';
  const { usage } = await messages
    .stream({ ...common, messages: history })
    .on('text', (delta) => (text += delta))
    .finalMessage();
  const cached = usage.cache_read_input_tokens;
  const missing = await messages
    .create({ ...common, model: 'other', messages: [question] })
    .catch((error) => error);
  return { call: [call.name, call.input], text, cached, missing: missing.status };
}

async function withOllama() {
  const client = new Ollama({ host: url, headers: { authorization: `Bearer ${apiKey}` } });
  const tools = [{ type: 'function', function: { name, parameters } }];
  const turn = async (messages) => {
    const options = { temperature: 0, num_predict: 40 };
    const request = { model: `${model}:latest`, messages, tools, options, stream: true };
    const message = { role: 'assistant', content: '', tool_calls: [] };
    for await (const part of await client.chat(request)) {
      message.content += part.message.content;
      message.tool_calls.push(...(part.message.tool_calls ?? []));
      if (part.done) return { message, cached: part.prompt_eval_cached_count };
    }
  };
  const history = [...JSON.parse(process.env.EXAMPLES), question];
  const { message } = await turn(history);
  const { function: called } = message.tool_calls[0];
  const last = await turn([
    ...history,
    message,
    { role: 'tool', tool_name: name, content: RESULT },
  ]);
  const missing = await client.show({ model: 'other' }).catch((error) => error);
  return {
    ...{ call: [called.name, called.arguments], text: last.message.content, cached: last.cached },
    missing: missing.status_code,
    vector: (await client.embed({ model: encoder, input: process.env.SENTENCE })).embeddings[0],
    loaded: (await client.ps()).models.map((one) => one.name),
  };
}

const results = {
  openai: await withOpenAi(),
  anthropic: await withAnthropic(),
  ollama: await withOllama(),
};
console.log(JSON.stringify(results));

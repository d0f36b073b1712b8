// What clients ask for. Each request checks its answer.
import assert from 'node:assert/strict';
import { codeOf } from '../../src/shared/errors.ts';
import { at } from '../../src/shared/lists.ts';
import { seededTensor } from '../../src/shared/seeded.ts';
import { generate } from './client.ts';
import type { Dice } from './dice.ts';
import type { Subject } from './journal.ts';
import { SAMPLE } from './models.ts';

export interface Request {
  readonly kind: string;
  readonly weight: number;
  /** Without one, it is for any language model. */
  readonly model?: string;
  readonly send: (subject: Subject, dice: Dice, signal: AbortSignal) => Promise<void>;
}

const KNOWN_PROMPTS = ['A coach', 'The horses were changed at every stage. '.repeat(8), '0 1 2 3'];
const firstAnswers = new Map<string, unknown>();

function assertAsAtFirst(question: string, answer: unknown): void {
  if (!firstAnswers.has(question)) firstAnswers.set(question, answer);
  assert.deepEqual(answer, firstAnswers.get(question));
}

function manner(dice: Dice): { max_tokens: number } & Record<string, unknown> {
  return {
    stream: dice.chance(0.5),
    max_tokens: dice.between(1, 24),
    ignore_eos: true,
    temperature: dice.pick([0, 1]),
    logprobs: dice.chance(0.1),
    user: dice.text(8),
  };
}

/** Whatever happens to its route, a greedy answer is the same each time. */
export const complete: Request['send'] = async (subject, dice, signal) => {
  const prompt = dice.pick(KNOWN_PROMPTS);
  const fields = { ...manner(dice), prompt, temperature: 0, max_tokens: 32 };
  const { texts, tokens } = await generate(subject, fields, signal);
  assert.equal(tokens, fields.max_tokens);
  assertAsAtFirst(`${subject.model} ${prompt}`, texts);
};

const converse: Request['send'] = async (subject, dice, signal) => {
  const messages = [];
  for (const fields of [manner(dice), manner(dice)]) {
    messages.push({ role: 'user', content: dice.text(200) });
    const { texts, tokens } = await generate(subject, { ...fields, messages }, signal);
    assert.equal(tokens, fields.max_tokens);
    messages.push({ role: 'assistant', content: at(texts, 0) });
  }
};

const choose: Request['send'] = async (subject, dice, signal) => {
  const fields = { ...manner(dice), prompt: dice.text(50), n: dice.between(2, 3) };
  const { texts, tokens } = await generate(subject, fields, signal);
  assert.deepEqual([texts.length, tokens], [fields.n, fields.n * fields.max_tokens]);
};

const constrain: Request['send'] = async (subject, dice, signal) => {
  const key = dice.text(6);
  const schema = {
    type: 'object',
    properties: { [key]: { type: 'boolean' } },
    required: [key],
    additionalProperties: false,
  };
  const messages = [{ role: 'user', content: dice.text(50) }];
  const fields = { ...manner(dice), messages, json_schema: schema, max_tokens: 64 };
  const { texts } = await generate(subject, fields, signal);
  assert.equal(typeof (JSON.parse(at(texts, 0)) as Record<string, unknown>)[key], 'boolean');
};

const blunder: Request['send'] = async (subject, dice, signal) => {
  const [fields, code] = dice.pick([
    [{ temperature: 'warm' }, 'invalid_request'],
    [{ model: dice.text(20) + '?' }, 'model_not_found'],
    [{ model: SAMPLE }, 'wrong_model_kind'],
    [{ prompt: 'long'.repeat(300) }, 'context_exceeded'],
    [{ adapter_id: 'none' }, 'unsupported_field'],
    [{ json_schema: { type: 'text' } }, 'constraint_invalid'],
  ] as const);
  try {
    await generate(subject, { ...manner(dice), prompt: 'A', ...fields }, signal);
  } catch (error) {
    if (codeOf(error) === code) return;
    throw error;
  }
  assert.fail(`It was answered, and not refused with ${code}`);
};

const pictureOf = (dice: Dice): ReturnType<typeof seededTensor> =>
  seededTensor('picture', 'uint8', [dice.pick([8, 32, 64]), 48, 3], 0, 256);

const run: Request['send'] = async ({ host, model }, dice, signal) => {
  const picture = pictureOf(dice);
  const { outputs } = await host.call('run', { model, inputs: [picture] }, { signal });
  assertAsAtFirst(`run ${picture.shape.join()}`, outputs);
};

const infer: Request['send'] = async ({ host, model }, dice, signal) => {
  const { name, shape, data } = pictureOf(dice);
  const body = JSON.stringify({ inputs: [{ name, shape, datatype: 'UINT8', data: [...data] }] });
  const address = `${host.url}/v2/models/${model}/infer`;
  const response = await fetch(address, { method: 'POST', body, signal });
  const { outputs, error } = (await response.json()) as { outputs?: unknown; error?: string };
  // This protocol's errors have no code.
  const code = { 500: 'worker_failed', 503: 'stage_closed' }[response.status];
  if (!response.ok) throw Object.assign(new Error(error), { code });
  assertAsAtFirst(`infer ${shape.join()}`, outputs);
};

const look: Request['send'] = async ({ host }, dice, signal) => {
  const route = dice.pick(['metrics', 'v1/models', 'server_info', 'health']);
  const response = await fetch(`${host.url}/${route}`, { signal });
  assert.equal(response.status, 200, await response.text());
  const hasSeen = new AbortController();
  const onEvent = (): void => hasSeen.abort();
  await host
    .call('watch', {}, { signal: AbortSignal.any([signal, hasSeen.signal]), onEvent })
    .catch((error: unknown) => {
      if (!hasSeen.signal.aborted) throw error;
    });
};

export const REQUESTS: readonly Request[] = [
  { kind: 'completion', weight: 6, send: complete },
  { kind: 'chat of two turns', weight: 4, send: converse },
  { kind: 'several choices', weight: 2, send: choose },
  { kind: 'JSON', weight: 1, send: constrain },
  { kind: 'bad request', weight: 2, send: blunder },
  { kind: 'graph run', weight: 1, model: SAMPLE, send: run },
  { kind: 'tensor inference', weight: 2, model: SAMPLE, send: infer },
  { kind: 'status and metrics', weight: 2, send: look },
];

import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { LanguageManifest } from '../../models/manifest.ts';
import type { Chat, Manner } from './chat-template.ts';
import { invalidField, MOST_CHOICES, type GenerationRequest } from './request.ts';
import { MAX_CHARACTERS_PER_TOKEN, type TextProgram } from './text-program.ts';
import { unserved } from './unserved.ts';

export interface Prompt {
  readonly ids: number[];
  /** If it was given as one. */
  readonly text: string | undefined;
  /** If it was made from messages. */
  readonly manner?: Manner;
}

type Input = string | number[] | Chat;

function tooLong(size: string, context: number): StagecoachError {
  const message = `The prompt has ${size}; the context holds ${context} tokens, the answer included.`;
  return new StagecoachError('context_exceeded', message, 'Shorten it, or raise --context.');
}

export function checkRoom({ ids }: Prompt, context: number): void {
  if (ids.length >= context) throw tooLong(`${ids.length} tokens`, context);
}

function checkTokens(
  field: string,
  tokens: readonly number[],
  { vocabulary_size: size }: LanguageManifest,
): void {
  const unknown = tokens.find((token) => token >= size);
  if (unknown !== undefined)
    throw invalidField(
      field,
      `The token ${unknown} in "${field}" is outside the vocabulary of ${size}.`,
    );
}

function inputsOf(request: GenerationRequest): [field: string, inputs: Input[]] {
  const { input_ids: ids, prompt, text, messages } = request;
  if (ids) return ['input_ids', [ids]];
  if (prompt !== undefined) return ['prompt', isOnePrompt(prompt) ? [prompt] : prompt];
  if (text !== undefined) return ['text', [text]];
  if (!messages)
    throw invalidField(
      'messages',
      'The request has none of "messages", "prompt", "text" and "input_ids".',
    );
  const chat = {
    messages,
    // A model that sees tools would call them.
    tools: request.tool_choice === 'none' ? [] : request.tools,
    continueFinal: request.continue_final_message,
    variables: request.chat_template_kwargs,
    defaults: thinkingVariablesOf(request),
  };
  return ['messages', [chat]];
}

function thinkingVariablesOf(request: GenerationRequest): Record<string, unknown> {
  const { reasoning_effort: effort, enable_thinking: thinks = effort && effort !== 'none' } =
    request;
  return {
    ...(effort && { reasoning_effort: effort }),
    ...(thinks !== undefined && { enable_thinking: thinks }),
  };
}

/** A template takes an effort if another gives another prompt. "none" is also met by a model that won't think. */
async function checkEffort(
  { reasoning_effort: effort }: GenerationRequest,
  chat: Chat,
  { ids, manner }: Prompt,
  encode: (chat: Chat) => Promise<Prompt>,
): Promise<void> {
  if (effort === undefined || (effort === 'none' && manner?.thinking === 'never')) return;
  const other = ['none', 'minimal', 'low', 'medium'].includes(effort) ? 'high' : 'low';
  const changed = await encode({
    ...chat,
    variables: { ...chat.variables, reasoning_effort: other },
  }).catch(ignore);
  if (isDeepStrictEqual(changed?.ids, ids))
    throw unserved('reasoning_effort', ' by this model, whose chat template has no such setting');
}

function isOnePrompt(prompt: string | unknown[]): prompt is string | number[] {
  return typeof prompt === 'string' || typeof prompt[0] === 'number';
}

function charactersOf(input: string | Chat): number {
  if (typeof input === 'string') return input.length;
  const calls = input.messages.flatMap((message) => message.tool_calls ?? []);
  return (
    sum(input.messages.map(({ role, content }) => role.length + content.length)) +
    sum([...calls, ...input.tools].map((item) => JSON.stringify(item).length))
  );
}

/** The tokens that a request starts from. They, and all others that it names, are checked against the model. */
export async function promptsOf(
  program: TextProgram,
  manifest: LanguageManifest,
  request: GenerationRequest,
  context: number,
  signal: AbortSignal,
): Promise<Prompt[]> {
  checkTokens('logit_bias', Object.keys(request.logit_bias).map(Number), manifest);
  checkTokens('stop_token_ids', request.stop_token_ids, manifest);
  checkTokens('token_ids_logprob', request.token_ids_logprob, manifest);
  const [field, inputs] = inputsOf(request);
  if (inputs.length * request.n > MOST_CHOICES) {
    throw invalidField(
      field,
      `The request asks for ${inputs.length * request.n} choices; the limit is ${MOST_CHOICES}.`,
    );
  }
  const encode = async (input: Input): Promise<Prompt> => {
    if (Array.isArray(input)) return { ids: input, text: undefined };
    const characters = charactersOf(input);
    if (characters > context * MAX_CHARACTERS_PER_TOKEN)
      throw tooLong(`${characters} characters`, context);
    if (typeof input === 'string')
      return { ids: await program.encode(manifest, input, signal), text: input };
    return {
      ...(await program.chat(manifest, input, context * MAX_CHARACTERS_PER_TOKEN, signal)),
      text: undefined,
    };
  };
  const prompts: Prompt[] = [];
  for (const input of inputs) {
    const prompt = await encode(input);
    if (prompt.ids.length === 0) throw invalidField(field, 'The prompt is empty.');
    checkTokens(field, prompt.ids, manifest);
    checkRoom(prompt, context);
    if (typeof input !== 'string' && !Array.isArray(input))
      await checkEffort(request, input, prompt, encode);
    prompts.push(prompt);
  }
  return prompts;
}

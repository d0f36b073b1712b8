// The completion task: the model goes on from a text as it stands, and its answer stays plain text.
import { isTextDecoder } from '../models/manifest.ts';
import { PLAIN_MANNER } from './text/manner.ts';
import { MessageParser } from './text/message-parser.ts';
import { checkCharacters, type Prompt, type Prompting, type TextTask } from './text/prompt.ts';
import type { GenerationRequest } from './text/request.ts';

export const COMPLETION: TextTask = {
  name: 'text-generation',
  supports: isTextDecoder,
  // Plain text has no other place for thoughts, so a constraint holds from its first token.
  mannerOf: ({ manner = PLAIN_MANNER }, { tools }) => ({
    ...manner,
    ...{ thinking: 'never', hasChannels: false, markers: tools.length > 0 ? manner.markers : [] },
  }),
  parserOf: (_manner, demands) => new MessageParser(undefined, demands),
};

type Input = string | number[];

/** The texts or token lists that a request gives, and the field that has them. Undefined if it has none. */
export function plainInputsOf(
  request: GenerationRequest,
): [field: string, inputs: Input[]] | undefined {
  const { input_ids: ids, prompt, text } = request;
  if (ids) return ['input_ids', [ids]];
  if (prompt !== undefined) return ['prompt', isOnePrompt(prompt) ? [prompt] : prompt];
  return text === undefined ? undefined : ['text', [text]];
}

function isOnePrompt(prompt: string | unknown[]): prompt is Input {
  return typeof prompt === 'string' || typeof prompt[0] === 'number';
}

export async function plainPromptOf(prompting: Prompting, input: Input): Promise<Prompt> {
  if (typeof input !== 'string') return { ids: input };
  checkCharacters(input.length, prompting);
  return { ids: await prompting.tokenizer.encode(input), text: input };
}

// The chat task: messages go through the model's template, and its answer is read as a message.
import { isDeepStrictEqual } from 'node:util';
import { sum } from '../../shared/lists.ts';
import { ignore } from '../../shared/waiting.ts';
import { isDecoder } from '../models/manifest.ts';
import type { Chat } from './text/chat-template.ts';
import { MessageParser } from './text/message-parser.ts';
import { checkCharacters, type Prompt, type Prompting, type TextTask } from './text/prompt.ts';
import { TAGGED } from './text/tool-dialects.ts';
import { unserved } from './text/unserved.ts';

export const CHAT: TextTask = {
  name: 'text-generation',
  supports: isDecoder,
  mannerOf: ({ manner }) => manner ?? { dialect: TAGGED, thinking: 'never' },
  parserOf: (manner, demands) => new MessageParser(manner, demands),
};

export async function chatPromptOf(
  prompting: Prompting,
  messages: Chat['messages'],
): Promise<Prompt> {
  const { request, tokenizer } = prompting;
  const { reasoning_effort: effort, enable_thinking: thinks = effort && effort !== 'none' } =
    request;
  const chat: Chat = {
    messages,
    // A model that sees tools would call them.
    tools: request.tool_choice === 'none' ? [] : request.tools,
    continueFinal: request.continue_final_message,
    variables: request.chat_template_kwargs,
    defaults: {
      ...(effort && { reasoning_effort: effort }),
      ...(thinks !== undefined && { enable_thinking: thinks }),
    },
  };
  const mostCharacters = checkCharacters(charactersOf(chat), prompting);
  const encode = (variables: Chat['variables']): Promise<Prompt> =>
    tokenizer.chat({ ...chat, variables }, mostCharacters);
  const prompt = await encode(chat.variables);
  // An effort of "none" is met by any model that then doesn't think.
  if (effort === undefined || (effort === 'none' && prompt.manner?.thinking === 'never'))
    return prompt;
  // A template reads the effort if another effort gives another prompt.
  const other = ['none', 'minimal', 'low', 'medium'].includes(effort) ? 'high' : 'low';
  const changed = await encode({ ...chat.variables, reasoning_effort: other }).catch(ignore);
  if (!isDeepStrictEqual(changed?.ids, prompt.ids)) return prompt;
  throw unserved('reasoning_effort', ' by this model, whose chat template has no such setting');
}

function charactersOf({ messages, tools }: Chat): number {
  const calls = messages.flatMap((message) => message.tool_calls ?? []);
  return (
    sum(messages.map(({ role, content }) => role.length + content.length)) +
    sum([...calls, ...tools].map((item) => JSON.stringify(item).length))
  );
}

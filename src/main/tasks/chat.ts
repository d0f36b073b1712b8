// The chat task: messages go through the model's template, and its answer is read as a message.
import { sum } from '../../shared/lists.ts';
import { isTextDecoder } from '../models/manifest.ts';
import type { Chat } from './text/chat-template.ts';
import { PLAIN_MANNER } from './text/manner.ts';
import { MessageParser } from './text/message-parser.ts';
import { checkCharacters, type Prompt, type Prompting, type TextTask } from './text/prompt.ts';

export const CHAT: TextTask = {
  name: 'text-generation',
  supports: isTextDecoder,
  mannerOf: ({ manner }) => manner ?? PLAIN_MANNER,
  parserOf: (manner, demands) => new MessageParser(manner, demands),
};

export async function chatPromptOf(
  prompting: Prompting,
  messages: Chat['messages'],
): Promise<Prompt> {
  const { request, tokenizer } = prompting;
  const chat: Chat = {
    messages,
    // A model that sees tools would call them.
    tools: request.tool_choice === 'none' ? [] : request.tools,
    continueFinal: request.continue_final_message,
    variables: request.chat_template_kwargs,
    effort: request.reasoning_effort,
    thinks: request.enable_thinking,
  };
  return tokenizer.chat(chat, checkCharacters(charactersOf(chat), prompting));
}

function charactersOf({ messages, tools }: Chat): number {
  const calls = messages.flatMap((message) => message.tool_calls ?? []);
  return (
    sum(messages.map(({ role, content }) => role.length + content.length)) +
    sum([...calls, ...tools].map((item) => JSON.stringify(item).length))
  );
}

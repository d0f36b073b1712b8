// The chat task: messages go through the model's template, and its answer is read as a message.
import { sum } from '../../shared/lists.ts';
import { isTextDecoder } from '../models/manifest.ts';
import { placePictures, readPictures } from './chat-pictures.ts';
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
  const { request, tokenizer, manifest } = prompting;
  const pictures = await readPictures(prompting, messages);
  const chat: Chat = {
    // The text program needs only the pictures' places.
    messages: messages.map(({ attachments, ...message }) => ({
      ...message,
      attachments: attachments?.map(({ at }) => ({ at, url: '' })),
    })),
    pictureText: pictures.flat().length > 0 ? manifest.pictures?.text : undefined,
    // A model that sees tools would call them.
    tools: request.tool_choice === 'none' ? [] : request.tools,
    continueFinal: request.continue_final_message,
    variables: request.chat_template_kwargs,
    effort: request.reasoning_effort,
    thinks: request.enable_thinking,
  };
  const { ids, manner, places } = await tokenizer.chat(
    chat,
    checkCharacters(charactersOf(chat), prompting),
  );
  return { manner, ...placePictures(ids, places, pictures) };
}

function charactersOf({ messages, tools }: Chat): number {
  const calls = messages.flatMap((message) => message.tool_calls ?? []);
  return (
    sum(messages.map(({ role, content }) => role.length + content.length)) +
    sum([...calls, ...tools].map((item) => JSON.stringify(item).length))
  );
}

import { z } from 'zod';
import { conversationSchema, type CONVERSATION_COMMANDS } from '../../shared/conversations.ts';
import type { Home } from '../home/home.ts';
import type { Handlers } from './commands.ts';

const FILE = 'conversations.json';

function stored(home: Home): z.infer<typeof conversationSchema>[] {
  return home.read(FILE, z.array(conversationSchema)) ?? [];
}

export const CONVERSATION_HANDLERS: Pick<Handlers, keyof typeof CONVERSATION_COMMANDS> = {
  conversations: ({ host }) => stored(host.home),
  conversation_save({ host: { home } }, conversation) {
    home.write(FILE, [conversation, ...stored(home).filter(({ id }) => id !== conversation.id)]);
    return null;
  },
};

import { z } from 'zod';

/** One saved chat. The host stores its turns as the UI gives them. */
export const conversationSchema = z.object({
  id: z.uuid(),
  title: z.string().max(200),
  updated_at: z.iso.datetime(),
  turns: z.array(z.looseObject({})),
});
export type Conversation = z.infer<typeof conversationSchema>;

export const CONVERSATION_COMMANDS = {
  conversations: z.object({}),
  conversation_save: conversationSchema,
};

export interface ConversationResults {
  conversations: Conversation[];
  conversation_save: null;
}

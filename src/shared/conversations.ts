import { z } from 'zod';
import { errorBodySchema } from './errors.ts';

export const MOST_CONVERSATIONS = 2000;
export const LONGEST_TITLE = 200;

/** It names a file. */
export const conversationIdSchema = z.string().regex(/^[0-9a-f]{32}$/);

// The objects are loose, so that what a later version has added outlasts a save by this one.
const measuresSchema = z.looseObject({
  ttft_ms: z.number(),
  tokens_per_s: z.number().nullable(),
  output_tokens: z.int(),
  cached_tokens: z.int().optional(),
  accepted_tokens: z.int().optional(),
  finish_reason: z.string(),
  /** A stage's `peer` is that peer's name, or null for this host. */
  route: z.array(
    z.looseObject({ name: z.string(), device: z.string(), peer: z.string().nullable() }),
  ),
});
export type Measures = z.infer<typeof measuresSchema>;

/** A turn with neither measures nor an error was stopped. */
const turnSchema = z.looseObject({
  model: z.string(),
  question: z.string(),
  reasoning: z.string().optional(),
  answer: z.string(),
  measures: measuresSchema.optional(),
  error: errorBodySchema.optional(),
});
export type Turn = z.infer<typeof turnSchema>;

/** What is missing is left to the model. */
const chatOptionsSchema = z.looseObject({
  system: z.string().optional(),
  temperature: z.number().optional(),
  max_tokens: z.int().optional(),
});
export type ChatOptions = z.infer<typeof chatOptionsSchema>;

export const conversationSchema = z.looseObject({
  id: conversationIdSchema,
  title: z.string().max(LONGEST_TITLE),
  updated_at: z.iso.datetime(),
  options: chatOptionsSchema,
  turns: z.array(turnSchema),
});
export type Conversation = z.infer<typeof conversationSchema>;

export interface ConversationSummary {
  readonly id: string;
  readonly title: string;
  readonly updated_at: string;
}

export const CONVERSATION_COMMANDS = {
  /** The newest first. One whose file is damaged is listed too: opening it says what is wrong. */
  conversations: z.object({}),
  conversation_open: z.object({ id: conversationIdSchema }),
  conversation_save: conversationSchema,
  conversation_delete: z.object({ id: conversationIdSchema }),
};

export interface ConversationResults {
  conversations: ConversationSummary[];
  conversation_open: Conversation;
  conversation_save: null;
  conversation_delete: null;
}

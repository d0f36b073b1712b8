import { z } from 'zod';
import { errorBodySchema, type ErrorBody } from './errors.ts';
import { MIB } from './sizes.ts';
import type { Progress } from './status.ts';

export const LONGEST_TITLE = 200;
/** Of one request, with those of its earlier turns. */
export const MOST_PICTURES = 64;
/** Of the pictures of one question in the window. */
export const MOST_ATTACHED_BYTES = 64 * MIB;

/** The id is also the name of the chat's file. */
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

/** An answer with neither measures nor an error was stopped, unless it is still being written. */
const answerSchema = z.looseObject({
  model: z.string(),
  reasoning: z.string().optional(),
  answer: z.string(),
  measures: measuresSchema.optional(),
  error: errorBodySchema.optional(),
});
export type Answer = z.infer<typeof answerSchema>;

const hashSchema = z.string().regex(/^[0-9a-f]{64}$/);
const pictureName = z.string().max(1000);

/** Its file is named by the hash of its bytes. */
const storedPictureSchema = z.looseObject({ name: pictureName, hash: hashSchema });
export type StoredPicture = z.infer<typeof storedPictureSchema>;

const newPictureSchema = z.object({
  name: pictureName,
  bytes: z.custom<Uint8Array>((bytes) => bytes instanceof Uint8Array),
});
export type NewPicture = z.infer<typeof newPictureSchema>;

/** A question, with the fields of its newest answer. */
const turnSchema = answerSchema.extend({
  question: z.string(),
  pictures: z.array(storedPictureSchema).optional(),
  /** The answers from before the question was asked again, the oldest first. */
  earlier_answers: z.array(answerSchema).optional(),
  /** The index of the earlier answer that is shown in place of the newest. */
  shown: z.int().nonnegative().optional(),
});
export type Turn = z.infer<typeof turnSchema>;

/** The oldest first. */
export function answersOf(turn: Turn): Answer[] {
  const newest: Answer = { ...turn };
  delete newest.question;
  delete newest.pictures;
  delete newest.earlier_answers;
  delete newest.shown;
  return [...(turn.earlier_answers ?? []), newest];
}

export function shownAnswerOf(turn: Turn): Answer {
  return turn.earlier_answers?.[turn.shown ?? -1] ?? turn;
}

/** OpenAI's values of `reasoning_effort`. */
export const EFFORTS = ['none', 'minimal', 'low', 'medium', 'high', 'xhigh', 'max'] as const;
export type Effort = (typeof EFFORTS)[number];

/** What `reasoning_effort` can do for a model. */
export interface Reasoning {
  /** Those that it takes. Empty if it has no such setting. */
  readonly efforts: readonly Effort[];
  /** Without levels, `none` turns its thoughts off, and any other effort turns them on. */
  readonly has_levels: boolean;
}

/** An option that is not set takes the model's default. */
const chatOptionsSchema = z.looseObject({
  system: z.string().optional(),
  temperature: z.number().optional(),
  max_tokens: z.int().optional(),
  /** It counts for the models that take it. Any text, since a later version may know more efforts. */
  reasoning_effort: z.string().optional(),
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

/** The newest answer of a chat's last turn, while it is being written. */
export interface AnswerSoFar {
  readonly answer: string;
  readonly reasoning?: string;
  readonly progress?: Progress;
}

/** All that a page draws of the chats, as of one moment. */
export interface ChatsView {
  /** Changes whenever the chats do, except when an answer only grows. */
  readonly revision: string;
  /** Left out if the page has this revision already. */
  readonly stored?: {
    readonly history: readonly ConversationSummary[];
    /** The chat that was asked for, unless it can't be opened. */
    readonly open?: Conversation;
    readonly open_error?: ErrorBody;
    /** Why chats are not saved, or can't be listed. */
    readonly problem?: ErrorBody;
    readonly unsaved_ids: readonly string[];
  };
  /** In the chat that was asked for. */
  readonly answering?: AnswerSoFar;
}

const id = conversationIdSchema;
const model = z.string().min(1);
const index = z.int().nonnegative();
const titleAndOptions = conversationSchema.pick({ title: true, options: true }).partial();

/** The host alone writes a chat. Each command is one change to it, so no page can undo another's. */
export const CONVERSATION_COMMANDS = {
  /** The newest first. A chat whose file is damaged is listed too: opening it says what is wrong. */
  conversations: z.object({}),
  conversation_open: z.object({ id }),
  conversation_view: z.object({ id: id.optional(), revision: z.string().optional() }),
  /** Returns once the question is in the chat. The answer goes on, whoever watches. */
  conversation_ask: z
    .object({
      /** A chat's id, or how a new one starts. */
      chat: z.union([id, titleAndOptions]),
      model,
      question: z.string(),
      pictures: z.array(newPictureSchema).optional(),
    })
    .refine(({ question, pictures }) => question !== '' || pictures?.length, {
      path: ['question'],
      error: 'expected a text or a picture',
    }),
  conversation_picture: z.object({ id, hash: hashSchema }),
  /** Adds an answer to `turn`, which must still be the last. */
  conversation_ask_again: z.object({ id, model, turn: index }),
  conversation_stop: z.object({ id }),
  /** Chooses which of a turn's answers is shown, and read by the model from now on. */
  conversation_show: z.object({ id, turn: index, answer: index }),
  conversation_change: titleAndOptions.extend({ id }),
  conversation_delete: z.object({ id }),
  /** The reasoning efforts that a chat with this model can choose from. */
  conversation_efforts: z.object({ model }),
};

export interface ConversationResults {
  conversations: readonly ConversationSummary[];
  conversation_open: Conversation;
  conversation_view: ChatsView;
  conversation_ask: { id: string };
  conversation_picture: { bytes: Uint8Array };
  conversation_ask_again: null;
  conversation_stop: null;
  conversation_show: null;
  conversation_change: null;
  conversation_delete: null;
  conversation_efforts: Reasoning;
}

import { z } from 'zod';
import { StagecoachError } from '../errors.ts';
import type { Tensor } from '../tensor.ts';
import { pictureFields } from './pictures.ts';

/** With `abort`, the check of a long list ends at its first wrong item. */
export const tokenId = z.int({ abort: true }).nonnegative({ abort: true });

/** What Whisper's rules for the next token of a transcript depend on (worker/transcript.ts). */
const transcriptSchema = z.object({
  /** The tokens of the transcript so far. */
  written: z.array(tokenId),
  /** These may not come first. */
  not_first: z.array(tokenId),
  /** Text lies below the `end` token, and times from `first` on. A transcript starts by `latest_start`. */
  timestamps: z.object({ end: tokenId, first: tokenId, latest_start: tokenId }).optional(),
});
export type TranscriptRules = z.infer<typeof transcriptSchema>;

/** How to choose one token. It holds its own random number, so a repeated step repeats its token. */
const samplingSchema = z.object({
  temperature: z.number().nonnegative(),
  /** 0 keeps every token. */
  top_k: z.int().nonnegative(),
  top_p: z.number().min(0).max(1),
  min_p: z.number().min(0).max(1),
  /** Applies to the tokens in `seen`. */
  repetition_penalty: z.number().positive(),
  seen: z.array(tokenId),
  /** Pairs of a token and what to add to its logit. */
  bias: z.array(z.tuple([tokenId, z.number()])),
  draw: z.number().min(0).lt(1),
  /** With it, the result has a score for each chosen token, among those that the rules allow. */
  transcript: transcriptSchema.optional(),
});
export type Sampling = z.infer<typeof samplingSchema>;

export const MOST_DRAFT_TOKENS = 15;

/** A token that may come next, and how sampling goes on if it does. */
const draftTokenSchema = z.object({
  token: tokenId,
  /** What is added to its logit from then on. */
  penalty: z.number(),
  draw: samplingSchema.shape.draw,
});
export type DraftToken = z.infer<typeof draftTokenSchema>;

export const MOST_FURTHER_TOKENS = 7;

/** Multi-step decoding: a stage that holds a whole model feeds itself the tokens that it chooses. */
const multiStepSchema = z.object({
  /** One for each further token. */
  draws: z.array(samplingSchema.shape.draw).max(MOST_FURTHER_TOKENS),
  /** It stops at one of these tokens, and once the step has taken this long. */
  ends: z.array(z.int()).max(1024),
  ms: z.number().min(0).max(1000),
});
export type MultiStep = z.infer<typeof multiStepSchema>;

/** Why a step's position is worth going back to: a turn of a conversation ends there, or the prompt. */
export const snapshotSchema = z.enum(['turn', 'prompt']);
export type Snapshot = z.infer<typeof snapshotSchema>;

export const MOST_TOP_TOKENS = 20;
export const MOST_NAMED_TOKENS = 256;

/** Which log-probabilities to return: those of the targets, and then that of the chosen token. */
const scoringSchema = z.object({
  /** The tokens that follow the step's first, second and further tokens. */
  targets: z.array(tokenId),
  /** At each place, also score this many of the likeliest tokens, and the `named` tokens. */
  top: z.int().min(0).max(MOST_TOP_TOKENS),
  named: z.array(tokenId).max(MOST_NAMED_TOKENS),
});
export type Scoring = z.infer<typeof scoringSchema>;

/** A token and its log-probability. */
const ratedSchema = z.tuple([tokenId, z.number()]);
export const scoreSchema = z.object({
  token: ratedSchema,
  top: z.array(ratedSchema),
  named: z.array(ratedSchema),
});
export type Score = z.infer<typeof scoreSchema>;

/** A uint8 tensor that a step may bring the head. Token `t` is allowed by bit `t % 8` of byte `t / 8`. */
export const TOKEN_MASK = 'stagecoach.mask';
/** What the head projects to logits: the last layer's output, after the final norm. */
export const HIDDEN_STATE = 'stagecoach.hidden_state';

const wireStepSchema = z.object({
  sequence: z.string().max(200),
  /** Where the step's first token goes. Whatever the sequence held from there on is discarded. */
  position: z.int().nonnegative(),
  length: z.int().positive(),
  /** The id of a loaded adapter. A sequence can change to another only at position 0. */
  adapter: z.string().max(64).optional(),
  /** With LongRoPE: whether the text is a long one. That too can change only at position 0. */
  long: z.boolean().optional(),
  /** A cache that grows in steps is to hold at least this many tokens. The gate reaches its longer graphs so. */
  room: z.int().positive().optional(),
  ...pictureFields,
  /** Recurrent state keeps a snapshot from before this step. A paged window keeps the end of a `prompt`. */
  snapshot: snapshotSchema.optional(),
  /** For the stage with the head: choose the token that follows. */
  sampling: samplingSchema.optional(),
  /** With `sampling`: the step's last tokens. Each is accepted if sampling would have chosen it. */
  guesses: z.array(draftTokenSchema).max(MOST_DRAFT_TOKENS).optional(),
  onward: multiStepSchema.optional(),
  /** For the stage with the head: return the last token's logits too, in float32. */
  logits: z.boolean().optional(),
  /** For the stage with the head: return the last token's hidden state, in float32. */
  hidden_state: z.boolean().optional(),
  scoring: scoringSchema.optional(),
});

export interface Step extends Omit<z.infer<typeof wireStepSchema>, 'guesses' | 'onward'> {
  readonly draft?: readonly DraftToken[];
  readonly multiStep?: MultiStep;
  readonly tensors: readonly Tensor[];
}

/** The protocol calls a draft `guesses`, and multi-step decoding `onward`. Tensors travel apart. */
export const stepSchema = wireStepSchema.transform(({ guesses, onward, ...step }) => ({
  ...step,
  draft: guesses,
  multiStep: onward,
}));

export function stepOnWire({ draft, multiStep, ...step }: Step): object {
  return { ...step, guesses: draft, onward: multiStep, tensors: undefined };
}

export interface StepResult {
  readonly token: number | null;
  /** The new tokens before `token`: the accepted part of a draft, or what multi-step decoding chose. */
  readonly earlier?: readonly number[];
  readonly scores?: readonly Score[];
  readonly tensors: readonly Tensor[];
}

export function invalidStep(message: string): StagecoachError {
  return new StagecoachError('invalid_request', message, 'See docs/protocol.md.');
}

// What the host and the worker both know of pictures among a sequence's tokens. docs/protocol.md describes them.
import { z } from 'zod';

/** The inputs that `lower/pictures.ts` gives a stage's graph, and that the worker makes for each run. */
export const PICTURE_INPUTS = {
  /** 1 if the run's tokens are a picture's, and else 0. */
  isPicture: 'stagecoach.picture.is',
  /** What stands in place of those tokens' embeddings. A step brings this one. */
  embeddings: 'stagecoach.picture.embeddings',
  /** Each token's position. */
  positions: 'stagecoach.picture.positions',
  /** How much further each token's queries and keys turn than their position says, and its row in these tables. */
  cosines: 'stagecoach.picture.cosines',
  sines: 'stagecoach.picture.sines',
  rows: 'stagecoach.picture.rows',
} as const;

/**
 * Rotary positions with several axes (M-RoPE). Each pair of a head turns by one axis: 0 for the place
 * in the text, 1 for the row within a picture, and 2 for the column.
 */
export const rotaryAxesSchema = z
  .array(z.object({ frequency: z.number(), axis: z.int().min(0).max(2) }))
  .min(1)
  .max(2048);
export type RotaryAxes = z.infer<typeof rotaryAxesSchema>;

/** Which of those inputs a stage's graph has. */
export const pictureLayoutSchema = z.object({
  embeds: z.boolean(),
  rotary: rotaryAxesSchema.optional(),
  /** Whose attention lets a picture's tokens see each other. */
  bidirectional: z.enum(['runtime', 'kernels']).optional(),
});
export type PictureLayout = z.infer<typeof pictureLayoutSchema>;

/** A step's tokens are all text, or all of one picture. */
export const pictureFields = {
  /** For a step within a picture: how many of its tokens come before the step, and how many make a row. */
  picture: z.object({ offset: z.int().nonnegative(), columns: z.int().positive() }).optional(),
  /** With M-RoPE a picture takes fewer positions than it has tokens. This is what the earlier ones have saved. */
  lag: z.int().nonnegative().optional(),
};

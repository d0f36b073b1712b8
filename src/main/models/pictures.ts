// What a language model's manifest says of the pictures that it takes. Its vision tower is the manifest's `encoder`.
import { z } from 'zod';
import { rotaryAxesSchema } from '../../shared/decoder/pictures.ts';
import { MOST_PICTURE_TOKENS } from '../../shared/decoder/state.ts';
import { filterSchema } from '../../shared/task-settings.ts';

/** The tower's ports. The inputs are `[1, tokens, patches of a token, …]`, and the output is `[1, tokens, width]`. */
export const TOWER_PORTS = {
  patches: 'patches',
  /** Each patch's place in the picture, counted in patches. */
  rows: 'rows',
  columns: 'columns',
  embeddings: 'embeddings',
} as const;

const count = z.int().positive();
const forChannels = z.array(z.number()).length(3);
const token = z.string().min(1).max(200);

/** The size to which a picture is scaled. Its sides are multiples of a token's. */
const fitSchema = z.discriminatedUnion('kind', [
  /** A square with this many tokens along each side, whatever the picture's shape. */
  z.object({ kind: z.literal('square'), side: count.max(Math.sqrt(MOST_PICTURE_TOKENS)) }),
  /** The largest of the picture's shape that has at most this many tokens. */
  z.object({ kind: z.literal('fill'), tokens: count.max(MOST_PICTURE_TOKENS) }),
  /** The nearest to the picture's own, if that is within these bounds. */
  z.object({ kind: z.literal('nearest'), least_pixels: count, most_pixels: count }),
]);
export type Fit = z.infer<typeof fitSchema>;

/** How a picture becomes the tower's inputs. */
const patchingSchema = z.object({
  fit: fitSchema,
  filter: filterSchema,
  /** The side of a patch in pixels, and that of a token in patches. */
  patch: count.max(256),
  merge: count.max(64),
  /** Whether a patch has each pixel's three values together, or else one colour after another. */
  channels_last: z.boolean(),
  /** A byte becomes `byte * scale + offset`. */
  scale: forChannels,
  offset: forChannels,
});
export type Patching = z.infer<typeof patchingSchema>;

/** How a picture is written in a prompt. */
const pictureTextSchema = z.object({
  /** What the chat template writes for one. It becomes `begin`, the picture's tokens and `end`. */
  placeholder: token,
  begin: token,
  end: token,
  /** The text before and after those. */
  margin: z.string().max(200),
});
export type PictureText = z.infer<typeof pictureTextSchema>;

export const picturesSchema = z.object({
  patching: patchingSchema,
  text: pictureTextSchema,
  /** The tensor of the embedding's block whose rows the tower's output replaces. */
  embedded: z.string(),
  /** The token that the block is given in those places, if more than that tensor depends on it. */
  filler: z.int().nonnegative().optional(),
  rotary: rotaryAxesSchema.optional(),
  /** The layers in which a picture's tokens also see those after them. */
  bidirectional: z.enum(['all', 'windowed']).optional(),
});
export type Pictures = z.infer<typeof picturesSchema>;

/** The most tokens of a picture that must pass the layers in one step. 0 if none must. */
export function wholePictureTokens(pictures: Pictures | undefined): number {
  if (!pictures?.bidirectional) return 0;
  const { fit } = pictures.patching;
  if (fit.kind === 'nearest') return MOST_PICTURE_TOKENS;
  return fit.kind === 'fill' ? fit.tokens : fit.side ** 2;
}

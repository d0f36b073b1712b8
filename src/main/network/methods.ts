import { z } from 'zod';
import { deviceSchema } from '../../shared/protocol/providers.ts';
import { KIB, MIB } from '../../shared/sizes.ts';
import { hashSchema } from '../models/manifest.ts';
import { partSchema } from '../models/part.ts';
import { figuresSchema, peerText as text } from './loans/figures.ts';

// What hosts ask of each other. Unknown fields are dropped, so later versions can add some.

export const LINK_VERSION = 1;
export const FETCH_PIECE_BYTES = MIB;
/** A lease that is not renewed for this long ends. */
export const LEASE_LIFETIME_MS = 30_000;
/** The most that one frame between hosts may carry. */
export const MAX_PEER_TENSOR_BYTES = 256 * MIB;
export const MAX_ADVERT_DEVICES = 16;

const nothing = z.object({});
const count = z.int().nonnegative();
const bytes = z.custom<Uint8Array>((value) => value instanceof Uint8Array);
const pieceBytes = z.int().min(KIB).max(FETCH_PIECE_BYTES);
const identifier = z.string().min(1).max(64);

export const HELLO = {
  name: 'hello',
  request: z.object({
    version: z.int(),
    link: identifier,
    purpose: z.enum(['control', 'bulk']),
    proof: bytes,
  }),
  reply: z.object({ proof: bytes }),
};

export const ADVERT = {
  name: 'advert',
  request: nothing,
  reply: z.object({
    name: text,
    version: text,
    contributing: z.boolean(),
    free_bytes: count,
    max_layers: count.nullable(),
    loaded: z.array(z.object({ model: hashSchema, part: partSchema })).max(1024),
    /** Only shown to people, so a list that can't be read costs nothing else. */
    devices: z
      .array(z.object({ type: deviceSchema, name: text }))
      .max(MAX_ADVERT_DEVICES)
      .catch([]),
    /** The same: the layers of shared models that the host holds for its own requests. */
    own: z
      .array(z.object({ model: hashSchema, layers: z.tuple([count, count]).readonly() }))
      .max(1024)
      .catch([]),
  }),
};
export type Advert = z.infer<typeof ADVERT.reply>;

export const LEASE = {
  name: 'lease',
  request: z.object({ lease: identifier, model: hashSchema, name: text, part: partSchema }),
  reply: nothing,
};

/** Extends a lease, and says how its stage is. It fails with the reason once the lease has ended. */
export const RENEW = {
  name: 'renew',
  request: z.object({ lease: identifier }),
  reply: z.discriminatedUnion('state', [
    z.object({ state: z.literal('loading'), fetched_bytes: count, total_bytes: count }),
    z.object({ state: z.literal('ready'), figures: figuresSchema }),
  ]),
};

export const END_LEASE = {
  name: 'end_lease',
  request: z.object({ lease: identifier }),
  reply: nothing,
};

/** A piece of a shared model's manifest, or of a file that its blocks list. */
export const FETCH = {
  name: 'fetch',
  request: z.object({
    model: hashSchema,
    hash: hashSchema,
    offset: count,
    length: pieceBytes.default(FETCH_PIECE_BYTES),
  }),
  /** `piece_bytes` is the length to ask for from now on. A host without it ignores `length`. */
  reply: z.object({
    data: bytes,
    total_bytes: count,
    piece_bytes: pieceBytes.default(FETCH_PIECE_BYTES),
  }),
};

import { z } from 'zod';
import { RUNTIME_KERNELS } from '../../shared/devices.ts';
import { deviceSchema } from '../../shared/protocol/providers.ts';
import { KIB, MIB } from '../../shared/sizes.ts';
import type { StageFigures } from '../../shared/status.ts';
import { hashSchema } from '../models/manifest.ts';
import { partSchema } from '../models/part.ts';
import { packetsSchema } from './adverts/advert-book.ts';
import { advertSchema } from './adverts/advert.ts';
import { wireActivationsSchema } from './loans/activations.ts';
import { keySchema } from './members/invite.ts';
import { markSchema, MAX_MEMBERS } from './members/roster.ts';
import { bytesSchema as bytes, signedSchema } from './members/signing.ts';
import { fromPeer, peerCodeSchema, peerText as text } from './peer-errors.ts';

// What hosts ask of each other. Unknown fields are dropped, so later versions can add some.

export const LINK_VERSION = 4;
export const FETCH_PIECE_BYTES = MIB;
/** A lease that is not renewed for this long ends. */
export const LEASE_LIFETIME_MS = 30_000;
export const RENEW_INTERVAL_MS = LEASE_LIFETIME_MS / 10;
/** The most that one frame between hosts may carry. */
export const MAX_PEER_TENSOR_BYTES = 256 * MIB;

/** The most activations of one `forward`, since a message on a link holds 16 MiB. */
export const MAX_FORWARD_BYTES = 15 * MIB;

/** A host gossips about twice a second. */
const NEWS_PER_SECOND = 50;
/** A lease can start a worker, and a chain can dial a peer. A plan asks for a few of each. */
const LEASES_PER_SECOND = 100;
/** A host asks for an advert before each plan. If it is refused, it plans with the last one that it got. */
const ADVERTS_PER_SECOND = 100;
/** Five times the digest of the largest network. */
const MAX_DIGEST_BYTES = 64 * KIB;

const nothing = z.object({});
const count = z.int().nonnegative();
const pieceBytes = z.int().min(KIB).max(FETCH_PIECE_BYTES);
const identifier = z.string().min(1).max(64);

const credentialsSchema = z.object({
  proof: bytes,
  earlier_proof: bytes.optional(),
  roster: signedSchema.optional(),
});

export const HELLO = {
  name: 'hello',
  request: credentialsSchema.extend({
    version: z.int(),
    link: identifier,
    purpose: z.enum(['control', 'bulk']),
    instance: identifier.optional(),
  }),
  reply: credentialsSchema,
};

const epochSchema = z.object({ epoch: count, mark: markSchema.optional() });
const rosterNewsSchema = epochSchema.extend({ roster: signedSchema.optional() });

/** Asks who is in the network. The list is empty if the asker's `digest` shows that it has the same. */
export const MEMBERS = {
  name: 'members',
  mostPerSecond: NEWS_PER_SECOND,
  request: rosterNewsSchema.extend({ digest: identifier }),
  reply: rosterNewsSchema.extend({
    members: z.array(z.object({ id: keySchema, name: text })).max(MAX_MEMBERS),
  }),
};

/** The answering host's own advert, as of now. */
export const ADVERT = {
  name: 'advert',
  mostPerSecond: ADVERTS_PER_SECOND,
  request: nothing,
  reply: advertSchema,
};

/** Passes on adverts. With a digest, it also asks for those that the digest lacks. */
export const GOSSIP = {
  name: 'gossip',
  mostPerSecond: NEWS_PER_SECOND,
  request: epochSchema.extend({
    adverts: packetsSchema,
    digest: bytes
      .refine(
        ({ length }) => length <= MAX_DIGEST_BYTES,
        `it must have at most ${MAX_DIGEST_BYTES} bytes`,
      )
      .optional(),
  }),
  reply: epochSchema.extend({ adverts: packetsSchema }),
};

/** The link is about to close because it isn't needed, and not because the host goes. */
export const BYE = { name: 'bye', request: nothing, reply: nothing };

export const LEASE = {
  name: 'lease',
  mostPerSecond: LEASES_PER_SECOND,
  request: z.object({
    lease: identifier,
    model: hashSchema,
    name: text,
    part: partSchema,
    /** Whether the stage is to take adapters, and so must be on the CPU. */
    for_adapters: z.boolean().optional(),
  }),
  reply: nothing,
};

/** Has a lease's stage load its share of an adapter. The requester repeats this until it is ready. */
export const ADD_ADAPTER = {
  name: 'add_adapter',
  mostPerSecond: LEASES_PER_SECOND,
  request: z.object({ lease: identifier, adapter: hashSchema, name: text }),
  reply: z.object({ is_ready: z.boolean(), fetched_bytes: count, total_bytes: count }),
};

export const DROP_ADAPTER = {
  name: 'drop_adapter',
  request: z.object({ lease: identifier, adapter: hashSchema }),
  reply: nothing,
};

const MAX_LIST = 256;
const amount = z.number().nonnegative();
const fraction = z.number().min(0).max(1).nullable();

/** What a lender says of its stage. */
export const figuresSchema = z.object({
  device: deviceSchema,
  device_name: text,
  provider: text,
  kernels: text.default(RUNTIME_KERNELS),
  pid: count,
  fraction_on_target: fraction,
  weight_fraction_on_target: fraction,
  node_counts: z.record(text, z.number()),
  fallback_ops: z.record(text, count),
  verified: z.enum(['cpu', 'example', 'itself', 'unverified']).nullable().catch(null),
  rewrites: z.array(text).max(MAX_LIST).readonly(),
  rss_bytes: amount,
  peak_rss_bytes: amount,
  device_memory_bytes: amount.nullable(),
  runs: count,
  total_run_s: amount,
  active_sequences: count,
  refusals: z
    .array(
      z
        .object({ code: peerCodeSchema, device: deviceSchema, device_name: text.optional() })
        .transform((refusal) => ({ ...refusal, ...fromPeer(refusal).toBody() })),
    )
    .max(MAX_LIST)
    .readonly(),
});

/** Of a device's refusal, as of any error, a peer gets the code and not the text. */
export function toldFigures(figures: StageFigures): z.input<typeof figuresSchema> {
  const refusals = figures.refusals.map(({ code, device, device_name: name }) => ({
    code: peerCodeSchema.parse(code),
    device,
    device_name: name,
  }));
  return { ...figures, refusals };
}

/** Extends a lease, and says how its stage is. It fails with the reason once the lease has ended. */
export const RENEW = {
  name: 'renew',
  request: z.object({
    lease: identifier,
    /** A kept stage stays loaded while it is unused. */
    kept: z.boolean(),
    /** The last `fetched_bytes` that the requester knows. The reply then waits a while for progress. */
    seen_bytes: count.optional(),
  }),
  reply: z.discriminatedUnion('state', [
    z.object({ state: z.literal('loading'), fetched_bytes: count, total_bytes: count }),
    z.object({
      state: z.literal('ready'),
      figures: figuresSchema,
      quantization: text,
    }),
  ]),
};

/** For a sequence whose claim was refused. The reply comes when it is its turn, or at a deadline. */
export const WAIT_FOR_SLOT = {
  name: 'wait_for_slot',
  request: z.object({ lease: identifier, sequence: z.string().max(200) }),
  reply: z.object({ is_waiting: z.boolean() }),
};

/** Names the lender that may forward a lease its inputs. */
export const CHAIN_FROM = {
  name: 'chain_from',
  mostPerSecond: LEASES_PER_SECOND,
  request: z.object({ lease: identifier, peer: keySchema }),
  reply: nothing,
};

/** Names the lender, and the lease there, that a lease's results go on to. */
export const CHAIN_TO = {
  name: 'chain_to',
  mostPerSecond: LEASES_PER_SECOND,
  request: z.object({ lease: identifier, peer: keySchema, next_lease: identifier }),
  reply: z.object({ rtt_ms: z.number().nonnegative() }),
};

/** A run's activations, from one lender to the next. Number 0 is empty, and shows which link they will use. */
export const FORWARD = {
  name: 'forward',
  request: z.compile(
    wireActivationsSchema.extend({ requester: keySchema, lease: identifier, number: count }),
  ),
  reply: nothing,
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
    length: pieceBytes,
  }),
  /** `piece_bytes` is the length to ask for from now on. */
  reply: z.object({
    data: bytes,
    total_bytes: count,
    piece_bytes: pieceBytes,
  }),
};

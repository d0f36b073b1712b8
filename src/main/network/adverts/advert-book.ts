import type { KeyPair } from '@hyperswarm/secret-stream';
import { z } from 'zod';
import { UP_TO_FIRST_FAULT } from '../../../shared/errors.ts';
import { unpack } from '../../../shared/packing.ts';
import { KIB } from '../../../shared/sizes.ts';
import { keySchema } from '../members/invite.ts';
import { MAX_MEMBERS } from '../members/roster.ts';
import { isSignedBy, signedSchema, signValue, type Signed } from '../members/signing.ts';
import { advertSchema, gistOf, shortId, type Advert } from './advert.ts';

/** How often a host asks one of its links for the adverts that it lacks. */
export const GOSSIP_INTERVAL_MS = 1_000;
/** With more hosts the digest grows, so a host asks only at every second or third interval. */
const HOSTS_PER_INTERVAL = 128;
const SHORTEST_REFRESH_MS = 20_000;
/** Every advert reaches every host, so a larger network refreshes them less often. */
const REFRESH_MS_PER_HOST = 300;
const REFRESHES_PER_LIFETIME = 3;
const MAX_ADVERT_BYTES = 64 * KIB;
const MAX_PACKETS = 128;
/** In a digest, a short id and a sequence number each take this many bytes. */
const FIELD_BYTES = 6;
/**
 * A twin is another running host with this one's key. It shows in adverts under our key that are newer
 * than our own. Fewer of those than this may come from an earlier run, if the clock was set back.
 */
const CLASHES_OF_A_TWIN = 3;

const packetSchema = signedSchema.extend({ age_ms: z.number().nonnegative() });
export const packetsSchema = z.array(packetSchema).max(MAX_PACKETS);
export type Packet = z.infer<typeof packetSchema>;

const envelopeSchema = z.object({
  id: keySchema,
  sequence: z
    .int()
    .nonnegative()
    .lt(2 ** 47),
  lifetime_ms: z
    .int()
    .min(0)
    .max(REFRESHES_PER_LIFETIME * REFRESH_MS_PER_HOST * (MAX_MEMBERS + 1)),
  advert: advertSchema,
});
type Envelope = z.infer<typeof envelopeSchema>;

interface Entry extends Envelope {
  readonly signed: Signed;
  /** On this host's clock. Hosts tell each other ages, so their clocks need not agree. */
  readonly madeAtMs: number;
  isDoubted?: boolean;
}

/** The newest advert of each member, signed by that member and spread by gossip. It does no I/O. */
export class AdvertBook {
  private readonly ownId: string;
  private readonly entries = new Map<string, Entry>();
  private gist = '';
  private sequence = 0;
  private turn = 0;
  private clashes = 0;
  private clashedAtMs = 0;

  constructor(
    private readonly keyPair: KeyPair,
    private readonly nowMs: () => number,
  ) {
    this.ownId = keyPair.publicKey.toString('hex');
  }

  /** Whether another running host signs with this one's key. */
  get hasTwin(): boolean {
    const { lifetime_ms: lifetimeMs = 0 } = this.entries.get(this.ownId) ?? {};
    return this.clashes >= CLASHES_OF_A_TWIN && this.nowMs() - this.clashedAtMs <= lifetimeMs;
  }

  /** Records that a link has shown a twin directly. */
  noteTwin(): void {
    this.clashes = Math.max(this.clashes, CLASHES_OF_A_TWIN);
    this.clashedAtMs = this.nowMs();
  }

  /** Signs this host's advert, if it has changed or is due. Returns it if it is news. */
  publish(advert: Advert): Packet | undefined {
    const nowMs = this.nowMs();
    const refreshMs = Math.max(SHORTEST_REFRESH_MS, REFRESH_MS_PER_HOST * this.entries.size);
    const last = this.entries.get(this.ownId);
    const isNews = gistOf(advert) !== this.gist;
    const isDue =
      !last ||
      nowMs < last.madeAtMs ||
      nowMs - last.madeAtMs >= last.lifetime_ms / REFRESHES_PER_LIFETIME;
    if (!isNews && !isDue) return undefined;
    this.gist = gistOf(advert);
    this.sequence = Math.max(this.sequence + 1, Math.floor(nowMs));
    const envelope: Envelope = {
      id: this.ownId,
      sequence: this.sequence,
      lifetime_ms: REFRESHES_PER_LIFETIME * refreshMs,
      advert,
    };
    const signed = signValue(this.keyPair, 'advert', envelope);
    this.entries.set(this.ownId, { ...envelope, signed, madeAtMs: nowMs });
    return isNews ? { ...signed, age_ms: 0 } : undefined;
  }

  /** Called at each interval. It picks each link in turn, and skips intervals in a large network. */
  whomToAsk<Link>(links: readonly Link[]): Link | undefined {
    const every = Math.ceil(this.entries.size / HOSTS_PER_INTERVAL);
    this.turn += 1;
    return this.turn % every === 0 ? links[(this.turn / every) % links.length] : undefined;
  }

  /** Lists the sender and the sequence number of each advert that this host has. */
  digest(): Uint8Array {
    const digest = Buffer.alloc(2 * FIELD_BYTES * this.entries.size);
    let offset = 0;
    for (const { id, sequence } of this.entries.values()) {
      offset += digest.write(shortId(id), offset, 'hex');
      offset = digest.writeUIntBE(sequence, offset, FIELD_BYTES);
    }
    return digest;
  }

  /** The adverts that another host's digest lacks. */
  newerThan(bytes: Uint8Array): Packet[] {
    const digest = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
    const known = new Map<string, number>();
    for (let offset = FIELD_BYTES; offset + FIELD_BYTES <= digest.length; offset += 2 * FIELD_BYTES)
      known.set(
        digest.toString('hex', offset - FIELD_BYTES, offset),
        digest.readUIntBE(offset, FIELD_BYTES),
      );
    return this.unexpired()
      .filter(({ id, sequence }) => sequence > (known.get(shortId(id)) ?? -1))
      .slice(0, MAX_PACKETS)
      .map(({ signed, madeAtMs }) => ({ ...signed, age_ms: Math.max(this.nowMs() - madeAtMs, 0) }));
  }

  /** Keeps the adverts that are valid and newer than those here, and returns them. */
  accept(packets: readonly Packet[]): { id: string; advert: Advert }[] {
    return packets.flatMap((packet) => {
      const envelope = open(packet);
      if (!envelope) return [];
      const { id, sequence } = envelope;
      const known = id === this.ownId ? this.sequence : this.entries.get(id)?.sequence;
      if (known === undefined ? this.entries.size > MAX_MEMBERS : sequence <= known) return [];
      if (!isSignedBy(id, 'advert', packet)) return [];
      if (id === this.ownId) {
        this.clashes += 1;
        this.clashedAtMs = this.nowMs();
        this.sequence = sequence;
        // Signing a new advert makes peers drop the other one. Twins stop that once both have noticed.
        if (this.clashes < 3 * CLASHES_OF_A_TWIN) this.gist = '';
        return [];
      }
      // The bytes are copied, so that they don't keep a larger message in memory.
      const signed = {
        body: new Uint8Array(packet.body),
        signature: new Uint8Array(packet.signature),
      };
      this.entries.set(id, { ...envelope, signed, madeAtMs: this.nowMs() - packet.age_ms });
      return envelope;
    });
  }

  /** The other hosts that are believed to run now. */
  live(): Map<string, Advert> {
    const live = this.unexpired().filter(
      ({ id, advert, isDoubted }) => id !== this.ownId && advert.state !== 'offline' && !isDoubted,
    );
    return new Map(live.map(({ id, advert }) => [id, advert]));
  }

  /** Counts a host as offline until it signs another advert. */
  doubt(id: string): void {
    const entry = this.entries.get(id);
    if (entry) entry.isDoubted = true;
  }

  keepOnly(isMember: (id: string) => boolean): void {
    for (const id of this.entries.keys())
      if (id !== this.ownId && !isMember(id)) this.entries.delete(id);
  }

  private unexpired(): Entry[] {
    const nowMs = this.nowMs();
    return [...this.entries.values()].filter((entry) => nowMs - entry.madeAtMs < entry.lifetime_ms);
  }
}

function open({ body }: Packet): Envelope | undefined {
  try {
    return body.length > MAX_ADVERT_BYTES
      ? undefined
      : envelopeSchema.parse(unpack(body), UP_TO_FIRST_FAULT);
  } catch {
    return undefined;
  }
}

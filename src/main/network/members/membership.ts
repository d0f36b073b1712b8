import { createHash, createHmac, randomBytes, timingSafeEqual } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import type { KeyPair } from '@hyperswarm/secret-stream';
import { z } from 'zod';
import { uniqueBy } from '../../../shared/lists.ts';
import { JSON_LIMITS } from '../../../shared/json-limits.ts';
import { unpack } from '../../../shared/packing.ts';
import { addressSchema } from '../../../shared/settings.ts';
import type { Home } from '../../home/home.ts';
import { inviteSchema, keySchema, tagOf, type Invite } from './invite.ts';
import { isSignedBy, signValue, type Signed } from './signing.ts';

const FILE = 'network.json';
export const MAX_MEMBERS = 1024;

const memberSchema = z.object({
  id: keySchema,
  name: z.string(),
  /** Where it last accepted links. */
  addresses: z.array(addressSchema).default([]),
});
export type Member = z.infer<typeof memberSchema>;

const storedSchema = inviteSchema.extend({
  members: z.array(memberSchema),
  roster: z.object({ body: z.base64(), signature: z.base64() }).optional(),
});
type Stored = z.infer<typeof storedSchema>;

/** The founder's word on who stays after a removal. It holds the new secret, so only they get it. */
const rosterSchema = z.object({
  tag: keySchema,
  epoch: z.int().positive(),
  secret: keySchema,
  members: z.array(keySchema).max(MAX_MEMBERS + 1),
});

export type Role = 'dialler' | 'listener';

const newSecret = (): string => randomBytes(32).toString('hex');
const newMember = (id: string): Member => ({ id, name: id.slice(0, 8), addresses: [] });

/** The network that this home belongs to, and the other keys that have enrolled in it. */
export class Membership {
  /** Hears that a new epoch has begun, which may have left members out. */
  onEpoch: (() => void) | undefined;

  private constructor(
    private readonly home: Home,
    private readonly ownId: string,
    private stored: Stored,
  ) {}

  static load(home: Home, ownId: string): Membership | undefined {
    const stored = home.read(FILE, storedSchema);
    return stored && new Membership(home, ownId, stored);
  }

  static found(
    home: Home,
    founder: string,
    way: Pick<Invite, 'discovery' | 'bootstrap'>,
  ): Membership {
    const invite = { ...way, founder, epoch: 0, secret: newSecret(), addresses: [], relays: [] };
    return Membership.join(home, founder, invite);
  }

  static join(home: Home, ownId: string, invite: Invite): Membership {
    const membership = new Membership(home, ownId, { ...invite, members: [] });
    home.write(FILE, membership.stored);
    return membership;
  }

  get invite(): Invite {
    return this.stored;
  }

  get members(): readonly Member[] {
    return this.stored.members;
  }

  get roster(): Signed | undefined {
    const { roster } = this.stored;
    if (!roster) return undefined;
    const { body, signature } = roster;
    return { body: Buffer.from(body, 'base64'), signature: Buffer.from(signature, 'base64') };
  }

  /** The same on all hosts that know the same members. */
  get digest(): string {
    const ids = [this.ownId, ...this.members.map(({ id }) => id)];
    return createHash('sha256').update(ids.sort().join()).digest('base64');
  }

  member(id: string): Member | undefined {
    return this.members.find((member) => member.id === id);
  }

  /** Shows knowledge of the secret, for one connection and one side of it, without revealing it. */
  proof(handshakeHash: Uint8Array, role: Role): Buffer {
    return createHmac('sha256', Buffer.from(this.stored.secret, 'hex'))
      .update(handshakeHash)
      .update(role)
      .digest();
  }

  /** Accepts a key that has enrolled, or enrols one that has the invite's secret. */
  admits(id: string, handshakeHash: Uint8Array, role: Role, proof: Uint8Array): boolean {
    const expected = this.proof(handshakeHash, role);
    if (proof.length === expected.length && timingSafeEqual(proof, expected))
      this.enrol([newMember(id)]);
    return this.member(id) !== undefined;
  }

  /** Adds those that are new. Only a member of this epoch may vouch for them. */
  enrol(members: readonly Member[]): void {
    const all = uniqueBy([...this.members, ...members], ({ id }) => id);
    this.save({ members: all.filter(({ id }) => id !== this.ownId).slice(0, MAX_MEMBERS) });
  }

  /** Keeps what members say of themselves, for when they are offline. */
  update(news: readonly Member[]): void {
    const byId = new Map(news.map((member) => [member.id, member]));
    this.save({ members: this.members.map((member) => byId.get(member.id) ?? member) });
  }

  /** Begins a new epoch without a member. Other hosts follow only the founder's key. */
  remove(id: string, founder: KeyPair): void {
    const staying = this.members.map((member) => member.id).filter((other) => other !== id);
    const roster: z.infer<typeof rosterSchema> = {
      tag: tagOf(this.stored),
      epoch: this.stored.epoch + 1,
      secret: newSecret(),
      members: [this.ownId, ...staying],
    };
    this.adopt(signValue(founder, 'roster', roster));
  }

  /** Follows a roster, if the founder signed it and it is news. */
  adopt(signed: Signed | undefined): void {
    const { stored } = this;
    if (!signed || !isSignedBy(stored.founder, 'roster', signed)) return;
    const {
      tag,
      epoch,
      secret,
      members: ids,
    } = rosterSchema.parse(unpack(signed.body, JSON_LIMITS.message.values));
    const isNewer = epoch > stored.epoch;
    if (tag !== tagOf(stored) || !(isNewer || (epoch === stored.epoch && !stored.roster))) return;
    const listed = ids.filter((id) => id !== this.ownId);
    const members = listed.map((id) => this.member(id) ?? newMember(id));
    this.save({
      tag,
      epoch,
      secret,
      members: isNewer ? members : uniqueBy([...members, ...this.members], ({ id }) => id),
      roster: {
        body: Buffer.from(signed.body).toString('base64'),
        signature: Buffer.from(signed.signature).toString('base64'),
      },
    });
    if (isNewer) this.onEpoch?.();
  }

  /** Follows another invite to the same network: its way there, and its epoch if that is newer. */
  renew(invite: Invite): void {
    const { addresses, bootstrap, relays } = invite;
    const isNewer = invite.epoch > this.stored.epoch;
    this.save(
      isNewer ? { ...invite, members: [], roster: undefined } : { addresses, bootstrap, relays },
    );
    if (isNewer) this.onEpoch?.();
  }

  leave(): void {
    this.home.delete(FILE);
  }

  private save(change: Partial<Stored>): void {
    const stored = { ...this.stored, ...change };
    if (isDeepStrictEqual(stored, this.stored)) return;
    this.home.write(FILE, stored);
    this.stored = stored;
  }
}

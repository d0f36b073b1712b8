// Who is in the network. A host joins by proving that it knows the invite's secret. When the founder
// removes a member, a new epoch begins: it signs a roster with a new secret and those who stay.
import { createHash, createHmac, randomBytes, timingSafeEqual } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import type { KeyPair } from '@hyperswarm/secret-stream';
import { z } from 'zod';
import { uniqueBy } from '../../../shared/lists.ts';
import { addressSchema } from '../../../shared/settings.ts';
import type { Home } from '../../home/home.ts';
import { inviteSchema, isSameNetwork, keySchema, tagOf, type Invite } from './invite.ts';
import { areRivals, historyOf, markOf, MAX_MEMBERS, readRoster, type Roster } from './roster.ts';
import { isSignedBy, signValue, type Signed } from './signing.ts';

const FILE = 'network.json';
/** The networks that this home has left after a removal, so that an old invite can't undo that. */
const FORMER_FILE = 'former-networks.json';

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
  /** What an invite says of a later epoch. Anyone can write an invite, so it admits nobody here. */
  claimed: inviteSchema.pick({ epoch: true, secret: true }).optional(),
});
type Stored = z.infer<typeof storedSchema>;

export type Role = 'dialler' | 'listener';

/** Proofs that a host knows the secret. Each holds for only one side of one connection. */
export interface Proofs {
  readonly proof: Uint8Array;
  /** If `proof` is for the secret of a later invite, this is for the secret that the host has. */
  readonly earlier_proof?: Uint8Array;
}

/** What two hosts compare before they take each other's word on who is a member. */
export interface Epoch {
  readonly epoch: number;
  /** A hash of the roster's secret. The first epoch has no roster, and so no mark. */
  readonly mark?: string;
}

const newSecret = (): string => randomBytes(32).toString('hex');
const newMember = (id: string): Member => ({ id, name: id.slice(0, 8), addresses: [] });
const formerNetworks = (home: Home): Stored[] =>
  home.read(FORMER_FILE, z.array(storedSchema)) ?? [];

function proofOf(secret: string, handshakeHash: Uint8Array, role: Role): Buffer {
  return createHmac('sha256', Buffer.from(secret, 'hex'))
    .update(handshakeHash)
    .update(role)
    .digest();
}

/** The network that this home belongs to, and the other keys that have enrolled in it. */
export class Membership {
  /** Called when a new epoch has begun, which may have left members out. */
  onEpoch: (() => void) | undefined;
  /** Called on the founder with a roster that conflicts with its own, which it must `reconcile`. */
  onRival: ((rival: Roster) => void) | undefined;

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

  /** A host that comes back goes on from the roster with which it left, whatever the invite says. */
  static join(home: Home, ownId: string, invite: Invite): Membership {
    const former = formerNetworks(home).find((network) => isSameNetwork(network, invite));
    const { discovery, bootstrap } = invite;
    const stored = former ? { ...former, discovery, bootstrap } : { ...invite, members: [] };
    const membership = new Membership(home, ownId, stored);
    home.write(FILE, stored);
    membership.renew(invite);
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

  get epoch(): Epoch {
    const { epoch } = this.stored;
    return { epoch, mark: epoch > 0 ? markOf(this.stored) : undefined };
  }

  /** A hash that is equal on all hosts that know the same members. */
  get digest(): string {
    const ids = [this.ownId, ...this.members.map(({ id }) => id)];
    return createHash('sha256').update(ids.sort().join()).digest('base64');
  }

  member(id: string): Member | undefined {
    return this.members.find((member) => member.id === id);
  }

  isCurrent({ epoch, mark }: Epoch): boolean {
    return epoch === this.stored.epoch && mark === this.epoch.mark;
  }

  proof(handshakeHash: Uint8Array, role: Role): Buffer {
    return proofOf(this.stored.secret, handshakeHash, role);
  }

  /** What this host shows in a hello. */
  proofs(handshakeHash: Uint8Array, role: Role): Proofs {
    const { claimed } = this.stored;
    const held = this.proof(handshakeHash, role);
    return claimed
      ? { proof: proofOf(claimed.secret, handshakeHash, role), earlier_proof: held }
      : { proof: held };
  }

  /** Accepts a key that has enrolled, or enrols one that has this epoch's secret. */
  admits(id: string, handshakeHash: Uint8Array, role: Role, proofs: Proofs): boolean {
    const expected = this.proof(handshakeHash, role);
    const isRight = (proof: Uint8Array | undefined): boolean =>
      proof?.length === expected.length && timingSafeEqual(proof, expected);
    if (isRight(proofs.proof) || isRight(proofs.earlier_proof)) this.enrol([newMember(id)]);
    return this.member(id) !== undefined;
  }

  /** Adds the members that are new. The caller must have them from a member of this epoch. */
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
    this.beginEpoch(founder, (member) => member !== id);
  }

  /** Begins a new epoch with the removals of both this host's roster and its rival. */
  reconcile(rival: Roster, founder: KeyPair): void {
    this.beginEpoch(founder, (member) => rival.members.includes(member), rival);
    this.home.notices.add(
      "This PC's list of members was out of date when it removed one. Every removal now holds. Earlier invites are void, and a PC that joined lately may need a new one.",
    );
  }

  /**
   * Follows a roster, if the founder signed it and it is news. Of two rivals, a member keeps the one
   * that it has, until the founder has seen both.
   */
  adopt(signed: Signed | undefined): void {
    const { stored, roster: held } = this;
    if (!signed || !isSignedBy(stored.founder, 'roster', signed)) return;
    const roster = readRoster(signed);
    if (roster.tag !== tagOf(stored)) return;
    if (held && areRivals(readRoster(held), roster)) {
      if (stored.founder === this.ownId) this.onRival?.(roster);
    } else if (roster.epoch > stored.epoch || (roster.epoch === stored.epoch && !held)) {
      this.follow(roster, signed);
    }
  }

  /** Takes from another invite to the same network where to dial, and what secret to show there. */
  renew({ epoch, secret, addresses, bootstrap, relays }: Invite): void {
    this.save({
      addresses,
      relays,
      // Other bootstrap nodes would cut this host off, so only a member may name them.
      ...(secret === this.stored.secret && { bootstrap }),
      ...(epoch > this.stored.epoch && { claimed: { epoch, secret } }),
    });
  }

  leave(): void {
    const { home, stored } = this;
    // Only a signed roster is remembered. What an invite alone has said is forgotten.
    if (stored.roster) {
      const others = formerNetworks(home).filter((network) => !isSameNetwork(network, stored));
      home.write(FORMER_FILE, [...others, { ...stored, claimed: undefined }]);
    }
    home.delete(FILE);
  }

  private beginEpoch(founder: KeyPair, stays: (id: string) => boolean, rival?: Roster): void {
    const { stored, roster: held } = this;
    const roster: Roster = {
      tag: tagOf(stored),
      epoch: Math.max(stored.epoch, rival?.epoch ?? 0) + 1,
      secret: newSecret(),
      members: [this.ownId, ...this.members.map(({ id }) => id).filter(stays)],
      earlier: historyOf([held && readRoster(held), rival].filter((one) => one !== undefined)),
    };
    this.adopt(signValue(founder, 'roster', roster));
  }

  private follow({ tag, epoch, secret, members: ids }: Roster, signed: Signed): void {
    const { claimed } = this.stored;
    // A roster with our own secret only confirms the invite with which this host joined.
    const isNew = secret !== this.stored.secret;
    const listed = ids
      .filter((id) => id !== this.ownId)
      .map((id) => this.member(id) ?? newMember(id));
    this.save({
      tag,
      epoch,
      secret,
      members: isNew ? listed : uniqueBy([...listed, ...this.members], ({ id }) => id),
      roster: {
        body: Buffer.from(signed.body).toString('base64'),
        signature: Buffer.from(signed.signature).toString('base64'),
      },
      claimed: claimed && claimed.epoch > epoch ? claimed : undefined,
    });
    if (isNew) this.onEpoch?.();
  }

  private save(change: Partial<Stored>): void {
    const stored = { ...this.stored, ...change };
    if (isDeepStrictEqual(stored, this.stored)) return;
    this.home.write(FILE, stored);
    this.stored = stored;
  }
}

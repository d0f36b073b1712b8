import { createHmac, randomBytes, timingSafeEqual } from 'node:crypto';
import { z } from 'zod';
import type { Home } from '../../home/home.ts';
import { inviteSchema, keySchema, type Invite } from './invite.ts';

const FILE = 'network.json';

const storedSchema = inviteSchema.extend({
  members: z.array(z.object({ id: keySchema, name: z.string() })),
});
type Stored = z.infer<typeof storedSchema>;

export type Role = 'dialler' | 'listener';

/** The network that this home belongs to, and the keys that have enrolled in it. */
export class Membership {
  private constructor(
    private readonly home: Home,
    private stored: Stored,
  ) {}

  static load(home: Home): Membership | undefined {
    const stored = home.read(FILE, storedSchema);
    return stored && new Membership(home, stored);
  }

  static found(home: Home, founder: string, discovery: Invite['discovery']): Membership {
    const secret = randomBytes(32).toString('hex');
    return Membership.join(home, { founder, epoch: 0, secret, discovery, addresses: [] });
  }

  static join(home: Home, invite: Invite): Membership {
    const membership = new Membership(home, { ...invite, members: [] });
    membership.save();
    return membership;
  }

  get invite(): Invite {
    return this.stored;
  }

  get members(): Stored['members'] {
    return this.stored.members;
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
    if (this.members.some((member) => member.id === id)) return true;
    const expected = this.proof(handshakeHash, role);
    if (proof.length !== expected.length || !timingSafeEqual(proof, expected)) return false;
    this.save({ members: [...this.members, { id, name: id.slice(0, 8) }] });
    return true;
  }

  rename(id: string, name: string): void {
    if (!this.members.some((member) => member.id === id && member.name !== name)) return;
    this.save({
      members: this.members.map((member) => (member.id === id ? { id, name } : member)),
    });
  }

  useAddresses(addresses: string[]): void {
    this.save({ addresses });
  }

  leave(): void {
    this.home.delete(FILE);
  }

  private save(change?: Partial<Stored>): void {
    this.stored = { ...this.stored, ...change };
    this.home.write(FILE, this.stored);
  }
}

import { randomBytes, randomUUID } from 'node:crypto';
import { isHelloOf, KEY_BYTES, ownerKeyOf, sealGreeting } from '../../shared/owner-channel.ts';
import { Recent } from '../../shared/recent.ts';

/** A ticket is used at once or never, so the oldest can be forgotten. */
const MOST_OPEN_TICKETS = 4096;

/** The host's side of the owner's channel: it answers hellos, and admits one call for each. */
export class Tickets {
  private readonly ownerKey: Uint8Array;
  private readonly runKey = randomBytes(KEY_BYTES);
  private readonly callKeys = new Recent<Uint8Array>(MOST_OPEN_TICKETS);

  constructor(ownerToken: string) {
    this.ownerKey = ownerKeyOf(ownerToken);
  }

  /** Undefined for a stranger, who gets nothing to guess the token from. */
  greet(hello: string, port: number): string | undefined {
    const { ownerKey, runKey } = this;
    const key = [ownerKey, runKey].find((candidate) => isHelloOf(candidate, hello));
    if (!key) return undefined;
    const ticket = randomUUID();
    const callKey = this.callKeys.set(ticket, randomBytes(KEY_BYTES));
    return sealGreeting(key, hello, { ticket, callKey, ownerKey, runKey, port });
  }

  /** The key of a ticket's call, the first time that it is asked for. */
  redeem(ticket: string): Uint8Array | undefined {
    const key = this.callKeys.peek(ticket);
    this.callKeys.delete(ticket);
    return key;
  }
}

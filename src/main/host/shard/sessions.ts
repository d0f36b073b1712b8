import { randomUUID } from 'node:crypto';
import { StagecoachError } from '../../../shared/errors.ts';
import type { SequenceCalls } from '../../../shared/protocol/stage-calls.ts';

/** Meshnet has no call that ends a session. */
export const SESSION_LIFETIME_MS = 10 * 60_000;

export interface Session {
  /** Its name in the workers, which is ours and not the client's. */
  readonly sequence: string;
  /** How many tokens have passed the layers. */
  length: number;
  usedAtMs: number;
}

/** A session's name counts only at the address that gave it. An address has no space. */
export function sessionAt(address: string, name: string): string {
  return `${address} ${name}`;
}

function addressOf(name: string | symbol): string {
  return String(name).replace(/ .*/s, '');
}

/** The sequences that clients have named, each with a slot in every stage. Calls must take turns. */
export class Sessions {
  /** In the order of their last use. */
  private readonly named = new Map<string | symbol, Session>();

  constructor(
    private readonly stages: readonly SequenceCalls[],
    private readonly slots: number,
  ) {}

  get count(): number {
    return this.named.size;
  }

  /** Starts a sequence anew. With no slot free, another makes way. */
  async start(name: string | symbol): Promise<Session> {
    await this.end(name);
    const oldest = this.oldestOfBusiest(name);
    if (oldest !== undefined && this.named.size >= this.slots) await this.end(oldest);
    const session = { sequence: randomUUID(), length: 0, usedAtMs: performance.now() };
    this.named.set(name, session);
    await Promise.all(this.stages.map((stage) => stage.claim(session.sequence)));
    return session;
  }

  resume(name: string): Session {
    const session = this.named.get(name);
    // One whose first chunk failed has nothing to go on from.
    if (!session?.length) {
      throw new StagecoachError(
        'unknown_sequence',
        `The session ${JSON.stringify(name.slice(addressOf(name).length + 1))} is not here: it never started, expired, or made way for a newer one.`,
        'Send all its tokens again, as a prefill from chunk 0.',
      );
    }
    this.named.delete(name);
    this.named.set(name, session);
    session.usedAtMs = performance.now();
    return session;
  }

  async end(name: string | symbol): Promise<void> {
    const session = this.named.get(name);
    this.named.delete(name);
    if (session) await Promise.all(this.stages.map((stage) => stage.release(session.sequence)));
  }

  async expire(): Promise<void> {
    for (const [name, { usedAtMs }] of this.named)
      if (performance.now() - usedAtMs > SESSION_LIFETIME_MS) await this.end(name);
  }

  /** Of the address with the most sessions, so that one client can't push out all of another's. */
  private oldestOfBusiest(newcomer: string | symbol): string | symbol | undefined {
    const names = [...this.named.keys()];
    const addresses = [...names, newcomer].map(addressOf);
    const countAt = (name: string | symbol): number =>
      addresses.filter((address) => address === addressOf(name)).length;
    return names.sort((a, b) => countAt(b) - countAt(a))[0];
  }
}

import { z } from 'zod';
import { messageOf } from '../../../shared/errors.ts';
import type { Balance, LendingStatus, Work } from '../../../shared/lending.ts';
import { sum } from '../../../shared/lists.ts';
import type { Request } from '../../../shared/protocol/caller.ts';
import { RateMeter } from '../../../shared/rate-meter.ts';
import type { Home } from '../../home/home.ts';
import { keySchema } from '../members/invite.ts';

const FILE = 'work.json';
/** What a crash can lose. */
const SAVE_DELAY_MS = 30_000;
const NO_WORK: Work = { tokens: 0, runs: 0, compute_s: 0 };

const amount = z.number().nonnegative();
const workSchema = z.object({ tokens: amount, runs: amount, compute_s: amount });
const storedSchema = z.object({
  peers: z.record(keySchema, z.object({ given: workSchema, used: workSchema })),
});

const stepsSchema = z.array(z.object({ length: amount })).catch([]);

/** The work of one `run`. */
export function workOf({ body }: Request, seconds: number): Work {
  const tokens = sum(stepsSchema.parse(body?.steps).map(({ length }) => length));
  return { tokens, runs: 1, compute_s: seconds };
}

function total(works: readonly Work[]): Work {
  return {
    tokens: sum(works.map(({ tokens }) => tokens)),
    runs: sum(works.map(({ runs }) => runs)),
    compute_s: sum(works.map((work) => work.compute_s)),
  };
}

/** The lasting count of the work that this host has given to each peer, and used of it. */
export class WorkBook {
  private readonly peers: Record<string, Balance>;
  private readonly givenTokens = new RateMeter();
  private saving: NodeJS.Timeout | undefined;

  constructor(
    private readonly home: Home,
    private readonly log: (line: string) => void,
  ) {
    this.peers = home.read(FILE, storedSchema)?.peers ?? {};
  }

  count(peerId: string, side: keyof Balance, work: Work): void {
    const balance = this.peers[peerId] ?? { given: NO_WORK, used: NO_WORK };
    this.peers[peerId] = { ...balance, [side]: total([balance[side], work]) };
    if (side === 'given') this.givenTokens.add(work.tokens);
    this.saving ??= setTimeout(() => this.save(), SAVE_DELAY_MS);
  }

  status(): Pick<LendingStatus, 'given' | 'used' | 'peers' | 'tokens_per_s'> {
    const balances = Object.values(this.peers);
    return {
      tokens_per_s: this.givenTokens.perSecond,
      given: total(balances.map(({ given }) => given)),
      used: total(balances.map(({ used }) => used)),
      peers: { ...this.peers },
    };
  }

  /** Writes what is not written yet. */
  save(): void {
    if (!this.saving) return;
    clearTimeout(this.saving);
    this.saving = undefined;
    try {
      this.home.write(FILE, { peers: this.peers });
    } catch (error) {
      this.log(`The count of work could not be saved: ${messageOf(error)}.`);
    }
  }
}

import fs from 'node:fs';
import { z } from 'zod';
import { codeOf, messageOf } from '../../../shared/errors.ts';
import type { Balance, LendingStatus, Work } from '../../../shared/lending.ts';
import { sum } from '../../../shared/lists.ts';
import type { Request } from '../../../shared/protocol/caller.ts';
import { RateMeter } from '../../../shared/rate-meter.ts';
import type { Home } from '../../home/home.ts';
import { keySchema } from '../members/invite.ts';

const FILE = 'work.json';
/** Saving the whole file for every token would be too slow, so each count in between appends a line here. */
const JOURNAL = 'work.journal';
const SAVE_DELAY_MS = 30_000;
const NO_WORK: Work = { tokens: 0, runs: 0, compute_s: 0 };

const amount = z.number().nonnegative();
const workSchema = z.object({ tokens: amount, runs: amount, compute_s: amount });
const storedSchema = z.object({
  peers: z.record(keySchema, z.object({ given: workSchema, used: workSchema })),
});

/** A line of the journal holds a new total rather than an addition, so reading it twice does no harm. */
const entrySchema = z.tuple([keySchema, z.enum(['given', 'used']), workSchema]);

const stepsSchema = z.compile(z.array(z.object({ length: amount })).catch([]));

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
  /** Open until the next save, since opening a file takes longer than writing one. */
  private journal: number | undefined;

  constructor(
    private readonly home: Home,
    private readonly log: (line: string) => void,
  ) {
    const consequence = 'The count of work given to peers and used of them starts again.';
    this.peers = home.readOrSetAside(FILE, storedSchema, consequence)?.peers ?? {};
    this.recover();
  }

  count(peerId: string, side: keyof Balance, work: Work): void {
    const balance = this.balanceWith(peerId);
    const entry = [peerId, side, total([balance[side], work])] as const;
    this.peers[peerId] = { ...balance, [side]: entry[2] };
    // The step's results leave first.
    setImmediate(() => this.append(entry));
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
    this.write();
  }

  private balanceWith(peerId: string): Balance {
    return this.peers[peerId] ?? { given: NO_WORK, used: NO_WORK };
  }

  private append(entry: Readonly<z.infer<typeof entrySchema>>): void {
    // A save has come in between, and holds this count.
    if (!this.saving) return;
    try {
      this.journal ??= fs.openSync(this.home.path(JOURNAL), 'a', 0o600);
      fs.writeSync(this.journal, `${JSON.stringify(entry)}\n`);
    } catch {
      // The next save includes this count, and logs it if the disk is at fault.
    }
  }

  /** Takes in what a host that was killed had not saved. */
  private recover(): void {
    try {
      for (const line of fs.readFileSync(this.home.path(JOURNAL), 'utf8').split('\n')) {
        const [peerId, side, work] = entrySchema.parse(JSON.parse(line));
        const balance = this.balanceWith(peerId);
        if (work.runs > balance[side].runs) this.peers[peerId] = { ...balance, [side]: work };
      }
    } catch (error) {
      // The journal's last line is empty, or was cut short.
      if (codeOf(error) === 'ENOENT') return;
    }
    this.write();
  }

  private write(): void {
    const { journal } = this;
    this.journal = undefined;
    try {
      if (journal !== undefined) fs.closeSync(journal);
      this.home.write(FILE, { peers: this.peers });
      this.home.delete(JOURNAL);
    } catch (error) {
      this.log(`The count of work could not be saved: ${messageOf(error)}.`);
    }
  }
}

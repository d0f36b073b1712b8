import { setMaxListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import { asStagecoachError, type StagecoachError } from '../../../shared/errors.ts';
import { ignore, onAbort } from '../../../shared/waiting.ts';
import { peerFailed } from '../peer-errors.ts';
import type { Link, Way } from './links.ts';

const FIRST_DELAY_MS = 500;
/** A host that has long been away is dialled seldom, since it dials us itself when it is back. */
const LONGEST_DELAY_MS = { atFirst: 4_000, later: 30_000 };
const FAILURES_AT_FIRST = 20;
/** A host's addresses are tried in parallel, each this much later than the one before. */
const STAGGER_MS = 250;
const MAX_REMEMBERED = 2048;

/** A host to dial, by one of several ways. */
export interface Target {
  /** The host's id if that is known, and else its address. */
  readonly key: string;
  readonly id?: string;
  readonly label: string;
  readonly ways: () => readonly Way[];
}

interface History {
  failures: number;
  dueAtMs: number;
  dialling?: Promise<Link>;
  problem?: StagecoachError;
  /** Who answered the last time. */
  peerId?: string;
}

/** Dials with back-off, and knows why a host has no link. */
export class Dialler {
  private readonly histories = new LRUCache<string, History>({ max: MAX_REMEMBERED });
  private readonly closing = new AbortController();

  constructor(private readonly connect: (way: Way, signal: AbortSignal) => Promise<Link>) {
    setMaxListeners(0, this.closing.signal);
  }

  get isBusy(): boolean {
    return [...this.histories.values()].some(({ dialling }) => dialling !== undefined);
  }

  historyOf(key: string): Readonly<History> | undefined {
    return this.histories.peek(key);
  }

  /** Starts on up to `most` of the targets whose turn it is. */
  dialDue(targets: readonly Target[], most = Infinity): void {
    const dueAtMs = ({ key }: Target): number => {
      const history = this.histories.peek(key);
      return history?.dialling ? Infinity : (history?.dueAtMs ?? 0);
    };
    const due = targets
      .filter((target) => dueAtMs(target) <= performance.now())
      .sort((a, b) => dueAtMs(a) - dueAtMs(b))
      .slice(0, most);
    for (const target of due) this.dial(target).catch(ignore);
  }

  /** Dials now, or joins the attempt that is under way. */
  dial(target: Target): Promise<Link> {
    const history = this.histories.get(target.key) ?? { failures: 0, dueAtMs: 0 };
    this.histories.set(target.key, history);
    return (history.dialling ??= this.attempt(target, history));
  }

  /** Forgets all failures. They mean nothing once the PC has slept or moved to another network. */
  reset(): void {
    for (const history of this.histories.values())
      Object.assign(history, { failures: 0, dueAtMs: 0, problem: undefined });
  }

  close(): void {
    this.closing.abort();
  }

  private async attempt(target: Target, history: History): Promise<Link> {
    try {
      const link = await this.race(target);
      Object.assign(history, { failures: 0, problem: undefined, peerId: link.peerId });
      return link;
    } catch (error) {
      history.failures += 1;
      history.problem = asStagecoachError(error);
      throw history.problem;
    } finally {
      const longestMs =
        LONGEST_DELAY_MS[history.failures < FAILURES_AT_FIRST ? 'atFirst' : 'later'];
      const delayMs = Math.min(FIRST_DELAY_MS * 1.5 ** history.failures, longestMs);
      history.dueAtMs = performance.now() + delayMs;
      history.dialling = undefined;
    }
  }

  private async race({ id, label, ways }: Target): Promise<Link> {
    const race = new AbortController();
    const { signal } = race;
    setMaxListeners(0, signal);
    const stopListening = onAbort(this.closing.signal, () => race.abort());
    try {
      return await Promise.any(
        ways().map(async (way, index) => {
          await sleep(index * STAGGER_MS, undefined, { signal });
          const link = await this.connect(way, signal);
          if ((id ?? link.peerId) === link.peerId) return link;
          throw peerFailed(`Another member now has the address ${way.where}.`);
        }),
      );
    } catch (failure) {
      const errors = (failure as AggregateError).errors.map(asStagecoachError);
      // An error from a host that answered is more useful than one from an address that didn't.
      const telling = errors.find(({ code }) => code !== 'peer_failed' && code !== 'own_address');
      throw telling ?? errors[0] ?? peerFailed(`${label} accepts no links.`);
    } finally {
      stopListening();
      race.abort();
    }
  }
}

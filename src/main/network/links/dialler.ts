import { setTimeout as sleep } from 'node:timers/promises';
import { asStagecoachError, type StagecoachError } from '../../../shared/errors.ts';
import { ignore } from '../../../shared/waiting.ts';

const FIRST_DELAY_MS = 500;
const LONGEST_DELAY_MS = 5_000;

interface Target {
  readonly stop: AbortController;
  readonly firstTry: Promise<void>;
  problem?: StagecoachError;
}

export interface DiallerParts {
  /** Resolves with the id of the host that answered. */
  readonly dial: (address: string, signal: AbortSignal) => Promise<string>;
  readonly isLinked: (peerId: string) => boolean;
  readonly log: (line: string) => void;
}

/** Keeps a link to each of a list of addresses, and knows why one has none. */
export class Dialler {
  private readonly targets = new Map<string, Target>();

  constructor(private readonly parts: DiallerParts) {}

  setAddresses(addresses: readonly string[]): void {
    for (const [address, { stop }] of this.targets) {
      if (addresses.includes(address)) continue;
      stop.abort();
      this.targets.delete(address);
    }
    for (const address of addresses) {
      if (this.targets.has(address)) continue;
      let tried: () => void = ignore;
      const target = {
        stop: new AbortController(),
        firstTry: new Promise<void>((resolve) => (tried = resolve)),
      };
      this.targets.set(address, target);
      void this.keepLinked(address, target, tried);
    }
  }

  /** Resolves when every address has been tried once. */
  async triedAll(): Promise<void> {
    await Promise.all([...this.targets.values()].map(({ firstTry }) => firstTry));
  }

  problems(): { address: string; problem: StagecoachError }[] {
    return [...this.targets].flatMap(([address, { problem }]) =>
      problem ? { address, problem } : [],
    );
  }

  private async keepLinked(address: string, target: Target, tried: () => void): Promise<void> {
    const { dial, isLinked, log } = this.parts;
    const { signal } = target.stop;
    let peerId: string | undefined;
    let delayMs = FIRST_DELAY_MS;
    while (!signal.aborted) {
      try {
        if (peerId === undefined || !isLinked(peerId)) peerId = await dial(address, signal);
        target.problem = undefined;
        delayMs = FIRST_DELAY_MS;
      } catch (error) {
        const problem = asStagecoachError(error);
        const isNew = problem.message !== target.problem?.message;
        if (isNew && !target.stop.signal.aborted)
          log(`No link to ${address}. ${problem.describe()}`);
        target.problem = problem;
        delayMs = Math.min(delayMs * 1.5, LONGEST_DELAY_MS);
      }
      tried();
      await sleep(delayMs, undefined, { signal }).catch(ignore);
    }
  }
}

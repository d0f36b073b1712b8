import type { Step } from '../../shared/decoder/step.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { Changes, SerialQueue } from '../../shared/waiting.ts';
import type { CacheGrowth } from './cache-growth.ts';

/** Well below the time for which a peer waits for a reply. The sequence keeps its place after it. */
const SLOT_WAIT_MS = 20_000;

/**
 * The sequences of a local stage, in the order of their claims. The first have a slot, and the rest wait.
 * Where a cache can't grow, the latest to get a slot loses it, and waits again.
 */
export class SlotQueue {
  private readonly sequences = new Set<string>();
  private readonly changes = new Changes();
  /** Growing may take a while, and the worker must still get its calls in order. */
  private readonly turns = new SerialQueue();
  /** How many slots there is memory for, as far as is known. */
  private usable: number;

  constructor(
    private readonly slots: number,
    private readonly calls: StageCalls,
    readonly growth: CacheGrowth | undefined,
  ) {
    this.usable = slots;
  }

  get active(): number {
    return Math.min(this.sequences.size, this.usable);
  }

  claim(sequence: string, position?: number): Promise<number> {
    return this.inTurn(async (growth) => {
      this.sequences.add(sequence);
      if (this.isWaiting(sequence)) throw this.noFreeSlot();
      if (growth) await growth.claim(sequence);
      return [this.calls.claim(sequence, position)];
    });
  }

  waitForSlot(sequence: string, signal: AbortSignal): Promise<boolean> {
    return this.changes.until(() => !this.isWaiting(sequence), SLOT_WAIT_MS, signal);
  }

  /** Makes a call that adds these tokens. Throws `no_free_slot` if one of their sequences has lost its slot. */
  withRoomFor<Result>(
    steps: readonly Pick<Step, 'sequence' | 'position' | 'length' | 'multiStep'>[],
    call: () => Promise<Result>,
  ): Promise<Result> {
    return this.inTurn(async (growth) => {
      while (growth) {
        if (steps.some(({ sequence }) => growth.hasLostSlot(sequence))) throw this.noFreeSlot();
        if (await growth.makeRoom(steps)) break;
        // One text alone always fits, so this ends.
        this.usable = this.active - 1;
        await growth.evict(at([...this.sequences], this.usable));
      }
      return [call()];
    });
  }

  /** Makes a call that only reads a sequence, after those before it. It too may throw `no_free_slot`. */
  inOrder<Result>(sequence: string, call: () => Promise<Result>): Promise<Result> {
    return this.inTurn((growth) =>
      growth?.hasLostSlot(sequence) ? Promise.reject(this.noFreeSlot()) : Promise.resolve([call()]),
    );
  }

  /** The worker takes its calls in order, so the next sequence may claim the slot at once. */
  release(sequence: string, keeps?: boolean): Promise<void> {
    return this.inTurn(async (growth) => {
      const hadSlot = !this.isWaiting(sequence);
      // Its memory may be enough for more than one other.
      if (this.sequences.delete(sequence) && hadSlot)
        this.usable =
          this.sequences.size === 0 ? this.slots : Math.min(this.usable + 1, this.slots);
      this.changes.notify();
      if (!growth) return [this.calls.release(sequence, keeps)];
      await growth.release(sequence, keeps);
      return [Promise.resolve()];
    });
  }

  /** A turn ends when its call has been sent. That is why `send` wraps the call's promise. */
  private async inTurn<Result>(
    send: (growth: CacheGrowth | undefined) => Promise<[Promise<Result>]>,
  ): Promise<Result> {
    const { growth } = this;
    const [reply] = await (growth ? this.turns.run(() => send(growth)) : send(undefined));
    return reply;
  }

  private isWaiting(sequence: string): boolean {
    return [...this.sequences].indexOf(sequence) >= this.usable;
  }

  private noFreeSlot(): StagecoachError {
    const message = `All ${this.usable} slots of the stage are taken.`;
    return new StagecoachError('no_free_slot', message, 'Wait for one.');
  }
}

import { StagecoachError } from '../shared/errors.ts';

export interface Sequence {
  readonly slot: number;
  length: number;
  epoch: number;
  /** The id of the adapter with which its state was computed. */
  adapter?: string;
}

/** Which sequence has which slot. Several hosts can share a stage, so the worker keeps this table. */
export class Slots {
  private readonly active = new Map<string, Sequence>();
  /** Finished sequences, which stay until their slots are needed. The longest unused come first. */
  private readonly kept = new Map<string, Sequence>();

  constructor(
    private readonly count: number,
    private readonly onFree: (slot: number) => void,
  ) {}

  claim(name: string): Sequence {
    const sequence = this.active.get(name) ??
      this.kept.get(name) ?? { slot: this.freeSlot(), length: 0, epoch: 0 };
    this.kept.delete(name);
    this.active.set(name, sequence);
    return sequence;
  }

  release(name: string, keeps: boolean): void {
    const sequence = this.active.get(name) ?? this.kept.get(name);
    this.active.delete(name);
    this.kept.delete(name);
    if (sequence && keeps && sequence.length > 0) this.kept.set(name, sequence);
    else if (sequence) this.onFree(sequence.slot);
  }

  activeOne(name: string): Sequence | undefined {
    return this.active.get(name);
  }

  holderOf(slot: number): Sequence | undefined {
    return [...this.active.values(), ...this.kept.values()].find((one) => one.slot === slot);
  }

  private freeSlot(): number {
    const [oldest] = this.kept.keys();
    if (oldest !== undefined && this.active.size + this.kept.size >= this.count)
      this.release(oldest, false);
    let slot = 0;
    while (this.holderOf(slot)) slot++;
    if (slot < this.count) return slot;
    const message = `All ${this.count} slots of the stage are taken.`;
    throw new StagecoachError('no_free_slot', message, 'Wait for one.');
  }
}

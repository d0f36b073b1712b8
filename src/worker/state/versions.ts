import { TURN_SNAPSHOTS } from '../../shared/decoder/state.ts';
import { invalidStep, type Snapshot } from '../../shared/decoder/step.ts';
import { at } from '../../shared/lists.ts';
import type { Tensor } from '../../shared/tensor.ts';
import type { Allocate, Binding, Row, State } from './state.ts';

/** A slot's state as it was after `position` tokens. Nothing writes to its copy for as long as it is kept. */
interface Version {
  readonly position: number;
  readonly copy: number;
}

/** Copy 0 holds zeros, and is never written. */
const EMPTY: Version = { position: 0, copy: 0 };

interface Slot {
  current: Version;
  /** From before the last step, so that a failed step or a rejected draft can be taken back. */
  readonly beforeStep: Version;
  readonly prompt: Version | undefined;
  /** The oldest first. */
  readonly turns: readonly Version[];
}

/**
 * State of a fixed size, such as a short convolution's or linear attention's. A run reads one copy and
 * writes the next version into another, so a snapshot costs no time: it only keeps a version. This class
 * says which copies those are, by their numbers, and a subclass holds them.
 */
export abstract class VersionedState implements State {
  readonly isRecurrent = true;
  private readonly slots = new Map<number, Slot>();

  abstract bind(rows: readonly Row[]): Binding;
  protected abstract readCopy(copy: number, allocate: Allocate): Tensor[];
  protected abstract writeCopy(copy: number, handed: readonly Tensor[]): void;

  read({ slot, position, length }: Row, allocate: Allocate): Tensor[] {
    const version = this.latest(slot, position + length);
    if (version.position < position + length)
      throw invalidStep(`No recurrent state is kept from after token ${position + length}.`);
    return this.readCopy(version.copy, allocate);
  }

  write(row: Row, handed: readonly Tensor[]): void {
    const copy = at(this.unused(1), 0);
    this.writeCopy(copy, handed);
    this.advance(row, copy);
  }

  reach(slot: number, position: number): number {
    return this.latest(slot, position).position;
  }

  beginStep(slot: number, position: number, snapshot: Snapshot | undefined): void {
    const current = this.latest(slot, position);
    const { prompt, turns: oldTurns = [] } = this.slots.get(slot) ?? {};
    // Those of later positions belong to the tokens that this step writes over.
    const holds = (version: Version | undefined): boolean =>
      version !== undefined && version.position <= position;
    const turns = oldTurns.filter(holds);
    if (snapshot === 'turn' && !turns.includes(current)) turns.push(current);
    if (turns.length > TURN_SNAPSHOTS) turns.splice(1, 1);
    this.slots.set(slot, {
      current,
      beforeStep: current,
      prompt: snapshot === 'prompt' ? current : holds(prompt) ? prompt : undefined,
      turns,
    });
  }

  forget(slot: number): void {
    this.slots.delete(slot);
  }

  /** The copy that a row starts from. */
  protected sourceOf({ slot, position }: Row): number {
    return this.latest(slot, position).copy;
  }

  /** The lowest copies that hold no version. */
  protected unused(count: number): number[] {
    const versions = [...this.slots.keys()].flatMap((slot) => this.versionsOf(slot));
    const kept = new Set(versions.map(({ copy }) => copy));
    const free: number[] = [];
    for (let copy = 1; free.length < count; copy++) if (!kept.has(copy)) free.push(copy);
    return free;
  }

  protected advance({ slot, position, length }: Row, copy: number): void {
    const state = this.slots.get(slot);
    if (state) state.current = { position: position + length, copy };
  }

  private versionsOf(slot: number): Version[] {
    const { current, beforeStep, prompt, turns = [] } = this.slots.get(slot) ?? {};
    return [current, beforeStep, prompt, ...turns].filter((version) => version !== undefined);
  }

  private latest(slot: number, position: number): Version {
    return this.versionsOf(slot).reduce(
      (best, next) => (next.position <= position && next.position > best.position ? next : best),
      EMPTY,
    );
  }
}

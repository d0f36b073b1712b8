import { TURN_SNAPSHOTS, type RecurrentTensor } from '../../shared/decoder/state.ts';
import type { Snapshot } from '../../shared/decoder/step.ts';
import { at } from '../../shared/lists.ts';
import { byteCount, type Tensor } from '../../shared/tensor.ts';
import type { Binding, Row, State } from './state.ts';

/** One buffer for each state tensor, under the name of the graph's input and under that of its output. */
interface Buffers {
  readonly past: readonly Tensor[];
  readonly present: readonly Tensor[];
}

/** A slot's state as it was after `position` tokens. Nothing writes to it for as long as it is kept. */
interface Version {
  readonly position: number;
  readonly buffers: Buffers;
}

interface Slot {
  current: Version;
  /** From before the last step, so that a failed step or a rejected draft can be taken back. */
  readonly beforeStep: Version;
  readonly prompt: Version | undefined;
  /** The oldest first. */
  readonly turns: readonly Version[];
}

/**
 * State of a fixed size, such as a short convolution's or linear attention's. A run reads one version
 * and writes the next into other buffers, so a snapshot copies nothing: it only keeps a version.
 */
export class RecurrentState implements State {
  private readonly slots = new Map<number, Slot>();
  private readonly pool: Buffers[] = [];
  private readonly empty: Version;
  /** What a batch reads and writes: by its number of rows, views of the same two buffers. */
  private readonly batches = new Map<number, Buffers>();
  private widestBatch: Buffers | undefined;

  constructor(
    private readonly tensors: readonly RecurrentTensor[],
    private readonly slotCount: number,
  ) {
    this.empty = { position: 0, buffers: this.allocate(1) };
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

  bind(rows: readonly Row[]): Binding {
    if (rows.length > 1) return this.bindBatch(rows);
    const row = at(rows, 0);
    const next = this.unused();
    return {
      reads: this.latest(row.slot, row.position).buffers.past,
      writes: next.present,
      keep: () => this.advance(row, next),
    };
  }

  forget(slot: number): void {
    this.slots.delete(slot);
  }

  /** A row that pads the batch computes on whatever lies in its place, and its slot is left alone. */
  private bindBatch(rows: readonly Row[]): Binding {
    const batch = this.batchOf(rows.length);
    const real = [...rows.entries()].filter(([, { isPadding }]) => !isPadding);
    for (const [index, { slot, position }] of real) {
      this.latest(slot, position).buffers.past.forEach(({ data }, tensor) => {
        at(batch.past, tensor).data.set(data, index * data.length);
      });
    }
    const keep = (): void => {
      for (const [index, row] of real) {
        const next = this.unused();
        next.present.forEach(({ data }, tensor) => {
          const start = index * data.length;
          data.set(at(batch.present, tensor).data.subarray(start, start + data.length));
        });
        this.advance(row, next);
      }
    };
    return { reads: batch.past, writes: batch.present, keep };
  }

  private advance({ slot, position, length }: Row, buffers: Buffers): void {
    const state = this.slots.get(slot);
    if (state) state.current = { position: position + length, buffers };
  }

  private versionsOf(slot: number): Version[] {
    const { current, beforeStep, prompt, turns = [] } = this.slots.get(slot) ?? {};
    return [current, beforeStep, prompt, ...turns].filter((version) => version !== undefined);
  }

  private latest(slot: number, position: number): Version {
    return this.versionsOf(slot).reduce(
      (best, next) => (next.position <= position && next.position > best.position ? next : best),
      this.empty,
    );
  }

  private unused(): Buffers {
    const kept = [...this.slots.keys()].flatMap((slot) => this.versionsOf(slot));
    const free = this.pool.find((buffers) => !kept.some((version) => version.buffers === buffers));
    return free ?? at(this.pool, this.pool.push(this.allocate(1)) - 1);
  }

  private batchOf(rows: number): Buffers {
    const { slotCount } = this;
    const { past, present } = (this.widestBatch ??= {
      past: this.allocate(slotCount).past,
      present: this.allocate(slotCount).present,
    });
    const narrowed = ({ shape, data, ...tensor }: Tensor): Tensor => ({
      ...tensor,
      shape: shape.with(0, rows),
      data: data.subarray(0, (rows * data.length) / slotCount),
    });
    const batch = this.batches.get(rows) ?? {
      past: past.map(narrowed),
      present: present.map(narrowed),
    };
    this.batches.set(rows, batch);
    return batch;
  }

  private allocate(rows: number): Buffers {
    const past = this.tensors.map(({ past: name, dtype, shape: ofRow }) => {
      const shape = [rows, ...ofRow];
      return { name, dtype, shape, data: new Uint8Array(byteCount(dtype, shape)) };
    });
    const present = this.tensors.map(({ present: name }, index) => ({ ...at(past, index), name }));
    return { past, present };
  }
}

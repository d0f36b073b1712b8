// Keys and values in buffers that an accelerator allocates. Such a buffer has no views, so each slot
// has its own and runs alone. A slot's buffers are as long as its text needs, in a few steps.
import { cacheLengthFor } from '../../shared/decoder/layout.ts';
import { PREFILL_CHUNK_TOKENS, type KvTensor } from '../../shared/decoder/state.ts';
import { at } from '../../shared/lists.ts';
import { byteCount, findTensor, type Tensor } from '../../shared/tensor.ts';
import type { Held } from '../runtime/session.ts';
import type { KvBuffer, KvMemory } from './kv-memory.ts';
import type { Binding, Row, State } from './state.ts';

/** For fused attention, which extends a slot's buffers in place. */
export class DeviceKv implements State {
  private readonly slots = new Map<number, KvBuffer[]>();
  /** The same buffers for a graph with fused attention, however the stage's other graphs write them. */
  readonly inPlace: State = {
    bind: (rows) => {
      const buffers = this.buffersOf(at(rows, 0).slot);
      return { reads: this.named(buffers, 'past'), writes: this.named(buffers, 'present') };
    },
  };

  constructor(
    protected readonly tensors: readonly KvTensor[],
    private readonly lengths: readonly number[],
    protected readonly memory: KvMemory,
  ) {}

  /**
   * Must come before `bind`. Gives a slot buffers that hold the row, and resolves with their length.
   * They are replaced one at a time, so that there is never a second copy of them all.
   */
  async makeRoom({ slot, position, length: tokens, room = 0 }: Row): Promise<number> {
    const { lengths, memory } = this;
    const buffers = this.buffersOf(slot);
    const [held, end] = [buffers[0]?.length ?? 0, Math.max(position + tokens, room)];
    // They shrink only well below a step, or each rejected draft near it would copy them twice.
    const shrunk = Math.min(held, cacheLengthFor(lengths, end + PREFILL_CHUNK_TOKENS));
    const length = Math.max(cacheLengthFor(lengths, end), shrunk);
    for (const [index, tensor] of this.tensors.entries()) {
      const old = buffers[index];
      // A new buffer may hold NaNs, and an earlier text's an infinity. No mask hides those.
      if (old?.length === length && position > 0) continue;
      const buffer = old?.length === length ? old : memory.allocate(tensor, length);
      await memory.fill(buffer, old, position).catch((error: unknown) => {
        if (buffer !== old) memory.free(buffer);
        throw error;
      });
      buffers[index] = buffer;
      if (old && old !== buffer) memory.free(old);
    }
    return length;
  }

  bind(rows: readonly Row[]): Binding {
    return this.inPlace.bind(rows);
  }

  async read({ slot, position, length }: Row): Promise<Tensor[]> {
    const tensors: Tensor[] = [];
    for (const [index, buffer] of this.buffersOf(slot).entries())
      tensors.push(await this.memory.read(at(this.tensors, index), buffer, position, length));
    return tensors;
  }

  async write(row: Row, handed: readonly Tensor[]): Promise<void> {
    await this.makeRoom(row);
    const buffers = this.buffersOf(row.slot);
    for (const [index, tensor] of this.tensors.entries())
      buffers[index] = await this.memory.write(tensor, at(buffers, index), row, handed);
  }

  forget(slot: number): void {
    for (const buffer of this.buffersOf(slot).splice(0)) this.memory.free(buffer);
  }

  protected buffersOf(slot: number): KvBuffer[] {
    const buffers = this.slots.get(slot) ?? [];
    this.slots.set(slot, buffers);
    return buffers;
  }

  protected named(buffers: readonly KvBuffer[], side: 'past' | 'present'): Held[] {
    return buffers.map(({ pointer }, index) => ({ pointer, name: at(this.tensors, index)[side] }));
  }
}

/** A graph of fixed shapes writes all positions anew into spare buffers, which then become the slot's. */
export class GraphWrittenKv extends DeviceKv {
  /** What the latest run was to write. They are left only if it failed. */
  private spares: KvBuffer[] = [];

  override bind(rows: readonly Row[]): Binding {
    const { memory } = this;
    const buffers = this.buffersOf(at(rows, 0).slot);
    for (const spare of this.spares.splice(0)) memory.keepSpare(spare);
    for (const buffer of buffers) this.spares.push(memory.takeSpare(buffer));
    return {
      reads: this.named(buffers, 'past'),
      writes: this.named(this.spares, 'present'),
      keep: () => {
        for (const old of buffers.splice(0, Infinity, ...this.spares)) memory.keepSpare(old);
        this.spares = [];
      },
    };
  }
}

/** A graph of fixed shapes returns only its chunk's keys and values, and the worker copies them in. */
export class WorkerWrittenKv extends DeviceKv {
  /** For each slot, the position from which it holds zeros. */
  private readonly ends = new Map<number, number>();

  /** The next run clears what this leaves after the row. */
  override write(row: Row, handed: readonly Tensor[]): Promise<void> {
    const { slot, position, length } = row;
    this.ends.set(slot, Math.max(this.ends.get(slot) ?? 0, position + length));
    return super.write(row, handed);
  }

  override bind(rows: readonly Row[]): Binding {
    const { slot, position, length } = at(rows, 0);
    const buffers = this.buffersOf(slot);
    const views = buffers.map((buffer, index) => {
      const { present, dtype, heads, size } = at(this.tensors, index);
      const data = this.memory.viewOf(buffer);
      return { present, heads, tokenBytes: byteCount(dtype, [size]), data };
    });
    const held = at(buffers, 0).length;
    // What is discarded may hold an infinity, which no mask hides.
    const end = Math.min(this.ends.get(slot) ?? 0, held);
    for (const { heads, tokenBytes, data } of end > position ? views : []) {
      for (let head = 0; head < heads; head++)
        data.fill(0, (head * held + position) * tokenBytes, (head * held + end) * tokenBytes);
    }
    this.ends.set(slot, position + length);
    const keep = (outputs: readonly Tensor[]): void => {
      for (const { present, heads, tokenBytes, data } of views) {
        // It also holds the tokens that pad the chunk.
        const fresh = findTensor(outputs, present).data;
        for (let head = 0; head < heads; head++) {
          const start = (head * fresh.length) / heads;
          const real = fresh.subarray(start, start + length * tokenBytes);
          data.set(real, (head * held + position) * tokenBytes);
        }
      }
    };
    return { reads: this.named(buffers, 'past'), keep };
  }
}

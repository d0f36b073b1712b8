// Keys and values in buffers that an accelerator allocates. Such a buffer has no views, so each slot
// has its own and runs alone.
import type { KvTensor } from '../../shared/decoder/state.ts';
import { at } from '../../shared/lists.ts';
import { byteCount, findTensor, type Tensor } from '../../shared/tensor.ts';
import { Allocator } from '../runtime/allocator.ts';
import type { Pointer } from '../runtime/library.ts';
import type { Held, Session } from '../runtime/session.ts';
import { viewOf } from '../runtime/values.ts';
import type { Binding, Row, State } from './state.ts';

type Buffers = readonly { readonly pointer: Pointer }[];

/** For fused attention, which extends a slot's buffers in place. */
export class DeviceKv implements State {
  protected readonly place: 'device' | 'shared' = 'device';
  protected readonly slots = new Map<number, Buffers>();
  private allocator: Allocator | undefined;

  constructor(
    protected readonly tensors: readonly KvTensor[],
    protected readonly context: number,
    protected readonly session: Session,
  ) {}

  bind(rows: readonly Row[]): Binding {
    const { slot } = at(rows, 0);
    return { reads: this.named(slot, 'past'), writes: this.named(slot, 'present') };
  }

  dispose(): void {
    this.allocator?.release();
  }

  /** They are allocated when the slot first runs. */
  protected buffersOf(slot: number): Buffers {
    const buffers =
      this.slots.get(slot) ??
      this.tensors.map(({ past, dtype, heads, size }) => {
        this.allocator ??= new Allocator(this.session, past, this.place);
        return this.allocator.allocate(dtype, [1, heads, this.context, size]);
      });
    this.slots.set(slot, buffers);
    return buffers;
  }

  protected named(slot: number, side: 'past' | 'present'): Held[] {
    return this.buffersOf(slot).map((buffer, index) => ({
      ...buffer,
      name: at(this.tensors, index)[side],
    }));
  }
}

const SPARE_SLOT = -1;

/** A graph of fixed shapes writes all positions anew into spare buffers, which then become the slot's. */
export class GraphWrittenKv extends DeviceKv {
  override bind(rows: readonly Row[]): Binding {
    const { slot, position } = at(rows, 0);
    return {
      ...(position === 0 ? { feeds: this.zeros() } : { reads: this.named(slot, 'past') }),
      writes: this.named(SPARE_SLOT, 'present'),
      keep: () => {
        const [old, written] = [this.buffersOf(slot), this.buffersOf(SPARE_SLOT)];
        this.slots.set(slot, written).set(SPARE_SLOT, old);
      },
    };
  }

  /** A device's new buffer may hold NaNs, which no mask hides, so a sequence starts from these. */
  private zeros(): Tensor[] {
    const pasts = this.tensors.map(({ past: name, dtype, heads, size }) => {
      const shape = [1, heads, this.context, size];
      return { name, dtype, shape, bytes: byteCount(dtype, shape) };
    });
    const zeros = new Uint8Array(Math.max(0, ...pasts.map(({ bytes }) => bytes)));
    return pasts.map(({ bytes, ...past }) => ({ ...past, data: zeros.subarray(0, bytes) }));
  }
}

/** A graph of fixed shapes returns only its chunk's keys and values, and the worker copies them in. */
export class WorkerWrittenKv extends DeviceKv {
  protected override readonly place = 'shared';
  /** For each slot, the position from which it holds zeros. */
  private readonly ends = new Map<number, number>();

  override bind(rows: readonly Row[]): Binding {
    const { slot, position, length } = at(rows, 0);
    const { context, session } = this;
    const views = this.buffersOf(slot).map(({ pointer }, index) => {
      const { present, dtype, heads, size } = at(this.tensors, index);
      const tokenBytes = byteCount(dtype, [size]);
      const data = viewOf(session.runtime, pointer, heads * context * tokenBytes);
      return { present, heads, tokenBytes, data };
    });
    // What is discarded may hold an infinity, which no mask hides.
    const end = this.ends.get(slot) ?? context;
    for (const { heads, tokenBytes, data } of end > position ? views : []) {
      for (let head = 0; head < heads; head++)
        data.fill(0, (head * context + position) * tokenBytes, (head * context + end) * tokenBytes);
    }
    this.ends.set(slot, position + length);
    const keep = (outputs: readonly Tensor[]): void => {
      for (const { present, heads, tokenBytes, data } of views) {
        // It also holds the tokens that pad the chunk.
        const fresh = findTensor(outputs, present).data;
        for (let head = 0; head < heads; head++) {
          const start = (head * fresh.length) / heads;
          const real = fresh.subarray(start, start + length * tokenBytes);
          data.set(real, (head * context + position) * tokenBytes);
        }
      }
    };
    return { reads: this.named(slot, 'past'), keep };
  }
}

import type { Chunk } from '../shared/decoder/fixed-feeds.ts';
import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { at } from '../shared/lists.ts';
import { byteCount, findTensor, type Tensor } from '../shared/tensor.ts';
import { bindCaches, SlotValues } from './cache-values.ts';
import type { Session } from './runtime/session.ts';
import { viewOf } from './runtime/values.ts';

/** Runs one chunk over a slot's fixed cache, and leaves the chunk's keys and values in it. */
export interface CacheWriter {
  run(
    session: Session,
    slot: number,
    chunk: Chunk,
    inputs: readonly Tensor[],
    signal?: AbortSignal,
  ): Promise<Tensor[]>;
  release(): void;
}

const SPARE = -1;

/** The graph writes the whole new cache into spare buffers, which then change places with the slot's. */
export class GraphWrites implements CacheWriter {
  private readonly slots: SlotValues;

  constructor(
    private readonly layout: DecoderLayout,
    session: Session,
  ) {
    this.slots = new SlotValues(layout, session, 'device');
  }

  async run(
    session: Session,
    slot: number,
    chunk: Chunk,
    inputs: readonly Tensor[],
    signal?: AbortSignal,
  ): Promise<Tensor[]> {
    const bound = bindCaches(this.layout, this.slots.of(slot), this.slots.of(SPARE));
    const outputs = await (chunk.position === 0
      ? session.run([...inputs, ...this.zeros()], signal, { ...bound, inputs: new Map() })
      : session.run(inputs, signal, bound));
    this.slots.swap(slot, SPARE);
    return outputs;
  }

  release(): void {
    this.slots.release();
  }

  /** A device's new buffer may hold NaNs, which no mask hides, so a sequence starts from these. */
  private zeros(): Tensor[] {
    const { caches, context } = this.layout;
    const pasts = caches.map(({ past: name, dtype, heads, size }) => {
      const shape = [1, heads, context, size];
      return { name, dtype, shape, bytes: byteCount(dtype, shape) };
    });
    const zeros = new Uint8Array(Math.max(0, ...pasts.map(({ bytes }) => bytes)));
    return pasts.map(({ bytes, ...past }) => ({ ...past, data: zeros.subarray(0, bytes) }));
  }
}

/** The graph returns the chunk's keys and values alone, and the worker copies the real ones in. */
export class WorkerWrites implements CacheWriter {
  private readonly slots: SlotValues;
  /** For each slot, the position from which it holds zeros. */
  private readonly ends = new Map<number, number>();

  constructor(
    private readonly layout: DecoderLayout,
    session: Session,
  ) {
    this.slots = new SlotValues(layout, session, 'shared');
  }

  async run(
    session: Session,
    slot: number,
    { position, length, tokens, context }: Chunk,
    inputs: readonly Tensor[],
    signal?: AbortSignal,
  ): Promise<Tensor[]> {
    const values = this.slots.of(slot);
    const caches = this.layout.caches.map(({ present, dtype, heads, size }, index) => {
      const rowBytes = byteCount(dtype, [size]);
      const data = viewOf(session.runtime, at(values, index).pointer, heads * context * rowBytes);
      return { present, heads, rowBytes, data };
    });
    // What is discarded may hold an infinity, which no mask hides.
    const end = this.ends.get(slot) ?? context;
    for (const { heads, rowBytes, data } of end > position ? caches : []) {
      for (let head = 0; head < heads; head++) {
        data.fill(0, (head * context + position) * rowBytes, (head * context + end) * rowBytes);
      }
    }
    this.ends.set(slot, position + length);
    const outputs = await session.run(inputs, signal, bindCaches(this.layout, values));
    for (const { present, heads, rowBytes, data } of caches) {
      const fresh = findTensor(outputs, present).data;
      for (let head = 0; head < heads; head++) {
        const rows = fresh.subarray(head * tokens * rowBytes, (head * tokens + length) * rowBytes);
        data.set(rows, (head * context + position) * rowBytes);
      }
    }
    return outputs;
  }

  release(): void {
    this.slots.release();
  }
}

import type { Cache, Row } from '../shared/decoder/cache.ts';
import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { at } from '../shared/lists.ts';
import { byteCount, type Tensor } from '../shared/tensor.ts';
import { bindCaches } from './cache-values.ts';
import type { Session } from './runtime/session.ts';
import { Value } from './runtime/values.ts';

/**
 * One `[slots, heads, context, size]` buffer for each cache tensor, which fused attention reads as
 * the past and extends as the present. Pages that no token has reached stay out of memory.
 */
export class InPlaceCache implements Cache {
  private readonly buffers: readonly Uint8Array[];
  /** The runtime's views of each range of slots that has run, made once. */
  private readonly views = new Map<string, Value[]>();

  constructor(
    private readonly layout: DecoderLayout,
    private readonly session: Session,
  ) {
    const { caches, slots, context } = layout;
    this.buffers = caches.map(
      ({ dtype, heads, size }) => new Uint8Array(byteCount(dtype, [slots, heads, context, size])),
    );
  }

  run(rows: readonly Row[], inputs: readonly Tensor[], signal?: AbortSignal): Promise<Tensor[]> {
    const view = this.view(at(rows, 0).slot, rows.length);
    return this.session.run(inputs, signal, bindCaches(this.layout, view, view));
  }

  forget(): void {
    // The slot's next sequence overwrites it, and attention reads only what that one wrote.
  }

  release(): void {
    for (const value of [...this.views.values()].flat()) value.release();
  }

  private view(firstSlot: number, slots: number): Value[] {
    const key = `${firstSlot}+${slots}`;
    const view =
      this.views.get(key) ??
      this.layout.caches.map(({ past, dtype, heads, size }, index) => {
        const shape = [slots, heads, this.layout.context, size];
        const slotBytes = byteCount(dtype, shape.slice(1));
        const start = firstSlot * slotBytes;
        const data = at(this.buffers, index).subarray(start, start + slots * slotBytes);
        return new Value(this.session.runtime, { name: past, dtype, shape, data });
      });
    this.views.set(key, view);
    return view;
  }
}

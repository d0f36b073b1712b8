import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { MOST_GUESSES } from '../shared/decoder/step.ts';
import { at } from '../shared/lists.ts';
import { byteCount, type Tensor } from '../shared/tensor.ts';
import { bindCaches } from './cache-values.ts';
import type { Bound, Session } from './runtime/session.ts';
import { Value } from './runtime/values.ts';
import type { Cache, Row } from './state/state.ts';

/**
 * A step as short and quick as this runs on the worker's own thread, which then hears nothing until it
 * ends. Waking another thread, and being woken by it, took a twentieth of a small model's token.
 */
const BRIEF = { tokens: MOST_GUESSES + 1, ms: 100 };
/** After a pause, the weights may have to be paged in again. */
const STAYS_QUICK_MS = 1_000;

/**
 * One `[slots, heads, context, size]` buffer for each cache tensor, which fused attention reads as
 * the past and extends as the present. Pages that no token has reached stay out of memory.
 */
export class InPlaceCache implements Cache {
  private readonly buffers: readonly Uint8Array[];
  /** The runtime's views of each range of slots that has run, made once. */
  private readonly views = new Map<string, { values: Value[]; bound: Bound }>();
  private quickUntilMs = 0;

  constructor(
    private readonly layout: DecoderLayout,
    private readonly session: Session,
  ) {
    const { caches, slots, context } = layout;
    this.buffers = caches.map(
      ({ dtype, heads, size }) => new Uint8Array(byteCount(dtype, [slots, heads, context, size])),
    );
  }

  async run(
    rows: readonly Row[],
    inputs: readonly Tensor[],
    signal?: AbortSignal,
  ): Promise<Tensor[]> {
    const { slot, length } = at(rows, 0);
    const isShort = length <= BRIEF.tokens;
    const startMs = performance.now();
    const view = this.view(slot, rows.length);
    const outputs = await this.session.run(
      inputs,
      signal,
      view,
      isShort && startMs < this.quickUntilMs,
    );
    if (isShort)
      this.quickUntilMs = performance.now() - startMs < BRIEF.ms ? startMs + STAYS_QUICK_MS : 0;
    return outputs;
  }

  forget(): void {
    // The slot's next sequence overwrites it, and attention reads only what that one wrote.
  }

  release(): void {
    for (const value of [...this.views.values()].flatMap(({ values }) => values)) value.release();
  }

  private view(firstSlot: number, slots: number): Bound {
    const key = `${firstSlot}+${slots}`;
    const known = this.views.get(key);
    if (known) return known.bound;
    const values = this.layout.caches.map(({ past, dtype, heads, size }, index) => {
      const shape = [slots, heads, this.layout.context, size];
      const slotBytes = byteCount(dtype, shape.slice(1));
      const start = firstSlot * slotBytes;
      const data = at(this.buffers, index).subarray(start, start + slots * slotBytes);
      return new Value(this.session.runtime, { name: past, dtype, shape, data });
    });
    // The head has read the logits before anything else runs.
    const bound = { ...bindCaches(this.layout, values, values), borrowed: this.layout.logits };
    this.views.set(key, { values, bound });
    return bound;
  }
}

import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { at } from '../shared/lists.ts';
import type { Tensor } from '../shared/tensor.ts';
import { bindCaches, SlotValues } from './cache-values.ts';
import type { Session } from './runtime/session.ts';
import type { Cache, Row } from './state/state.ts';

/**
 * A cache that fused attention extends in place, in a GPU's memory. Such a buffer has no views, so
 * each slot has its own and runs alone.
 */
export class DeviceCache implements Cache {
  private readonly slots: SlotValues;

  constructor(
    private readonly layout: DecoderLayout,
    private readonly session: Session,
  ) {
    this.slots = new SlotValues(layout, session, 'device');
  }

  run(rows: readonly Row[], inputs: readonly Tensor[], signal?: AbortSignal): Promise<Tensor[]> {
    const values = this.slots.of(at(rows, 0).slot);
    return this.session.run(inputs, signal, bindCaches(this.layout, values, values));
  }

  forget(): void {
    // The slot's next sequence overwrites it, and attention reads only what that one wrote.
  }

  release(): void {
    this.slots.release();
  }
}

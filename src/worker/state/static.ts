import { ENCODED, type StaticTensor } from '../../shared/decoder/state.ts';
import { at } from '../../shared/lists.ts';
import { byteCount, type Tensor } from '../../shared/tensor.ts';
import type { Binding, Row, State } from './state.ts';

/**
 * Cross-attention's keys and values: one `[slots, ...shape]` buffer for each tensor. A slot is written
 * once for each recording, and then only read. Slots that were never used stay out of memory.
 */
export class StaticState implements State {
  private readonly buffers: readonly Uint8Array[];
  /** One for each range of slots that has run, so that the runtime's views are made once. */
  private readonly views = new Map<string, readonly Tensor[]>();
  /** What a run gets and gives when it has no recording to compute state from. */
  private readonly withoutRows: Pick<Binding, 'feeds' | 'writes'>;

  constructor(
    private readonly tensors: readonly StaticTensor[],
    slots: number,
  ) {
    this.buffers = tensors.map(
      ({ dtype, shape }) => new Uint8Array(byteCount(dtype, [slots, ...shape])),
    );
    const { dtype, source } = at(tensors, 0);
    const empty = (name: string, shape: readonly number[]): Tensor => ({
      ...{ name, dtype, shape: [0, ...shape] },
      data: new Uint8Array(),
    });
    this.withoutRows = {
      feeds: [empty(ENCODED, source)],
      writes: tensors.map(({ present, shape }) => empty(present, shape)),
    };
  }

  bind(rows: readonly Row[]): Binding {
    const { slot, encoded } = at(rows, 0);
    const key = `${slot}+${rows.length}`;
    const reads = this.views.get(key) ?? this.viewOf(slot, rows.length);
    this.views.set(key, reads);
    if (!encoded) return { ...this.withoutRows, reads };
    const writes = this.tensors.map(({ present: name }, index) => ({ ...at(reads, index), name }));
    return { feeds: [encoded], reads, writes };
  }

  private viewOf(firstSlot: number, count: number): Tensor[] {
    return this.tensors.map(({ past: name, dtype, shape }, index) => {
      const [start, end] = [firstSlot, firstSlot + count].map((n) => n * byteCount(dtype, shape));
      const data = at(this.buffers, index).subarray(start, end);
      return { name, dtype, shape: [count, ...shape], data };
    });
  }
}

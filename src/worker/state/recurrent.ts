import { findHanded, handedName } from '../../shared/decoder/hand-over.ts';
import type { RecurrentTensor } from '../../shared/decoder/state.ts';
import { at } from '../../shared/lists.ts';
import { asFloats } from '../../shared/tensor-values.ts';
import { byteCount, type Tensor } from '../../shared/tensor.ts';
import type { Binding, Row } from './state.ts';
import { VersionedState } from './versions.ts';

/** One buffer for each state tensor, under the name of the graph's input and under that of its output. */
interface Buffers {
  readonly past: readonly Tensor[];
  readonly present: readonly Tensor[];
}

/** Recurrent state for the runtime's operators. They want a batch's states side by side, so those are copied in and out. */
export class RecurrentState extends VersionedState {
  private readonly copies: Buffers[] = [];
  /** What a batch reads and writes: by its number of rows, views of the same two buffers. */
  private readonly batches = new Map<number, Buffers>();
  private widestBatch: Buffers | undefined;

  constructor(
    private readonly tensors: readonly RecurrentTensor[],
    private readonly slotCount: number,
  ) {
    super();
  }

  bind(rows: readonly Row[]): Binding {
    if (rows.length > 1) return this.bindBatch(rows);
    const row = at(rows, 0);
    const next = at(this.unused(1), 0);
    return {
      reads: this.copy(this.sourceOf(row)).past,
      writes: this.copy(next).present,
      keep: () => this.advance(row, next),
    };
  }

  /** The tensors are copied, since a later run may write over them while they are being sent. */
  protected readCopy(copy: number): Tensor[] {
    return this.copy(copy).past.map(({ name, data, ...tensor }) => ({
      ...tensor,
      name: handedName({ past: name }),
      data: data.slice(),
    }));
  }

  protected writeCopy(copy: number, handed: readonly Tensor[]): void {
    this.copy(copy).past.forEach(({ dtype, data }, index) => {
      data.set(asFloats(findHanded(handed, at(this.tensors, index), 1), dtype).data);
    });
  }

  /** A row that pads the batch computes on whatever lies in its place, and its slot is left alone. */
  private bindBatch(rows: readonly Row[]): Binding {
    const batch = this.batchOf(rows.length);
    const real = [...rows.entries()].filter(([, { isPadding }]) => !isPadding);
    for (const [index, row] of real) {
      this.copy(this.sourceOf(row)).past.forEach(({ data }, tensor) => {
        at(batch.past, tensor).data.set(data, index * data.length);
      });
    }
    const keep = (): void => {
      for (const [index, row] of real) {
        const next = at(this.unused(1), 0);
        this.copy(next).present.forEach(({ data }, tensor) => {
          const start = index * data.length;
          data.set(at(batch.present, tensor).data.subarray(start, start + data.length));
        });
        this.advance(row, next);
      }
    };
    return { reads: batch.past, writes: batch.present, keep };
  }

  private copy(number: number): Buffers {
    return (this.copies[number] ??= this.allocate(1));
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

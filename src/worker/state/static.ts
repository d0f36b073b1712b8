// Cross-attention's keys and values. A slot is written once for each recording, and then only read.
// Slots that were never used stay out of memory.
import {
  ENCODED,
  mostPagesOf,
  pageBytesOf,
  type PagedStatic,
  type StaticTensor,
} from '../../shared/decoder/state.ts';
import { STATIC_TABLE } from '../../shared/kernels.ts';
import { at } from '../../shared/lists.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { byteCount, type Dtype, type Tensor } from '../../shared/tensor.ts';
import type { Binding, Row, State } from './state.ts';

function withoutRows(name: string, dtype: Dtype, shape: readonly number[]): Tensor {
  return { name, dtype, shape: [0, ...shape], data: new Uint8Array() };
}

/** For the runtime's operators: one `[slots, ...shape]` buffer for each tensor. */
export class StaticState implements State {
  private readonly buffers: readonly Uint8Array[];
  /** One for each range of slots that has run, so that the runtime's views are made once. */
  private readonly views = new Map<string, readonly Tensor[]>();
  /** What a run gets and gives when it has no recording to compute state from. */
  private readonly withoutSource: Pick<Binding, 'feeds' | 'writes'>;

  constructor(
    private readonly tensors: readonly StaticTensor[],
    slots: number,
  ) {
    this.buffers = tensors.map(
      ({ dtype, shape }) => new Uint8Array(byteCount(dtype, [slots, ...shape])),
    );
    const { dtype, source } = at(tensors, 0);
    this.withoutSource = {
      feeds: [withoutRows(ENCODED, dtype, source)],
      writes: tensors.map(({ present, shape }) => withoutRows(present, dtype, shape)),
    };
  }

  bind(rows: readonly Row[]): Binding {
    const { slot, encoded } = at(rows, 0);
    const key = `${slot}+${rows.length}`;
    const reads = this.views.get(key) ?? this.viewOf(slot, rows.length);
    this.views.set(key, reads);
    if (!encoded) return { ...this.withoutSource, reads };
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

/** For our own operator: float16, in pages. Each slot has its own, one after another. */
export class PagedStaticState implements State {
  private readonly pages: number;
  private readonly caches: readonly Tensor[];
  private readonly noSource: Tensor;

  constructor({ caches, positions, source }: PagedStatic, slots: number) {
    this.pages = mostPagesOf(positions);
    this.caches = caches.map((cache) => {
      const data = new Uint8Array(slots * this.pages * pageBytesOf(cache));
      return { name: cache.name, dtype: 'float16', shape: [data.length / 2], data };
    });
    this.noSource = withoutRows(ENCODED, 'float32', source);
  }

  bind(rows: readonly Row[]): Binding {
    const { pages } = this;
    const entries = rows.flatMap(({ slot, length }) => [
      ...[0, length],
      ...Array.from({ length: pages }, (_, page) => slot * pages + page),
    ]);
    const table = tensorOf(STATIC_TABLE, 'int32', [rows.length, 2 + pages], entries);
    return { feeds: [at(rows, 0).encoded ?? this.noSource, table], reads: this.caches };
  }
}

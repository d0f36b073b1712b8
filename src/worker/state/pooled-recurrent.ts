import { findHanded, handedShape } from '../../shared/decoder/hand-over.ts';
import { mostPooledCopiesOf, type PooledTensor } from '../../shared/decoder/state.ts';
import { TRANSITIONS } from '../../shared/kernels.ts';
import { at, greatest } from '../../shared/lists.ts';
import { asFloats, tensorOf } from '../../shared/tensor-values.ts';
import { byteCount, type Tensor } from '../../shared/tensor.ts';
import type { Runtime } from '../runtime/library.ts';
import { copyRecurrent } from './kernel-order.ts';
import { Pools } from './pools.ts';
import type { Allocate, Binding, Row } from './state.ts';
import { VersionedState } from './versions.ts';

/** Recurrent state for our own operators, which find each sequence's copies in a table. */
export class PooledRecurrentState extends VersionedState {
  private readonly pools: Pools;

  constructor(
    runtime: Runtime,
    private readonly tensors: readonly PooledTensor[],
    slots: number,
  ) {
    super();
    const pools = tensors.map(({ name, shape }) => ({
      name,
      dtype: 'float32' as const,
      entryBytes: byteCount('float32', shape),
    }));
    this.pools = new Pools(runtime, pools, mostPooledCopiesOf(slots));
  }

  bind(rows: readonly Row[]): Binding {
    const next = this.unused(rows.length);
    while (this.pools.entries <= greatest(next)) this.pools.grow();
    const table = rows.flatMap((row, index) => [row.length, this.sourceOf(row), at(next, index)]);
    return {
      feeds: [tensorOf(TRANSITIONS, 'int32', [rows.length, 3], table)],
      reads: this.pools.inputs(),
      keep: () => {
        for (const [index, row] of rows.entries())
          if (!row.isPadding) this.advance(row, at(next, index));
      },
    };
  }

  dispose(): void {
    this.pools.dispose();
  }

  protected readCopy(copy: number, allocate: Allocate): Tensor[] {
    return this.tensors.map((tensor, pool) => {
      const pooled = this.pools.entry(pool, copy);
      const data = allocate(pooled.length);
      copyRecurrent('out', tensor.shape, pooled, data);
      return { name: tensor.past, dtype: 'float32', shape: handedShape(tensor, 1), data };
    });
  }

  protected writeCopy(copy: number, handed: readonly Tensor[]): void {
    while (this.pools.entries <= copy) this.pools.grow();
    this.tensors.forEach((tensor, pool) => {
      const { data } = asFloats(findHanded(handed, tensor, 1), 'float32');
      copyRecurrent('in', tensor.shape, this.pools.entry(pool, copy), data);
    });
  }
}

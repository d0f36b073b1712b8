import { mostPooledCopiesOf } from '../../shared/decoder/state.ts';
import { TRANSITIONS } from '../../shared/kernels.ts';
import { at, greatest } from '../../shared/lists.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { byteCount } from '../../shared/tensor.ts';
import type { Runtime } from '../runtime/library.ts';
import { Pools } from './pools.ts';
import type { Binding, Row } from './state.ts';
import { VersionedState } from './versions.ts';

/** Recurrent state for our own operators, which find each sequence's copies in a table. */
export class PooledRecurrentState extends VersionedState {
  private readonly pools: Pools;

  constructor(
    runtime: Runtime,
    tensors: readonly { name: string; floats: number }[],
    slots: number,
  ) {
    super();
    const pools = tensors.map(({ name, floats }) => ({
      name,
      dtype: 'float32' as const,
      entryBytes: byteCount('float32', [floats]),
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
}

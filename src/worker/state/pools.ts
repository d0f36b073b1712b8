import { at } from '../../shared/lists.ts';
import { DTYPES, type Dtype } from '../../shared/tensor.ts';
import type { Runtime } from '../runtime/library.ts';
import type { Held } from '../runtime/session.ts';
import { Value } from '../runtime/values.ts';

/** One of a graph's inputs that holds entries of one size, such as the pages of a layer's cache. */
export interface Pool {
  readonly name: string;
  readonly dtype: Dtype;
  readonly entryBytes: number;
}

/**
 * The memory in which our own kernels keep state. An entry has the same number in every pool. At first the
 * pools take only addresses; the system gives them memory as they grow, and they never move.
 */
export class Pools {
  private readonly buffers: readonly (readonly [Pool, ArrayBuffer])[];
  /** The runtime's views of the buffers at their present size. */
  private views: Value[] | undefined;
  private count = 0;

  constructor(
    private readonly runtime: Runtime,
    pools: readonly Pool[],
    mostEntries: number,
  ) {
    const reserve = ({ entryBytes }: Pool): ArrayBuffer =>
      new ArrayBuffer(0, { maxByteLength: mostEntries * entryBytes });
    this.buffers = pools.map((pool) => [pool, reserve(pool)]);
  }

  get entries(): number {
    return this.count;
  }

  /** Adds an entry of zeros, and returns its number. */
  grow(): number {
    for (const [{ entryBytes }, buffer] of this.buffers)
      buffer.resize((this.count + 1) * entryBytes);
    this.dispose();
    return this.count++;
  }

  /** The bytes of an entry in the pool with this index. */
  entry(pool: number, entry: number): Uint8Array {
    const [{ entryBytes }, buffer] = at(this.buffers, pool);
    return new Uint8Array(buffer, entry * entryBytes, entryBytes);
  }

  inputs(): Held[] {
    this.views ??= this.buffers.map(([{ name, dtype }, buffer]) => {
      const data = new Uint8Array(buffer, 0, buffer.byteLength);
      const shape = [data.length / DTYPES[dtype].bytes];
      return new Value(this.runtime, { name, dtype, shape, data });
    });
    return this.views.map(({ tensor: { name }, pointer }) => ({ name, pointer }));
  }

  dispose(): void {
    for (const view of this.views ?? []) view.release();
    this.views = undefined;
  }
}

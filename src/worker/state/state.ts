import type { CacheInfo, DecoderLayout } from '../../shared/decoder/layout.ts';
import { byteCount, findTensor, type Tensor } from '../../shared/tensor.ts';

/** A sequence's place in one run. */
export interface Row {
  readonly slot: number;
  readonly position: number;
  readonly length: number;
}

/** Runs a stage's graph with the KV cache of some slots, and keeps what the run adds to it. */
export interface Cache {
  /** The rows have adjacent slots in rising order, if there is a cache. Resolves with the outputs other than the cache. */
  run(
    rows: readonly Row[],
    inputs: readonly Tensor[],
    signal?: AbortSignal,
  ): Promise<readonly Tensor[]>;
  forget(slot: number): void;
  /** Frees what the garbage collector can't. */
  release?(): void;
}

type RunGraph = (inputs: readonly Tensor[], signal?: AbortSignal) => Promise<readonly Tensor[]>;

/** For graphs that return a new, longer cache from every run. It takes one row at a time. */
export class CopiedCache implements Cache {
  private readonly slots = new Map<number, readonly Tensor[]>();

  constructor(
    private readonly layout: DecoderLayout,
    private readonly runGraph: RunGraph,
  ) {}

  async run(
    [row]: readonly Row[],
    inputs: readonly Tensor[],
    signal?: AbortSignal,
  ): Promise<readonly Tensor[]> {
    if (!row) return [];
    const { caches } = this.layout;
    const held = this.slots.get(row.slot);
    const past = caches.map((cache, index) => trim(cache, held?.[index], row.position));
    const outputs = await this.runGraph([...inputs, ...past], signal);
    const present = caches.map((cache) => findTensor(outputs, cache.present));
    this.slots.set(row.slot, present);
    return outputs.filter((output) => !present.includes(output));
  }

  forget(slot: number): void {
    this.slots.delete(slot);
  }
}

/** The first `positions` positions of `held`, as the graph's input. */
function trim(cache: CacheInfo, held: Tensor | undefined, positions: number): Tensor {
  const { past: name, dtype, heads, size } = cache;
  if (held?.shape[2] === positions) return { ...held, name };
  const headBytes = byteCount(dtype, [positions, size]);
  const data = new Uint8Array(heads * headBytes);
  for (let head = 0; held && head < heads; head++) {
    const start = (head * held.data.length) / heads;
    data.set(held.data.subarray(start, start + headBytes), head * headBytes);
  }
  return { name, dtype, shape: [1, heads, positions, size], data };
}

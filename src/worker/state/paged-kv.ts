import {
  mostPagesOf,
  pageBytesOf,
  PAGE_TOKENS,
  PREFILL_CHUNK_TOKENS,
  REWIND_TOKENS,
  type PagedCache,
} from '../../shared/decoder/state.ts';
import { invalidStep } from '../../shared/decoder/step.ts';
import { pageTableName } from '../../shared/kernels.ts';
import { at, greatest } from '../../shared/lists.ts';
import { bytesOf } from '../../shared/tensor.ts';
import type { Runtime } from '../runtime/library.ts';
import { Pools } from './pools.ts';
import type { Binding, Row, State } from './state.ts';

/** In a slot's list, the place of a page that its window has left behind. */
const DROPPED = -1;

/**
 * Float16 keys and values for our own attention, of the layers that have one window, or none. Each layer
 * has a pool of pages. The pools grow only when no page is free, so they are as large as the texts that
 * they have held at one time.
 */
export class PagedKv implements State {
  private readonly pools: Pools;
  private readonly slots = new Map<number, number[]>();
  private readonly free: number[] = [];

  constructor(
    runtime: Runtime,
    caches: readonly PagedCache[],
    private readonly window: number | undefined,
    { slots, context }: { slots: number; context: number },
  ) {
    const pools = caches.map((cache) => ({
      name: cache.name,
      dtype: 'float16' as const,
      entryBytes: pageBytesOf(cache),
    }));
    this.pools = new Pools(runtime, pools, slots * mostPagesOf(context, window));
  }

  reach(slot: number, position: number): number {
    return this.slots.get(slot)?.[this.firstPage(position)] === DROPPED ? 0 : position;
  }

  bind(rows: readonly Row[]): Binding {
    const lists = rows.map((row) => this.pagesFor(row));
    const width = 2 + greatest(lists.map(({ length }) => length));
    const table = new Int32Array(rows.length * width);
    rows.forEach(({ position, length }, index) => {
      table.set([position, length], index * width);
      table.set(at(lists, index), index * width + 2);
    });
    const [name, shape] = [pageTableName(this.window), [rows.length, width]];
    return {
      feeds: [{ name, dtype: 'int32', shape, data: bytesOf(table) }],
      reads: this.pools.inputs(),
    };
  }

  forget(slot: number): void {
    this.giveBack(this.slots.get(slot) ?? []);
    this.slots.delete(slot);
  }

  dispose(): void {
    this.pools.dispose();
  }

  /** The first page that a token at this position reads. */
  private firstPage(position: number): number {
    return Math.floor(Math.max(position + 1 - (this.window ?? Infinity), 0) / PAGE_TOKENS);
  }

  private pagesFor({ slot, position, length }: Row): number[] {
    if (this.window && length > PREFILL_CHUNK_TOKENS)
      throw invalidStep(`A windowed stage takes steps of up to ${PREFILL_CHUNK_TOKENS} tokens.`);
    const pages = this.slots.get(slot) ?? [];
    this.slots.set(slot, pages);
    this.giveBack(pages.splice(Math.ceil(position / PAGE_TOKENS)));
    const kept = this.firstPage(position - REWIND_TOKENS);
    this.giveBack(pages.slice(0, kept));
    pages.fill(DROPPED, 0, kept);
    while (pages.length * PAGE_TOKENS < position + length)
      pages.push(this.free.pop() ?? this.pools.grow());
    return pages;
  }

  private giveBack(pages: readonly number[]): void {
    for (const page of pages.toReversed()) if (page !== DROPPED) this.free.push(page);
  }
}

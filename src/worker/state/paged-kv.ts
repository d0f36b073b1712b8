import { findHanded, handedShape } from '../../shared/decoder/hand-over.ts';
import {
  longestStepOf,
  mostPagesOf,
  pageBytesOf,
  PAGE_TOKENS,
  REWIND_TOKENS,
  type PagedCache,
} from '../../shared/decoder/state.ts';
import { invalidStep, type Snapshot } from '../../shared/decoder/step.ts';
import { pageTableName } from '../../shared/kernels.ts';
import { at, greatest } from '../../shared/lists.ts';
import { asFloats } from '../../shared/tensor-values.ts';
import { bytesOf, type Tensor } from '../../shared/tensor.ts';
import type { Runtime } from '../runtime/library.ts';
import { copyPage } from './kernel-order.ts';
import { Pools } from './pools.ts';
import type { Allocate, Binding, Row, State } from './state.ts';

/** In a slot's list, the place of a page that its window has left behind. */
const DROPPED = -1;
/** A template may end a prompt with a few tokens that the next prompt doesn't have. */
const PROMPT_TAIL_TOKENS = 16;

interface Slot {
  /** One for every PAGE_TOKENS positions from 0 on. */
  readonly pages: number[];
  /** The pages before this one are behind the window, and are held only while no other text needs them. */
  firstNeeded: number;
  /** Where its latest prompt ends, or 0. */
  promptEnd: number;
}

/**
 * Float16 keys and values for our own attention, of the layers that have one window, or none. Each layer
 * has a pool of pages. The pools grow only when no page is free, so they are as large as the texts that
 * they have held at one time.
 *
 * Templates drop an answer's thoughts from the next prompt, which so goes on from the end of the last one.
 * A window therefore keeps its pages from there too, for as long as the pools have room.
 */
export class PagedKv implements State {
  private readonly pools: Pools;
  private readonly mostPages: number;
  private readonly longestStep: number;
  private readonly slots = new Map<number, Slot>();
  private readonly free: number[] = [];

  constructor(
    runtime: Runtime,
    private readonly caches: readonly PagedCache[],
    private readonly window: number | undefined,
    { slots, context }: { slots: number; context: number },
  ) {
    const pools = caches.map((cache) => ({
      name: cache.name,
      dtype: 'float16' as const,
      entryBytes: pageBytesOf(cache),
    }));
    this.longestStep = longestStepOf(caches);
    this.mostPages = slots * mostPagesOf(context, window, this.longestStep);
    this.pools = new Pools(runtime, pools, this.mostPages);
  }

  reach(slot: number, position: number): number {
    const { pages = [], promptEnd = 0 } = this.slots.get(slot) ?? {};
    const isHeld = (start: number): boolean =>
      !pages.slice(this.firstPage(start), Math.ceil(start / PAGE_TOKENS)).includes(DROPPED);
    return [position, Math.min(position, promptEnd)].find(isHeld) ?? 0;
  }

  rewind(slot: number, position: number): void {
    const held = this.slotOf(slot);
    this.giveBack(held.pages.splice(Math.ceil(position / PAGE_TOKENS)));
    held.firstNeeded = Math.min(held.firstNeeded, this.firstPage(position - REWIND_TOKENS));
    if (position < held.promptEnd) held.promptEnd = 0;
  }

  beginStep(slot: number, position: number, snapshot: Snapshot | undefined, length: number): void {
    this.rewind(slot, position);
    if (snapshot === 'prompt') this.slotOf(slot).promptEnd = position + length;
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

  read(row: Row, allocate: Allocate): Tensor[] {
    const { pages } = this.slotOf(row.slot);
    return this.caches.flatMap(({ heads, size, holds = [] }, pool) => {
      const shape = handedShape({ past: '', heads, size }, row.length);
      const sides = [0, 1].map(() => allocate(2 * heads * row.length * size));
      this.copy('out', pool, pages, row, sides);
      return holds.flatMap((names) =>
        names.map((name, side): Tensor => ({
          name,
          dtype: 'float16',
          shape,
          data: at(sides, side),
        })),
      );
    });
  }

  write(row: Row, handed: readonly Tensor[]): void {
    const pages = this.pagesFor(row);
    this.caches.forEach(({ heads, size, holds = [] }, pool) => {
      const sides = at(holds, 0).map(
        (past) => asFloats(findHanded(handed, { past, heads, size }, row.length), 'float16').data,
      );
      this.copy('in', pool, pages, row, sides);
    });
  }

  forget(slot: number): void {
    this.giveBack(this.slots.get(slot)?.pages ?? []);
    this.slots.delete(slot);
  }

  dispose(): void {
    this.pools.dispose();
  }

  /** Copies a row's keys and values into its pages, or out of them. */
  private copy(
    way: 'in' | 'out',
    pool: number,
    pages: readonly number[],
    { position, length }: Row,
    sides: readonly Uint8Array[],
  ): void {
    for (let done = 0, count; done < length; done += count) {
      const page = at(pages, Math.floor((position + done) / PAGE_TOKENS));
      const inPage = (position + done) % PAGE_TOKENS;
      count = Math.min(length - done, PAGE_TOKENS - inPage);
      if (page === DROPPED) continue;
      const tokens = { inPage, inSides: done, count };
      copyPage(way, at(this.caches, pool), this.pools.entry(pool, page), sides, tokens);
    }
  }

  /** The first page that a token at this position reads. */
  private firstPage(position: number): number {
    return Math.floor(Math.max(position + 1 - (this.window ?? Infinity), 0) / PAGE_TOKENS);
  }

  private pagesFor({ slot, position, length }: Row): number[] {
    if (this.window && length > this.longestStep)
      throw invalidStep(`A windowed stage takes steps of up to ${this.longestStep} tokens.`);
    const held = this.slotOf(slot);
    const { pages, promptEnd } = held;
    this.giveBack(pages.splice(Math.ceil(position / PAGE_TOKENS)));
    held.firstNeeded = this.firstPage(position - REWIND_TOKENS);
    this.drop(pages, 0, Math.min(this.firstPage(promptEnd - PROMPT_TAIL_TOKENS), held.firstNeeded));
    this.drop(pages, Math.ceil(promptEnd / PAGE_TOKENS), held.firstNeeded);
    while (pages.length * PAGE_TOKENS < position + length) pages.push(this.takePage());
    return pages;
  }

  private slotOf(slot: number): Slot {
    const held = this.slots.get(slot) ?? { pages: [], firstNeeded: 0, promptEnd: 0 };
    this.slots.set(slot, held);
    return held;
  }

  private takePage(): number {
    for (const { pages, firstNeeded } of this.slots.values())
      if (this.free.length === 0 && this.pools.entries === this.mostPages)
        this.drop(pages, 0, firstNeeded);
    return this.free.pop() ?? this.pools.grow();
  }

  private drop(pages: number[], start: number, end: number): void {
    this.giveBack(pages.slice(start, end));
    pages.fill(DROPPED, start, end);
  }

  private giveBack(pages: readonly number[]): void {
    for (const page of pages.toReversed()) if (page !== DROPPED) this.free.push(page);
  }
}

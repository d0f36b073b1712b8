import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { at } from '../shared/lists.ts';
import { Allocator } from './runtime/allocator.ts';
import type { Pointer } from './runtime/library.ts';
import type { Bound, Session } from './runtime/session.ts';

/** One value for each of a stage's cache tensors. */
export type CacheValues = readonly { readonly pointer: Pointer }[];

export function bindCaches(
  { caches }: DecoderLayout,
  past: CacheValues,
  present?: CacheValues,
): Bound {
  return {
    inputs: new Map(caches.map((cache, index) => [cache.past, at(past, index)])),
    outputs: new Map(present?.map((value, index) => [at(caches, index).present, value])),
  };
}

/** Each slot's cache, allocated by the runtime when the slot first runs. */
export class SlotValues {
  private readonly slots = new Map<number, CacheValues>();
  private allocator: Allocator | undefined;

  constructor(
    private readonly layout: DecoderLayout,
    private readonly session: Session,
    private readonly place: 'device' | 'shared',
  ) {}

  of(slot: number): CacheValues {
    const { caches, context } = this.layout;
    const values =
      this.slots.get(slot) ??
      caches.map(({ past, dtype, heads, size }) => {
        this.allocator ??= new Allocator(this.session, past, this.place);
        return this.allocator.allocate(dtype, [1, heads, context, size]);
      });
    this.slots.set(slot, values);
    return values;
  }

  swap(first: number, second: number): void {
    const [ofFirst, ofSecond] = [this.of(first), this.of(second)];
    this.slots.set(first, ofSecond).set(second, ofFirst);
  }

  release(): void {
    this.allocator?.release();
  }
}

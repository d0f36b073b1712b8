import { at, sum } from '../../../shared/lists.ts';
import type { MemoryItems } from '../../../shared/memory.ts';
import { estimateItems } from '../../machine/estimate.ts';
import { totalBytes, type Manifest } from '../../models/manifest.ts';
import { MOST_SLOTS, type Part } from '../../models/part.ts';

/** A model's sizes, worked out once: a plan asks for them thousands of times. */
export class Sizes {
  private static readonly known = new WeakMap<Manifest, Sizes>();
  /** For each block, and for the end: the bytes of the files before it. */
  private readonly before = [0];
  /** By context and slots, and then by blocks. Making keys of text took a tenth of a plan's time. */
  private readonly items = new Map<number, Map<number, MemoryItems>>();

  private constructor(private readonly manifest: Manifest) {
    const uses = new Map<string, number>();
    const files = manifest.blocks.flatMap(({ weights }) => weights);
    for (const { hash } of files) uses.set(hash, (uses.get(hash) ?? 0) + 1);
    for (const { graph, weights } of manifest.blocks) {
      // What blocks share, such as rotary tables, is spread over them.
      const bytes = sum(weights.map(({ hash, bytes: whole }) => whole / (uses.get(hash) ?? 1)));
      this.before.push(at(this.before, this.before.length - 1) + totalBytes([graph]) + bytes);
    }
  }

  static of(manifest: Manifest): Sizes {
    let sizes = Sizes.known.get(manifest);
    if (!sizes) Sizes.known.set(manifest, (sizes = new Sizes(manifest)));
    return sizes;
  }

  bytes(start: number, end: number): number {
    return at(this.before, end) - at(this.before, start);
  }

  /** The CPU's estimate. For layers it is that of the heaviest so many, wherever they start. */
  memory({ start, end, context, slots }: Part): MemoryItems {
    const { manifest } = this;
    const isLayers = manifest.kind === 'language' && start > 0 && end < manifest.blocks.length;
    const sizing = context * (MOST_SLOTS + 1) + slots;
    const key = (isLayers ? 0 : (start + 1) * (manifest.blocks.length + 1)) + end - start;
    let known = this.items.get(sizing);
    if (!known) this.items.set(sizing, (known = new Map<number, MemoryItems>()));
    let items = known.get(key);
    if (!items) {
      const first = isLayers ? this.heaviestStart(end - start) : start;
      items = estimateItems(manifest, { start: first, end: first + end - start, context, slots });
      known.set(key, items);
    }
    return items;
  }

  private heaviestStart(count: number): number {
    let best = 1;
    for (let start = 2; start + count < this.manifest.blocks.length; start++)
      if (this.bytes(start, start + count) > this.bytes(best, best + count)) best = start;
    return best;
  }
}

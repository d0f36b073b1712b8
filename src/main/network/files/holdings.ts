import { isKv } from '../../../shared/decoder/state.ts';
import { ignore } from '../../../shared/waiting.ts';
import { baseIdOf } from '../../models/adapter.ts';
import { quantizationOf } from '../../models/inspect-block.ts';
import { totalBytes, type Block, type Manifest } from '../../models/manifest.ts';
import { blocksOf } from '../../models/part.ts';
import type { Store } from '../../models/store.ts';
import { ADVERT_LIMITS, type Holding } from '../adverts/advert.ts';

/** The half-open ranges of the blocks that this host stores and may give to peers. */
export function storedRanges(store: Store, manifest: Manifest): [number, number][] {
  const isStored = ({ graph, weights }: Block): boolean =>
    [graph, ...weights].every(({ hash }) => store.isShareable(hash));
  // A graph's uncut copy stands for all of its blocks.
  const end = manifest.blocks.length;
  if (blocksOf(manifest, { start: 0, end }).every(isStored)) return [[0, end]];
  const ranges: [number, number][] = [];
  manifest.blocks.forEach((block, index) => {
    const last = ranges.at(-1);
    if (!isStored(block)) return;
    if (last?.[1] === index) last[1] += 1;
    else ranges.push([index, index + 1]);
  });
  return ranges;
}

/** What this host stores of shared models, for its advert. */
export class Holdings {
  private known: { revision: number; list: Holding[] } | undefined;
  private readonly quantizations = new Map<string, string | null>();

  constructor(
    private readonly store: Store,
    private readonly tasksOf: (manifest: Manifest) => string[],
  ) {}

  list(): Holding[] {
    const { store } = this;
    if (this.known?.revision === store.revision) return this.known.list;
    const added = store.sharedEntries();
    const others = [
      ...store.entries().flatMap(({ id }) => store.withEncoder(id)),
      ...store.lentIds(),
    ].filter((id) => !store.isPrivate(id) && !added.some((entry) => entry.id === id));
    const list = [
      ...added.flatMap(({ id, name }) => this.holdingOf(id, name)),
      ...[...new Set(others)].flatMap((id) => this.holdingOf(id, undefined)),
    ].slice(0, ADVERT_LIMITS.list);
    this.known = { revision: store.revision, list };
    return list;
  }

  /** Only a model that was added here has a name to offer. */
  private holdingOf(id: string, name: string | undefined): Holding[] {
    const { store } = this;
    const manifest = store.knownManifest(id);
    if (!manifest) {
      store.manifest(id).catch(ignore);
      return [];
    }
    const layers = name === undefined ? [] : manifest.blocks.filter((block) => block.layers > 0);
    const [layer] = layers;
    // Keys have the type that a model computes in. Recurrent state may be kept in a wider one.
    const state = layers.flatMap((block) => block.state);
    if (layer && !this.quantizations.has(id)) this.findQuantization(id, layer).catch(ignore);
    return [
      {
        id,
        name: name ?? '',
        kind: manifest.kind,
        tasks: this.tasksOf(manifest),
        bytes: totalBytes(store.filesOf(id).slice(1)),
        is_added: name !== undefined,
        dtype: (state.find(isKv) ?? state[0])?.dtype ?? null,
        quantization: this.quantizations.get(id) ?? null,
        base: baseIdOf(manifest),
        blocks: storedRanges(store, manifest).slice(0, ADVERT_LIMITS.list),
      },
    ];
  }

  private async findQuantization(id: string, layer: Block): Promise<void> {
    this.quantizations.set(id, null);
    this.quantizations.set(id, await quantizationOf(this.store.blobs, layer));
    this.known = undefined;
  }
}

import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import type { Settings, ShardName } from '../../../shared/settings.ts';
import { ignore, onAbort } from '../../../shared/waiting.ts';
import type { Reservation } from '../../machine/ledger.ts';
import type { Model } from '../../models/manifest.ts';
import { activationsAt, layoutOf, type BlockRange, type Part } from '../../models/part.ts';
import { ShardArchive } from '../../models/shard-archive.ts';
import { blocksOfShard, filesOfShard, type ShardBlocks } from '../../models/shard-files.ts';
import type { Supply } from '../../network/files/supply.ts';
import type { Library } from '../../network/library.ts';
import { reservationsOf, type Holder } from '../../placement/builder.ts';
import { contextOf, slotChoicesOf } from '../../placement/demand.ts';
import type { Placer } from '../../placement/placer.ts';
import { Route } from '../../placement/route.ts';
import type { LocalStages } from '../../stages/local-stages.ts';
import { Shard } from './shard.ts';

export interface ShardParts {
  readonly library: Library;
  readonly stages: LocalStages;
  readonly supply: Supply;
  readonly placer: Placer;
  readonly settings: () => Settings;
  readonly loans: () => Holder[];
}

/** One load of a shard: its memory, its workers and its files, until any of them ends. */
export class ShardLoad {
  readonly loaded: Promise<{ shard: Shard; archive: ShardArchive }>;
  /** Both are set as soon as they are known. */
  modelId: string | undefined;
  shard: Shard | undefined;
  private readonly ending = new AbortController();
  private route: Route | undefined;
  private closed: Promise<void> | undefined;

  constructor(
    private readonly parts: ShardParts,
    readonly name: ShardName,
    /** Resolves when the memory of the load before this one is back. */
    cleared: Promise<void> | undefined,
  ) {
    this.loaded = this.load(cleared);
    this.loaded.catch(() => this.close()).catch(ignore);
  }

  get hasEnded(): boolean {
    return this.ending.signal.aborted;
  }

  get reservations(): Reservation[] {
    return this.route?.reservations ?? [];
  }

  close(): Promise<void> {
    this.ending.abort(new StagecoachError('stage_closed', 'The shard was unloaded.', 'Try again.'));
    // Closing the route breaks it at once, and that calls this again.
    return (this.closed ??= Promise.resolve().then(async () => {
      await this.route?.close();
      await this.loaded.catch(ignore);
      this.route = undefined;
    }));
  }

  private async load(cleared: Promise<void> | undefined): ShardLoad['loaded'] {
    const { library, stages, supply, placer, settings } = this.parts;
    const { signal } = this.ending;
    await cleared;
    const { store } = library;
    const wanted = this.name.model;
    // The library would swap what the owner added from a tar for a peer's model of the same name.
    const isFromTar = store.has(wanted) && store.entry(wanted).from_shard;
    const model = await (isFromTar ? store.model(wanted) : library.model(wanted, signal));
    this.modelId = model.id;
    const blocks = blocksOfShard(model.manifest, this.name);
    if (!model.isBorrowed) await supply.mend(model, filesOfShard(blocks), { signal });
    await stages.prepareFor(model);
    const { manifest, embedding, layers, head } = blocks;
    const [input] = activationsAt(manifest, layers.start);
    if (!input || layoutOf(manifest, { ...layers, context: 0, slots: 0 })?.inputs.length !== 1) {
      const message = `The layers of "${model.name}" need more than one hidden state, which is all that a shard is sent.`;
      throw new StagecoachError('wrong_model_kind', message, 'Name another model.');
    }
    // Each gets a worker of its own, because /forward runs the layers without the other two.
    const ranges = [embedding, layers, head].filter((range) => range !== undefined);
    const placements = (await this.plan(model, ranges)).map((part) => ({ part, peer: null }));
    signal.throwIfAborted();
    const requester = { report: ignore, isKept: () => true };
    const route = new Route(model, placer.legsFor({ model, peers: [] }, placements, requester), 0);
    this.route = route;
    await route.load(true);
    onAbort(route.broken, () => void this.close().catch(ignore));
    this.shard = new Shard(
      { ...model, manifest },
      this.name,
      route,
      input,
      () => settings().max_queue,
    );
    return { shard: this.shard, archive: this.archiveOf(model, blocks) };
  }

  /** With as many slots as fit. What is lent makes way, if nothing fits and that is enough. */
  private async plan(model: Model, ranges: readonly BlockRange[]): Promise<Part[]> {
    const { stages, settings, loans } = this.parts;
    const context = contextOf(model, settings());
    const options = slotChoicesOf(settings()).map((slots) =>
      ranges.map((range) => ({ ...range, context, slots })),
    );
    const fitting = (gone: readonly Holder[]): Part[] | undefined =>
      options.find((option) => !stages.shortfall(model, option, reservationsOf(gone)));
    while (!fitting([]) && fitting(loans())) await at(loans(), 0).unload();
    // If none fits, the ledger's refusal of the smallest has the numbers.
    return fitting([]) ?? at(options, options.length - 1);
  }

  private archiveOf({ id, name }: Model, blocks: ShardBlocks): ShardArchive {
    const { store } = this.parts.library;
    const { first, last } = this.name;
    return new ShardArchive(
      { version: 1, model: name, id, shard_start: first, shard_end: last },
      store.blobs,
      [at(store.filesOf(id), 0), ...filesOfShard(blocks)],
    );
  }
}

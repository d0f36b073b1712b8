import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { parseShard, type Settings, type ShardName } from '../../../shared/settings.ts';
import { ignore, onAbort } from '../../../shared/waiting.ts';
import { activationsAt, layoutOf } from '../../models/part.ts';
import { ShardArchive } from '../../models/shard-archive.ts';
import { blocksOfShard, filesOfShard } from '../../models/shard-files.ts';
import type { Supply } from '../../network/files/supply.ts';
import type { Library } from '../../network/library.ts';
import type { Holder, Placer } from '../../placement/placer.ts';
import type { Route } from '../../placement/route.ts';
import { LocalStage } from '../../stages/local-stage.ts';
import { Shard } from './shard.ts';

export interface ShardParts {
  readonly library: Library;
  readonly supply: Supply;
  readonly placer: Placer;
  readonly settings: () => Settings;
  readonly loans: () => Holder[];
}

type Loaded = Promise<{ shard: Shard; archive: ShardArchive }>;

/** One load of a shard. Its optional fields are set as soon as they are known. */
interface Load {
  readonly name: ShardName;
  readonly ending: AbortController;
  loaded?: Loaded;
  modelId?: string;
  route?: Route;
  shard?: Shard;
}

/** Keeps loaded the shard that the setting names, through crashes and changes. */
export class ShardKeeper {
  private latest: Load | undefined;
  private isClosed = false;

  constructor(private readonly parts: ShardParts) {}

  get wanted(): ShardName | undefined {
    return parseShard(this.parts.settings().shard ?? '');
  }

  /** Undefined unless the shard is ready now. */
  get loaded(): Shard | undefined {
    return this.current?.shard;
  }

  private get current(): Load | undefined {
    return this.latest?.ending.signal.aborted ? undefined : this.latest;
  }

  async load(): Loaded {
    const { wanted, current } = this;
    if (!wanted || this.isClosed) {
      const message = 'This host serves no shard, so the Meshnet routes are closed.';
      throw new StagecoachError('not_found', message, 'Start it with --shard MODEL:START-END.');
    }
    if (current?.loaded && !this.isOutdated(current)) return current.loaded;
    const load: Load = { name: wanted, ending: new AbortController() };
    load.loaded = this.unload()
      .catch(ignore)
      .then(() => this.build(load));
    load.loaded.catch(() => end(load)).catch(ignore);
    this.latest = load;
    return load.loaded;
  }

  /** Loads or unloads as the setting says, moves to a device that has become ready, and ends expired sessions. */
  async tend(): Promise<void> {
    await this.dropIfOutdated();
    const { route, shard } = this.current ?? {};
    const canMove = route?.stages.some((stage) => stage instanceof LocalStage && stage.isOutdated);
    if (canMove && shard?.isIdle) await this.unload();
    if (this.wanted) await (await this.load()).shard.expireSessions();
  }

  /** Unloads the shard if the setting has changed, or if its model has been removed or replaced. */
  async dropIfOutdated(): Promise<void> {
    if (this.latest && this.isOutdated(this.latest)) await this.unload();
  }

  /** The next use loads the shard again. */
  async unload(): Promise<void> {
    if (this.latest) await end(this.latest);
  }

  holders(): Holder[] {
    const { current } = this;
    if (!current) return [];
    return [{ reservations: current.route?.reservations ?? [], unload: () => end(current) }];
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await this.unload();
  }

  private async build(load: Load): Loaded {
    const { library, supply, placer, settings, loans } = this.parts;
    const { name } = load;
    const { signal } = load.ending;
    const { store } = library;
    // The library would swap what the owner added from a tar for a peer's model of the same name.
    const isFromTar = store.has(name.model) && store.entry(name.model).from_shard;
    const model = await (isFromTar ? store.model(name.model) : library.model(name.model, signal));
    load.modelId = model.id;
    const blocks = blocksOfShard(model.manifest, name);
    if (!model.isBorrowed) await supply.mend(model, filesOfShard(blocks), { signal });
    const { manifest, embedding, layers, head } = blocks;
    const [input] = activationsAt(manifest, layers.start);
    if (!input || layoutOf(manifest, { ...layers, context: 0, slots: 0 })?.inputs.length !== 1) {
      const message = `The layers of "${model.name}" need more than one hidden state, which is all that a shard is sent.`;
      throw new StagecoachError('wrong_model_kind', message, 'Name another model.');
    }
    // Each gets a worker of its own, because /forward runs the layers without the other two.
    const ranges = [embedding, layers, head].filter((range) => range !== undefined);
    const route = (load.route = await placer.placeHere(model, ranges, loans));
    signal.throwIfAborted();
    await route.load(true);
    onAbort(route.broken, () => void end(load).catch(ignore));
    load.shard = new Shard({ ...model, manifest }, name, route, input, () => settings().max_queue);
    const archive = new ShardArchive(
      {
        version: 1,
        model: model.name,
        id: model.id,
        shard_start: name.first,
        shard_end: name.last,
      },
      store.blobs,
      [at(store.filesOf(model.id), 0), ...filesOfShard(blocks)],
    );
    return { shard: load.shard, archive };
  }

  private isOutdated({ name, modelId }: Load): boolean {
    const { store } = this.parts.library;
    const storedId = store.has(name.model) ? store.entry(name.model).id : undefined;
    return !isDeepStrictEqual(name, this.wanted) || (modelId !== undefined && modelId !== storedId);
  }
}

/** Resolves when the load's memory is back. */
async function end(load: Load): Promise<void> {
  load.ending.abort(new StagecoachError('stage_closed', 'The shard was unloaded.', 'Try again.'));
  await Promise.all([load.route?.close(), load.loaded?.catch(ignore)]);
  // A load that was under way may have reserved its route meanwhile.
  await load.route?.close();
}

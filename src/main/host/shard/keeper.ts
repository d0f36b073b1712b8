import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../../shared/errors.ts';
import { parseShard, type ShardName } from '../../../shared/settings.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { Holder } from '../../placement/builder.ts';
import { ShardLoad, type ShardParts } from './load.ts';
import type { Shard } from './shard.ts';

/** Keeps loaded the shard that the setting names, through crashes and changes. */
export class ShardKeeper {
  private current: ShardLoad | undefined;
  private isClosed = false;

  constructor(private readonly parts: ShardParts) {}

  get wanted(): ShardName | undefined {
    return parseShard(this.parts.settings().shard ?? '');
  }

  /** Undefined unless it is ready now. */
  get loaded(): Shard | undefined {
    return this.current?.hasEnded === false ? this.current.shard : undefined;
  }

  async load(): ShardLoad['loaded'] {
    const { wanted } = this;
    if (!wanted || this.isClosed) {
      throw new StagecoachError(
        'not_found',
        'This host serves no shard, so the Meshnet routes are closed.',
        'Start it with --shard MODEL:START-END.',
      );
    }
    if (!this.current || this.current.hasEnded || this.isOutdated(this.current))
      this.current = new ShardLoad(this.parts, wanted, this.current?.close().catch(ignore));
    return this.current.loaded;
  }

  /** Loads or unloads as the setting says, and ends the sessions that have expired. */
  async tend(): Promise<void> {
    await this.dropIfOutdated();
    if (this.wanted) await (await this.load()).shard.expireSessions();
  }

  /** After a change of the setting, or when the model has been removed or replaced. */
  async dropIfOutdated(): Promise<void> {
    if (this.current && this.isOutdated(this.current)) await this.current.close();
  }

  /** The next use loads it again. */
  async unload(): Promise<void> {
    await this.current?.close();
  }

  holders(): Holder[] {
    const { current } = this;
    return current && !current.hasEnded
      ? [{ reservations: current.reservations, unload: () => current.close() }]
      : [];
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await this.unload();
  }

  private isOutdated({ name, modelId }: ShardLoad): boolean {
    const { store } = this.parts.library;
    const storedId = store.has(name.model) ? store.entry(name.model).id : undefined;
    return !isDeepStrictEqual(name, this.wanted) || (modelId !== undefined && modelId !== storedId);
  }
}

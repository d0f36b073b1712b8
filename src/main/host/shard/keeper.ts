import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../../shared/errors.ts';
import { parseShard, type ShardName } from '../../../shared/settings.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { Holder } from '../../routes/builder.ts';
import { Pin, type PinParts } from './pin.ts';
import type { Shard } from './shard.ts';

/** Keeps loaded the shard that the setting names, through crashes and changes. */
export class ShardKeeper {
  private pin: Pin | undefined;
  private isClosed = false;

  constructor(private readonly parts: PinParts) {}

  get wanted(): ShardName | undefined {
    return parseShard(this.parts.settings().shard ?? '');
  }

  /** Undefined unless it is ready now. */
  get loaded(): Shard | undefined {
    return this.pin?.hasEnded === false ? this.pin.shard : undefined;
  }

  async load(): Pin['loaded'] {
    const { wanted } = this;
    if (!wanted || this.isClosed) {
      throw new StagecoachError(
        'not_found',
        'This host serves no shard, so the Meshnet routes are closed.',
        'Start it with --shard MODEL:START-END.',
      );
    }
    if (!this.pin || this.pin.hasEnded || this.isOutdated(this.pin))
      this.pin = new Pin(this.parts, wanted, this.pin?.close().catch(ignore));
    return this.pin.loaded;
  }

  /** Loads or unloads as the setting says, and ends the sessions that have expired. */
  async tend(): Promise<void> {
    await this.dropIfOutdated();
    if (this.wanted) await (await this.load()).shard.expireSessions();
  }

  /** After a change of the setting, or when the model has been removed or replaced. */
  async dropIfOutdated(): Promise<void> {
    if (this.pin && this.isOutdated(this.pin)) await this.pin.close();
  }

  holders(): Holder[] {
    const { pin } = this;
    return pin && !pin.hasEnded
      ? [{ reservations: pin.reservations, unload: () => pin.close() }]
      : [];
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await this.pin?.close();
  }

  private isOutdated({ name, modelId }: Pin): boolean {
    const { store } = this.parts.library;
    const storedId = store.has(name.model) ? store.entry(name.model).id : undefined;
    return !isDeepStrictEqual(name, this.wanted) || (modelId !== undefined && modelId !== storedId);
  }
}

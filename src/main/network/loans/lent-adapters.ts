import type { z } from 'zod';
import { codeOf } from '../../../shared/errors.ts';
import type { Progress } from '../../../shared/status.ts';
import { ignore, onAbort, settlesWithin } from '../../../shared/waiting.ts';
import type { Adapter } from '../../models/adapter.ts';
import { MOST_SLOTS } from '../../models/part.ts';
import { MOST_UNUSED_ADAPTERS } from '../../stages/attachments.ts';
import type { LocalStage } from '../../stages/local-stage.ts';
import type { ADD_ADAPTER } from '../methods.ts';
import { PeerError } from '../peer-errors.ts';

/** An honest requester has one for each of its slots, and a few that it no longer uses. */
const MOST_OF_LEASE = MOST_SLOTS + MOST_UNUSED_ADAPTERS;
/** How long a reply is held back while the adapter is on its way. */
const WAIT_MS = 500;

/** Checks and fetches a requester's adapter, and keeps its manifest for as long as `use` runs. */
export type FindAdapter = <Result>(use: (adapter: Adapter) => Promise<Result>) => Promise<Result>;

interface Asked {
  readonly ending: AbortController;
  loading?: Promise<void>;
  isReady: boolean;
  progress?: Progress;
}

/** The adapters that one lease's steps may name. A lease can use no adapter that it has not asked for. */
export class LentAdapters {
  private readonly asked = new Map<string, Asked>();

  constructor(
    private readonly stage: LocalStage,
    ended: AbortSignal,
  ) {
    onAbort(ended, () => {
      for (const { ending } of this.asked.values()) ending.abort(ended.reason);
    });
  }

  has(id: string): boolean {
    return this.asked.get(id)?.isReady ?? false;
  }

  /** Starts to load an adapter, unless that has begun, and says how far it has come. */
  async add(id: string, find: FindAdapter): Promise<z.input<typeof ADD_ADAPTER.reply>> {
    if (!this.asked.has(id) && this.asked.size >= MOST_OF_LEASE)
      throw new PeerError('too_many_adapters', MOST_OF_LEASE);
    const asked = this.asked.get(id) ?? { ending: new AbortController(), isReady: false };
    this.asked.set(id, asked);
    const loading = (asked.loading ??= this.load(asked, find));
    if (await settlesWithin(loading, WAIT_MS)) {
      await loading.catch((error: unknown) => {
        if (this.asked.get(id) === asked) this.asked.delete(id);
        if (codeOf(error) === 'manifest_invalid') throw new PeerError('adapter_unfit');
        throw codeOf(error) === 'invalid_setting' ? new PeerError('no_adapters') : error;
      });
    }
    const { done_bytes: done = 0, total_bytes: total = 0 } = asked.progress ?? {};
    return { is_ready: asked.isReady, fetched_bytes: done, total_bytes: total };
  }

  /** Its memory goes back unless another lease uses it. */
  async drop(id: string): Promise<void> {
    this.asked.get(id)?.ending.abort();
    this.asked.delete(id);
    await this.stage.adapters.drop(id).catch(ignore);
  }

  private async load(asked: Asked, find: FindAdapter): Promise<void> {
    const { signal } = asked.ending;
    const onProgress = (progress: Progress): void => void (asked.progress = progress);
    const release = await find((adapter) =>
      this.stage.adapters.hold(adapter, { signal, onProgress }),
    );
    onAbort(signal, release);
    asked.isReady = !signal.aborted;
  }
}

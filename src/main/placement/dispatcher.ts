import { once } from 'node:events';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Progress } from '../../shared/status.ts';
import { ignore, unlessAborted, type Changes } from '../../shared/waiting.ts';
import type { Adapter } from '../models/adapter.ts';
import { isDecoder, type Model } from '../models/manifest.ts';
import { AdapterRefused, holdAdapter } from './adapters.ts';
import { currentBatch } from './batch-context.ts';
import { MAX_MOVES, moveAfter, type Entry } from './entry.ts';
import type { Job, Lane } from './lanes.ts';
import { takesPictures } from './picture-spans.ts';
import type { Replanner } from './replanner.ts';
import type { Route } from './route.ts';

/** Inputs that end one replica may end them all, so their job then goes to the main route. */
const MOST_REPLICA_LOSSES = 2;

export interface UseOptions {
  readonly signal: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
  /** An adapter of the model. The route's stages have it for as long as the work runs. */
  readonly adapter?: Adapter;
  /** Whether the sequence has pictures. Like adapters, they need the layers on the CPU. */
  readonly hasPictures?: boolean;
  /** A lane from `spareLane`; or 'main' for work that is about that route itself, such as loading it. */
  readonly lane?: Lane | 'main';
}

interface DispatcherParts {
  readonly settings: () => Settings;
  readonly isStored: (name: string) => boolean;
  readonly onReloaded: () => void;
  readonly traffic: Changes;
  readonly replanner: Replanner;
  readonly find: (model: Model) => Entry | undefined;
  /** The entry that has to go before the model's next request can begin. */
  readonly outdatedFor: (model: Model) => Entry | undefined;
  /** Makes one if there is none. */
  readonly entryFor: (model: Model, adapter: Adapter | undefined, staysHere: boolean) => Entry;
  readonly drop: (entry: Entry) => Promise<void>;
}

/** Gives each request a route of its model, and another if that one is lost or won't do. */
export class Dispatcher {
  constructor(private readonly parts: DispatcherParts) {}

  /**
   * Runs `work` on one of the model's routes, which is loaded first if need be. If a worker, a device or
   * a peer is lost, or a replica fails, `work` is called again with another route. Work that has not begun may
   * throw the reason of `outdated`, and is then called again once the model has been planned afresh.
   */
  async use<Result>(
    model: Model,
    options: UseOptions,
    work: (route: Route, outdated: AbortSignal) => Promise<Result>,
  ): Promise<Result> {
    const { adapter, signal } = options;
    const { replanner } = this.parts;
    let job = this.jobOf(model, options);
    let given = options.lane === 'main' ? undefined : options.lane;
    let waitsForOutdated = true;
    let mayLoadAgain = true;
    let loss: StagecoachError | undefined;
    let suspect: Route | undefined;
    const moves = { ofGeneration: 0, other: 0, ofReplicas: 0 };
    for (;;) {
      for (let old; waitsForOutdated && (old = this.parts.outdatedFor(model));) {
        options.onProgress?.({ text: `Waiting for ${model.name} to finish, to apply a change` });
        await unlessAborted(once(old.dropped, 'abort'), signal);
      }
      waitsForOutdated = false;
      const staysHere = job.batch?.isShared === false;
      if (options.hasPictures && !this.parts.find(model)) replanner.keepToCpu(model);
      const entry = this.parts.entryFor(model, adapter, staysHere);
      const user = { ...options };
      let [lane, route]: [Lane?, Route?] = [given];
      let releaseAdapter: (() => void) | undefined;
      given = undefined;
      entry.users.add(user);
      this.parts.traffic.notify();
      try {
        if (entry.progress) user.onProgress?.(entry.progress);
        entry.loaded().catch(ignore);
        lane ??= await entry.replicas.take(job, signal);
        route = lane?.replica ?? (await unlessAborted(entry.loaded(), signal));
        if (staysHere && route.usesPeers) {
          replanner.planHere(entry);
          waitsForOutdated = true;
          continue;
        }
        if (options.hasPictures && !entry.model.forAdapters && !takesPictures(route.stages)) {
          await replanner.planForPictures(entry);
          waitsForOutdated = true;
          continue;
        }
        if (adapter) releaseAdapter = await holdAdapter(route.stages, adapter, options);
        entry.prefill.tend();
        if (lane) lane.startMs = performance.now();
        job.batch?.onRoute(route);
        const result = await work(route, entry.outdated);
        lane?.release(true);
        if (suspect) entry.replicas.giveUp(suspect);
        return result;
      } catch (thrown) {
        if (signal.aborted) throw thrown;
        if (entry.isOutdated && thrown === entry.outdated.reason) {
          waitsForOutdated = true;
          continue;
        }
        if (lane?.replica) {
          // The inputs may be at fault, or the replica. The main route tells which.
          if (!lane.replica.cause) suspect = lane.replica;
          if (suspect || ++moves.ofReplicas >= MOST_REPLICA_LOSSES)
            job = { ...job, replicas: 'none' };
          if (entry.dropped.aborted) throw entry.dropped.reason;
          continue;
        }
        const error = asStagecoachError(thrown);
        if (loss && !route) {
          const message = `${loss.message} There is no other route. ${error.message}`;
          throw new StagecoachError(loss.code, message, error.remedy);
        }
        // The plan that failed had to allow for another request's adapter, or for a batch that stays here.
        const wasForOthers =
          entry.model.forAdapters?.ids.some((id) => id !== adapter?.id) === true ||
          (entry.staysHere && !staysHere);
        if (!route && mayLoadAgain && wasForOthers) {
          mayLoadAgain = false;
          continue;
        }
        if (adapter && thrown instanceof AdapterRefused && !route?.cause) {
          await replanner.planAgain(entry, adapter, thrown);
          waitsForOutdated = true;
          continue;
        }
        loss = await route?.cause;
        if (!route || !loss) throw thrown;
        const move = moveAfter(route, loss);
        if (move && moves[move]++ < MAX_MOVES[move]) continue;
        if (entry.users.size === 1 && !entry.isKept()) void this.parts.drop(entry);
        throw ['stage_closed', 'cancelled'].includes(error.code) ? loss : thrown;
      } finally {
        releaseAdapter?.();
        lane?.release();
        entry.users.delete(user);
        this.parts.traffic.notify();
        entry.lastUsedMs = performance.now();
        // A request that began before its model was renamed or removed must leave no route behind.
        if (!this.parts.isStored(model.name)) entry.outdate();
        if (entry.isOutdated && entry.users.size === 0)
          void this.parts.drop(entry).then(this.parts.onReloaded);
      }
    }
  }

  /**
   * For a sequence that waits for a slot of the main route: resolves when a replica has one. Undefined if
   * the owner lets no request spill over.
   */
  spareLane(model: Model, { signal, adapter }: UseOptions): Promise<Lane> | undefined {
    if (this.parts.settings().offload !== 'when-faster') return undefined;
    const job = { mayUseMain: false, replicas: adapter?.staysHere() ? 'here' : 'all' } as const;
    const current = (): Entry | undefined => {
      const entry = this.parts.find(model);
      return entry?.model.id === model.id && !entry.isOutdated ? entry : undefined;
    };
    const wait = async (): Promise<Lane> => {
      for (let tried: Entry | undefined; ;) {
        await this.parts.traffic.until(
          () => ![undefined, tried].includes(current()),
          Infinity,
          signal,
        );
        tried = current();
        const lane = await tried?.replicas.take(job, signal);
        if (lane) return lane;
      }
    };
    return wait();
  }

  /** A request's sequence has had its turn on the main route already, unless it brings a lane. */
  private jobOf({ manifest }: Model, { lane, adapter }: UseOptions): Job {
    const batch = lane ? undefined : currentBatch();
    const spills = !lane && !isDecoder(manifest) && this.parts.settings().offload === 'when-faster';
    if (!(batch?.usesReplicas ?? spills)) return { batch, mayUseMain: true, replicas: 'none' };
    const staysHere = batch?.isShared === false || adapter?.staysHere();
    return { batch, mayUseMain: true, replicas: staysHere ? 'here' : 'all' };
  }
}

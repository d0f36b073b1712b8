import { setTimeout as sleep } from 'node:timers/promises';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { ignore, SerialQueue, settlesWithin } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { textFilesOf, type BlobRef } from '../models/manifest.ts';
import { filesOfPart } from '../models/part.ts';
import type { Entry, Store } from '../models/store.ts';
import type { Supply } from '../network/files/supply.ts';
import type { Lender } from '../network/loans/lender.ts';
import type { Routes } from '../placement/routes.ts';
import type { LocalStages } from '../stages/local-stages.ts';
import type { ShardKeeper } from './shard/keeper.ts';

const HOUR_MS = 3600 * 1000;
/** How long a file's last check counts as recent, by the way in which the file is used. */
const FRESH_MS = {
  /** A model that is loaded again and again is not checked each time. */
  loaded: 30_000,
  /** Every request names its tokenizer, which is hashed anyway whenever it is read. */
  named: HOUR_MS,
  /** A worker maps its weights from the disk, so damage reaches a model that stays loaded. */
  running: 24 * HOUR_MS,
};
/** A check waits for loads, which need the cores, but no longer than this. */
const LONGEST_YIELD_MS = 20_000;
/** Beside loads and runs it pauses after each MiB, and so takes a tenth of a core and 10 s for each GiB. */
const PAUSE_MS = 8;
const TICK_MS = 1_000;
/** How long a command that has its own host stays, after its work, to finish the check. */
const LAST_CHECK_MS = 3_000;

interface DamageParts {
  readonly home: Home;
  readonly store: Store;
  readonly stages: LocalStages;
  readonly supply: Supply;
  readonly routes: Routes;
  readonly shard: ShardKeeper;
  readonly lender: Lender;
  readonly log: (line: string) => void;
}

/**
 * A load trusts files whose times have not changed, but a failing disk changes content and not times.
 * So this hashes the files after the load. It stops whatever runs on a damaged file, fetches a
 * member's copy if there is one, and tells the owner.
 */
export class DamageWatch {
  /** By hash: when each waiting file is to be hashed, on the clock of `performance.now()`. */
  private readonly dueAtMs = new Map<string, number>();
  private readonly rounds = new SerialQueue();
  private timer: NodeJS.Timeout | undefined;
  private readonly containing = new Set<Promise<void>>();
  private readonly closing = new AbortController();

  constructor(private readonly parts: DamageParts) {
    const { blobs } = parts.store;
    blobs.events.on('trusted', (files) => this.schedule(files));
    blobs.events.on('damaged', (hash, wasTrusted) => {
      const containing: Promise<void> = this.contain(hash, wasTrusted)
        .catch((error: unknown) => parts.log(asStagecoachError(error).describe()))
        .finally(() => this.containing.delete(containing));
      this.containing.add(containing);
    });
  }

  /** Schedules the daily check of the models that stay loaded. */
  tend(): void {
    const { store, lender } = this.parts;
    const ids = [...this.loadedEntries(), ...lender.list().map(({ model }) => model)];
    for (const id of new Set(ids.map((model) => model.id))) {
      for (const { hash } of store.filesOf(id))
        if (store.blobs.verdictAgeMs(hash) > FRESH_MS.running) this.checkIn(hash, 0);
    }
  }

  /** With `finishes`, checks go on for a moment first. What is left is checked after the next load. */
  async close({ finishes }: { finishes: boolean }): Promise<void> {
    if (finishes) await settlesWithin(this.check(), LAST_CHECK_MS);
    this.closing.abort();
    clearTimeout(this.timer);
    this.parts.store.blobs.close();
    await this.rounds.run(ignore);
    await Promise.all(this.containing);
  }

  private get isClosed(): boolean {
    return this.closing.signal.aborted;
  }

  private schedule(files: readonly BlobRef[]): void {
    const { store } = this.parts;
    const texts = new Set(
      store.entries().flatMap(({ id }) => {
        const manifest = store.knownManifest(id);
        return manifest ? textFilesOf(manifest).map(({ hash }) => hash) : [];
      }),
    );
    const isLoad = files.some(({ hash }) => !texts.has(hash));
    for (const { hash } of files) {
      const ageMs = store.blobs.verdictAgeMs(hash);
      if (isLoad) this.checkIn(hash, Math.max(FRESH_MS.loaded - ageMs, 0));
      else if (ageMs > FRESH_MS.named) this.checkIn(hash, 0);
    }
  }

  private checkIn(hash: string, delayMs: number): void {
    const soonestMs = Math.min(this.dueAtMs.get(hash) ?? Infinity, performance.now() + delayMs);
    this.dueAtMs.set(hash, soonestMs);
    this.keepTicking();
  }

  private keepTicking(): void {
    if (this.timer !== undefined || this.isClosed || this.dueAtMs.size === 0) return;
    const tick = async (): Promise<void> => {
      if (!this.isLoading() || this.dueBy(performance.now() - LONGEST_YIELD_MS).length > 0)
        await this.check();
      this.timer = undefined;
      this.keepTicking();
    };
    this.timer = setTimeout(() => void tick(), TICK_MS).unref();
  }

  private isLoading(): boolean {
    const { routes, lender } = this.parts;
    return (
      routes.status().some(({ state }) => state === 'loading') ||
      lender.list().some(({ isReady }) => !isReady)
    );
  }

  private isComputing(): boolean {
    return this.parts.stages.list().some(({ running }) => running.worker.current !== undefined);
  }

  private dueBy(timeMs: number): string[] {
    return [...this.dueAtMs].flatMap(([hash, atMs]) => (atMs <= timeMs ? hash : []));
  }

  /** Hashes the files that are due, starting with those whose last check is oldest. */
  private check(): Promise<void> {
    const { store, log } = this.parts;
    return this.rounds.run(async () => {
      const due = this.dueBy(performance.now())
        .map((hash) => ({ hash, ageMs: store.blobs.verdictAgeMs(hash) }))
        .sort((a, b) => b.ageMs - a.ageMs);
      const pause = (): Promise<void> | undefined =>
        this.isComputing() || this.isLoading() ? sleep(PAUSE_MS) : undefined;
      for (const { hash } of due) {
        if (this.isClosed) break;
        this.dueAtMs.delete(hash);
        await store.blobs.recheck(hash, pause).catch((error: unknown) => {
          if (!this.isClosed)
            log(`blobs/${hash} was not checked. ${asStagecoachError(error).message}`);
        });
      }
      store.blobs.save();
    });
  }

  /** The models that are loaded, as a route or as the shard. */
  private loadedEntries(): Entry[] {
    const { store, routes } = this.parts;
    return store.entries().filter((entry) => routes.has(entry.name) || this.isShard(entry));
  }

  private isShard({ name, id }: Entry): boolean {
    return [name, id].includes(this.parts.shard.wanted?.model ?? '');
  }

  /**
   * `wasTrusted` says that loads under way may have taken the file for sound. Otherwise a load
   * has found the damage, and mends or reports it itself.
   */
  private async contain(hash: string, wasTrusted: boolean): Promise<void> {
    const { store, routes, shard, lender, stages, home } = this.parts;
    const isAmong = (files: readonly BlobRef[]): boolean =>
      files.some((file) => file.hash === hash);
    const entries = store.entries().filter(({ id }) => isAmong(store.filesOf(id)));
    const ready = routes.status().filter(({ state }) => wasTrusted || state === 'ready');
    const routed = entries.filter(({ name }) => ready.some(({ model }) => model === name));
    const sharded = entries.filter((entry) => this.isShard(entry) && (wasTrusted || shard.loaded));
    const loans = lender
      .list()
      .filter(({ isReady }) => wasTrusted || isReady)
      .filter(({ model, part }) => isAmong(filesOfPart(model.manifest, part)));
    await Promise.all([
      ...routed.map(({ name }) => routes.unload(name, 'now', foundDamaged(name))),
      ...loans.map((loan) => lender.recall(loan, 'damaged')),
      sharded.length > 0 ? shard.unload() : undefined,
    ]);
    // A graph that was compiled for a device holds its own copy of the weights.
    for (const id of [...entries.map((entry) => entry.id), ...store.lentIds()]) {
      if (isAmong(store.filesOf(id))) await stages.compiled.deleteOf(id);
    }
    for (const { name } of wasTrusted ? entries : new Set([...routed, ...sharded]))
      home.notices.add(await this.mend(name, hash));
  }

  /** Resolves with what to tell the owner. */
  private async mend(name: string, hash: string): Promise<string> {
    const { store, supply } = this.parts;
    const model = await store.model(name);
    const files = store.filesOf(model.id).filter((file) => file.hash === hash);
    await supply.mend(model, files, { signal: this.closing.signal }).catch(ignore);
    const outcome = store.blobs.isDamaged(hash)
      ? 'Add the model again, which mends it.'
      : "It has been mended with a member's copy.";
    const today = new Date().toLocaleDateString();
    return `A file of "${name}" was found damaged on ${today}, so its answers before that may be wrong. ${outcome}`;
  }
}

function foundDamaged(name: string): StagecoachError {
  return new StagecoachError(
    'file_damaged',
    `"${name}" was stopped, because one of its files is damaged.`,
    "Ask again: a member's copy may have mended it. If not, add the model again.",
  );
}

// Finds the models that Ollama, LM Studio and Hugging Face's cache hold on this PC.
import { LRUCache } from 'lru-cache';
import {
  STORE_NAMES,
  type DiscoveredModel,
  type StoreEnvironment,
  type StoreId,
} from '../../shared/discover.ts';
import { asStagecoachError, StagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import { Program } from '../programs/program.ts';
import type { StoreCalls } from './sources/stores/main.ts';
import type { Preview } from './sources/stores/preview.ts';
import type { Held } from './sources/stores/store.ts';
import type { Store } from './store.ts';

/** For one folder or one model's headers. A sleeping disk needs some seconds to wake. */
const PATIENCE_MS = 20_000;
const REMEMBERED_PREVIEWS = 2000;

type Answer<Name extends keyof StoreCalls> = Awaited<ReturnType<StoreCalls[Name]>>;

/** The program that reads the stores. It is replaced when it dies or doesn't answer. */
class Reader {
  private program: Program<object, unknown> | undefined;

  constructor(
    private readonly signal: AbortSignal,
    private readonly patienceMs: number,
  ) {}

  async ask<Name extends keyof StoreCalls>(
    name: Name,
    ...parameters: Parameters<StoreCalls[Name]>
  ): Promise<Answer<Name>> {
    this.signal.throwIfAborted();
    if (!this.program?.isAlive) {
      this.program = new Program({
        entry: 'models/sources/stores/main.js',
        heapMib: 1024,
        isOffline: true,
        died: (how) => new StagecoachError('file_unreadable', `Its reader ${how}`, 'Try again.'),
      });
    }
    const overdue = AbortSignal.timeout(this.patienceMs);
    try {
      // A process that waits for a lost network drive may not even end when it is killed.
      const answer = unlessAborted(this.program.ask({ name, parameters }), this.signal);
      return (await unlessAborted(answer, overdue)) as Answer<Name>;
    } catch (error) {
      this.signal.throwIfAborted();
      if (!overdue.aborted) throw error;
      this.close();
      const message = `Its files could not be read within ${this.patienceMs / 1000} s.`;
      throw new StagecoachError('timed_out', message, 'Check that their drive is connected.');
    }
  }

  /** For a failure that concerns one folder or model, and must not end the search. */
  readonly problemOf = (error: unknown): ErrorBody => {
    this.signal.throwIfAborted();
    return asStagecoachError(error).toBody();
  };

  close(): void {
    void this.program?.close();
    this.program = undefined;
  }
}

export class OtherStores {
  private readonly searches = new SerialQueue();
  /** By source and stamp. The window asks again whenever a model is added or removed. */
  private readonly previews = new LRUCache<string, Preview>({ max: REMEMBERED_PREVIEWS });

  constructor(
    private readonly store: Store,
    private readonly patienceMs = PATIENCE_MS,
  ) {}

  discover(environment: StoreEnvironment, signal: AbortSignal): Promise<DiscoveredModel[]> {
    const search = this.searches.run(async () => {
      const reader = new Reader(signal, this.patienceMs);
      try {
        const found: DiscoveredModel[] = [];
        for (const id of Object.keys(STORE_NAMES) as StoreId[])
          found.push(...(await this.search(reader, id, environment)));
        return found;
      } finally {
        reader.close();
      }
    });
    return unlessAborted(search, signal);
  }

  private async search(
    reader: Reader,
    store: StoreId,
    environment: StoreEnvironment,
  ): Promise<DiscoveredModel[]> {
    const found = new Map<string, DiscoveredModel>();
    const unread = (source: string, error: unknown): [] => {
      const [name, problem] = [source || STORE_NAMES[store], reader.problemOf(error)];
      found.set(source, { source, name, store, bytes: 0, added: null, problem, notes: [] });
      return [];
    };
    const folders = await reader
      .ask('folders', store, environment)
      .catch((error: unknown) => unread('', error));
    // People move a store to another drive, and leave a link in its place.
    const seen = new Set<string>();
    for (const folder of folders) {
      const { realFolder, models } = await reader
        .ask('list', store, folder)
        .catch((error: unknown) => ({ realFolder: folder, models: unread(folder, error) }));
      for (const held of seen.has(realFolder) ? [] : models)
        found.set(held.source, this.describe(store, held, await this.previewOf(reader, held)));
      seen.add(realFolder);
    }
    return [...found.values()].sort((a, b) =>
      a.name.localeCompare(b.name, 'en', { numeric: true }),
    );
  }

  private async previewOf(reader: Reader, { source, stamp }: Held): Promise<Preview> {
    const key = `${source}\n${stamp}`;
    const preview =
      this.previews.get(key) ??
      (await reader
        .ask('preview', source)
        .catch((error: unknown): Preview => ({ problem: reader.problemOf(error) })));
    // A drive can come back and a permission be granted without a change to the stamp.
    const mayPass = ['timed_out', 'file_unreadable'].includes(preview.problem?.code ?? '');
    if (!mayPass) this.previews.set(key, preview);
    return preview;
  }

  private describe(
    store: StoreId,
    { source, name, bytes }: Held,
    preview: Preview,
  ): DiscoveredModel {
    const { fingerprint = '', problem = null, notes = [] } = preview;
    const entry = this.store.entries().find((one) => one.fingerprints?.includes(fingerprint));
    const added = entry?.name ?? null;
    return { source, name: preview.name ?? name, store, bytes, added, problem, notes };
  }
}

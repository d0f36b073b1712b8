import fs from 'node:fs';
import path from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { StagecoachError } from '../../shared/errors.ts';
import type { Progress } from '../../shared/status.ts';
import { ignore, SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { Program } from '../programs/program.ts';
import { Blobs } from './blobs.ts';
import { hubToken } from './hub-token.ts';
import { blobsOf, type BlobRef } from './manifest.ts';
import type { ImportRequest, ImportResult, Report } from './sources/job.ts';
import type { Store } from './store.ts';
import { TENSORS_AT_ONCE } from './weights/cores.ts';

const DAY_MS = 24 * 3600 * 1000;

/** What an unfinished import leaves for the next try, and for how long. */
const LEFTOVERS = [
  { folder: 'downloads', names: /^[0-9a-f]{64}(\.results)?$/, keptMs: 7 * DAY_MS },
  { folder: 'tmp', names: /^upload-/, keptMs: DAY_MS },
];

export interface Imported extends ImportResult {
  /** Until this is called, the model's blobs stay even though no name refers to them. */
  readonly unpin: () => void;
}

type Wanted = Omit<ImportRequest, 'stagingFolder' | 'downloadFolder' | 'storeFolder' | 'hubToken'>;

/** Each import has a process of its own, and somebody may drop dozens of models at once. */
const MOST_AT_ONCE = 3;

export function isOnHub(source: string): boolean {
  return source !== '' && !path.isAbsolute(source);
}

/** Runs imports in a child process, and moves what they make into the store. */
export class Importer {
  /** Downloads take turns, because two of one model would write the same files. */
  private readonly downloads = new SerialQueue();
  private readonly running = new Set<Promise<unknown>>();

  constructor(
    private readonly home: Home,
    private readonly store: Store,
  ) {
    // The import of a host that was just killed may write there for a moment more.
    fs.rmSync(home.path('tmp'), { recursive: true, force: true, maxRetries: 5 });
    home.reserve.spendOn(() => fs.mkdirSync(home.path('tmp')));
  }

  /** Imports a model that gets no name, and so lasts until it is unpinned. */
  import(wanted: Wanted, signal: AbortSignal, report: Report): Promise<Imported> {
    return this.inTurn(wanted, signal, report, () => this.run(wanted, signal, report));
  }

  /**
   * Imports a model to keep, which `enter` gives its entry. Only after that is its download deleted,
   * so that a host that is killed at any point has either the model or the download.
   */
  add<Added>(
    wanted: Wanted,
    { signal, onProgress }: { signal: AbortSignal; onProgress: Report },
    enter: (result: ImportResult) => Added,
  ): Promise<Added> {
    return this.inTurn(wanted, signal, onProgress, async () => {
      const imported = await this.run(wanted, signal, onProgress);
      try {
        signal.throwIfAborted();
        const added = enter(imported);
        // What can't be deleted now goes with the abandoned downloads.
        for (const place of imported.download?.paths ?? [])
          await fs.promises.rm(place, { recursive: true, force: true }).catch(ignore);
        return added;
      } finally {
        imported.unpin();
      }
    });
  }

  /** Takes its turn with the downloads, because one of them may be resuming an old file. */
  deleteAbandoned(): Promise<void> {
    return this.downloads.run(async () => {
      for (const { folder, names, keptMs } of LEFTOVERS) {
        const entries = await fs.promises.readdir(this.home.path(folder)).catch(() => []);
        // What can't be deleted now is tried again the next time.
        for (const name of entries.filter((entry) => names.test(entry)))
          await deleteIfUnchanged(this.home.path(folder, name), Date.now() - keptMs).catch(ignore);
      }
    });
  }

  private async inTurn<Result>(
    { source }: Wanted,
    signal: AbortSignal,
    report: Report,
    work: () => Promise<Result>,
  ): Promise<Result> {
    if (isOnHub(source)) return unlessAborted(this.downloads.run(work), signal);
    while (this.running.size >= MOST_AT_ONCE) {
      report({ text: 'Waiting for another import' });
      await unlessAborted(Promise.race(this.running), signal);
    }
    const result = work();
    const ended: Promise<unknown> = result.catch(ignore).then(() => this.running.delete(ended));
    this.running.add(ended);
    return result;
  }

  private async run(wanted: Wanted, signal: AbortSignal, report: Report): Promise<Imported> {
    signal.throwIfAborted();
    const stagingFolder = await fs.promises.mkdtemp(this.home.path('tmp', 'import-'));
    const program = new Program<ImportRequest, ImportResult, Progress>({
      entry: 'models/sources/main.js',
      heapMib: 4096,
      // With V8's own 16, dead pieces of weights pile up to 40 MiB more. With 1, ONNX imports slow down.
      semiSpaceMib: 4,
      threads: TENSORS_AT_ONCE,
      died: (how) =>
        new StagecoachError('internal_error', `The import ${how}`, 'Nothing was added. Try again.'),
    });
    try {
      const folders = {
        downloadFolder: this.home.path('downloads'),
        storeFolder: this.store.blobs.folder,
      };
      const token = isOnHub(wanted.source) ? hubToken(this.home) : undefined;
      const request = { ...wanted, ...folders, stagingFolder, hubToken: token };
      const result = await program.ask(request, signal, report);
      const staged = new Blobs(path.join(stagingFolder, 'blobs'));
      return { ...result, unpin: await this.adopt(staged, result, wanted.restates) };
    } finally {
      await program.close();
      await fs.promises.rm(stagingFolder, { recursive: true, force: true });
    }
  }

  /** The manifest is moved first, so that only the store parses it: a large one takes 40 ms. */
  private async adopt(
    staged: Blobs,
    { id, shard }: ImportResult,
    restates?: string,
  ): Promise<() => void> {
    const unpins: (() => void)[] = [];
    const unpin = (): void => unpins.forEach((undo) => undo());
    const move = async (blobs: readonly BlobRef[]): Promise<void> => {
      unpins.push(await this.store.pin(blobs.map(({ hash }) => hash)));
      for (const blob of blobs) await this.store.blobs.adopt(staged.pathOf(blob.hash), blob);
    };
    try {
      await move([{ hash: id, bytes: (await fs.promises.stat(staged.pathOf(id))).size }]);
      const manifest = await this.store.manifest(id);
      await setImmediate();
      const stored = new Set(this.store.filesOf(restates ?? '').map(({ hash }) => hash));
      const isStaged = ({ hash }: BlobRef): boolean =>
        shard?.held.includes(hash) ?? !stored.has(hash);
      await move(blobsOf(manifest).filter(isStaged));
      return unpin;
    } catch (error) {
      unpin();
      throw error;
    }
  }
}

async function deleteIfUnchanged(place: string, sinceMs: number): Promise<void> {
  const inside = (await fs.promises.stat(place)).isDirectory()
    ? await fs.promises.readdir(place, { recursive: true })
    : [];
  for (const name of ['', ...inside])
    if ((await fs.promises.stat(path.join(place, name))).mtimeMs > sinceMs) return;
  await fs.promises.rm(place, { recursive: true });
}

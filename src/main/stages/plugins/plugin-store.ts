import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import type { Plugin, ProviderOffer } from '../../../shared/devices.ts';
import { messageOf, StagecoachError } from '../../../shared/errors.ts';
import type { Progress } from '../../../shared/status.ts';
import { ignore, SerialQueue, unlessAborted } from '../../../shared/waiting.ts';
import type { Home } from '../../home/home.ts';
import { rename } from '../../home/rename.ts';
import { packagePath } from '../../programs/installation.ts';
import { Program } from '../../programs/program.ts';
import { newestFirst } from '../plugin-version.ts';
import type { WheelRequest } from './main.ts';
import { PLUGIN_PACKAGES, versionsFolder, type PluginPackage } from './packages.ts';

/** The makers' libraries that are on this PC. */
export interface OwnLibraries {
  readonly plugins: readonly Plugin[];
  readonly windowsMl?: string;
}

function hasNpuOf({ processors }: PluginPackage): boolean {
  return processors.test(os.cpus()[0]?.model ?? '');
}

/** Newest first. One that an earlier release has fetched serves until the owner installs today's. */
function copiesUnder(root: string, known: PluginPackage): Plugin[] {
  const folder = versionsFolder(root, known);
  const file = path.posix.basename(known.library);
  return (fs.existsSync(folder) ? fs.readdirSync(folder) : [])
    .sort(newestFirst)
    .map((version) => ({ path: path.join(folder, version, file), version }))
    .filter((copy) => fs.existsSync(copy.path));
}

/** The makers' packages for this system: those that the app ships, and those that the owner has fetched. */
export class PluginStore {
  readonly packages = PLUGIN_PACKAGES.filter(
    ({ target }) => target === `${process.platform}-${process.arch}`,
  );
  private readonly changes = new SerialQueue();

  constructor(
    private readonly home: Home,
    private readonly resources = packagePath('resources'),
  ) {}

  libraries(): OwnLibraries {
    const copiesOf = (isCatalog: boolean): Plugin[] =>
      this.packages
        .filter(({ brings }) => (brings !== undefined) === isCatalog)
        .flatMap((known) => this.copiesOf(known));
    return { plugins: copiesOf(false), windowsMl: copiesOf(true)[0]?.path };
  }

  /** What this PC's NPU needs, and whatever else the owner has fetched. */
  offers(inCatalog: readonly ProviderOffer[]): ProviderOffer[] {
    return this.packages.flatMap((known) => {
      const { name, version, title, bytes, terms, brings } = known;
      const isFetched = this.isFetched(known);
      const isNeeded = hasNpuOf(known) && inCatalog.every((offer) => offer.name !== brings);
      if (!isFetched && !isNeeded) return [];
      const details = { title, bytes, terms, brings, fetched: isFetched };
      return { name, version, installed: this.isInstalled(known), package: details };
    });
  }

  install(
    known: PluginPackage,
    signal: AbortSignal,
    onProgress: (progress: Progress) => void,
  ): Promise<void> {
    return this.change(signal, async (scratch) => {
      if (this.isInstalled(known)) return;
      const folder = path.join(scratch, known.version);
      await fs.promises.mkdir(folder);
      const program = new Program<WheelRequest, null, Progress>({
        entry: 'stages/plugins/main.js',
        heapMib: 256,
        died: (how) => new StagecoachError('internal_error', `The download ${how}`, 'Try again.'),
      });
      // Under such a name, it is deleted after a week, as a model's unfinished download is.
      const archive = this.home.path('downloads', known.sha256);
      await program
        .ask({ wheel: known, folder, archive }, signal, onProgress)
        .finally(() => program.close());
      const versions = await this.clear(known, scratch);
      await fs.promises.mkdir(versions, { recursive: true });
      await rename(folder, path.join(versions, known.version));
    });
  }

  remove(known: PluginPackage, signal: AbortSignal): Promise<void> {
    return this.change(signal, (scratch) => this.clear(known, scratch));
  }

  isFetched(known: PluginPackage): boolean {
    return copiesUnder(this.home.folder, known).length > 0;
  }

  private isInstalled(known: PluginPackage): boolean {
    return this.copiesOf(known).some(({ version }) => version === known.version);
  }

  /** Without its NPU, a shipped provider would only slow down each search for devices. */
  private copiesOf(known: PluginPackage): Plugin[] {
    const shipped = hasNpuOf(known) ? copiesUnder(this.resources, known) : [];
    return [...shipped, ...copiesUnder(this.home.folder, known)];
  }

  /** Moves a package's fetched versions away, all or none, and returns the folder where they were. */
  private async clear(known: PluginPackage, scratch: string): Promise<string> {
    const versions = versionsFolder(this.home.folder, known);
    if (!fs.existsSync(versions)) return versions;
    await rename(versions, path.join(scratch, 'old')).catch((error: unknown) => {
      throw new StagecoachError(
        'file_unreadable',
        `The files of ${known.title} could not be moved: ${messageOf(error)}.`,
        'Windows holds them while a model runs on that provider. Unload it, then try again.',
      );
    });
    return versions;
  }

  /** One at a time, each with a folder that goes afterwards, or else at the next start. */
  private change(signal: AbortSignal, work: (scratch: string) => Promise<unknown>): Promise<void> {
    const changed = this.changes.run(async () => {
      signal.throwIfAborted();
      const scratch = await fs.promises.mkdtemp(this.home.path('tmp', 'plugin-'));
      await work(scratch).finally(() => fs.promises.rm(scratch, { recursive: true }).catch(ignore));
    });
    return unlessAborted(changed, signal);
  }
}

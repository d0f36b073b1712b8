import fs from 'node:fs';
import path from 'node:path';
import { StagecoachError } from '../../../shared/errors.ts';
import { JSON_LIMITS, parsePythonJson } from '../../../shared/json-limits.ts';
import { readJson } from '../../home/text-files.ts';
import { readBytes } from '../blobs.ts';
import { refuseImpostor } from './impostors.ts';

const MAX_DEPTH = 4;
export const MAX_FILES = 20_000;

/** A model's files, in a folder or on the hub. Names are relative, with forward slashes. */
export abstract class ModelFiles {
  /** The files that the import has read. */
  readonly used = new Set<string>();
  /** While this is set, only these files may be opened: a manifest has vouched for their hashes. */
  vouchedFor: ReadonlySet<string> | undefined;

  abstract list(): readonly string[];
  abstract has(name: string): boolean;
  abstract sizeOf(name: string): number;
  protected abstract fetch(name: string): Promise<string>;

  /** Says that a file has been read for the last time. */
  abstract discard(name: string): void;

  /** For a file that must be downloaded: how much of it is still to come. */
  abstract bytesToFetch(name: string): number;

  /** For a downloaded file: a folder for what is converted from it, which outlasts a failed import. */
  abstract folderForResults(name: string): string | undefined;

  /** The files directly in a folder, which is `.` for the top one. */
  namesIn(folder: string): string[] {
    return this.list().filter((name) => path.posix.dirname(name) === folder);
  }

  /** The folders whose files `list` leaves out. */
  unlisted(): readonly string[] {
    return [];
  }

  /** The files of the model that this one was converted from, where that is known. */
  baseModel(): Promise<ModelFiles | undefined> {
    return Promise.resolve(undefined);
  }

  /** The path of a file on this machine, once it is here. */
  async open(name: string): Promise<string> {
    if (!this.has(name)) {
      const message = `The model needs the file "${name}", which is missing.`;
      throw new StagecoachError(
        'file_unreadable',
        message,
        'Put it there, or add the whole folder.',
      );
    }
    if (this.vouchedFor?.has(name) === false) {
      const message = `"${name}" is needed, but the manifest gives no hash for it.`;
      throw new StagecoachError('manifest_invalid', message, 'Add it to the manifest\'s "files".');
    }
    const file = await this.fetch(name);
    refuseImpostor(file, name);
    this.used.add(name);
    return file;
  }

  /** Some bytes near the start of a file. The rest of it need not be here yet. */
  async read(name: string, start: number, length: number): Promise<Buffer> {
    return readBytes(await this.open(name), start, length);
  }

  async json(name: string): Promise<unknown> {
    const limits =
      path.posix.basename(name) === 'tokenizer.json' ? JSON_LIMITS.tokenizer : JSON_LIMITS.file;
    return readJson(await this.open(name), { shownName: name, parse: parsePythonJson, limits });
  }

  /** The nearest file called `baseName` in the folder of `file`, or in one above it. */
  near(file: string, baseName: string): string | undefined {
    const folders = file.split('/').slice(0, -1);
    return [...folders.keys(), folders.length]
      .map((depth) => [...folders.slice(0, depth), baseName].join('/'))
      .findLast((name) => this.has(name));
  }

  async jsonNear(file: string, baseName: string): Promise<unknown> {
    const name = this.near(file, baseName);
    return name === undefined ? undefined : this.json(name);
  }
}

/** In Hugging Face's cache, depth counts from the repository's folder or from its snapshot. */
function depthOf(folder: string): number {
  return folder
    .replace(/^(.*\/)?models--[^/]+(\/snapshots\/[^/]+)?/, '')
    .split('/')
    .filter(Boolean).length;
}

function escapes(location: string): StagecoachError {
  return new StagecoachError(
    'path_escapes_model',
    `The path "${location}" leads outside the model's own files.`,
    "Move that file into the model's folder, and name it by a relative path.",
  );
}

/** Resolves a path that `file` holds. It must stay at or below that file's folder. */
export function besideFile(file: string, location: string): string {
  const relative = path.posix.normalize(location.replaceAll('\\', '/'));
  if (/^(\/|[a-z]:|\.\.(\/|$))|\0/i.test(relative)) throw escapes(location);
  return path.posix.join(path.posix.dirname(file), relative);
}

export class FolderFiles extends ModelFiles {
  /** Where links may lead. */
  private readonly ownFolders: string[];
  private listing: { names: string[]; unlisted: string[] } | undefined;

  /** `picked` is the file that the owner named, which may be a link to anywhere. */
  constructor(
    private readonly root: string,
    private readonly picked?: string,
  ) {
    super();
    const real = fs.realpathSync(root);
    // A snapshot in Hugging Face's cache is all links into the cache's blobs.
    const [, cache, repository] =
      /^(.*)[\\/](models--[^\\/]+)(?:[\\/]snapshots(?:[\\/]|$)|$)/.exec(real) ?? [];
    const blobs =
      cache && repository ? [path.join(cache, repository, 'blobs'), path.join(cache, 'blobs')] : [];
    this.ownFolders = [real, ...blobs];
  }

  list(): string[] {
    return (this.listing ??= this.walk()).names;
  }

  /** It reads that folder alone, since a file may lie in one that is too large to list whole. */
  override namesIn(folder: string): string[] {
    const names = fs.readdirSync(path.join(this.root, folder));
    return names
      .filter((name) => !name.startsWith('.'))
      .map((name) => path.posix.join(folder, name));
  }

  override unlisted(): string[] {
    return (this.listing ??= this.walk()).unlisted;
  }

  private walk(): { names: string[]; unlisted: string[] } {
    const names: string[] = [];
    const unlisted: string[] = [];
    const folders = [''];
    for (const folder of folders) {
      for (const entry of fs.readdirSync(path.join(this.root, folder), { withFileTypes: true })) {
        const name = path.posix.join(folder, entry.name);
        if (entry.name.startsWith('.') || entry.name === '__MACOSX') continue;
        if (entry.isDirectory()) (depthOf(name) <= MAX_DEPTH ? folders : unlisted).push(name);
        else if (entry.isSymbolicLink() && this.isFolder(name)) unlisted.push(name);
        else names.push(name);
      }
      if (names.length + folders.length > MAX_FILES) {
        const message = `${this.root} holds more than ${MAX_FILES} files.`;
        throw new StagecoachError('file_unreadable', message, "Add the model's own folder.");
      }
    }
    return { names: names.sort(), unlisted };
  }

  private isFolder(name: string): boolean {
    // With a separator at its end, only a folder's path exists.
    return fs.existsSync(path.join(this.root, name, path.sep));
  }

  has(name: string): boolean {
    return fs.statSync(path.join(this.root, name), { throwIfNoEntry: false })?.isFile() ?? false;
  }

  sizeOf(name: string): number {
    return this.has(name) ? fs.statSync(path.join(this.root, name)).size : 0;
  }

  discard(): void {
    // They are the owner's files.
  }

  bytesToFetch(): number {
    return 0;
  }

  folderForResults(): undefined {
    return undefined;
  }

  protected async fetch(name: string): Promise<string> {
    const real = await fs.promises.realpath(path.join(this.root, name));
    const isOwn = this.ownFolders.some((folder) => real.startsWith(path.join(folder, path.sep)));
    if (!isOwn && name !== this.picked) throw escapes(name);
    return real;
  }
}

import { randomBytes } from 'node:crypto';
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
// Pinned below 1.6, whose addon crashes Node 20 as it loads.
import { tryLock } from 'fs-native-extensions';
import { z } from 'zod';
import { codeOf, parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { Notices } from './notices.ts';
import { renameSync } from './rename.ts';
import { Reserve } from './reserve.ts';
import { deleteUnfinishedJson, readJson, writeJson } from './text-files.ts';

export const FORMAT_VERSION = 3;
const OWN_FOLDERS = ['blobs', 'tmp'];
const MODEL_FOLDERS = [...OWN_FOLDERS, 'downloads', 'compiled'];
const JSON_FOLDERS = ['.', 'conversations'];

const identitySchema = z.object({
  version: z.int(),
  owner_token: z.string().min(1),
  key_seed: z.hex().length(64),
});
export type Identity = z.infer<typeof identitySchema>;

const secret = (): string => randomBytes(32).toString('hex');

function defaultFolder(): string {
  // An empty or relative variable would put the home in the working folder.
  const [LOCALAPPDATA, XDG_DATA_HOME] = [process.env.LOCALAPPDATA, process.env.XDG_DATA_HOME].map(
    (folder) => (folder && path.isAbsolute(folder) ? folder : undefined),
  );
  const under = (...parts: string[]): string => path.join(os.homedir(), ...parts);
  if (process.platform === 'win32') {
    return path.join(LOCALAPPDATA ?? under('AppData', 'Local'), 'Stagecoach');
  }
  if (process.platform === 'darwin') return under('Library', 'Application Support', 'Stagecoach');
  return path.join(XDG_DATA_HOME ?? under('.local', 'share'), 'stagecoach');
}

/** The folder that holds all that a host stores. docs/architecture.md lists its files. */
export class Home {
  readonly folder: string;
  readonly reserve: Reserve;
  readonly notices = new Notices(this);

  constructor(folder = process.env.STAGECOACH_HOME) {
    this.folder = path.resolve(folder === undefined || folder === '' ? defaultFolder() : folder);
    fs.mkdirSync(this.folder, { recursive: true, mode: 0o700 });
    this.reserve = new Reserve(this.path('reserve'));
    // This comes first, so that nothing of a newer format is misread or overwritten.
    this.refuseNewer();
  }

  path(...parts: string[]): string {
    return path.join(this.folder, ...parts);
  }

  /** A stored file's content, or undefined if there is no such file. */
  read<Schema extends z.ZodType>(name: string, schema: Schema): z.output<Schema> | undefined {
    const file = this.path(name);
    try {
      return parseOrThrow(schema, readJson(file), {
        code: 'config_unreadable',
        subject: `"${file}"`,
        remedy: 'Correct the file, or put back a copy of it.',
      });
    } catch (error) {
      if (codeOf(error) === 'ENOENT') return undefined;
      throw error;
    }
  }

  write(name: string, value: unknown): void {
    this.reserve.spendOn(() => writeJson(this.path(name), value));
  }

  /**
   * Reads bookkeeping, which must never stop a start. A file that can't be read is renamed, and the
   * owner is told so, with the `consequence`. Then the result is null; without a file, undefined.
   */
  readOrSetAside<Schema extends z.ZodType>(
    name: string,
    schema: Schema,
    consequence = 'Stagecoach goes on without it.',
  ): z.output<Schema> | null | undefined {
    try {
      return this.read(name, schema);
    } catch {
      const aside = this.path(`${name}.damaged-${Date.now()}`);
      try {
        renameSync(this.path(name), aside);
        this.notices.add(`${name} could not be read, and is set aside as ${aside}. ${consequence}`);
      } catch {
        this.notices.add(`${this.path(name)} can be neither read nor moved. ${consequence}`);
      }
      return null;
    }
  }

  /** A cache holds what can be found out again, so a damaged cache counts as missing. */
  readCache<Schema extends z.ZodType>(name: string, schema: Schema): z.output<Schema> | undefined {
    try {
      return this.read(name, schema);
    } catch {
      return undefined;
    }
  }

  /** On a full disk it writes nothing, fails nothing and spends no reserve. */
  writeCache(name: string, value: unknown): void {
    try {
      writeJson(this.path(name), value);
    } catch {
      // The old content stays.
    }
  }

  delete(name: string): void {
    fs.rmSync(this.path(name), { force: true });
  }

  /** A folder that was there before keeps its mode. If that lets other users in, the models' folders shut them out. */
  closeToOthers(): void {
    if (process.platform === 'win32' || (fs.statSync(this.folder).mode & 0o077) === 0) return;
    for (const name of MODEL_FOLDERS) {
      try {
        fs.mkdirSync(this.path(name), { recursive: true });
        fs.chmodSync(this.path(name), 0o700);
      } catch {
        // The disk is full, or its file system has no modes.
      }
    }
  }

  /** The home's secrets. The first call makes them, and must hold the lock. */
  identity(): Identity {
    this.refuseNewer();
    const stored = this.read('home.json', identitySchema);
    if (stored) return stored;
    // A host deletes unknown files in these folders, so they must not be somebody else's.
    const foreign = OWN_FOLDERS.find((name) => fs.existsSync(this.path(name)));
    if (foreign !== undefined) {
      throw new StagecoachError(
        'home_in_use',
        `${this.folder} has no home.json, so it is no Stagecoach home; but it has a "${foreign}", which Stagecoach would clear out.`,
        'Name a new or an empty folder with --home.',
      );
    }
    const identity = { version: FORMAT_VERSION, owner_token: secret(), key_seed: secret() };
    this.write('home.json', identity);
    return identity;
  }

  /** Gives the host another key, and with it another id. */
  renewKey(): void {
    this.write('home.json', { ...this.identity(), key_seed: secret() });
  }

  /**
   * Takes the home's lock and returns how to give it back, or undefined if another host has it.
   * The system itself drops the lock of a process that dies.
   */
  tryLock(): (() => void) | undefined {
    const descriptor = fs.openSync(this.path('host.lock'), 'a+');
    const unlock = (): void => fs.closeSync(descriptor);
    if (!tryLock(descriptor)) {
      unlock();
      return undefined;
    }
    // A host that was killed has left its address behind, and perhaps half a file.
    this.announce(undefined);
    for (const folder of JSON_FOLDERS) deleteUnfinishedJson(this.path(folder));
    return unlock;
  }

  /** Where the host that holds the lock answers. Undefined while it serves no HTTP. */
  runningUrl(): string | undefined {
    return this.readCache('running.json', z.object({ url: z.string() }))?.url;
  }

  announce(url: string | undefined): void {
    if (url === undefined) this.delete('running.json');
    else this.write('running.json', { url, pid: process.pid });
  }

  private refuseNewer(): void {
    const version = this.read('home.json', identitySchema.pick({ version: true }))?.version ?? 0;
    if (version <= FORMAT_VERSION) return;
    throw new StagecoachError(
      'home_too_new',
      `${this.folder} has format ${version}; this Stagecoach reads up to ${FORMAT_VERSION}.`,
      'Update Stagecoach, or name another folder with --home.',
    );
  }
}

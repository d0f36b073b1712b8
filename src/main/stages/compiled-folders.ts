import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { sum } from '../../shared/lists.ts';
import { ignore } from '../../shared/waiting.ts';
import type { Part } from '../models/part.ts';

/** What a folder itself counts for, so that empty ones count against the disk limit too. */
const FOLDER_BYTES = 4096;

/** Names are short: vendors' compilers add long ones, and a Windows path may have 260 characters. */
const nameOf = (modelId: string): string => modelId.slice(0, 16);

/** The graphs that accelerators have compiled, in a folder for each model. Those for peers lie under `lent`. */
export class CompiledFolders {
  private readonly lentFolder: string;

  constructor(private readonly folder: string) {
    this.lentFolder = path.join(folder, 'lent');
  }

  folderOf(modelId: string, { start, end }: Part, deviceId: string, isLent: boolean): string {
    const device = createHash('sha256').update(deviceId).digest('hex').slice(0, 8);
    const root = isLent ? this.lentFolder : this.folder;
    return path.join(root, nameOf(modelId), `${start}-${end}-${device}`);
  }

  /** Whether a worker has finished any graph in a stage's folder. It marks each with this file. */
  holdsGraph(folder: string): boolean {
    const entries = entriesOf(folder).flatMap(entriesOf);
    return entries.some((entry) => fs.existsSync(path.join(entry, 'placements.json')));
  }

  /** The folder of each graph that was compiled for peers, of these models or of any. The oldest is first. */
  lentGraphs(modelIds?: readonly string[]): { folder: string; bytes: number }[] {
    return entriesOf(this.lentFolder)
      .filter((folder) => modelIds?.map(nameOf).includes(path.basename(folder)) ?? true)
      .flatMap(entriesOf)
      .flatMap(entriesOf)
      .map((folder) => ({ folder, bytes: bytesOf(folder), atMs: statOf(folder)?.mtimeMs ?? 0 }))
      .sort((a, b) => a.atMs - b.atMs);
  }

  /** Deletes the folders of all other models. */
  async keepOnly(ownIds: readonly string[], lentIds: readonly string[]): Promise<void> {
    const others = (root: string, ids: readonly string[]): string[] =>
      entriesOf(root).filter((folder) => {
        const name = path.basename(folder);
        return /^[0-9a-f]{16}$/.test(name) && !ids.some((id) => nameOf(id) === name);
      });
    for (const folder of [
      ...others(this.folder, ownIds),
      ...others(this.lentFolder, [...ownIds, ...lentIds]),
    ])
      await this.delete(folder);
  }

  /** Deletes all that was compiled of a model, for the owner and for peers. */
  async deleteOf(modelId: string): Promise<void> {
    for (const root of [this.folder, this.lentFolder])
      await this.delete(path.join(root, nameOf(modelId)));
  }

  /** Windows refuses while a worker has a file open; a later sweep deletes the folder then. */
  async delete(folder: string): Promise<void> {
    await fs.promises.rm(folder, { recursive: true }).catch(ignore);
    // This succeeds only if nothing else is in it.
    if (path.dirname(folder).startsWith(this.lentFolder + path.sep))
      await fs.promises.rmdir(path.dirname(folder)).catch(ignore);
  }
}

/** Workers write and delete here meanwhile, so anything may be gone. */
function entriesOf(folder: string): string[] {
  try {
    return fs.readdirSync(folder).map((name) => path.join(folder, name));
  } catch {
    return [];
  }
}

function statOf(entry: string): fs.Stats | undefined {
  try {
    return fs.lstatSync(entry);
  } catch {
    return undefined;
  }
}

function bytesOf(entry: string): number {
  const stats = statOf(entry);
  return stats?.isDirectory()
    ? FOLDER_BYTES + sum(entriesOf(entry).map(bytesOf))
    : (stats?.size ?? 0);
}

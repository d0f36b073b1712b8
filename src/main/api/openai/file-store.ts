// The files of OpenAI's API: the inputs that clients upload for batches, and those batches' results.
import { randomBytes } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { pipeline } from 'node:stream/promises';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { formatSize, GIB, MIB } from '../../../shared/sizes.ts';
import type { Home } from '../../home/home.ts';
import { rename } from '../../home/rename.ts';

const FOLDER = 'files';
export const FILE_LIMITS = {
  bytes: 200 * MIB,
  totalBytes: 10 * GIB,
  count: 10_000,
  seconds: 30 * 24 * 3600,
  /** No client may take the last of the owner's disk. */
  spareBytes: GIB,
};

export const fileSchema = z.object({
  id: z.string().regex(/^file-[0-9a-f]{24}$/),
  object: z.literal('file'),
  bytes: z.int(),
  created_at: z.int(),
  expires_at: z.int(),
  filename: z.string(),
  purpose: z.enum(['batch', 'batch_output']),
  status: z.literal('processed'),
});
const storedSchema = fileSchema.extend({ client: z.string().optional() });
export type StoredFile = z.infer<typeof storedSchema>;

/** Content that is on the disk, and is not listed yet. */
export type Received = Pick<StoredFile, 'id' | 'bytes'>;

export const nowSeconds = (): number => Math.floor(Date.now() / 1000);

/** Each file's content is named by its id, and has its description beside it. */
export class FileStore {
  private loaded: Map<string, StoredFile> | undefined;
  private arrivingBytes = 0;

  constructor(private readonly home: Home) {}

  /** The newest first. */
  list(): StoredFile[] {
    for (const { id, expires_at: end } of this.files.values())
      if (end <= nowSeconds()) this.delete(id);
    return [...this.files.values()].reverse().sort((a, b) => b.created_at - a.created_at);
  }

  get(id: string, param?: string): StoredFile {
    const file = this.files.get(id);
    if (file && file.expires_at > nowSeconds()) return file;
    const message = `There is no file "${id.slice(0, 100)}".`;
    throw new StagecoachError('not_found', message, 'It may have expired.', param);
  }

  pathOf(id: string): string {
    return this.home.path(FOLDER, id);
  }

  /** Throws if the files would pass their limits with so many bytes more. */
  checkRoom(bytes = 0): void {
    const files = this.list();
    const { bavail, bsize } = fs.statfsSync(this.home.folder);
    const heldBytes = sum(files.map((file) => file.bytes)) + this.arrivingBytes + bytes;
    if (files.length >= FILE_LIMITS.count || heldBytes > FILE_LIMITS.totalBytes) {
      const limits = `${FILE_LIMITS.count} files or ${formatSize(FILE_LIMITS.totalBytes)}`;
      throw new StagecoachError(
        'storage_full',
        `This server keeps up to ${limits}.`,
        'Delete some files.',
      );
    }
    if (bavail * bsize - this.arrivingBytes - bytes >= FILE_LIMITS.spareBytes) return;
    throw new StagecoachError(
      'storage_full',
      "The server's disk is nearly full.",
      'Delete some files.',
    );
  }

  /** `mostBytes` counts as taken while the content arrives. */
  async receive(
    content: AsyncIterable<string | Uint8Array>,
    mostBytes = 0,
    id = `file-${randomBytes(12).toString('hex')}`,
  ): Promise<Received> {
    this.delete(id);
    const partial = `${this.pathOf(id)}.part`;
    this.arrivingBytes += mostBytes;
    try {
      await fs.promises.mkdir(path.dirname(partial), { recursive: true, mode: 0o700 });
      await pipeline(content, fs.createWriteStream(partial, { mode: 0o600, flush: true }));
      await rename(partial, this.pathOf(id));
      return { id, bytes: (await fs.promises.stat(this.pathOf(id))).size };
    } finally {
      this.arrivingBytes -= mostBytes;
      await fs.promises.rm(partial, { force: true });
    }
  }

  add(
    received: Received,
    facts: Pick<StoredFile, 'filename' | 'purpose' | 'client'>,
    seconds = FILE_LIMITS.seconds,
  ): StoredFile {
    const times = { created_at: nowSeconds(), expires_at: nowSeconds() + seconds };
    const file: StoredFile = {
      ...received,
      object: 'file',
      ...times,
      ...facts,
      status: 'processed',
    };
    this.home.write(path.join(FOLDER, `${file.id}.json`), file);
    this.files.set(file.id, file);
    return file;
  }

  delete(id: string): void {
    this.files.delete(id);
    for (const file of [`${this.pathOf(id)}.json`, this.pathOf(id)])
      fs.rmSync(file, { force: true });
  }

  /** The first use also deletes what a kill has left of an upload. */
  private get files(): Map<string, StoredFile> {
    if (this.loaded) return this.loaded;
    const { home } = this;
    const folder = home.path(FOLDER);
    const names = fs.statSync(folder, { throwIfNoEntry: false })?.isDirectory()
      ? fs.readdirSync(folder)
      : [];
    this.loaded = new Map();
    for (const name of names.filter((one) => /^file-[0-9a-f]{24}\.json$/.test(one))) {
      const file = home.readOrSetAside(path.join(FOLDER, name), storedSchema);
      if (file && name === `${file.id}.json`) this.loaded.set(file.id, file);
    }
    const described = new Set(names.map((name) => /^(.*)\.json(\.damaged.*)?$/.exec(name)?.[1]));
    for (const name of names.filter((one) => /^file-[0-9a-f]{24}(\..*(part|tmp))?$/.test(one)))
      if (!described.has(name)) fs.rmSync(path.join(folder, name), { force: true });
    return this.loaded;
  }
}

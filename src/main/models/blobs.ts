import { createHash, randomUUID, type Hash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import { formatSize, MIB } from '../../shared/sizes.ts';
import { rename } from '../home/rename.ts';
import type { BlobRef } from './manifest.ts';

const CHUNK_BYTES = 4 * MIB;
/** Hashing this much holds the event loop for a millisecond or two. */
const HASHED_BYTES = MIB;

export type Chunks = Iterable<Uint8Array> | AsyncIterable<Uint8Array>;

export function sha256(bytes: Uint8Array): string {
  return createHash('sha256').update(bytes).digest('hex');
}

/** What has arrived of a peer's file. It outlasts a restart, so that the transfer can resume. */
export function partialName(hash: string): string {
  return `${hash}.part`;
}

/** Whether reading a blob failed for what is on the disk, and not for a passing reason. */
export function isDamage(error: unknown): boolean {
  const code = codeOf(error);
  return code === 'file_damaged' || code === 'ENOENT' || code === 'EIO';
}

/** A range of a file, in pieces that share one buffer: each is good until the next is asked for. */
export async function* readRange(
  file: string,
  offset: number,
  length: number,
  chunkBytes = CHUNK_BYTES,
  buffer: Buffer = Buffer.allocUnsafeSlow(Math.min(length, chunkBytes)),
): AsyncGenerator<Buffer> {
  const handle = await fs.promises.open(file);
  try {
    for (let done = 0; done < length; done += buffer.length) {
      const wanted = Math.min(buffer.length, length - done);
      const { bytesRead } = await handle.read(buffer, 0, wanted, offset + done);
      if (bytesRead < wanted) {
        const message = `"${path.basename(file)}" ends at byte ${offset + done + bytesRead} of ${offset + length}.`;
        throw new StagecoachError('file_damaged', message, 'Fetch or import it again.');
      }
      yield buffer.subarray(0, wanted);
    }
  } finally {
    await handle.close();
  }
}

/** A range of a file, in one piece. `into` must have room for it. */
export async function readBytes(
  file: string,
  offset: number,
  length: number,
  into?: Buffer,
): Promise<Buffer> {
  for await (const bytes of readRange(file, offset, length, length, into)) return bytes;
  return Buffer.alloc(0);
}

/** The digest, in hex, of a file's first `bytes`. */
export async function hashFile(
  file: string,
  bytes: number,
  hash: Hash = createHash('sha256'),
): Promise<string> {
  for await (const chunk of readRange(file, 0, bytes, HASHED_BYTES)) hash.update(chunk);
  return hash.digest('hex');
}

/** A flat folder of files named by their SHA-256, so that a stored graph finds its weights beside it. */
export class Blobs {
  constructor(readonly folder: string) {
    fs.mkdirSync(folder, { recursive: true });
  }

  pathOf(hash: string): string {
    return path.join(this.folder, hash);
  }

  has({ hash, bytes }: BlobRef): boolean {
    return fs.statSync(this.pathOf(hash), { throwIfNoEntry: false })?.size === bytes;
  }

  /** Whether a blob is here with the content that its name says. It reads all of it. */
  async isSound(hash: string): Promise<boolean> {
    const file = this.pathOf(hash);
    try {
      const { size } = await fs.promises.stat(file);
      return (await hashFile(file, size)) === hash;
    } catch (error) {
      if (isDamage(error)) return false;
      throw error;
    }
  }

  /** Reads a small blob whole, and checks it. */
  async read(hash: string): Promise<Buffer> {
    const bytes = await fs.promises.readFile(this.pathOf(hash));
    if (sha256(bytes) === hash) return bytes;
    const message = `The stored file ${this.pathOf(hash)} is damaged.`;
    throw new StagecoachError('file_damaged', message, 'Try again, or add the model again.');
  }

  /** The blob appears whole or not at all. `check` can refuse it by throwing. */
  async write(chunks: Chunks, check?: (blob: BlobRef) => void): Promise<BlobRef> {
    const temporary = this.pathOf(`${randomUUID()}.tmp`);
    const hash = createHash('sha256');
    let bytes = 0;
    const handle = await fs.promises.open(temporary, 'wx');
    try {
      try {
        for await (const chunk of chunks) {
          // The chunk is hashed here while another thread writes it.
          const written = handle.writeFile(chunk);
          hash.update(chunk);
          bytes += chunk.length;
          await written;
        }
        // Otherwise a power cut could leave a file of the right name and size, and the wrong content.
        await handle.datasync();
      } finally {
        await handle.close();
      }
      const blob = { hash: hash.digest('hex'), bytes };
      check?.(blob);
      await this.adopt(temporary, blob);
      return blob;
    } finally {
      await fs.promises.rm(temporary, { force: true });
    }
  }

  /** Moves in a file with a known hash. That mends a damaged copy, if one is here. */
  async adopt(file: string, blob: BlobRef): Promise<void> {
    await this.moveIn(file, blob.hash).catch(async (error: unknown) => {
      // Windows can't replace a file that a worker has mapped.
      if (!(await this.isSound(blob.hash))) throw error;
    });
  }

  protected moveIn(file: string, hash: string): Promise<void> {
    const target = this.pathOf(hash);
    // A blob that exists already may be mapped by a worker, so retrying the rename would not help.
    return rename(file, target, () => fs.existsSync(target));
  }
}

export function freeDiskBytes(folder: string): number {
  const { bavail, bsize } = fs.statfsSync(folder);
  return bavail * bsize;
}

export function checkFreeSpace(folder: string, neededBytes: number): void {
  const freeBytes = freeDiskBytes(folder);
  if (freeBytes >= neededBytes) return;
  throw new StagecoachError(
    'disk_full',
    `The model needs ${formatSize(neededBytes)} of disk; ${folder} has ${formatSize(freeBytes)} free.`,
    'Free some space, or name a home on another disk with --home.',
  );
}

/** The size of the disk that holds a folder. */
export function diskBytes(folder: string): number {
  const { blocks, bsize } = fs.statfsSync(folder);
  return blocks * bsize;
}

import { createHash } from 'node:crypto';
import { Header } from 'tar/header';
import { sum } from '../../shared/lists.ts';
import { MIB } from '../../shared/sizes.ts';
import { readRange, type Blobs, type Chunks } from './blobs.ts';
import type { BlobRef } from './manifest.ts';
import { SHARD_INDEX, type ShardIndex } from './shard-files.ts';

const TAR_BLOCK_BYTES = 512;
const TAR_END_BYTES = 2 * TAR_BLOCK_BYTES;
/** Hashing this much holds the event loop for a millisecond or two. */
const CHUNK_BYTES = MIB;

interface Member {
  readonly path: string;
  readonly size: number;
  readonly read: () => Chunks;
}

function paddingOf(size: number): number {
  return (TAR_BLOCK_BYTES - (size % TAR_BLOCK_BYTES)) % TAR_BLOCK_BYTES;
}

/** A shard as a tar. Its bytes are always the same, so their hash can be sent ahead of them. */
export class ShardArchive {
  readonly bytes: number;
  private readonly members: readonly Member[];
  private hash: Promise<string> | undefined;

  constructor(index: ShardIndex, blobs: Blobs, files: readonly BlobRef[]) {
    const text = Buffer.from(JSON.stringify(index));
    this.members = [
      { path: SHARD_INDEX, size: text.length, read: () => [text] },
      ...files.map(({ hash, bytes }) => ({
        path: `blobs/${hash}`,
        size: bytes,
        read: () => readRange(blobs.pathOf(hash), 0, bytes, CHUNK_BYTES),
      })),
    ];
    const sizes = this.members.map(({ size }) => TAR_BLOCK_BYTES + size + paddingOf(size));
    this.bytes = sum(sizes) + TAR_END_BYTES;
  }

  /** The SHA-256 of the whole tar, in hex. */
  checksum(): Promise<string> {
    const compute = async (): Promise<string> => {
      const hash = createHash('sha256');
      for await (const chunk of this.read()) hash.update(chunk);
      return hash.digest('hex');
    };
    return (this.hash ??= compute().catch((error: unknown) => {
      this.hash = undefined;
      throw error;
    }));
  }

  async *read(): AsyncGenerator<Buffer> {
    for (const { path, size, read } of this.members) {
      const header = Buffer.alloc(TAR_BLOCK_BYTES);
      new Header({ path, size, type: 'File', mode: 0o644, mtime: new Date(0) }).encode(header);
      yield header;
      // Copied, because the pieces of a range share one buffer.
      for await (const chunk of read()) yield Buffer.from(chunk);
      yield Buffer.alloc(paddingOf(size));
    }
    yield Buffer.alloc(TAR_END_BYTES);
  }
}

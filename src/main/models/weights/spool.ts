import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import { sum } from '../../../shared/lists.ts';
import { MIB } from '../../../shared/sizes.ts';
import { readRange, type Blobs } from '../blobs.ts';

const MOST_HELD_BYTES = 2 * MIB;

/** Bytes that wait while another file is written. A stack of experts can have 130 MB of scales alone. */
export class Spool {
  private readonly file: string;
  private readonly held: Uint8Array[] = [];
  private fileBytes = 0;

  constructor(blobs: Blobs) {
    this.file = blobs.pathOf(`${randomUUID()}.tmp`);
  }

  async add(bytes: Uint8Array): Promise<void> {
    if (bytes.length > 0) this.held.push(bytes);
    if (sum(this.held.map(({ length }) => length)) < MOST_HELD_BYTES) return;
    const joined = Buffer.concat(this.held.splice(0));
    this.fileBytes += joined.length;
    await fs.promises.appendFile(this.file, joined);
  }

  async *chunks(): AsyncGenerator<Uint8Array> {
    if (this.fileBytes > 0) yield* readRange(this.file, 0, this.fileBytes, MOST_HELD_BYTES);
    yield Buffer.concat(this.held);
  }

  async close(): Promise<void> {
    if (this.fileBytes > 0) await fs.promises.rm(this.file, { force: true });
  }
}

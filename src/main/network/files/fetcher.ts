import { createHash } from 'node:crypto';
import fs from 'node:fs';
import { buffer } from 'node:stream/consumers';
import type { z } from 'zod';
import { KIB, MIB } from '../../../shared/sizes.ts';
import { ignore, unlessAborted } from '../../../shared/waiting.ts';
import { partialName, readRange, sha256, type Blobs } from '../../models/blobs.ts';
import type { BlobRef } from '../../models/manifest.ts';
import type { Link } from '../links/links.ts';
import { FETCH } from '../methods.ts';
import { peerFailed } from '../peer-errors.ts';

/** How many pieces of a file are asked for ahead. This is the transfer's back-pressure. */
const PIECES_IN_FLIGHT = 4;
const MAX_MANIFEST_BYTES = 8 * MIB;

export interface Watch {
  readonly signal: AbortSignal;
  /** Throws while nothing may be fetched. */
  readonly checkAllowed?: () => Promise<void>;
  readonly onBytes?: (count: number) => void;
}

/** Gets the files of one model from one peer. */
export class Fetcher {
  /** Small until the peer has said what its upload limit allows. */
  private pieceBytes = 16 * KIB;

  constructor(
    private readonly link: Link,
    private readonly model: string,
  ) {}

  /** Throws unless the peer has the model, and shares it. */
  async manifestBytes(): Promise<number> {
    const { total_bytes: bytes } = await this.ask(this.model, MAX_MANIFEST_BYTES);
    if (bytes <= MAX_MANIFEST_BYTES) return bytes;
    throw peerFailed(`A manifest has ${bytes} bytes; the limit is ${MAX_MANIFEST_BYTES}.`);
  }

  async manifest(watch: Watch): Promise<Buffer> {
    const blob = { hash: this.model, bytes: await this.manifestBytes() };
    const bytes = await buffer(this.pieces(blob, 0, watch));
    if (sha256(bytes) === blob.hash) return bytes;
    throw peerFailed(`The file ${blob.hash} arrived with other content.`);
  }

  /** Goes on from what has arrived earlier, and stores the file if its content has its hash. */
  async store(blobs: Blobs, blob: BlobRef, watch: Watch): Promise<void> {
    const file = blobs.pathOf(partialName(blob.hash));
    const hash = createHash('sha256');
    const handle = await fs.promises.open(file, 'a');
    let earlierBytes: number;
    try {
      earlierBytes = fs.fstatSync(handle.fd).size;
      if (earlierBytes > 0)
        for await (const chunk of readRange(file, 0, earlierBytes)) hash.update(chunk);
      for await (const piece of this.pieces(blob, earlierBytes, watch)) {
        // The piece is hashed here while another thread writes it.
        const written = handle.writeFile(piece);
        hash.update(piece);
        await written;
      }
      await handle.datasync();
    } finally {
      await handle.close();
    }
    if (hash.digest('hex') === blob.hash && earlierBytes <= blob.bytes)
      return blobs.adopt(file, blob);
    await fs.promises.rm(file);
    // The damage may be in the part from an earlier attempt, so fetch the whole file once more.
    if (earlierBytes > 0) return this.store(blobs, blob, watch);
    throw peerFailed(`The file ${blob.hash} arrived with other content.`);
  }

  private async *pieces(
    { hash, bytes }: BlobRef,
    from: number,
    { signal, checkAllowed, onBytes }: Watch,
  ): AsyncGenerator<Uint8Array> {
    const ahead: { reply: Promise<{ data: Uint8Array }>; length: number }[] = [];
    for (let offset = from; ;) {
      if (offset < bytes) await checkAllowed?.();
      for (; offset < bytes && ahead.length < PIECES_IN_FLIGHT; offset += this.pieceBytes) {
        const reply = this.ask(hash, offset);
        reply.catch(ignore);
        ahead.push({ reply, length: Math.min(this.pieceBytes, bytes - offset) });
      }
      const next = ahead.shift();
      if (!next) return;
      const { data } = await unlessAborted(next.reply, signal);
      if (data.length !== next.length) throw peerFailed(`The file ${hash} has another size there.`);
      onBytes?.(data.length);
      yield data;
    }
  }

  private async ask(hash: string, offset: number): Promise<z.output<typeof FETCH.reply>> {
    const { link, model, pieceBytes: length } = this;
    link.usedAtMs = performance.now();
    const reply = await link.bulk.request(FETCH, { model, hash, offset, length });
    this.pieceBytes = reply.piece_bytes;
    return reply;
  }
}

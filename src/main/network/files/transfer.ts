import fs from 'node:fs';
import { StagecoachError } from '../../../shared/errors.ts';
import { MIB } from '../../../shared/sizes.ts';
import { ignore, unlessAborted } from '../../../shared/waiting.ts';
import { readRange, type Blobs } from '../../models/blobs.ts';
import { blobsOf, type BlobRef } from '../../models/manifest.ts';
import type { Store } from '../../models/store.ts';
import { peerFailed, type Connection } from '../links/connection.ts';
import { FETCH, FETCH_PIECE_BYTES } from '../methods.ts';
import type { UploadLimit } from './upload-limit.ts';

/** How many pieces are asked for ahead. This is the transfer's back-pressure. */
const PIECES_IN_FLIGHT = 4;
const MAX_MANIFEST_BYTES = 8 * MIB;

/** Gives a member the files of this host's shared models, and nothing else. */
export function serveBlobs(bulk: Connection, store: Store, upload: UploadLimit): void {
  bulk.handle(FETCH, async ({ model: id, hash, offset, length: wanted }) => {
    const model = store.entries().some((entry) => entry.id === id)
      ? await store.model(id)
      : undefined;
    const isListed =
      model && (hash === id || blobsOf(model.manifest).some((blob) => blob.hash === hash));
    if (!isListed || model.isPrivate) {
      throw new StagecoachError(
        'model_not_found',
        'No shared model has that file.',
        'Add the model again.',
      );
    }
    const file = store.blobs.pathOf(hash);
    const { size } = await fs.promises.stat(file);
    const length = Math.max(Math.min(wanted, size - offset), 0);
    if (length > 0) await upload.pass(length, bulk.ended);
    let data: Uint8Array = new Uint8Array();
    for await (const piece of readRange(file, offset, length)) data = piece;
    return { data, total_bytes: size, piece_bytes: upload.pieceBytes };
  });
}

/** Gets models' files from one peer. */
export class Fetcher {
  private pieceBytes = FETCH_PIECE_BYTES;

  constructor(
    private readonly bulk: Connection,
    private readonly blobs: Blobs,
    /** Throws while nothing may be fetched. */
    readonly checkAllowed: () => Promise<void>,
  ) {}

  async fetchManifest(model: string): Promise<void> {
    // Also when the manifest is here: that shows that the peer has the model, and shares it.
    const { total_bytes: bytes } = await this.ask(model, model, MAX_MANIFEST_BYTES);
    if (bytes > MAX_MANIFEST_BYTES)
      throw peerFailed(`A manifest has ${bytes} bytes; the limit is ${MAX_MANIFEST_BYTES}.`);
    const blob = { hash: model, bytes };
    if (!this.blobs.has(blob)) await this.fetch(model, blob, this.bulk.ended, ignore);
  }

  /** Stores a file of a model, if its content has the hash that was asked for. */
  async fetch(
    model: string,
    wanted: BlobRef,
    signal: AbortSignal,
    onBytes: (count: number) => void,
  ): Promise<void> {
    await this.blobs.write(this.pieces(model, wanted, signal, onBytes), ({ hash, bytes }) => {
      if (hash !== wanted.hash || bytes !== wanted.bytes)
        throw peerFailed(`The file ${wanted.hash} arrived with other content.`);
    });
  }

  private async *pieces(
    model: string,
    { hash, bytes }: BlobRef,
    signal: AbortSignal,
    onBytes: (count: number) => void,
  ): AsyncGenerator<Uint8Array> {
    const ahead: Promise<{ data: Uint8Array }>[] = [];
    for (let offset = 0; ;) {
      if (offset < bytes) await this.checkAllowed();
      for (; offset < bytes && ahead.length < PIECES_IN_FLIGHT; offset += this.pieceBytes) {
        const piece = this.ask(model, hash, offset, Math.min(this.pieceBytes, bytes - offset));
        piece.catch(ignore);
        ahead.push(piece);
      }
      const next = ahead.shift();
      if (!next) return;
      const { data } = await unlessAborted(next, signal);
      onBytes(data.length);
      yield data;
    }
  }

  private async ask(
    model: string,
    hash: string,
    offset: number,
    maxBytes = 0,
  ): Promise<{ data: Uint8Array; total_bytes: number }> {
    const reply = await this.bulk.request(FETCH, { model, hash, offset, length: this.pieceBytes });
    this.pieceBytes = reply.piece_bytes;
    return { ...reply, data: reply.data.subarray(0, maxBytes) };
  }
}

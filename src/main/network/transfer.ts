import fs from 'node:fs';
import { StagecoachError } from '../../shared/errors.ts';
import { MIB } from '../../shared/sizes.ts';
import { ignore } from '../../shared/waiting.ts';
import { readRange, type Blobs } from '../models/blobs.ts';
import { blobsOf, type BlobRef } from '../models/manifest.ts';
import type { Store } from '../models/store.ts';
import { peerFailed, type Connection } from './connection.ts';
import { FETCH, FETCH_PIECE_BYTES } from './methods.ts';

/** How many pieces are asked for ahead. This is the transfer's back-pressure. */
const PIECES_IN_FLIGHT = 4;
const MAX_MANIFEST_BYTES = 8 * MIB;

/** Gives a member the files of this host's shared models, and nothing else. */
export function serveBlobs(bulk: Connection, store: Store): void {
  bulk.handle(FETCH, async ({ model: id, hash, offset }) => {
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
    const length = Math.max(Math.min(FETCH_PIECE_BYTES, size - offset), 0);
    let data: Uint8Array = new Uint8Array();
    for await (const piece of readRange(file, offset, length)) data = piece;
    return { data, total_bytes: size };
  });
}

export interface Fetch {
  readonly bulk: Connection;
  readonly blobs: Blobs;
  /** The id of the model that the files belong to. */
  readonly model: string;
  readonly signal: AbortSignal;
}

/** Stores a file from a peer, if its content has the hash that was asked for. */
export async function fetchBlob(
  { bulk, blobs, model, signal }: Fetch,
  { hash, bytes }: BlobRef,
  onBytes: (count: number) => void = ignore,
): Promise<void> {
  async function* pieces(): AsyncGenerator<Uint8Array> {
    const ahead: Promise<{ data: Uint8Array }>[] = [];
    for (let offset = 0; offset < bytes || ahead.length > 0;) {
      for (; offset < bytes && ahead.length < PIECES_IN_FLIGHT; offset += FETCH_PIECE_BYTES) {
        const piece = bulk.request(FETCH, { model, hash, offset });
        piece.catch(ignore);
        ahead.push(piece);
      }
      const { data = new Uint8Array() } = (await ahead.shift()) ?? {};
      signal.throwIfAborted();
      onBytes(data.length);
      yield data.subarray(0, FETCH_PIECE_BYTES);
    }
  }
  await blobs.write(pieces(), (blob) => {
    if (blob.hash !== hash || blob.bytes !== bytes)
      throw peerFailed(`The file ${hash} arrived with other content.`);
  });
}

export async function fetchManifest(fetch: Fetch): Promise<void> {
  const { bulk, blobs, model } = fetch;
  // Also when the manifest is here: that shows that the peer has the model, and shares it.
  const { total_bytes: bytes } = await bulk.request(FETCH, {
    model,
    hash: model,
    offset: MAX_MANIFEST_BYTES,
  });
  if (bytes > MAX_MANIFEST_BYTES)
    throw peerFailed(`A manifest has ${bytes} bytes; the limit is ${MAX_MANIFEST_BYTES}.`);
  if (!blobs.has({ hash: model, bytes })) await fetchBlob(fetch, { hash: model, bytes });
}

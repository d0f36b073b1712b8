import fs from 'node:fs';
import { promisify } from 'node:util';
import { ignore, settlesWithin } from '../../../shared/waiting.ts';
import type { Store } from '../../models/store.ts';
import type { Link } from '../links/links.ts';
import { FETCH } from '../methods.ts';
import { errorOfCode } from '../peer-errors.ts';
import type { UploadLimit } from './upload-limit.ts';

const read = promisify(fs.read);

/** How long to wait for a file's hash check. After that it is sent anyway: the peer checks it too. */
const CHECK_WAIT_MS = 1_000;

async function isOffered(
  store: Store,
  model: string,
  hash: string,
  isFirstPiece: boolean,
): Promise<boolean> {
  const isKnown = store.entriesOf(model).length > 0 || store.lentIds().includes(model);
  if (!isKnown || store.isPrivate(model)) return false;
  await store.manifest(model).catch(ignore);
  const file = store.filesOf(model).find((listed) => listed.hash === hash);
  if (!file || !store.isShareable(hash)) return false;
  if (isFirstPiece) await settlesWithin(store.blobs.findDamaged([file]), CHECK_WAIT_MS);
  return store.isShareable(hash);
}

/** Gives a member what this host stores of shared models, and nothing else. */
export function serveFiles(link: Link, store: Store, upload: UploadLimit): void {
  link.bulk.handle(FETCH, async ({ model, hash, offset, length: wanted }) => {
    link.usedAtMs = performance.now();
    if (!(await isOffered(store, model, hash, offset === 0))) throw errorOfCode('model_not_found');
    // Only the read is asynchronous. For the other calls, the thread pool costs more than the call.
    const descriptor = fs.openSync(store.blobs.pathOf(hash), 'r');
    try {
      const { size } = fs.fstatSync(descriptor);
      const length = Math.max(Math.min(wanted, size - offset), 0);
      if (length > 0) await upload.pass(length, link.bulk.ended);
      const buffer = Buffer.allocUnsafeSlow(length);
      const { bytesRead } = await read(descriptor, buffer, 0, length, offset);
      const data = buffer.subarray(0, bytesRead);
      return { data, total_bytes: size, piece_bytes: upload.pieceBytes };
    } finally {
      fs.closeSync(descriptor);
    }
  });
}

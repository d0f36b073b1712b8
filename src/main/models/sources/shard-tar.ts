import fs from 'node:fs';
import path from 'node:path';
import { codeOf, messageOf, parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { checkTextSize, readJson } from '../../home/text-files.ts';
import { Blobs, checkFreeSpace, hashFile } from '../blobs.ts';
import { parseManifest, totalBytes, type BlobRef } from '../manifest.ts';
import { upgradeManifest } from '../migration.ts';
import { blocksOfShard, filesOfShard, SHARD_INDEX, shardIndexSchema } from '../shard-files.ts';
import type { ImportRequest, ImportResult, Report } from './job.ts';

const MAGIC = { text: 'ustar', offset: 257 };
const MAX_ENTRIES = 200_000;
const REMEDY = 'Download it again, and compare its SHA-256 with X-Meshnet-Shard-Checksum.';

/** By its content, because a download can have any name. */
export function isTar(source: string): boolean {
  if (!path.isAbsolute(source) || !fs.statSync(source, { throwIfNoEntry: false })?.isFile())
    return false;
  const found = Buffer.alloc(MAGIC.text.length);
  const descriptor = fs.openSync(source, 'r');
  fs.readSync(descriptor, found, 0, found.length, MAGIC.offset);
  fs.closeSync(descriptor);
  return found.toString() === MAGIC.text;
}

/** Stages the files of a shard's tar, each checked against its hash. */
export async function importShardTar(
  { source, stagingFolder, quantize, asGraph }: ImportRequest,
  report: Report,
): Promise<ImportResult> {
  const shown = `"${path.basename(source)}"`;
  const damaged = (how: string): StagecoachError =>
    new StagecoachError('file_damaged', `${shown} is damaged: ${how}.`, REMEDY);
  if (asGraph || (quantize ?? 'none') !== 'none') {
    const message = `${shown} is a tar, which can be neither run as a graph nor quantised.`;
    throw new StagecoachError('invalid_request', message, "Add a shard's tar as it is.");
  }
  report({ text: 'Unpacking' });
  await unpack(source, stagingFolder).catch((error: unknown) => {
    throw error instanceof StagecoachError || codeOf(error) === 'ENOSPC'
      ? error
      : damaged(messageOf(error));
  });
  const indexFile = path.join(stagingFolder, SHARD_INDEX);
  if (!fs.existsSync(indexFile)) {
    const message = `${shown} is a tar without a ${SHARD_INDEX}, so it is no shard from Stagecoach.`;
    throw new StagecoachError('file_unreadable', message, 'Unpack it, and add the folder.');
  }
  const index = parseOrThrow(shardIndexSchema, readJson(indexFile, { shownName: SHARD_INDEX }), {
    code: 'manifest_invalid',
    subject: `The ${SHARD_INDEX} of ${shown}`,
    remedy: 'Update Stagecoach, or download the shard again.',
  });
  const { model, shard_start: first, shard_end: last } = index;
  const blobs = new Blobs(path.join(stagingFolder, 'blobs'));
  const check = async (blob: BlobRef): Promise<void> => {
    if (!blobs.has(blob)) throw damaged(`its file ${blob.hash} is missing or cut short`);
    if ((await hashFile(blobs.pathOf(blob.hash), blob.bytes)) !== blob.hash)
      throw damaged(`its file ${blob.hash} has changed`);
  };
  const manifestBytes = fs.statSync(blobs.pathOf(index.id), { throwIfNoEntry: false })?.size ?? 0;
  checkTextSize(`The manifest in ${shown}`, manifestBytes);
  await check({ hash: index.id, bytes: manifestBytes });
  const packed = await blobs.read(index.id);
  // The tar may come from an earlier release.
  const upgraded = await upgradeManifest(packed, blobs);
  const id = upgraded ? (await blobs.write([upgraded])).hash : index.id;
  const manifest = parseManifest(id, upgraded ?? packed);
  const files = filesOfShard(blocksOfShard(manifest, { model, first, last }));
  const total = totalBytes(files);
  let done = 0;
  for (const file of files) {
    report({ text: 'Checking', done_bytes: done, total_bytes: total });
    await check(file);
    done += file.bytes;
  }
  const held = [id, ...files.map(({ hash }) => hash)];
  return { id, name: model, shard: { layers: `${first}-${last}`, held } };
}

/** Takes only plain files of the expected names, so that nothing can lead out of the folder. */
async function unpack(file: string, folder: string): Promise<void> {
  checkFreeSpace(folder, fs.statSync(file).size);
  const { extract } = await import('tar');
  let entries = 0;
  await extract({
    file,
    cwd: folder,
    strict: true,
    // The library inflates whatever starts as gzip does, and the disk was checked for the file's size.
    maxDecompressionRatio: 1,
    noMtime: true,
    preserveOwner: false,
    filter: (name, entry) =>
      ++entries <= MAX_ENTRIES &&
      'type' in entry &&
      entry.type === 'File' &&
      (name === SHARD_INDEX || /^blobs\/[0-9a-f]{64}$/.test(name)),
  });
  if (entries > MAX_ENTRIES)
    throw new Error(`it has ${entries} entries, and the limit is ${MAX_ENTRIES}`);
}

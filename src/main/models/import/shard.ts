import fs from 'node:fs';
import path from 'node:path';
import type { Quantization } from '../../../shared/bridge.ts';
import { sum } from '../../../shared/lists.ts';
import { elementCount } from '../../../shared/tensor.ts';
import { readJson, writeJson } from '../../home/text-files.ts';
import { Blobs } from '../blobs.ts';
import { readSafetensors } from '../checkpoint/safetensors.ts';
import { storeWeight, type Weight } from '../checkpoint/weights.ts';
import type { BlobRef } from '../manifest.ts';
import type { Job } from './job.ts';

type Weights = [string, Weight][];

/**
 * Converts one shard, and discards it. What was made of a downloaded shard is kept until the import
 * succeeds, so that another attempt need not fetch it again.
 */
export async function convertShard(
  job: Job,
  shard: string,
  quantization: Quantization,
  onProgress: (share: number) => void,
): Promise<Weights> {
  const kept = job.files.folderForResults(shard);
  if (kept === undefined) return convert(job, shard, quantization, onProgress);
  const blobs = new Blobs(kept);
  const list = path.join(kept, `${quantization}.json`);
  if (!(await isWhole(list, blobs)))
    writeJson(list, await convert({ ...job, blobs }, shard, quantization, onProgress));
  job.files.discard(shard);
  const weights = readJson(list) as Weights;
  for (const blob of blobsIn(weights)) {
    const [from, to] = [blobs.pathOf(blob.hash), job.blobs.pathOf(blob.hash)];
    // Some file systems have no links.
    if (!job.blobs.has(blob))
      await fs.promises.link(from, to).catch(() => fs.promises.copyFile(from, to));
  }
  return weights;
}

function blobsIn(weights: Weights): BlobRef[] {
  return weights.flatMap(([, { data, quantized }]) =>
    quantized ? [data, quantized.scales] : [data],
  );
}

/** A host that was killed while it deleted these may have left the list without its files. */
async function isWhole(list: string, blobs: Blobs): Promise<boolean> {
  if (!fs.existsSync(list)) return false;
  for (const { hash } of blobsIn(readJson(list) as Weights))
    if (!(await blobs.isSound(hash))) return false;
  return true;
}

async function convert(
  { files, blobs }: Job,
  shard: string,
  quantization: Quantization,
  onProgress: (share: number) => void,
): Promise<Weights> {
  const tensors = await readSafetensors(await files.open(shard), shard);
  const total = sum(tensors.map(({ shape }) => elementCount(shape)));
  const weights: Weights = [];
  let done = 0;
  for (const tensor of tensors) {
    onProgress(done / total);
    weights.push([
      tensor.name.replace(/^model\./, ''),
      await storeWeight(blobs, tensor, quantization),
    ]);
    done += elementCount(tensor.shape);
  }
  return weights;
}

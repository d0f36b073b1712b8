import fs from 'node:fs';
import path from 'node:path';
import { sum } from '../../../shared/lists.ts';
import { elementCount } from '../../../shared/tensor.ts';
import { readJson, writeJson } from '../../home/text-files.ts';
import { Blobs } from '../blobs.ts';
import { balanceOf, isMeasured, measureFactors } from '../checkpoint/balance.ts';
import { formatOf, type Recipe } from '../checkpoint/formats.ts';
import { float32Tensor, readSafetensors } from '../checkpoint/safetensors.ts';
import { blobsOfWeight, storeWeight, type Weight } from '../checkpoint/weights.ts';
import type { BlobRef } from '../manifest.ts';
import type { Job } from './job.ts';

/** What is left of a shard, by the tensors' names. */
export interface ConvertedShard {
  readonly weights: [string, Weight][];
  /** Still float32, because their balance depends on a tensor in another shard. */
  readonly waiting: [string, Weight][];
  readonly factors: [string, number[]][];
}

/** Raised when a shard's results change, so that those of an earlier version are not mixed in. */
const RESULTS_VERSION = 2;

/**
 * Converts one shard, and discards it. What was made of a downloaded shard is kept until the import
 * succeeds, so that another attempt need not fetch it again.
 */
export async function convertShard(
  job: Job,
  shard: string,
  recipe: Recipe,
  onProgress: (share: number) => void,
): Promise<ConvertedShard> {
  const kept = job.files.folderForResults(shard);
  if (kept === undefined) return convert(job, shard, recipe, onProgress);
  const blobs = new Blobs(kept);
  const list = path.join(kept, `${recipe.quantization}.${RESULTS_VERSION}.json`);
  if (!(await isWhole(list, blobs)))
    writeJson(list, await convert({ ...job, blobs }, shard, recipe, onProgress));
  job.files.discard(shard);
  const converted = readResults(list);
  for (const blob of blobsIn(converted)) {
    const [from, to] = [blobs.pathOf(blob.hash), job.blobs.pathOf(blob.hash)];
    // Some file systems have no links.
    if (!job.blobs.has(blob))
      await fs.promises.link(from, to).catch(() => fs.promises.copyFile(from, to));
  }
  return converted;
}

/** We wrote this list, and its factors grow with the model. */
function readResults(list: string): ConvertedShard {
  return readJson(list, { limits: { values: Infinity, structures: Infinity } }) as ConvertedShard;
}

function blobsIn({ weights, waiting }: ConvertedShard): BlobRef[] {
  return [...weights, ...waiting].flatMap(([, weight]) => blobsOfWeight(weight));
}

/** A host that was killed while it deleted these may have left the list without its files. */
async function isWhole(list: string, blobs: Blobs): Promise<boolean> {
  if (!fs.existsSync(list)) return false;
  for (const { hash } of blobsIn(readResults(list))) if (!(await blobs.isSound(hash))) return false;
  return true;
}

async function convert(
  { files, blobs }: Job,
  shard: string,
  recipe: Recipe,
  onProgress: (share: number) => void,
): Promise<ConvertedShard> {
  const tensors = (await readSafetensors(await files.open(shard), shard)).map((tensor) => ({
    ...tensor,
    name: tensor.name.replace(/^model\./, ''),
  }));
  const balances = recipe.quantization === 'int4';
  const measured = balances ? tensors.filter(isMeasured) : [];
  const total = sum([...measured, ...tensors].map(({ shape }) => elementCount(shape)));
  let done = 0;
  const begin = (shape: readonly number[]): void => {
    onProgress(done / total);
    done += elementCount(shape);
  };

  const factors = new Map<string, number[]>();
  for (const tensor of measured) {
    begin(tensor.shape);
    factors.set(tensor.name, await measureFactors(tensor));
  }
  const converted: ConvertedShard = { weights: [], waiting: [], factors: [...factors] };
  for (const tensor of tensors) {
    const { name, shape } = tensor;
    begin(shape);
    const balance = balances ? balanceOf(name, factors) : {};
    const weight = await storeWeight(
      blobs,
      tensor,
      balance && formatOf(name, shape, recipe),
      balance,
    );
    (balance ? converted.weights : converted.waiting).push([name, weight]);
  }
  return converted;
}

/** All of a checkpoint's weights, the same however it was sharded. */
export async function joinShards(
  blobs: Blobs,
  shards: readonly ConvertedShard[],
  recipe: Recipe,
): Promise<Map<string, Weight>> {
  const weights = new Map(shards.flatMap((shard) => shard.weights));
  const factors = new Map(shards.flatMap((shard) => shard.factors));
  for (const [name, { shape, data }] of shards.flatMap(({ waiting }) => waiting)) {
    const tensor = float32Tensor(name, shape, blobs.pathOf(data.hash));
    // A balance is still unknown only if a matrix is missing, which building the graph then says.
    const balance = balanceOf(name, factors);
    weights.set(name, await storeWeight(blobs, tensor, formatOf(name, shape, recipe), balance));
  }
  return weights;
}

import fs from 'node:fs';
import path from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../../shared/errors.ts';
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

/** What is left of one file of a checkpoint, by the tensors' names. */
export interface ConvertedFile {
  readonly weights: [string, Weight][];
  /** Still float32, because their balance depends on a tensor in another file. */
  readonly waiting: [string, Weight][];
  readonly factors: [string, number[]][];
}

/** Raised when a file's results change, so that those of an earlier version are not mixed in. */
const RESULTS_VERSION = 2;

/**
 * Converts one file, and discards it. What was made of a downloaded file is kept until the import
 * succeeds, so that another attempt need not fetch it again.
 */
export async function convertFile(
  job: Job,
  file: string,
  recipe: Recipe,
  onProgress: (share: number) => void,
): Promise<ConvertedFile> {
  const kept = job.files.folderForResults(file);
  if (kept === undefined) return convert(job, file, recipe, onProgress);
  const blobs = new Blobs(kept);
  const list = path.join(kept, `${recipe.quantization}.${RESULTS_VERSION}.json`);
  if (!(await isWhole(list, blobs)))
    writeJson(list, await convert({ ...job, blobs }, file, recipe, onProgress));
  job.files.discard(file);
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
function readResults(list: string): ConvertedFile {
  return readJson(list, { limits: { values: Infinity, structures: Infinity } }) as ConvertedFile;
}

function blobsIn({ weights, waiting }: ConvertedFile): BlobRef[] {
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
  file: string,
  recipe: Recipe,
  onProgress: (share: number) => void,
): Promise<ConvertedFile> {
  const tensors = (await readSafetensors(await files.open(file), file)).map((tensor) => ({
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
  const converted: ConvertedFile = { weights: [], waiting: [], factors: [...factors] };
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

/** Nothing says which of two tensors of one name is meant. */
function refuseRepeats(weights: readonly [string, Weight][]): void {
  const seen = new Map<string, Weight>();
  for (const [name, weight] of weights) {
    if (!isDeepStrictEqual(blobsOfWeight(seen.get(name) ?? weight), blobsOfWeight(weight))) {
      throw new StagecoachError(
        'file_damaged',
        `The checkpoint has the tensor "${name}" twice, with different values.`,
        'Check that all the safetensors files come from the same save.',
      );
    }
    seen.set(name, weight);
  }
}

/** All of a checkpoint's weights, the same however it was split into files. */
export async function joinFiles(
  blobs: Blobs,
  converted: readonly ConvertedFile[],
  recipe: Recipe,
): Promise<Map<string, Weight>> {
  refuseRepeats(converted.flatMap((file) => [...file.weights, ...file.waiting]));
  const weights = new Map(converted.flatMap((file) => file.weights));
  const factors = new Map(converted.flatMap((file) => file.factors));
  for (const [name, { shape, data }] of converted.flatMap(({ waiting }) => waiting)) {
    const tensor = float32Tensor(name, shape, blobs.pathOf(data.hash));
    // A balance is still unknown only if a matrix is missing, which building the graph then says.
    const balance = balanceOf(name, factors);
    weights.set(name, await storeWeight(blobs, tensor, formatOf(name, shape, recipe), balance));
  }
  return weights;
}

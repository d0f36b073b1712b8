import type { ModelProto } from 'onnx-buf';
import { z } from 'zod';
import type { Quantization } from '../../../shared/bridge.ts';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { architectureOf } from '../checkpoint/config.ts';
import { buildDecoder } from '../checkpoint/decoder-graph.ts';
import { layerBytes, recipeFor } from '../checkpoint/sizes.ts';
import { checkFreeSpace } from '../disk-space.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';
import { convertShard, joinShards, type ConvertedShard } from './shard.ts';

const MAX_SHARDS = 4096;

async function shardsOf({ files }: Job, file: string): Promise<string[]> {
  const index = /\.json$/i.test(file) ? file : besideFile(file, 'model.safetensors.index.json');
  if (!files.has(index)) return [file];
  const { weight_map: shards } = parseOrThrow(
    z.object({ weight_map: z.record(z.string(), z.string()) }),
    await files.json(index),
    { code: 'config_unreadable', subject: index, remedy: 'Download it again.' },
  );
  const names = [...new Set(Object.values(shards).map((shard) => besideFile(index, shard)))];
  if (names.length > 0 && names.length <= MAX_SHARDS) return names.sort();
  const message = `"${index}" names ${names.length} files, and needs 1 to ${MAX_SHARDS}.`;
  throw new StagecoachError('config_unreadable', message, 'Download it again.');
}

/** Turns a safetensors checkpoint into an ONNX decoder, one shard at a time. */
export async function convertCheckpoint(
  job: Job,
  file: string,
  wanted: Quantization | undefined,
): Promise<{ model: ModelProto; note: string }> {
  const { files, blobs, report } = job;
  const architecture = architectureOf(await files.json(besideFile(file, 'config.json')));
  const recipe = recipeFor(architecture, wanted);
  const { quantization, layerCount } = recipe;
  const shards = await shardsOf(job, file);
  // Before the long part, so that what is missing is said at once.
  await files.open(files.near(file, 'tokenizer.json') ?? besideFile(file, 'tokenizer.json'));
  for (const shard of shards.filter((name) => !files.has(name))) await files.open(shard);
  // The layers, with room for the embedding, the stacked copies, and the shard that is on its way.
  const largestBytes = Math.max(
    ...shards.map((shard) => files.sizeOf(shard) + files.bytesToFetch(shard)),
  );
  // Where a layer lies in two shards, its attention or its MLP waits as float32.
  const splitLayers = quantization === 'int4' ? Math.min(shards.length - 1, layerCount) : 0;
  const waitingBytes = splitLayers * layerBytes(architecture, 0, recipeFor(architecture, 'none'));
  checkFreeSpace(
    blobs.folder,
    1.25 * layerCount * layerBytes(architecture, 0, recipe) + waitingBytes + largestBytes,
  );

  const text = quantization === 'none' ? 'Converting to float32' : `Quantising to ${quantization}`;
  const sizes = shards.map((shard) => files.sizeOf(shard));
  const totalBytes = sum(sizes);
  const converted: ConvertedShard[] = [];
  for (const [index, shard] of shards.entries()) {
    const beforeBytes = sum(sizes.slice(0, index));
    const onProgress = (share: number): void => {
      const doneBytes = beforeBytes + Math.floor(share * files.sizeOf(shard));
      report({ text, done_bytes: doneBytes, total_bytes: totalBytes });
    };
    converted.push(await convertShard(job, shard, recipe, onProgress));
  }
  const weights = await joinShards(blobs, converted, recipe);
  const note = `Built from safetensors, with ${quantization === 'none' ? 'float32' : quantization} weights.`;
  return { model: await buildDecoder(architecture, weights, blobs), note };
}

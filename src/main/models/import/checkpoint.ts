import type { ModelProto } from 'onnx-buf';
import { z } from 'zod';
import type { Quantization } from '../../../shared/bridge.ts';
import { parseOrThrow } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { elementCount } from '../../../shared/tensor.ts';
import { architectureOf } from '../checkpoint/config.ts';
import { buildDecoder } from '../checkpoint/decoder-graph.ts';
import { readSafetensors } from '../checkpoint/safetensors.ts';
import { BYTES_PER_WEIGHT, defaultQuantization, weightsInLayers } from '../checkpoint/sizes.ts';
import { storeWeight, type Weight } from '../checkpoint/weights.ts';
import { checkFreeSpace } from '../disk-space.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';

async function shardsOf({ files }: Job, file: string): Promise<string[]> {
  const index = /\.json$/i.test(file) ? file : besideFile(file, 'model.safetensors.index.json');
  if (!files.has(index)) return [file];
  const { weight_map: shards } = parseOrThrow(
    z.object({ weight_map: z.record(z.string(), z.string()) }),
    await files.json(index),
    { code: 'config_unreadable', subject: index, remedy: 'Download it again.' },
  );
  return [...new Set(Object.values(shards))].sort().map((shard) => besideFile(index, shard));
}

/** Turns a safetensors checkpoint into an ONNX decoder, one shard at a time. */
export async function convertCheckpoint(
  job: Job,
  file: string,
  wanted: Quantization | undefined,
): Promise<{ model: ModelProto; note: string }> {
  const { files, blobs, report } = job;
  const architecture = architectureOf(await files.json(besideFile(file, 'config.json')));
  const quantization = wanted ?? defaultQuantization(architecture);
  const shards = await shardsOf(job, file);
  // Before the long part, so that what is missing is said at once.
  await files.open(files.near(file, 'tokenizer.json') ?? besideFile(file, 'tokenizer.json'));
  for (const shard of shards.filter((name) => !files.has(name))) await files.open(shard);
  checkFreeSpace(blobs.folder, weightsInLayers(architecture) * BYTES_PER_WEIGHT[quantization]);

  const text = quantization === 'none' ? 'Converting to float32' : `Quantising to ${quantization}`;
  const totalBytes = sum(shards.map((shard) => files.sizeOf(shard)));
  const weights = new Map<string, Weight>();
  let doneBytes = 0;
  for (const shard of shards) {
    const tensors = await readSafetensors(await files.open(shard), shard);
    const bytesPerElement =
      files.sizeOf(shard) / sum(tensors.map(({ shape }) => elementCount(shape)));
    for (const tensor of tensors) {
      report({ text, done_bytes: Math.floor(doneBytes), total_bytes: totalBytes });
      weights.set(
        tensor.name.replace(/^model\./, ''),
        await storeWeight(blobs, tensor, quantization),
      );
      doneBytes += elementCount(tensor.shape) * bytesPerElement;
    }
    files.discard(shard);
  }
  const note = `Built from safetensors, with ${quantization === 'none' ? 'float32' : quantization} weights.`;
  return { model: await buildDecoder(architecture, weights, blobs), note };
}

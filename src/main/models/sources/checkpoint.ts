import type { ModelProto } from 'onnx-buf';
import type { Quantization } from '../../../shared/bridge.ts';
import { sum } from '../../../shared/lists.ts';
import { architectureOf } from '../checkpoint/config.ts';
import { buildDecoder } from '../checkpoint/decoder-graph.ts';
import { layerBytes, recipeFor } from '../checkpoint/sizes.ts';
import { checkFreeSpace } from '../disk-space.ts';
import { convertFile, joinFiles, type ConvertedFile } from './checkpoint-file.ts';
import { weightFilesOf } from './checkpoint-weights.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';

/** Turns a safetensors checkpoint into an ONNX decoder, one file at a time. */
export async function convertCheckpoint(
  job: Job,
  file: string,
  wanted: Quantization | undefined,
): Promise<{ model: ModelProto; note: string }> {
  const { files, blobs, report } = job;
  const architecture = architectureOf(
    await files.json(files.near(file, 'config.json') ?? besideFile(file, 'config.json')),
  );
  const recipe = recipeFor(architecture, wanted);
  const { quantization, layerCount } = recipe;
  const names = await weightFilesOf(files, file);
  // Before the long part, so that what is missing is said at once.
  await files.open(files.near(file, 'tokenizer.json') ?? besideFile(file, 'tokenizer.json'));
  for (const name of names.filter((name) => !files.has(name))) await files.open(name);
  // The layers, with room for the embedding, the stacked copies, and the file that is on its way.
  const largestBytes = Math.max(
    ...names.map((name) => files.sizeOf(name) + files.bytesToFetch(name)),
  );
  // Where a layer lies in two files, its attention or its MLP waits as float32.
  const splitLayers = quantization === 'int4' ? Math.min(names.length - 1, layerCount) : 0;
  const waitingBytes = splitLayers * layerBytes(architecture, 0, recipeFor(architecture, 'none'));
  checkFreeSpace(
    blobs.folder,
    1.25 * layerCount * layerBytes(architecture, 0, recipe) + waitingBytes + largestBytes,
  );

  const text = quantization === 'none' ? 'Converting to float32' : `Quantising to ${quantization}`;
  const sizes = names.map((name) => files.sizeOf(name));
  const totalBytes = sum(sizes);
  const converted: ConvertedFile[] = [];
  for (const [index, name] of names.entries()) {
    const beforeBytes = sum(sizes.slice(0, index));
    const onProgress = (share: number): void => {
      const doneBytes = beforeBytes + Math.floor(share * files.sizeOf(name));
      report({ text, done_bytes: doneBytes, total_bytes: totalBytes });
    };
    converted.push(await convertFile(job, name, recipe, onProgress));
    // What an earlier attempt made of it may have served in its place.
    files.used.add(name);
  }
  const weights = await joinFiles(blobs, converted, recipe);
  const note = `Built from safetensors, with ${quantization === 'none' ? 'float32' : quantization} weights.`;
  return { model: await buildDecoder(architecture, weights, blobs), note };
}

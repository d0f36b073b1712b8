import type { ModelProto } from 'onnx-buf';
import { z } from 'zod';
import type { Quantization } from '../../../shared/bridge.ts';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { architectureOf } from '../checkpoint/config.ts';
import { buildDecoder } from '../checkpoint/decoder-graph.ts';
import { layerBytes, recipeFor } from '../checkpoint/sizes.ts';
import { checkFreeSpace } from '../disk-space.ts';
import { convertFile, joinFiles, type ConvertedFile } from './checkpoint-file.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';

const MAX_FILES = 4096;

async function weightFilesOf({ files }: Job, file: string): Promise<string[]> {
  const index = /\.json$/i.test(file) ? file : besideFile(file, 'model.safetensors.index.json');
  if (!files.has(index)) return [file];
  const { weight_map: fileOfTensor } = parseOrThrow(
    z.object({ weight_map: z.record(z.string(), z.string()) }),
    await files.json(index),
    { code: 'config_unreadable', subject: index, remedy: 'Download it again.' },
  );
  const names = [...new Set(Object.values(fileOfTensor).map((name) => besideFile(index, name)))];
  if (names.length > 0 && names.length <= MAX_FILES) return names.sort();
  const message = `"${index}" names ${names.length} files, and needs 1 to ${MAX_FILES}.`;
  throw new StagecoachError('config_unreadable', message, 'Download it again.');
}

/** Turns a safetensors checkpoint into an ONNX decoder, one file at a time. */
export async function convertCheckpoint(
  job: Job,
  file: string,
  wanted: Quantization | undefined,
): Promise<{ model: ModelProto; note: string }> {
  const { files, blobs, report } = job;
  const architecture = architectureOf(await files.json(besideFile(file, 'config.json')));
  const recipe = recipeFor(architecture, wanted);
  const { quantization, layerCount } = recipe;
  const names = await weightFilesOf(job, file);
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
  }
  const weights = await joinFiles(blobs, converted, recipe);
  const note = `Built from safetensors, with ${quantization === 'none' ? 'float32' : quantization} weights.`;
  return { model: await buildDecoder(architecture, weights, blobs), note };
}

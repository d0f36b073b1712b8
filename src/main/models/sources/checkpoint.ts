// A safetensors checkpoint as a source of weights.
import type { ModelProto } from 'onnx-buf';
import type { Quantization } from '../../../shared/bridge.ts';
import { greatest } from '../../../shared/lists.ts';
import { checkFreeSpace } from '../blobs.ts';
import { architectureOf } from '../families/architecture.ts';
import { weightFilesOf } from './checkpoint-weights.ts';
import { bytesToConvert, convertWeights, type WeightSource } from './conversion.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';
import { readSafetensors } from './safetensors.ts';

export async function convertCheckpoint(
  job: Job,
  file: string,
  wanted: Quantization | undefined,
): Promise<{ model: ModelProto; note: string }> {
  const { files, blobs } = job;
  const near = (name: string): string => files.near(file, name) ?? besideFile(file, name);
  const architecture = architectureOf(await files.json(near('config.json')));
  const quantization = wanted ?? architecture.defaultQuantization;
  const names = await weightFilesOf(files, file);
  const source: WeightSource = {
    architecture,
    quantization,
    names,
    text: quantization === 'none' ? 'Converting to float32' : `Quantising to ${quantization}`,
    async read(name) {
      const stored = await readSafetensors(await files.open(name), name);
      const all = stored.map((tensor) => ({ ...tensor, ...architecture.identify(tensor.name) }));
      return {
        tensors: all.filter(({ isSkipped }) => !isSkipped),
        unneeded: [...new Set(all.flatMap((tensor) => tensor.unneeded ?? []))],
      };
    },
  };
  // A missing file or a full disk is reported now, and not after the long conversion.
  await files.open(near('tokenizer.json'));
  for (const name of names.filter((name) => !files.has(name))) await files.open(name);
  const largestBytes = greatest(names.map((name) => files.sizeOf(name) + files.bytesToFetch(name)));
  checkFreeSpace(blobs.folder, bytesToConvert(source) + largestBytes);

  const { model, leftOut } = await convertWeights(job, source);
  const weights = quantization === 'none' ? 'float32' : quantization;
  return { model, note: `Built from safetensors, with ${weights} weights.${leftOut}` };
}

// A safetensors checkpoint as a source of weights.
import type { Quantization } from '../../../shared/bridge.ts';
import { sum } from '../../../shared/lists.ts';
import { architectureOf } from '../families/architecture.ts';
import { CheckpointTensors } from './checkpoint-tensors.ts';
import { weightFilesOf } from './checkpoint-weights.ts';
import {
  bytesToConvert,
  checkDisk,
  convertWeights,
  type Converted,
  type WeightSource,
} from './conversion.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';
import { checkpointTower } from './tower.ts';

export async function convertCheckpoint(
  job: Job,
  file: string,
  wanted: Quantization | undefined,
): Promise<Converted & { note: string; contextLimit: number }> {
  const { files } = job;
  const near = (name: string): string => files.near(file, name) ?? besideFile(file, name);
  const architecture = architectureOf(await files.json(near('config.json')));
  const quantization = wanted ?? architecture.defaultQuantization;
  const names = await weightFilesOf(files, file);
  const tensors = new CheckpointTensors(architecture, files, names);
  // Rounding MXFP4 again would only lose, and its values are all that the publisher has.
  const kept = quantization === 'none' ? new Set<string>() : architecture.keptTensors;
  const source: WeightSource = {
    architecture,
    quantization,
    names,
    keeps: (name) => kept.has(name),
    tower: await checkpointTower(files, file, architecture, quantization),
    read: (name) => tensors.read(name),
  };
  const expected = new Map(
    [...architecture.shapes].map(([name, shape]) => [
      name,
      { shape, type: kept.has(name) ? ('MXFP4' as const) : undefined },
    ]),
  );
  // A missing file or a full disk is reported now, and not after the long conversion.
  await files.open(near('tokenizer.json'));
  for (const name of names.filter((name) => !files.has(name))) await files.open(name);
  const ahead = await tensors.fetchedAhead();
  const passingBytes = (name: string): number =>
    files.sizeOf(name) +
    sum([name, ...(ahead.get(name) ?? [])].map((one) => files.bytesToFetch(one)));
  checkDisk(job, source, bytesToConvert(source, expected), passingBytes);

  const converted = await convertWeights(job, source);
  const weights = quantization === 'none' ? 'float32' : quantization;
  const experts = kept.size > 0 ? ', and the experts in MXFP4 as they were published' : '';
  const note = `Built from safetensors, with ${weights} weights${experts}.${converted.leftOut}`;
  return { ...converted, note, contextLimit: architecture.contextLimit };
}

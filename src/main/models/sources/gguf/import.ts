// A GGUF model as a source of weights.
import fs from 'node:fs';
import path from 'node:path';
import type { Quantization } from '../../../../shared/bridge.ts';
import { StagecoachError } from '../../../../shared/errors.ts';
import { sum, uniqueBy } from '../../../../shared/lists.ts';
import { byteCount, elementCount } from '../../../../shared/tensor.ts';
import { storedIn } from '../../layers/decoder.ts';
import type { Found } from '../../layers/graph.ts';
import { keptTypeOf } from '../../weights/kept.ts';
import { rowBytesOf, SOURCE_TYPES, type SourceType } from '../../weights/source-tensor.ts';
import {
  bytesToConvert,
  checkDisk,
  convertWeights,
  type Converted,
  type WeightSource,
} from '../conversion.ts';
import type { Job } from '../job.ts';
import { FolderFiles, type ModelFiles } from '../model-files.ts';
import type { GgufModel } from './model.ts';
import { findGgufTower } from './projector.ts';
import { sourceTensorOf } from './tensors.ts';

/**
 * Without `wanted`, the weights keep their types. `described` holds the config and the tokenizer as
 * transformers would have them. They are written to `folder`, since those beside the file may be another model's.
 */
export async function convertGguf(
  job: Job,
  gguf: GgufModel,
  wanted: Quantization | undefined,
  folder: string,
): Promise<Converted & { note: string; described: ModelFiles }> {
  const { files } = job;
  const { architecture, parts } = gguf;
  const types = typesIn(gguf);
  const rounded = types.filter((type) => SOURCE_TYPES[type].weights > 1);
  if (rounded.length > 0 && (wanted ?? 'none') !== 'none') {
    throw new StagecoachError(
      'invalid_request',
      `"${gguf.header.name}" is quantised already (${rounded.join(', ')}), and would lose more as ${wanted}.`,
      'Leave --quantize out, or add the variant that has the size you want.',
      'quantize',
    );
  }
  const found = await findGgufTower(files, gguf, wanted);
  const projector = typeof found === 'object' ? found : undefined;
  const source: WeightSource = {
    architecture,
    quantization: wanted ?? 'none',
    keeps: wanted ? undefined : () => true,
    isGguf: true,
    names: [...new Set([...parts, ...(projector ? [projector] : [])].map(({ name }) => name))],
    tower: typeof found === 'object' ? found.tower : found,
    async read(name) {
      const { tensors = [], unneeded = [] } = parts.find((part) => part.name === name) ?? {};
      const file = await files.open(name);
      return {
        tensors: tensors.map((one) => sourceTensorOf(one, file, one.type)),
        unneeded,
        tower: name === projector?.name ? projector.tensors.map((one) => ({ ...one, file })) : [],
      };
    },
  };
  const storedBytes = wanted ? bytesToConvert(source) : keptBytes(gguf);
  checkDisk(job, source, storedBytes, (name) => files.bytesToFetch(name));
  const described = writeDescription(gguf, folder);

  const converted = await convertWeights(job, source);
  const weights = wanted
    ? `with ${wanted === 'none' ? 'float32' : wanted} weights`
    : `whose weights keep their values (${types.join(', ')})`;
  return { ...converted, note: `Built from GGUF, ${weights}.${converted.leftOut}`, described };
}

/** The types of its matrices. The one with the most bytes comes first. */
function typesIn({ parts }: GgufModel): SourceType[] {
  const bytes = new Map<SourceType, number>();
  for (const { type, shape } of parts.flatMap(({ tensors }) => tensors)) {
    if (shape.length > 1)
      bytes.set(type, (bytes.get(type) ?? 0) + rowBytesOf(type, elementCount(shape)));
  }
  return [...bytes].sort(([, a], [, b]) => b - a).map(([type]) => type);
}

/** What the model takes in the store if its weights keep their types. A tied table counts once. */
export function keptBytes({ architecture, parts }: GgufModel): number {
  const specs = architecture.describe('none').graph.tensors;
  const found = new Map<string, Found>();
  for (const { name, shape, type } of parts.flatMap(({ tensors }) => tensors))
    found.set(name, { shape, type: keptTypeOf(specs.get(name) ?? { shape }, type) });
  const stored = uniqueBy(
    storedIn(architecture.describe('none', found).graph),
    ({ name, source }) => ('piece' in source ? source.tensors.join() : name),
  );
  return sum(stored.map(({ dtype, shape }) => byteCount(dtype, shape)));
}

function writeDescription(gguf: GgufModel, folder: string): ModelFiles {
  const config = { ...gguf.config, max_position_embeddings: gguf.architecture.contextLimit };
  fs.mkdirSync(folder);
  for (const [name, json] of Object.entries({ 'config.json': config, ...gguf.tokenizerFiles() }))
    fs.writeFileSync(path.join(folder, name), JSON.stringify(json));
  return new FolderFiles(folder);
}

// Imports a language model's vision tower. A tower that can't be built doesn't keep the text model from
// being added: a note then says why it takes no pictures.
import { isDeepStrictEqual } from 'node:util';
import type { ModelProto } from 'onnx-buf';
import { z } from 'zod';
import type { Quantization } from '../../../shared/bridge.ts';
import { isKv, PREFILL_CHUNK_TOKENS } from '../../../shared/decoder/state.ts';
import { StagecoachError, type ErrorCode } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { elementCount } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import type { Architecture } from '../families/architecture.ts';
import { read, type Tower, type TowerFiles } from '../families/towers/tower.ts';
import { tensorsRead } from '../layers/decoder.ts';
import { Graph } from '../layers/graph.ts';
import { towerPorts } from '../layers/patches.ts';
import { buildStateless, type Ports } from '../layers/stateless.ts';
import type { LanguageManifest } from '../manifest.ts';
import { picturesSchema, wholePictureTokens, type Pictures } from '../pictures.ts';
import { storeRows, type Weight } from '../weights/convert.ts';
import { onAllCores } from '../weights/cores.ts';
import { storeKept } from '../weights/kept.ts';
import { formatOf } from '../weights/quantize.ts';
import { tensorInFile } from '../weights/source-tensor.ts';
import { isReadable } from './gguf/ggml-types.ts';
import type { Job } from './job.ts';
import { readNear } from './language-files.ts';
import { storeEncoder } from './language.ts';
import type { ModelFiles } from './model-files.ts';

/** What families call it among the parts that text doesn't need. */
export const VISION_TOWER = 'its vision tower';

/** The faults of a tower's own files. Any other, such as a full disk, ends the import. */
const FAULTS: readonly ErrorCode[] = [
  'architecture_unsupported',
  'config_unreadable',
  'file_damaged',
  'weight_format_unsupported',
];

/** One of a tower's tensors, as its file has it. */
export interface TowerTensor {
  readonly name: string;
  readonly shape: readonly number[];
  readonly type: string;
  readonly file: string;
  readonly start: number;
}

/** What one file's share of a tower was converted to. */
export interface StoredTower {
  readonly weights: [string, Weight][];
  readonly problem?: string;
}

/** A tower that is ready for its model's manifest. */
export interface Vision {
  readonly model: ModelProto;
  readonly pictures: Pictures;
}

/** The message of a tower's fault. Any other error is thrown again. */
export function problemIn(error: unknown): string {
  if (error instanceof StagecoachError && FAULTS.includes(error.code)) return error.message;
  throw error;
}

/** The graph's name for a tensor of the files. Empty if no graph needs it. */
export function towerNameOf({ family }: Architecture, stored: string): string {
  return (family.tower?.names ?? []).reduce(
    (name, [pattern, replacement]) => name.replace(pattern, replacement),
    stored.replace(/^v\.(blk\.)?/, (_, layer) => (layer ? 'layers.' : '')),
  );
}

/** One tower on its way into the store. */
export class TowerImport {
  private readonly specs: Graph['tensors'];
  private readonly pictures: Pictures;
  /** Towers lose much to four bits, and are a small part of a model. */
  private readonly quantization: Quantization;

  /** Matrices that `wanted` doesn't round keep their published type, unless it asks for float32. */
  constructor(
    private readonly architecture: Architecture,
    private readonly tower: Tower,
    private readonly wanted: Quantization | undefined,
  ) {
    this.quantization = wanted === 'int4' ? 'int8' : (wanted ?? 'none');
    this.specs = this.described().graph.tensors;
    const embedded = architecture.describe('none').graph.blocks[0]?.output?.name;
    this.pictures = read(picturesSchema, { ...tower, embedded }, "The vision tower's settings");
  }

  /** About the disk that it takes. */
  get bytes(): number {
    const weights = sum([...this.specs.values()].map(({ shape }) => elementCount(shape)));
    return weights * (this.wanted === 'none' ? 4 : 2);
  }

  /** What is wrong with these tensors, if anything. With `isWhole`, there must be no others. */
  problemOf(tensors: readonly Omit<TowerTensor, 'file'>[], isWhole = false): string | undefined {
    for (const { name, shape, type } of tensors) {
      const own = towerNameOf(this.architecture, name);
      const spec = this.specs.get(own);
      if (own === '') continue;
      if (!spec) return `Its tower has a tensor "${name}" that Stagecoach doesn't know.`;
      if (!isReadable(type)) return `Its tower's tensor "${name}" is ${type}.`;
      // A kernel or a pair of tables is read as one matrix.
      const fits =
        shape.length === spec.shape.length
          ? isDeepStrictEqual(shape, spec.shape)
          : elementCount(shape) === elementCount(spec.shape);
      if (!fits)
        return `Its tower's tensor "${name}" has the shape [${shape.join(', ')}], and the model calls for [${spec.shape.join(', ')}].`;
    }
    const names = tensors.map(({ name }) => towerNameOf(this.architecture, name));
    return isWhole ? this.lacking(new Set(names)) : undefined;
  }

  async store(tensors: readonly TowerTensor[], blobs: Blobs): Promise<StoredTower> {
    const problem = this.problemOf(tensors);
    if (problem !== undefined) return { weights: [], problem };
    const storeOne = async ({
      type,
      file,
      start,
      ...stored
    }: TowerTensor): Promise<StoredTower['weights']> => {
      const name = towerNameOf(this.architecture, stored.name);
      const spec = this.specs.get(name);
      if (!spec || !isReadable(type)) return [];
      const tensor = tensorInFile({ name, shape: spec.shape }, file, type, start);
      const format = formatOf(spec, this.quantization);
      if (!format && this.wanted !== 'none') return storeKept(blobs, [{ ...tensor, spec }]);
      const files = await storeRows(blobs, [{ ...tensor, transform: spec.transform }], format);
      return [[name, { shape: spec.shape, ...files }]];
    };
    return { weights: (await onAllCores(tensors, storeOne)).flat() };
  }

  /** The tower, or why there is none. */
  async build(parts: readonly StoredTower[], blobs: Blobs): Promise<Vision | string> {
    const weights = new Map(parts.flatMap((part) => part.weights));
    const problem = parts.find((part) => part.problem)?.problem ?? this.lacking(weights);
    if (problem !== undefined) return problem;
    const { graph, ports } = this.described(weights);
    return { model: await buildStateless(graph, ports, weights, blobs), pictures: this.pictures };
  }

  private lacking(found: Pick<ReadonlySet<string>, 'has'>): string | undefined {
    const missing = [...tensorsRead(this.described().graph)].find((name) => !found.has(name));
    return missing && `Its tower lacks the tensor "${missing}".`;
  }

  private described(found?: Graph['found']): { graph: Graph; ports: Ports } {
    const { tower } = this;
    const graph = new Graph(this.quantization, [], found);
    return {
      graph,
      ports: towerPorts(graph, tower.patching, (patches) => tower.describe(patches)),
    };
  }
}

/** The tower that a checkpoint's files describe, or why it can't be built. Undefined if they describe none. */
export async function checkpointTower(
  files: ModelFiles,
  file: string,
  architecture: Architecture,
  quantization: Quantization,
): Promise<TowerImport | string | undefined> {
  const form = architecture.family.tower;
  const settings = z.looseObject({});
  const near = async (name: string): Promise<TowerFiles['config']> =>
    (await readNear(files, file, name, settings)) ?? {};
  const config = await near('config.json');
  if (!form || !config.vision_config) return undefined;
  try {
    // transformers 5 keeps the image processor's settings within the processor's.
    const nested = settings.safeParse((await near('processor_config.json')).image_processor).data;
    const processor = nested ?? (await near('preprocessor_config.json'));
    const tokenizer = await near('tokenizer_config.json');
    const tower = form.build({ config, processor, tokenizer }, architecture.config);
    return new TowerImport(architecture, tower, quantization);
  } catch (error) {
    return problemIn(error);
  }
}

/** A decoder's manifest with its tower. */
export async function withVision(
  job: Job,
  manifest: LanguageManifest,
  { model, pictures }: Vision,
): Promise<LanguageManifest> {
  const tokens = wholePictureTokens(pictures);
  const longer = tokens > PREFILL_CHUNK_TOKENS && { longest_step: tokens };
  const blocks = manifest.blocks.map((block) => ({
    ...block,
    state: block.state.map((one) => (isKv(one) && one.window ? { ...one, ...longer } : one)),
  }));
  return { ...manifest, blocks, pictures, encoder: await storeEncoder(job, model) };
}

// Turns a config and named tensors, from any source, into an ONNX decoder. It converts one file at a
// time, so that a download never needs the disk space of the whole checkpoint.
import fs from 'node:fs';
import path from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import type { ModelProto } from 'onnx-buf';
import type { Quantization } from '../../../shared/bridge.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { at, greatest, sum, uniqueBy } from '../../../shared/lists.ts';
import { byteCount, elementCount } from '../../../shared/tensor.ts';
import { readJson, writeJson } from '../../home/text-files.ts';
import { Blobs, checkFreeSpace } from '../blobs.ts';
import type { Architecture } from '../families/architecture.ts';
import { buildDecoder, storedIn, tensorsRead } from '../layers/decoder.ts';
import type { Graph } from '../layers/graph.ts';
import { totalBytes, type BlobRef } from '../manifest.ts';
import { balanceOf, measureFactors, measuredFor } from '../weights/balance.ts';
import {
  blobsOfWeight,
  ownHashesOf,
  storeRows,
  weightsIn,
  type Prepared,
  type TensorSpec,
  type Weight,
} from '../weights/convert.ts';
import { onAllCores } from '../weights/cores.ts';
import { storeKept } from '../weights/kept.ts';
import { formatOf } from '../weights/quantize.ts';
import { tensorInFile, type SourceTensor } from '../weights/source-tensor.ts';
import type { Job } from './job.ts';
import { recordMatrices } from './lora/matrix-record.ts';
import {
  VISION_TOWER,
  type StoredTower,
  type TowerImport,
  type TowerTensor,
  type Vision,
} from './tower.ts';

/** What one of a source's files holds. */
export interface FileTensors {
  /** Under the names that the family's graph has for them. */
  readonly tensors: readonly SourceTensor[];
  /** The parts of the model that it also holds, and that text doesn't need. */
  readonly unneeded: readonly string[];
  /** Of those parts, the tensors of the vision tower. */
  readonly tower?: readonly TowerTensor[];
}

/** A model's weights, in whatever kind of file. */
export interface WeightSource {
  readonly architecture: Architecture;
  readonly quantization: Quantization;
  /** The files that hold the weights. */
  readonly names: readonly string[];
  /** The tensors that keep the type which they have in the files, whatever `quantization` says. */
  readonly keeps?: (name: string) => boolean;
  /** Whether they are from a GGUF file, in which some matrices keep another order of columns. */
  readonly isGguf?: boolean;
  /** Its vision tower, or why that can't be built. */
  readonly tower?: TowerImport | string;
  readonly read: (name: string) => Promise<FileTensors>;
}

/** What one file of a checkpoint was converted to, by the tensors' names. */
interface ConvertedFile {
  readonly weights: [string, Weight][];
  /** These are still float32, because their balance depends on a tensor in another file. */
  readonly waiting: [string, Weight][];
  readonly factors: [string, number[]][];
  readonly unneeded: FileTensors['unneeded'];
  readonly tower?: StoredTower;
}

type Described = SourceTensor & { readonly spec: TensorSpec };

/** Raise this when a file's results change, so that those of an earlier version are not mixed in. */
const RESULTS_VERSION = 6;

export interface Converted {
  readonly model: ModelProto;
  readonly vision: Vision | undefined;
  /** Its record for adapters. */
  readonly matrices: Uint8Array | undefined;
  /** Sentences on what was left out, each after a space. */
  readonly leftOut: string;
}

export async function convertWeights(job: Job, source: WeightSource): Promise<Converted> {
  const { architecture, quantization, names, keeps, isGguf = false, tower, read } = source;
  const { files, blobs, report } = job;
  const { graph } = architecture.describe(quantization);
  const unrounded = keeps ? 'Copying the weights' : 'Converting to float32';
  const text = quantization === 'none' ? unrounded : `Quantising to ${quantization}`;
  const sizes = names.map((name) => files.sizeOf(name));
  const converted: ConvertedFile[] = [];
  for (const [index, name] of names.entries()) {
    const onProgress = (share: number): void => {
      const doneBytes = sum(sizes.slice(0, index)) + Math.floor(share * files.sizeOf(name));
      report({ text, done_bytes: doneBytes, total_bytes: sum(sizes) });
    };
    const convert = async (into: Blobs): Promise<ConvertedFile> => {
      const held = await read(name);
      const ofText = await convertFile(graph, held, keeps, into, onProgress);
      if (typeof tower !== 'object') return ofText;
      return { ...ofText, tower: await tower.store(held.tower ?? [], into) };
    };
    converted.push(await convertOnce(job, name, listOf(job, source, name), convert));
    // The file counts as used even if an earlier attempt's results served in its place.
    files.used.add(name);
  }
  const weights = await joinFiles(blobs, converted, graph);
  // Only now is it known which biases and which of two tied tables the checkpoint has.
  const logits = architecture.describe(quantization, weights);
  for (const [name, { shape }] of weights) specOf(logits.graph, name, shape);
  const missing = [...tensorsRead(logits.graph)].find((name) => !weights.has(name));
  if (missing !== undefined) throw misfit(missing, 'is missing', graph.tensors.get(missing));

  const parts = converted.flatMap((file) => file.tower ?? []);
  const built = typeof tower === 'object' ? await tower.build(parts, blobs) : tower;
  const vision = typeof built === 'object' ? built : undefined;
  const unneeded = [...new Set(converted.flatMap((one) => one.unneeded))]
    .filter((part) => !vision || part !== VISION_TOWER)
    .sort()
    .join(' and ');
  const leftOut = [
    unneeded &&
      ` Stagecoach ${vision ? '' : 'uses only its text model, and '}left out ${unneeded}.`,
    typeof built === 'string' ? ` It takes no pictures. ${built}` : '',
  ];
  return {
    model: await buildDecoder(logits, weights, blobs),
    matrices: recordMatrices(
      architecture,
      logits.graph,
      new Map(converted.flatMap((file) => file.factors)),
      isGguf,
    ),
    vision,
    leftOut: leftOut.join(''),
  };
}

/** The disk that the converted weights take. */
export function bytesToConvert(
  { architecture, quantization, names }: WeightSource,
  found?: Graph['found'],
): number {
  const { graph } = architecture.describe(quantization, found);
  const storedBytes = sum(storedIn(graph).map(({ dtype, shape }) => byteCount(dtype, shape)));
  // Where a layer lies in two files, a part of it waits as float32 until it can be balanced.
  const splitShare = quantization === 'int4' ? (names.length - 1) / (graph.blocks.length - 2) : 0;
  const balanced = [...graph.tensors.values()].filter((spec) => measuredFor(spec).length > 0);
  const waitingBytes = sum(balanced.map(({ shape }) => byteCount('float32', shape)));
  return storedBytes + Math.min(splitShare, 1) * waitingBytes;
}

/**
 * Throws unless the disk has room for the converted weights, and for what one file takes on its way.
 * The files that an earlier attempt converted need no more.
 */
export function checkDisk(
  job: Job,
  source: WeightSource,
  convertedBytes: number,
  passingBytes: (name: string) => number,
): void {
  const files = source.names.map((name) => {
    const list = listOf(job, source, name);
    const isDone = list !== undefined && fs.existsSync(list);
    return {
      blobs: isDone ? blobsIn(readResults(list)) : [],
      bytes: isDone ? 0 : passingBytes(name),
    };
  });
  const done = uniqueBy(
    files.flatMap(({ blobs }) => blobs),
    ({ hash }) => hash,
  );
  const towerBytes = typeof source.tower === 'object' ? source.tower.bytes : 0;
  const leftBytes = Math.max(convertedBytes + towerBytes - totalBytes(done), 0);
  checkFreeSpace(job.blobs.folder, leftBytes + greatest(files.map(({ bytes }) => bytes)));
}

/** Where a downloaded file's results are listed. Undefined for a file that is on this PC. */
function listOf(job: Job, { quantization, keeps }: WeightSource, file: string): string | undefined {
  const folder = job.files.folderForResults(file);
  const name = `${quantization}${keeps ? '-kept' : ''}.${RESULTS_VERSION}.json`;
  return folder && path.join(folder, name);
}

/**
 * Converts a file, and discards it if it was downloaded. Its results are then kept until the import
 * succeeds, so that another attempt need not download it again.
 */
async function convertOnce(
  job: Job,
  file: string,
  list: string | undefined,
  convert: (into: Blobs) => Promise<ConvertedFile>,
): Promise<ConvertedFile> {
  if (list === undefined) return convert(job.blobs);
  const blobs = new Blobs(path.dirname(list));
  if (!(await isWhole(list, blobs))) writeJson(list, await convert(blobs));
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

/** No size limit applies, since we wrote this list, and its factors grow with the model. */
function readResults(list: string): ConvertedFile {
  return readJson(list, { limits: { values: Infinity, structures: Infinity } }) as ConvertedFile;
}

function blobsIn({ weights, waiting, tower }: ConvertedFile): BlobRef[] {
  return [...weights, ...waiting, ...(tower?.weights ?? [])].flatMap(([, weight]) =>
    blobsOfWeight(weight),
  );
}

/** A host that was killed while it deleted the results may have left their list without its files. */
async function isWhole(list: string, blobs: Blobs): Promise<boolean> {
  if (!fs.existsSync(list)) return false;
  for (const { hash } of blobsIn(readResults(list))) if (!(await blobs.isSound(hash))) return false;
  return true;
}

async function convertFile(
  graph: Graph,
  { tensors: stored, unneeded }: FileTensors,
  keeps: WeightSource['keeps'],
  blobs: Blobs,
  onProgress: (share: number) => void,
): Promise<ConvertedFile> {
  const tensors = stored.map((tensor) => ({
    ...tensor,
    spec: specOf(graph, tensor.name, tensor.shape),
  }));
  const balances = graph.quantization === 'int4';
  const measured = new Map(
    tensors
      .filter(({ name, spec }) => balances && spec.columnsBy === name)
      .map((tensor) => [tensor.name, tensor]),
  );
  const canBalance = ({ spec }: Described): boolean =>
    !balances || measuredFor(spec).every((matrix) => measured.has(matrix));
  // A matrix is measured when it is first needed, so it is still in the page cache when it is rounded.
  const measuring = new Map<string, Promise<number[]>>();
  const factorsOf = (name: string): Promise<number[]> | undefined => {
    const matrix = measured.get(name);
    if (matrix && !measuring.has(name)) measuring.set(name, measureFactors(matrix, matrix.spec));
    return measuring.get(name);
  };

  const elementsIn = (some: readonly Described[]): number =>
    sum(some.map(({ shape }) => elementCount(shape)));
  const total = elementsIn(tensors);
  let done = 0;
  const store = async (stack: Described[], isFinal: boolean): Promise<[string, Weight][]> => {
    onProgress(done / total);
    if (keeps?.(at(stack, 0).name)) {
      const kept = await storeKept(blobs, stack);
      done += elementsIn(stack);
      return kept;
    }
    const prepared: Prepared[] = [];
    for (const { spec, ...tensor } of stack) {
      const balance = isFinal ? await balanceOf(spec, factorsOf) : {};
      prepared.push({ ...tensor, transform: spec.transform, balance });
    }
    const format = isFinal ? formatOf(at(stack, 0).spec, graph.quantization) : undefined;
    const files = await storeRows(blobs, prepared, format);
    done += elementsIn(stack);
    return weightsIn(files, stack);
  };
  const weights = await onAllCores(stacksOf(tensors.filter(canBalance)), (stack) =>
    store(stack, true),
  );
  const waiting = await onAllCores(
    tensors.filter((tensor) => !canBalance(tensor)),
    (tensor) => store([tensor], false),
  );
  const factors: ConvertedFile['factors'] = [];
  for (const name of measured.keys()) factors.push([name, (await factorsOf(name)) ?? []]);
  return { weights: weights.flat(), waiting: waiting.flat(), factors, unneeded };
}

/** Joins the tensors of each stack that is here exactly once, so that its rows are written only once. */
function stacksOf(tensors: readonly Described[]): Described[][] {
  const byName = new Map<string, Described[]>();
  for (const tensor of tensors)
    byName.set(tensor.name, [...(byName.get(tensor.name) ?? []), tensor]);
  return tensors.flatMap((tensor) => {
    const stack = (tensor.spec.stack ?? []).map((name) => byName.get(name) ?? []);
    if (stack.length === 0 || stack.some(({ length }) => length !== 1)) return [[tensor]];
    return stack[0]?.[0] === tensor ? [stack.flat()] : [];
  });
}

/** All of a checkpoint's weights, which are the same however it was split into files. */
async function joinFiles(
  blobs: Blobs,
  converted: readonly ConvertedFile[],
  graph: Graph,
): Promise<Map<string, Weight>> {
  const factors = new Map(converted.flatMap((file) => file.factors));
  const waiting = converted.flatMap((file) => file.waiting);
  const late = await onAllCores(waiting, async ([name, { shape, data }]) => {
    const spec = specOf(graph, name, shape);
    // Factors are still unknown only if a matrix is missing, which the caller then reports.
    const balance = await balanceOf(spec, (matrix) => factors.get(matrix));
    const tensor = { ...tensorInFile({ name, shape }, blobs.pathOf(data.hash)), balance };
    const files = await storeRows(blobs, [tensor], formatOf(spec, graph.quantization));
    return [name, { shape, ...files }] satisfies [string, Weight];
  });
  return withoutRepeats(blobs, [...converted.flatMap((file) => file.weights), ...late]);
}

/** If two different tensors have one name, nothing says which of them is meant. */
async function withoutRepeats(
  blobs: Blobs,
  weights: readonly [string, Weight][],
): Promise<Map<string, Weight>> {
  const seen = new Map<string, Weight>();
  for (const [name, weight] of weights) {
    const first = seen.get(name);
    if (!first) seen.set(name, weight);
    else if (
      !isDeepStrictEqual(await ownHashesOf(blobs, first), await ownHashesOf(blobs, weight))
    ) {
      throw new StagecoachError(
        'file_damaged',
        `The checkpoint has the tensor "${name}" twice, with different values.`,
        'Check that all the safetensors files come from the same save.',
      );
    }
  }
  return seen;
}

/** What the graph expects of a tensor that the files hold. Throws if the tensor doesn't fit. */
function specOf(graph: Graph, name: string, shape: readonly number[]): TensorSpec {
  const spec = graph.tensors.get(name);
  if (!spec) throw uncalledFor(name);
  // A table may have more or fewer rows than the config's vocabulary.
  const expected = spec.precision === 'table' ? spec.shape.with(0, shape[0] ?? 0) : spec.shape;
  if (isDeepStrictEqual(shape, expected)) return spec;
  throw misfit(name, `has the shape [${shape.join(', ')}]`, spec);
}

export function uncalledFor(name: string): StagecoachError {
  return new StagecoachError(
    'architecture_unsupported',
    `The checkpoint has a tensor "${name}" that its config.json does not call for.`,
    'Check that both belong to the same model, or add an ONNX export of it instead.',
  );
}

export function misfit(name: string, problem: string, spec?: TensorSpec): StagecoachError {
  return new StagecoachError(
    'file_damaged',
    `The tensor "${name}" ${problem}; config.json calls for [${spec?.shape.join(', ') ?? ''}].`,
    'Check that config.json and all the safetensors files belong to the same model.',
  );
}

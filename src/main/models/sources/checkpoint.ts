// Turns a safetensors checkpoint into an ONNX decoder. It converts one file at a time, so that a
// download never needs the disk space of the whole checkpoint.
import fs from 'node:fs';
import path from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import type { ModelProto } from 'onnx-buf';
import type { Quantization } from '../../../shared/bridge.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { at, greatest, sum } from '../../../shared/lists.ts';
import { byteCount, elementCount } from '../../../shared/tensor.ts';
import { readJson, writeJson } from '../../home/text-files.ts';
import { Blobs, checkFreeSpace } from '../blobs.ts';
import { architectureOf, type Architecture } from '../families/architecture.ts';
import { buildDecoder, storedIn, tensorsRead } from '../layers/decoder.ts';
import type { Graph } from '../layers/graph.ts';
import type { BlobRef } from '../manifest.ts';
import { balanceOf, measureFactors, measuredFor } from '../weights/balance.ts';
import {
  blobsOfWeight,
  ownHashesOf,
  storeRows,
  type Prepared,
  type TensorSpec,
  type Weight,
} from '../weights/convert.ts';
import { onAllCores } from '../weights/cores.ts';
import { formatOf } from '../weights/quantize.ts';
import { tensorInFile, type SourceTensor } from '../weights/source-tensor.ts';
import { weightFilesOf } from './checkpoint-weights.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';
import { readSafetensors } from './safetensors.ts';

/** What one file of a checkpoint was converted to, by the tensors' names. */
interface ConvertedFile {
  readonly weights: [string, Weight][];
  /** These are still float32, because their balance depends on a tensor in another file. */
  readonly waiting: [string, Weight][];
  readonly factors: [string, number[]][];
  /** The parts of the model that it held and that text doesn't need. */
  readonly unneeded: string[];
}

type Described = SourceTensor & { readonly spec: TensorSpec };

/** Raise this when a file's results change, so that those of an earlier version are not mixed in. */
const RESULTS_VERSION = 4;

export async function convertCheckpoint(
  job: Job,
  file: string,
  wanted: Quantization | undefined,
): Promise<{ model: ModelProto; note: string }> {
  const { files, blobs, report } = job;
  const near = (name: string): string => files.near(file, name) ?? besideFile(file, name);
  const architecture = architectureOf(await files.json(near('config.json')));
  const quantization = wanted ?? architecture.defaultQuantization;
  const { graph } = architecture.describe(quantization);
  const names = await weightFilesOf(files, file);
  // A missing file or a full disk is reported now, and not after the long conversion.
  await files.open(near('tokenizer.json'));
  for (const name of names.filter((name) => !files.has(name))) await files.open(name);
  const largestBytes = greatest(names.map((name) => files.sizeOf(name) + files.bytesToFetch(name)));
  checkFreeSpace(blobs.folder, bytesToConvert(architecture, graph, names.length) + largestBytes);

  const text = quantization === 'none' ? 'Converting to float32' : `Quantising to ${quantization}`;
  const sizes = names.map((name) => files.sizeOf(name));
  const converted: ConvertedFile[] = [];
  for (const [index, name] of names.entries()) {
    const onProgress = (share: number): void => {
      const doneBytes = sum(sizes.slice(0, index)) + Math.floor(share * files.sizeOf(name));
      report({ text, done_bytes: doneBytes, total_bytes: sum(sizes) });
    };
    const convert = async (into: Blobs): Promise<ConvertedFile> =>
      convertFile(
        architecture,
        graph,
        await readSafetensors(await files.open(name), name),
        into,
        onProgress,
      );
    converted.push(await convertOnce(job, name, quantization, convert));
    // The file counts as used even if an earlier attempt's results served in its place.
    files.used.add(name);
  }
  const weights = await joinFiles(blobs, converted, graph);
  // Only now is it known which biases and which of two tied tables the checkpoint has.
  const logits = architecture.describe(quantization, weights);
  for (const [name, { shape }] of weights) specOf(logits.graph, name, shape);
  const missing = [...tensorsRead(logits.graph)].find((name) => !weights.has(name));
  if (missing !== undefined) throw misfit(missing, 'is missing', graph.tensors.get(missing));

  const unneeded = [...new Set(converted.flatMap((one) => one.unneeded))].sort().join(' and ');
  const note =
    `Built from safetensors, with ${quantization === 'none' ? 'float32' : quantization} weights.` +
    (unneeded && ` Stagecoach uses only its text model, and left out ${unneeded}.`);
  return { model: await buildDecoder(logits, weights, blobs), note };
}

/** The layers, and a quarter more for the embedding and the head. */
function bytesToConvert(architecture: Architecture, graph: Graph, fileCount: number): number {
  const bytesOfLayers = (described: Graph): number => {
    const inLayers = storedIn(described).filter(({ name }) => name.startsWith('layers.'));
    return sum(inLayers.map(({ dtype, shape }) => byteCount(dtype, shape)));
  };
  // Where a layer lies in two files, a part of it waits as float32 until it can be balanced.
  const splitShare =
    graph.quantization === 'int4' ? (fileCount - 1) / (graph.blocks.length - 2) : 0;
  const unquantized = bytesOfLayers(architecture.describe('none').graph);
  return 1.25 * bytesOfLayers(graph) + Math.min(splitShare, 1) * unquantized;
}

/**
 * Converts a file, and discards it if it was downloaded. Its results are then kept until the import
 * succeeds, so that another attempt need not download it again.
 */
async function convertOnce(
  job: Job,
  file: string,
  quantization: Quantization,
  convert: (into: Blobs) => Promise<ConvertedFile>,
): Promise<ConvertedFile> {
  const kept = job.files.folderForResults(file);
  if (kept === undefined) return convert(job.blobs);
  const blobs = new Blobs(kept);
  const list = path.join(kept, `${quantization}.${RESULTS_VERSION}.json`);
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

function blobsIn({ weights, waiting }: ConvertedFile): BlobRef[] {
  return [...weights, ...waiting].flatMap(([, weight]) => blobsOfWeight(weight));
}

/** A host that was killed while it deleted the results may have left their list without its files. */
async function isWhole(list: string, blobs: Blobs): Promise<boolean> {
  if (!fs.existsSync(list)) return false;
  for (const { hash } of blobsIn(readResults(list))) if (!(await blobs.isSound(hash))) return false;
  return true;
}

async function convertFile(
  architecture: Architecture,
  graph: Graph,
  stored: readonly SourceTensor[],
  blobs: Blobs,
  onProgress: (share: number) => void,
): Promise<ConvertedFile> {
  const all = stored.map((tensor) => ({ ...tensor, ...architecture.identify(tensor.name) }));
  const tensors = all
    .filter(({ isSkipped }) => !isSkipped)
    .map((tensor) => ({ ...tensor, spec: specOf(graph, tensor.name, tensor.shape) }));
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
    const prepared: Prepared[] = [];
    for (const { spec, ...tensor } of stack) {
      const balance = isFinal ? await balanceOf(spec, factorsOf) : {};
      prepared.push({ ...tensor, transform: spec.transform, balance });
    }
    const format = isFinal ? formatOf(at(stack, 0).spec, graph.quantization) : undefined;
    const files = await storeRows(blobs, prepared, format);
    done += elementsIn(stack);
    const rows = stack.map(({ shape }) => shape[0] ?? 0);
    return stack.map(({ name, shape }, index) => {
      const inStack = [sum(rows.slice(0, index)), sum(rows)] as const;
      return [name, { shape, ...files, ...(stack.length > 1 && { inStack }) }];
    });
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
  const unneeded = [...new Set(all.flatMap((tensor) => tensor.unneeded ?? []))];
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
  if (!spec) {
    throw new StagecoachError(
      'architecture_unsupported',
      `The checkpoint has a tensor "${name}" that its config.json does not call for.`,
      'Check that both belong to the same model, or add an ONNX export of it instead.',
    );
  }
  // A table may have more or fewer rows than the config's vocabulary.
  const expected = spec.precision === 'table' ? spec.shape.with(0, shape[0] ?? 0) : spec.shape;
  if (isDeepStrictEqual(shape, expected)) return spec;
  throw misfit(name, `has the shape [${shape.join(', ')}]`, spec);
}

function misfit(name: string, problem: string, spec?: TensorSpec): StagecoachError {
  return new StagecoachError(
    'file_damaged',
    `The tensor "${name}" ${problem}; config.json calls for [${spec?.shape.join(', ') ?? ''}].`,
    'Check that config.json and all the safetensors files belong to the same model.',
  );
}

import fs from 'node:fs';
import path from 'node:path';
import { toBinary } from '@bufbuild/protobuf';
import {
  ModelProtoSchema,
  TensorProto_DataLocation,
  type ModelProto,
  type TensorProto,
} from 'onnx-buf';
import { StagecoachError } from '../../../shared/errors.ts';
import { sum, uniqueBy } from '../../../shared/lists.ts';
import { Oversized } from '../../../shared/onnx/census.ts';
import {
  INLINE_LIMIT_BYTES,
  readModelFile,
  unreadableModel,
} from '../../../shared/onnx/model-file.ts';
import { externalDataOf, externalFields, tensorsIn } from '../../../shared/onnx/walk.ts';
import { formatSize, GIB, MIB } from '../../../shared/sizes.ts';
import { dtypeOfOnnx, DTYPES, elementCount, isShape, NO_SHAPE } from '../../../shared/tensor.ts';
import { checkFreeSpace, readRange, type Blobs } from '../blobs.ts';
import type { BlobRef, Block } from '../manifest.ts';
import { portsOfGraph } from '../ports.ts';
import { footprintOf, readSizesOf } from './footprint.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';
import {
  checkMadeFor,
  compiledFilesOf,
  compiledTargetOf,
  storeCompiledFiles,
} from './precompiled.ts';
import { fitRuntimeVersions } from './runtime-versions.ts';

/** Overlapping weights are each stored, so without a limit a small file could fill the disk. */
const MAX_READS_OF_A_BYTE = 4;
const MAX_INLINED_BYTES = GIB;

interface Placed {
  readonly tensor: TensorProto;
  readonly name: string;
  readonly offset: number;
  readonly length: number;
}

/** Reads an ONNX file and stores its weights. The model that it returns refers to them by hash. */
export async function ingestGraph(job: Job, graphName: string): Promise<ModelProto> {
  const { files, blobs, report } = job;
  const model = readModelFile(await files.open(graphName), graphName);
  checkMadeFor(job, model, graphName);
  model.trainingInfo = [];
  fitRuntimeVersions(model, graphName);
  const placed = tensorsIn(model).flatMap((tensor): Placed | [] => {
    checkShape(graphName, tensor);
    const external = externalDataOf(tensor);
    if (!external) return [];
    const { location, offset } = external;
    const name =
      location === path.posix.basename(graphName) ? graphName : besideFile(graphName, location);
    return {
      tensor,
      name,
      offset,
      length: external.length ?? impliedLength(tensor, files.sizeOf(name) - offset),
    };
  });
  const inlined = placed.filter((entry) => !isStoredApart(entry));
  const apart = uniqueBy(placed.filter(isStoredApart), rangeOf);
  const totalBytes = bytesIn(inlined) + bytesIn(apart);
  const names = [...new Set(placed.map(({ name }) => name))];
  const fileBytes = sum(names.map((name) => files.sizeOf(name)));
  const storedBytes = Math.min(totalBytes, fileBytes);
  checkFreeSpace(blobs.folder, storedBytes + sum(names.map((name) => files.bytesToFetch(name))));
  const paths = new Map<string, string>();
  for (const name of names) paths.set(name, await files.open(name));
  for (const entry of placed) checkRange(entry, files.sizeOf(entry.name));
  checkTotals(graphName, { apart: bytesIn(apart), inlined: bytesIn(inlined), files: fileBytes });

  let doneBytes = 0;
  const hashes = new Map<string, string>();
  for (const entry of placed) {
    const { tensor, name, offset, length } = entry;
    async function* chunks(): AsyncGenerator<Uint8Array> {
      for await (const chunk of readRange(paths.get(name) ?? '', offset, length)) {
        yield chunk;
        doneBytes += chunk.length;
        report({ text: 'Storing weights', done_bytes: doneBytes, total_bytes: totalBytes });
      }
    }
    if (isStoredApart(entry)) {
      const hash = hashes.get(rangeOf(entry)) ?? (await blobs.write(chunks())).hash;
      hashes.set(rangeOf(entry), hash);
      Object.assign(tensor, externalFields(hash, 0, length));
      continue;
    }
    Object.assign(tensor, { dataLocation: TensorProto_DataLocation.DEFAULT, externalData: [] });
    for await (const chunk of chunks()) tensor.rawData = new Uint8Array(chunk);
  }
  await storeCompiledFiles(job, model, graphName);
  return model;
}

const rangeOf = ({ name, offset, length }: Placed): string => `${offset}+${length} ${name}`;
const bytesIn = (placed: readonly Placed[]): number => sum(placed.map(({ length }) => length));

function isStoredApart({ tensor, length }: Placed): boolean {
  // A list of integers may be sizes or indexes, which shape inference reads.
  const isList = tensor.dataType === DTYPES.int64.onnx && tensor.dims.length === 1;
  return length > (isList ? MIB : INLINE_LIMIT_BYTES);
}

function damaged(message: string): StagecoachError {
  return new StagecoachError('file_damaged', message, 'Download or export it again.');
}

function checkShape(graphName: string, { name, dims }: TensorProto): void {
  if (isShape(dims.map(Number))) return;
  throw damaged(`In "${graphName}", the weight "${name}" has ${NO_SHAPE}.`);
}

function checkTotals(
  graphName: string,
  bytes: Record<'apart' | 'inlined' | 'files', number>,
): void {
  if (bytes.apart > MAX_READS_OF_A_BYTE * bytes.files) {
    throw damaged(
      `The weights of "${graphName}" overlap: they take ${formatSize(bytes.apart)} from files of ${formatSize(bytes.files)}.`,
    );
  }
  if (bytes.inlined > MAX_INLINED_BYTES) {
    const reason = `its small weights and lists of integers take over ${formatSize(MAX_INLINED_BYTES)}`;
    throw unreadableModel(`"${graphName}"`, new Oversized(reason));
  }
}

/** For external data without a stated length: what the shape needs, or else the rest of the file. */
function impliedLength({ dataType, dims }: TensorProto, restBytes: number): number {
  const dtype = dtypeOfOnnx(dataType);
  return dtype ? elementCount(dims.map(Number)) * DTYPES[dtype].bytes : restBytes;
}

function checkRange({ tensor, name, offset, length }: Placed, fileBytes: number): void {
  const isRange = [offset, length].every((value) => Number.isSafeInteger(value) && value >= 0);
  if (isRange && offset + length <= fileBytes) return;
  throw damaged(
    `"${name}" is truncated: the weight "${tensor.name}" needs ${offset + length} bytes of it, and it has ${fileBytes}.`,
  );
}

/** Stores a model whose weights are stored already, as a block. */
export async function storeBlock(
  blobs: Blobs,
  model: ModelProto,
  declared: Partial<Pick<Block, 'layers' | 'state' | 'activations'>> = {},
): Promise<Block> {
  const hashes = tensorsIn(model).flatMap((tensor) => externalDataOf(tensor)?.location ?? []);
  const weights = [...new Set([...hashes, ...compiledFilesOf(model)])].map((hash): BlobRef => ({
    hash,
    bytes: fs.statSync(blobs.pathOf(hash)).size,
  }));
  return {
    graph: await blobs.write([toBinary(ModelProtoSchema, model)]),
    weights,
    ...portsOfGraph(model),
    ...readSizesOf(model, weights),
    ...{ layers: 0, state: [], activations: [], ...declared },
    footprint: footprintOf(model, weights),
    compiled_for: compiledTargetOf(model),
  };
}

// From a source's tensors to their files in the store.
import { createHash } from 'node:crypto';
import { StagecoachError } from '../../../shared/errors.ts';
import { at, sum } from '../../../shared/lists.ts';
import { bytesOf } from '../../../shared/tensor.ts';
import { readRange, type Blobs } from '../blobs.ts';
import type { BlobRef } from '../manifest.ts';
import type { Balance, BalanceRoles } from './balance.ts';
import { convertRows, roundRows, type Factors } from './native.ts';
import type { Format, Precision, RoundedType } from './quantize.ts';
import { SOURCE_TYPES, type Rows, type SourceTensor } from './source-tensor.ts';
import { Spool } from './spool.ts';
import { damagedValues, tilesOf } from './tiler.ts';
import { TILE_ROWS, type TiledType } from './tiles.ts';

/** What a family's description says of one tensor of the checkpoint. */
export interface TensorSpec extends BalanceRoles {
  readonly shape: readonly number[];
  /** Without one, the tensor stays float32. */
  readonly precision?: Precision;
  /** Turns each stored number into the one that the graph uses. */
  readonly transform?: (stored: number) => number;
  /** The tensors, this one among them, whose rows the graph reads as one matrix. */
  readonly stack?: readonly string[];
}

/** Rows in the store. `data` is float32; or with `scales`, their levels; or with `type`, their tiles. */
export interface WeightFiles {
  readonly data: BlobRef;
  readonly scales?: BlobRef;
  readonly zeroPoints?: BlobRef;
  readonly type?: TiledType;
}
export type Piece = Exclude<keyof WeightFiles, 'type'>;

/** A tensor in the store. Its files hold either its own rows, or those of its whole stack. */
export interface Weight extends WeightFiles {
  readonly shape: readonly number[];
  /** With a whole stack's files: the rows that come before its own, and all the rows. */
  readonly inStack?: readonly [before: number, all: number];
}

/** The weights of some tensors whose rows follow each other in these files. */
export function weightsIn(
  files: WeightFiles,
  tensors: readonly Pick<SourceTensor, 'name' | 'shape'>[],
): [string, Weight][] {
  const rows = tensors.map(({ shape }) => shape[0] ?? 0);
  return tensors.map(({ name, shape }, index) => {
    const inStack = [sum(rows.slice(0, index)), sum(rows)] as const;
    return [name, { shape, ...files, ...(tensors.length > 1 && { inStack }) }];
  });
}

export function blobsOfWeight({ data, scales, zeroPoints }: WeightFiles): BlobRef[] {
  return [data, scales, zeroPoints].filter((blob) => blob !== undefined);
}

/** The hashes that a tensor's files would have if they held its own rows alone. */
export async function ownHashesOf(blobs: Blobs, weight: Weight): Promise<string[]> {
  if (!weight.inStack) return blobsOfWeight(weight).map(({ hash }) => hash);
  const [before, all] = weight.inStack;
  const filled = (rows: number): number =>
    weight.type ? Math.ceil(rows / TILE_ROWS) * TILE_ROWS : rows;
  const hashOfRows = async ({ hash, bytes }: BlobRef): Promise<string> => {
    const sizeOf = (rows: number): number => (filled(rows) * bytes) / filled(all);
    const digest = createHash('sha256');
    const own = readRange(blobs.pathOf(hash), sizeOf(before), sizeOf(at(weight.shape, 0)));
    for await (const chunk of own) digest.update(chunk);
    return digest.digest('hex');
  };
  return Promise.all(blobsOfWeight(weight).map(hashOfRows));
}

/** A tensor, with what is done to it before it is rounded: first the transform, then the balance. */
export interface Prepared extends SourceTensor, Pick<TensorSpec, 'transform'> {
  readonly balance?: Balance;
}

/** Stores the rows of some tensors, one after the other. Without a format, they stay float32. */
export async function storeRows(
  blobs: Blobs,
  tensors: readonly Prepared[],
  format?: Format | RoundedType,
): Promise<WeightFiles> {
  if (typeof format === 'string') {
    const blocks = tensors.map((tensor) => rounded(tensor, format));
    return { type: format, data: await blobs.write(tilesOf(blocks, format)) };
  }
  const [scales, zeroPoints] = [new Spool(blobs), new Spool(blobs)];
  const data = async function* (): AsyncGenerator<Uint8Array> {
    for (const tensor of tensors) {
      for await (const [rows, factors] of piecesOf(tensor)) {
        const converted = await convertRows(rows, { format, ...factors });
        const isRounded = format ?? SOURCE_TYPES[rows.type].weights > 1;
        if (isRounded && !converted.isFinite) throw notFinite(tensor.name, rows);
        await scales.add(bytesOf(converted.scales));
        await zeroPoints.add(converted.zeroPoints);
        yield converted.data;
      }
    }
  };
  try {
    const files = { data: await blobs.write(data()) };
    if (!format) return files;
    return {
      ...files,
      scales: await blobs.write(scales.chunks()),
      zeroPoints: format.bits === 4 ? await blobs.write(zeroPoints.chunks()) : undefined,
    };
  } finally {
    await Promise.all([scales.close(), zeroPoints.close()]);
  }
}

function rounded(tensor: Prepared, type: RoundedType): SourceTensor {
  return {
    ...tensor,
    async *pieces(): AsyncGenerator<Rows> {
      for await (const [rows, factors] of piecesOf(tensor)) {
        const blocks = await roundRows(rows, type, factors);
        if (!blocks) throw notFinite(tensor.name, rows);
        yield blocks;
      }
    },
  };
}

/** Each piece is transformed, and comes with the factors that balance it. */
async function* piecesOf(tensor: Prepared): AsyncGenerator<[Rows, Factors]> {
  const { transform, balance } = tensor;
  // A stretched column still meets the larger activations, by about its factor again.
  const importance = balance?.columns?.map((factor) => factor * factor);
  let rowsDone = 0;
  for await (let rows of tensor.pieces()) {
    if (transform) {
      const { data, isFinite } = await convertRows(rows, {});
      if (!isFinite && SOURCE_TYPES[rows.type].weights > 1) throw damagedValues(tensor.name);
      rows = { ...rows, type: 'F32', bytes: bytesOf(new Float32Array(data.buffer).map(transform)) };
    }
    const rowFactors = balance?.rows?.subarray(rowsDone, (rowsDone += rows.count));
    yield [rows, { columnFactors: balance?.columns, rowFactors, importance }];
  }
}

function notFinite(name: string, { type }: Rows): StagecoachError {
  if (SOURCE_TYPES[type].weights > 1) return damagedValues(name);
  return new StagecoachError(
    'file_damaged',
    `The tensor "${name}" has weights that are NaN or infinite, or far too large to be quantised.`,
    'Download it again, or use an earlier save. --quantize none keeps the weights as they are.',
  );
}

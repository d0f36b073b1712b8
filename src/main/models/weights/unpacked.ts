// The runtime's operators can't read tiles, so for them a matrix is unpacked into a file beside its
// tiles. The runtime could fold the function's body by itself, but it keeps every step's result for
// all matrices at once, which takes many times the model's size.
import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import { at, sum } from '../../../shared/lists.ts';
import { byteCount, bytesOf, elementCount } from '../../../shared/tensor.ts';
import { checkFreeSpace, readRange, type Blobs } from '../blobs.ts';
import { convertRows, untileRows } from './native.ts';
import {
  LAYOUTS,
  TILE_ROWS,
  tiledShape,
  unpackedBits,
  unpackedPieces,
  type TiledType,
} from './tiles.ts';

const BATCH_BYTES = 2 ** 20;

/** Such a file starts with its tiles' hash. It lasts as long as they do, or until the host's next start. */
export const UNPACKED_SUFFIX = '.unpacked';

export interface Tiles {
  readonly hash: string;
  readonly type: TiledType;
  readonly rows: number;
  readonly columns: number;
  /** Whether its weights are rounded anew, to the `SYMMETRIC` format. */
  readonly isSymmetric?: boolean;
}

/** For WebGPU's experts. docs/gpus.md says why they take no other format. */
export const SYMMETRIC = { bits: 8, groupSize: 64 } as const;

/** What the file holds, one after the other. Unpacked, INT6_64 has the `SYMMETRIC` format. */
export function piecesOf(tiles: Tiles): ReturnType<typeof unpackedPieces> {
  return unpackedPieces(tiles.isSymmetric ? 'INT6_64' : tiles.type, tiles.rows, tiles.columns);
}

const nameOf = ({ hash, type, columns, isSymmetric }: Tiles): string =>
  `${hash}.${type}.${columns}${isSymmetric ? '.symmetric' : ''}${UNPACKED_SUFFIX}`;

const sizesOf = (tiles: Tiles): number[] =>
  piecesOf(tiles).map(({ dtype, shape }) => byteCount(dtype, shape));

/** The file that `unpackedFile` makes. */
export interface Copy {
  readonly name: string;
  readonly bytes: number;
}

export function copyOf(tiles: Tiles): Copy {
  return { name: nameOf(tiles), bytes: sum(sizesOf(tiles)) };
}

/** Returns the name of a file that has the `piecesOf` the matrix. */
export async function unpackedFile(blobs: Blobs, tiles: Tiles): Promise<string> {
  const name = nameOf(tiles);
  const timeOf = (file: string): number =>
    fs.statSync(blobs.pathOf(file), { throwIfNoEntry: false })?.mtimeMs ?? -1;
  // Tiles that are newer have been mended since.
  const isCurrent = (): boolean => timeOf(name) >= Math.max(timeOf(tiles.hash), 0);
  if (isCurrent()) return name;
  const temporary = blobs.pathOf(`${randomUUID()}.tmp`);
  try {
    await unpack(blobs, tiles, temporary);
    // Another stage may have made it meanwhile, and Windows can't replace a file that is mapped.
    if (!isCurrent()) await fs.promises.rename(temporary, blobs.pathOf(name));
    return name;
  } finally {
    await fs.promises.rm(temporary, { force: true });
  }
}

async function unpack(blobs: Blobs, tiles: Tiles, file: string): Promise<void> {
  const { hash, type, rows, columns } = tiles;
  const sizes = sizesOf(tiles);
  checkFreeSpace(blobs.folder, sum(sizes));
  const places = sizes.map((_, index) => sum(sizes.slice(0, index)));
  const tileBytes = elementCount(tiledShape(type, TILE_ROWS, columns));
  const length = elementCount(tiledShape(type, rows, columns));
  const batchBytes = Math.ceil(BATCH_BYTES / tileBytes) * tileBytes;
  const handle = await fs.promises.open(file, 'wx');
  try {
    for await (const batch of readRange(blobs.pathOf(hash), 0, length, batchBytes)) {
      const count = (batch.length / tileBytes) * TILE_ROWS;
      const exact = await untileRows(batch, type, count, columns);
      const pieces = tiles.isSymmetric ? await symmetric(exact, type, count, columns) : exact;
      for (const [index, piece] of pieces.entries()) {
        const place = places[index] ?? 0;
        for (let done = 0; done < piece.length;)
          done += (await handle.write(piece, done, piece.length - done, place + done)).bytesWritten;
        places[index] = place + piece.length;
      }
    }
  } finally {
    await handle.close();
  }
}

/** Rounds some unpacked rows to the `SYMMETRIC` format. No weight moves by more than 0.4% of its group's largest. */
async function symmetric(
  pieces: readonly Uint8Array[],
  type: TiledType,
  count: number,
  width: number,
): Promise<Uint8Array[]> {
  const { groupSize, hasOffsets, hasZeroPoints } = LAYOUTS[type];
  const floatsIn = (index: number): Float32Array => new Float32Array(at(pieces, index).buffer);
  const [scales, levels, offsets] = [floatsIn(0), at(pieces, 1), hasOffsets ? floatsIn(2) : []];
  const nibble = (bytes: Uint8Array, index: number): number =>
    ((bytes[index >> 1] ?? 0) >> (4 * (index & 1))) & 15;
  const [groups, isNarrow] = [width / groupSize, unpackedBits(type) === 4];
  // Levels count from their middle, but narrow ones with an offset from 0.
  const usualZero = isNarrow ? (hasOffsets ? 0 : 8) : 128;
  const weights = new Float32Array(count * width);
  scales.forEach((scale, group) => {
    // Each row's zero points start in a byte of their own.
    const place = group + (groups % 2) * Math.floor(group / groups);
    const zero = hasZeroPoints ? nibble(at(pieces, 2), place) : usualZero;
    const offset = (offsets[group] ?? 0) - scale * zero;
    for (let index = group * groupSize; index < (group + 1) * groupSize; index++)
      weights[index] = scale * (isNarrow ? nibble(levels, index) : (levels[index] ?? 0)) + offset;
  });
  const rows = { type: 'F32', bytes: bytesOf(weights), count, width } as const;
  const rounded = await convertRows(rows, { format: SYMMETRIC });
  return [bytesOf(rounded.scales), rounded.data];
}

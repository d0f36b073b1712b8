// The runtime's operators can't read tiles, so for them a matrix is unpacked into a file beside its
// tiles. The runtime could fold the function's body by itself, but it keeps every step's result for
// all matrices at once, which takes many times the model's size.
import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import { sum } from '../../../shared/lists.ts';
import { byteCount, bytesOf, elementCount } from '../../../shared/tensor.ts';
import { checkFreeSpace, readRange, type Blobs } from '../blobs.ts';
import { weightsOfTiles } from './matrix-rows.ts';
import { convertRows, untileRows } from './native.ts';
import { TILE_ROWS, tiledShape, unpackedPieces, type TiledType } from './tiles.ts';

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
  const copy = copyOf(tiles);
  await makeCopy(blobs, copy, [tiles.hash], (file) => unpack(blobs, tiles, file));
  return copy.name;
}

/** Has `write` fill a new file, unless the copy is there and no older than its `sources`. */
export async function makeCopy(
  blobs: Blobs,
  { name, bytes }: Copy,
  sources: readonly string[],
  write: (file: fs.promises.FileHandle) => Promise<void>,
): Promise<void> {
  const timeOf = (file: string): number =>
    fs.statSync(blobs.pathOf(file), { throwIfNoEntry: false })?.mtimeMs ?? -1;
  // A source that is newer has been mended since.
  const isCurrent = (): boolean => timeOf(name) >= Math.max(...sources.map(timeOf), 0);
  if (isCurrent()) return;
  checkFreeSpace(blobs.folder, bytes);
  const temporary = blobs.pathOf(`${randomUUID()}.tmp`);
  try {
    const file = await fs.promises.open(temporary, 'wx');
    await write(file).finally(() => file.close());
    // Another stage may have made it meanwhile, and Windows can't replace a file that is mapped.
    if (!isCurrent()) await fs.promises.rename(temporary, blobs.pathOf(name));
  } finally {
    await fs.promises.rm(temporary, { force: true });
  }
}

async function unpack(blobs: Blobs, tiles: Tiles, handle: fs.promises.FileHandle): Promise<void> {
  const { hash, type, rows, columns } = tiles;
  const sizes = sizesOf(tiles);
  const places = sizes.map((_, index) => sum(sizes.slice(0, index)));
  const tileBytes = elementCount(tiledShape(type, TILE_ROWS, columns));
  const length = elementCount(tiledShape(type, rows, columns));
  const batchBytes = Math.ceil(BATCH_BYTES / tileBytes) * tileBytes;
  for await (const batch of readRange(blobs.pathOf(hash), 0, length, batchBytes)) {
    const count = (batch.length / tileBytes) * TILE_ROWS;
    const pieces = await (tiles.isSymmetric ? symmetric : untileRows)(batch, type, count, columns);
    for (const [index, piece] of pieces.entries()) {
      const place = places[index] ?? 0;
      for (let done = 0; done < piece.length;)
        done += (await handle.write(piece, done, piece.length - done, place + done)).bytesWritten;
      places[index] = place + piece.length;
    }
  }
}

/** Rounds some whole tiles to the `SYMMETRIC` format. No weight moves by more than 0.4% of its group's largest. */
async function symmetric(
  tiles: Uint8Array,
  type: TiledType,
  count: number,
  width: number,
): Promise<Uint8Array[]> {
  const weights = await weightsOfTiles(tiles, type, count, width);
  const rows = { type: 'F32', bytes: bytesOf(weights), count, width } as const;
  const rounded = await convertRows(rows, { format: SYMMETRIC });
  return [bytesOf(rounded.scales), rounded.data];
}

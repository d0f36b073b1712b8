// The runtime's operators can't read tiles, so for them a matrix is unpacked into a file beside its
// tiles. The runtime could fold the function's body by itself, but it keeps every step's result for
// all matrices at once, which takes many times the model's size.
import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import { sum } from '../../../shared/lists.ts';
import { byteCount, elementCount } from '../../../shared/tensor.ts';
import { checkFreeSpace, readRange, type Blobs } from '../blobs.ts';
import { untileRows } from './native.ts';
import { TILE_ROWS, tiledShape, unpackedPieces, type TiledType } from './tiles.ts';

const BATCH_BYTES = 2 ** 20;

/** Such a file starts with its tiles' hash. It lasts as long as they do, or until the host's next start. */
export const UNPACKED_SUFFIX = '.unpacked';

export interface Tiles {
  readonly hash: string;
  readonly type: TiledType;
  readonly rows: number;
  readonly columns: number;
}

const nameOf = ({ hash, type, columns }: Tiles): string =>
  `${hash}.${type}.${columns}${UNPACKED_SUFFIX}`;

const sizesOf = ({ type, rows, columns }: Tiles): number[] =>
  unpackedPieces(type, rows, columns).map(({ dtype, shape }) => byteCount(dtype, shape));

/** The file that `unpackedFile` makes. */
export interface Copy {
  readonly name: string;
  readonly bytes: number;
}

export function copyOf(tiles: Tiles): Copy {
  return { name: nameOf(tiles), bytes: sum(sizesOf(tiles)) };
}

/** Returns the name of a file that has the matrix's `unpackedPieces`, one after the other. */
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
      for (const [index, piece] of (await untileRows(batch, type, count, columns)).entries()) {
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

// What the host and the worker both know of LoRA adapters. docs/adapters.md describes them.
import { z } from 'zod';
import { KERNEL_PREFIX } from '../kernels.ts';
import { sum } from '../lists.ts';

export const MOST_RANK = 1024;
export const MOST_UPDATES_OF_BLOCK = 64;

const size = z
  .int()
  .positive()
  .max(2 ** 24);

/**
 * What an adapter adds to `rows` rows of a matrix, from the row `first` on: the product of two thin
 * matrices. Their float32 values follow each other as `down`, `[rank][columns]`, and `up`, `[rank][rows]`.
 */
const updateSchema = z.object({
  matrix: z.string().max(200),
  first: z.int().nonnegative(),
  rows: size,
  columns: size,
  rank: size.max(MOST_RANK),
});
export type Update = z.infer<typeof updateSchema>;
export const updatesSchema = z.array(updateSchema).max(MOST_UPDATES_OF_BLOCK);

export function bytesOfUpdates(updates: readonly Update[]): number {
  return 4 * sum(updates.map(({ rank, rows, columns }) => rank * (rows + columns)));
}

/** A matrix whose product takes updates. `is_fused` says that our `Linear` adds them itself. */
export const adaptedMatrixSchema = z.object({
  name: z.string(),
  rows: size,
  columns: size,
  is_fused: z.boolean(),
});
export type AdaptedMatrix = z.infer<typeof adaptedMatrixSchema>;

export function fits({ first, rows, columns }: Update, matrix: AdaptedMatrix): boolean {
  return columns === matrix.columns && first + rows <= matrix.rows;
}

/** Our `Linear` reads all adapters' values from one pool, and a table says which are for which tokens. */
export const UPDATE_POOL = `${KERNEL_PREFIX}adapters/pool`;
export const UPDATE_TABLE = `${KERNEL_PREFIX}adapters/table`;

/** For the runtime's operators: the number of each token's adapter, or 0. */
export const TOKEN_ADAPTERS = `${KERNEL_PREFIX}adapters/of_tokens`;

/** For the runtime's operators: the updates of a matrix, one after another, and each rank's adapter. */
export function inputsOfMatrix(name: string): Record<'down' | 'up' | 'owners', string> {
  const stem = `${KERNEL_PREFIX}adapters/${name}`;
  return { down: `${stem}/down`, up: `${stem}/up`, owners: `${stem}/owners` };
}

/** The sizes to which native/low-rank.c wants an update filled up with zeros. */
export function paddedSizesOf({ first, rows, columns, rank }: Update): {
  rank: number;
  depthTiles: number;
  firstTile: number;
  tiles: number;
} {
  const firstTile = Math.floor(first / 16);
  return {
    rank: 4 * Math.ceil(rank / 4),
    depthTiles: Math.ceil(columns / 16),
    firstTile,
    tiles: Math.ceil((first + rows) / 16) - firstTile,
  };
}

/** The memory in which a worker holds an update. */
export function heldBytesOf(update: Update, matrix: AdaptedMatrix): number {
  if (!matrix.is_fused) return 4 * update.rank * (matrix.rows + matrix.columns + 1);
  const { rank, depthTiles, tiles } = paddedSizesOf(update);
  return 2 * 16 * rank * (depthTiles + tiles);
}

/** Some neighbouring tokens of a run, with the worker's number for their adapter. */
export interface AdaptedSpan {
  readonly adapter: number;
  readonly tokens: number;
}

// Training leaves small weights in the columns that meet the largest activations, so rounding hurts
// most where weights are smallest. Each column is therefore stretched to the size of its neighbours,
// and the tensor that makes its input is shrunk to match. In exact arithmetic nothing changes.
import { at } from '../../../shared/lists.ts';
import { measureRows } from './native.ts';
import { rowWidthOf, type SourceTensor } from './source-tensor.ts';

/** Shrinking a column makes its activations grow, and they must still fit an NPU's float16. */
const LEAST_FACTOR = 1 / 2;
/** A column of zeros would otherwise be stretched without end. */
const MOST_FACTOR = 16;

/**
 * A column that consists of one huge weight belongs to a neuron whose activation, at a text's first
 * token, is up to 30,000 times the usual one. So it is stretched by up to this much more.
 * Not where other matrices read the same input: query and key lost more by it than value gained.
 */
const PEAK_STRETCH = 8;

/** `columnsBy` and `rowsBy` name the matrix whose columns are measured to find the factors. */
export interface BalanceRoles {
  /** Of a matrix that reads a balanced input. */
  readonly columnsBy?: string;
  /** Of a tensor that makes a balanced input. */
  readonly rowsBy?: string;
  /** Whether no other matrix reads this one's input. */
  readonly readsAlone?: boolean;
}

export interface Balance {
  /** What each column is multiplied by. */
  readonly columns?: Float32Array;
  /** What each row, or each element of a vector, is divided by. */
  readonly rows?: Float32Array;
}

/** The factors that bring each column to the median column's root mean square. All rows count equally. */
export async function measureFactors(
  matrix: SourceTensor,
  { readsAlone }: BalanceRoles,
): Promise<number[]> {
  const zeros = (): Float32Array => new Float32Array(rowWidthOf(matrix.shape));
  const [shares, sums, peaks] = [zeros(), zeros(), zeros()];
  for await (const rows of matrix.pieces()) await measureRows(rows, { shares, sums, peaks });
  const median = at(shares.toSorted(), shares.length >> 1);
  return Array.from(shares, (share, column) => {
    if (median === 0) return 1;
    const peakShare = readsAlone ? at(peaks, column) / at(sums, column) || 0 : 0;
    const factor = Math.sqrt(median / share) * (1 + PEAK_STRETCH * peakShare * peakShare);
    return Math.min(Math.max(factor, LEAST_FACTOR), MOST_FACTOR);
  });
}

/** The matrices whose factors a tensor needs. */
export function measuredFor({ columnsBy, rowsBy }: BalanceRoles): string[] {
  return [columnsBy, rowsBy].filter((matrix) => matrix !== undefined);
}

export async function balanceOf(
  { columnsBy, rowsBy }: BalanceRoles,
  factorsOf: (matrix: string) => Promise<number[]> | number[] | undefined,
): Promise<Balance> {
  const [columns, rows] = await Promise.all(
    [columnsBy, rowsBy].map(async (matrix) => {
      const factors = matrix === undefined ? undefined : await factorsOf(matrix);
      return factors && Float32Array.from(factors);
    }),
  );
  return { columns, rows };
}

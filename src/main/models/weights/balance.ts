// Training leaves small weights in the columns that meet the largest activations, so rounding hurts
// most where weights are smallest. Each column is therefore stretched to the size of its neighbours,
// and the tensor that makes its input is shrunk to match. In exact arithmetic nothing changes.

/** Shrinking a column makes its activations grow, and they must still fit an NPU's float16. */
const LEAST_FACTOR = 1 / 2;
/** A column of zeros would otherwise be stretched without end. */
const MOST_FACTOR = 16;

/** Each names the matrix whose columns are measured to find the factors. */
export interface BalanceRoles {
  /** Of a matrix that reads a balanced input. */
  readonly columnsBy?: string;
  /** Of a tensor that makes a balanced input. */
  readonly rowsBy?: string;
}

export interface Balance {
  /** What each column is multiplied by. */
  readonly columns?: Float32Array;
  /** What each row, or each element of a vector, is divided by. */
  readonly rows?: Float32Array;
}

/** The factors that bring each column to the median column's root mean square. All rows count equally. */
export async function measureFactors(
  pieces: AsyncIterable<Float32Array>,
  columns: number,
): Promise<number[]> {
  const totals = new Float64Array(columns);
  for await (const rows of pieces) addShares(rows, totals);
  const median = totals.toSorted()[totals.length >> 1] ?? 0;
  return Array.from(totals, (total) =>
    median > 0 ? Math.min(Math.max(Math.sqrt(median / total), LEAST_FACTOR), MOST_FACTOR) : 1,
  );
}

function addShares(rows: Float32Array, totals: Float64Array): void {
  const columns = totals.length;
  for (let start = 0; start < rows.length; start += columns) {
    let squares = 0;
    for (let index = start; index < start + columns; index++) {
      const weight = rows[index] ?? 0;
      squares += weight * weight;
    }
    if (!(squares > 0 && Number.isFinite(squares))) continue;
    const inverse = 1 / squares;
    for (let column = 0; column < columns; column++) {
      const weight = rows[start + column] ?? 0;
      totals[column] = (totals[column] ?? 0) + weight * weight * inverse;
    }
  }
}

/** `factors` are by measured matrix. The result is undefined until it has all that the tensor needs. */
export function balanceOf(
  roles: BalanceRoles,
  factors: ReadonlyMap<string, number[]>,
): Balance | undefined {
  const needed = [roles.columnsBy, roles.rowsBy];
  if (needed.some((matrix) => matrix !== undefined && !factors.has(matrix))) return undefined;
  const [columns, rows] = needed.map((matrix) =>
    matrix === undefined ? undefined : Float32Array.from(factors.get(matrix) ?? []),
  );
  return { columns, rows };
}

/** Balances rows of `width` elements in place. */
export function applyBalance(
  values: Float32Array,
  width: number,
  firstRow: number,
  { columns, rows }: Balance,
): void {
  if (!columns && !rows) return;
  const factors = columns ?? new Float32Array(width).fill(1);
  for (let start = 0, row = firstRow; start < values.length; start += width, row++) {
    const rowFactor = 1 / (rows?.[row] ?? 1);
    for (let column = 0; column < width; column++) {
      values[start + column] = (values[start + column] ?? 0) * (factors[column] ?? 1) * rowFactor;
    }
  }
}

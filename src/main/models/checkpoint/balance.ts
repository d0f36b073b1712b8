// Training leaves small weights in the columns that meet the largest activations, so rounding hurts
// most where weights are smallest. Each column is therefore stretched to the size of its neighbours,
// and the tensor that makes its input is shrunk to match. In exact arithmetic nothing changes.
import { at } from '../../../shared/lists.ts';
import type { SourceTensor } from './safetensors.ts';

/**
 * A layer's inputs: the matrices that read each, and the tensors with a row for each of its elements.
 * One reader is measured for all of them. Value and up did better than a mean over the readers.
 */
const INPUTS = [
  {
    measured: 'self_attn.v_proj.weight',
    readers: ['self_attn.q_proj.weight', 'self_attn.k_proj.weight', 'self_attn.v_proj.weight'],
    makers: ['input_layernorm.weight'],
  },
  {
    measured: 'mlp.up_proj.weight',
    readers: ['mlp.gate_proj.weight', 'mlp.up_proj.weight'],
    makers: ['post_attention_layernorm.weight'],
  },
  {
    measured: 'mlp.down_proj.weight',
    readers: ['mlp.down_proj.weight'],
    makers: ['mlp.up_proj.weight', 'mlp.up_proj.bias'],
  },
];

/** Activations grow as a column shrinks, and must still fit an NPU's float16. */
const LEAST_FACTOR = 1 / 2;
/** An unused column has no size at all. */
const MOST_FACTOR = 16;

/** By the name of a measured matrix, what evens out its columns. */
export type Factors = ReadonlyMap<string, readonly number[]>;

export interface Balance {
  /** What each column is multiplied by. */
  readonly columns?: Float32Array;
  /** What each row, or each element of a vector, is divided by. */
  readonly rows?: Float32Array;
}

/** The matrix that is measured for the input in which a tensor has this role, if there is one. */
function measuredFor(name: string, role: 'readers' | 'makers'): string | undefined {
  const [, layer = '', part = ''] = /^(layers\.\d+\.)(.+)$/.exec(name) ?? [];
  const input = INPUTS.find((candidate) => candidate[role].includes(part));
  return input && layer + input.measured;
}

export function isMeasured({ name, shape }: SourceTensor): boolean {
  return shape.length === 2 && measuredFor(name, 'readers') === name;
}

/** What brings each column to the median one's root mean square. Every row has the same say. */
export async function measureFactors(tensor: SourceTensor): Promise<number[]> {
  const totals = new Float64Array(at(tensor.shape, 1));
  for await (const rows of tensor.floats()) addShares(rows, totals);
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

/** Undefined until every matrix that it depends on has been measured. */
export function balanceOf(name: string, factors: Factors): Balance | undefined {
  const needed = [measuredFor(name, 'readers'), measuredFor(name, 'makers')];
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

/** A stretched column's activations are still the larger ones, by about as much again. */
export function importanceOf({ columns }: Balance): Float32Array | undefined {
  return columns?.map((factor) => factor * factor);
}

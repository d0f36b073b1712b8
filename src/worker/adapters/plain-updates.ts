import { LRUCache } from 'lru-cache';
import {
  inputsOfMatrix,
  TOKEN_ADAPTERS,
  type AdaptedMatrix,
  type AdaptedSpan,
  type Update,
} from '../../shared/decoder/adapters.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { bytesOf, type Tensor } from '../../shared/tensor.ts';
import type { Runtime } from '../runtime/library.ts';
import { Value } from '../runtime/values.ts';
import type { Binding } from '../state/state.ts';

/** How many sets of adapters keep the runtime's views of their values between runs. */
const MOST_SETS = 16;

/** All adapters' updates of one matrix, rank after rank, in the order of the adapters' numbers. */
interface Ranks {
  readonly matrix: AdaptedMatrix;
  readonly owners: Int32Array;
  readonly down: Float32Array;
  readonly up: Float32Array;
}

/**
 * The updates that the runtime's operators add (lower/adapters.ts). A run multiplies all its tokens by
 * the ranks of all its adapters, and each token then keeps only those of its own.
 */
export class PlainUpdates {
  private readonly matrices = new Map<string, Ranks>();
  private readonly views = new LRUCache<string, Value[]>({
    max: MOST_SETS,
    dispose: (values) => values.forEach((value) => value.release()),
  });

  constructor(
    private readonly runtime: Runtime,
    /** Whether a run's steps follow each other on the axis of the tokens. */
    private readonly packs: boolean,
  ) {}

  addMatrix(matrix: AdaptedMatrix): void {
    const [owners, down, up] = [new Int32Array(), new Float32Array(), new Float32Array()];
    this.matrices.set(matrix.name, { matrix, owners, down, up });
    this.dispose();
  }

  add(adapter: number, update: Update, down: Float32Array, up: Float32Array): void {
    const held = this.matrices.get(update.matrix);
    if (!held) throw new RangeError(`"${update.matrix}" is not adapted`);
    const { rows, columns } = held.matrix;
    const place = held.owners.findLastIndex((owner) => owner <= adapter) + 1;
    const grown = spliced(held, place, 0, update.rank);
    grown.owners.fill(adapter, place, place + update.rank);
    grown.down.set(down, place * columns);
    for (let rank = 0; rank < update.rank; rank++) {
      const own = up.subarray(rank * update.rows, (rank + 1) * update.rows);
      grown.up.set(own, (place + rank) * rows + update.first);
    }
    this.dispose();
    this.matrices.set(update.matrix, grown);
  }

  drop(adapter: number): void {
    this.dispose();
    for (const [name, held] of this.matrices) {
      const [first, last] = [held.owners.indexOf(adapter), held.owners.lastIndexOf(adapter)];
      if (first >= 0) this.matrices.set(name, spliced(held, first, last + 1 - first, 0));
    }
  }

  bind(spans: readonly AdaptedSpan[]): Binding {
    if (this.matrices.size === 0) return {};
    const used = spans.map(({ adapter }) => adapter).filter((adapter) => adapter > 0);
    const [least, most] = [Math.min(...used), Math.max(...used)];
    const key = `${least} ${most}`;
    const views =
      this.views.get(key) ??
      [...this.matrices.values()]
        .flatMap((held) => tensorsOf(held, least, most))
        .map((tensor) => new Value(this.runtime, tensor));
    this.views.set(key, views);
    const numbers = spans.flatMap(({ adapter, tokens }) => new Array<number>(tokens).fill(adapter));
    const batch = this.packs ? 1 : spans.length;
    return {
      feeds: [tensorOf(TOKEN_ADAPTERS, 'int32', [batch, numbers.length / batch, 1], numbers)],
      reads: views.map(({ tensor: { name }, pointer }) => ({ name, pointer })),
    };
  }

  dispose(): void {
    this.views.clear();
  }
}

/** A copy in which `added` ranks of zeros take the place of `removed` ones, from the rank `start` on. */
function spliced(held: Ranks, start: number, removed: number, added: number): Ranks {
  const { matrix } = held;
  const count = held.owners.length - removed + added;
  const copy = {
    matrix,
    owners: new Int32Array(count),
    down: new Float32Array(count * matrix.columns),
    up: new Float32Array(count * matrix.rows),
  };
  const widths = [
    ['owners', 1],
    ['down', matrix.columns],
    ['up', matrix.rows],
  ] as const;
  for (const [list, width] of widths) {
    copy[list].set(held[list].subarray(0, start * width));
    copy[list].set(held[list].subarray((start + removed) * width), (start + added) * width);
  }
  return copy;
}

/** The ranks of the adapters from `least` to `most`. They lie side by side, so nothing is copied. */
function tensorsOf({ matrix, owners, down, up }: Ranks, least: number, most: number): Tensor[] {
  const end = owners.findLastIndex((owner) => owner <= most) + 1;
  const start = Math.min(owners.findLastIndex((owner) => owner < least) + 1, end);
  const names = inputsOfMatrix(matrix.name);
  const floats = (name: string, values: Float32Array, width: number): Tensor => {
    const data = bytesOf(values.subarray(start * width, end * width));
    return { name, dtype: 'float32', shape: [end - start, width], data };
  };
  const data = bytesOf(owners.subarray(start, end));
  return [
    { name: names.owners, dtype: 'int32', shape: [end - start], data },
    floats(names.down, down, matrix.columns),
    floats(names.up, up, matrix.rows),
  ];
}

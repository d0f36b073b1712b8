import {
  paddedSizesOf,
  UPDATE_POOL,
  UPDATE_TABLE,
  type AdaptedSpan,
  type Update,
} from '../../shared/decoder/adapters.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { formatSize, GIB } from '../../shared/sizes.ts';
import { bytesOf } from '../../shared/tensor.ts';
import type { Runtime } from '../runtime/library.ts';
import { Value } from '../runtime/values.ts';
import type { Binding } from '../state/state.ts';

/** The pool takes only addresses until it grows. Node 20 allows a buffer no more. */
const MOST_POOL_BYTES = 4 * GIB;
/** The pool is counted in lines of 16 words, each with the bfloat16 values of two neighbouring ranks. */
const LINE_BYTES = 64;

/** Where one update lies in the pool. */
interface Entry extends ReturnType<typeof paddedSizesOf> {
  readonly adapter: number;
  /** The matrix's place in the layout's list. */
  readonly matrix: number;
  readonly lines: number;
  firstLine: number;
}

/**
 * The updates that our `Linear` adds itself, in the form that native/low-rank.h describes. As bfloat16
 * they are still finer than the quantised weights beside them, and a token reads half as many bytes.
 */
export class FusedUpdates {
  private pool: ArrayBuffer | undefined;
  private entries: Entry[] = [];
  private view: Value | undefined;

  constructor(private readonly runtime: Runtime) {}

  add(adapter: number, matrix: number, update: Update, down: Float32Array, up: Float32Array): void {
    const sizes = paddedSizesOf(update);
    const { depthTiles, tiles, firstTile } = sizes;
    const pairs = sizes.rank / 2;
    const lines = pairs * (depthTiles + tiles);
    const pool = (this.pool ??= new ArrayBuffer(0, { maxByteLength: MOST_POOL_BYTES }));
    const start = pool.byteLength;
    if (start + lines * LINE_BYTES > MOST_POOL_BYTES) {
      const message = `A stage holds at most ${formatSize(MOST_POOL_BYTES)} of adapters.`;
      throw new StagecoachError(
        'budget_exceeds_device',
        message,
        'Use fewer at once, or more stages.',
      );
    }
    this.dispose();
    pool.resize(start + lines * LINE_BYTES);
    const halves = new Uint16Array(pool, start, (lines * LINE_BYTES) / 2);
    const { rows, columns } = update;
    const [downBits, upBits] = [bitsOf(down), bitsOf(up)];
    for (let rank = 0; rank < update.rank; rank++) {
      const [pair, half] = [rank >> 1, rank & 1];
      for (let column = 0; column < columns; column++) {
        const word = 16 * pair * depthTiles + column;
        halves[2 * word + half] = toBfloat16(downBits[rank * columns + column] ?? 0);
      }
      for (let row = 0, place = update.first % 16; row < rows; row++, place++) {
        const word = 16 * (pairs * (depthTiles + (place >> 4)) + pair) + (place & 15);
        halves[2 * word + half] = toBfloat16(upBits[rank * rows + row] ?? 0);
      }
    }
    this.entries.push({
      ...sizes,
      firstTile,
      adapter,
      matrix,
      lines,
      firstLine: start / LINE_BYTES,
    });
  }

  /** Moves the others together, so that the memory goes back to the system. */
  drop(adapter: number): void {
    if (!this.pool) return;
    this.dispose();
    this.entries = this.entries.filter((entry) => entry.adapter !== adapter);
    const bytes = new Uint8Array(this.pool);
    let line = 0;
    for (const entry of this.entries) {
      const from = entry.firstLine * LINE_BYTES;
      bytes.copyWithin(line * LINE_BYTES, from, from + entry.lines * LINE_BYTES);
      entry.firstLine = line;
      line += entry.lines;
    }
    this.pool.resize(line * LINE_BYTES);
  }

  bind(spans: readonly AdaptedSpan[]): Binding {
    const table: number[] = [];
    for (let index = 0, end = 0; index < spans.length;) {
      const [start, adapter] = [end, spans[index]?.adapter];
      // Neighbours with one adapter read its values once.
      while (spans[index]?.adapter === adapter) end += spans[index++]?.tokens ?? 0;
      for (const { matrix, firstTile, tiles, rank, firstLine, adapter: owner } of this.entries)
        if (owner === adapter)
          table.push(matrix, start, end - start, firstTile, tiles, rank, firstLine);
    }
    const data = this.pool ? new Uint8Array(this.pool, 0, this.pool.byteLength) : new Uint8Array();
    const pool = { name: UPDATE_POOL, dtype: 'uint8', shape: [data.length], data } as const;
    this.view ??= new Value(this.runtime, pool);
    const numbers = bytesOf(Int32Array.from(table));
    return {
      feeds: [{ name: UPDATE_TABLE, dtype: 'int32', shape: [table.length], data: numbers }],
      reads: [{ name: UPDATE_POOL, pointer: this.view.pointer }],
    };
  }

  dispose(): void {
    this.view?.release();
    this.view = undefined;
  }
}

function bitsOf({ buffer, byteOffset, length }: Float32Array): Uint32Array {
  return new Uint32Array(buffer, byteOffset, length);
}

/** Rounds to the nearest, and a tie to the even one. */
function toBfloat16(bits: number): number {
  return (bits + 0x7fff + ((bits >>> 16) & 1)) >>> 16;
}

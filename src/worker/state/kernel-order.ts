// Copies state between the order in which a manifest declares it and the order in which our kernels keep it.
// native/kernels.h describes theirs.
import { PAGE_TOKENS, type PagedCache } from '../../shared/decoder/state.ts';
import { at } from '../../shared/lists.ts';

/** Into the kernels' memory, or out of it. */
type Way = 'in' | 'out';
type Numbers = Uint16Array | Uint32Array;

/** A matrix within an array: where it starts, and how far apart its rows are. */
interface Matrix {
  readonly numbers: Numbers;
  readonly start: number;
  readonly stride: number;
}

/** Some tokens of one page: where they start in it and in the handed tensors, and how many they are. */
interface Tokens {
  readonly inPage: number;
  readonly inSides: number;
  readonly count: number;
}

/** As in native/kernels.h. */
const STRIP = 32;

const halvesOf = ({ buffer, byteOffset, length }: Uint8Array): Uint16Array =>
  new Uint16Array(buffer, byteOffset, length / 2);
const wordsOf = ({ buffer, byteOffset, length }: Uint8Array): Uint32Array =>
  new Uint32Array(buffer, byteOffset, length / 4);

let scratch = new Uint8Array();

/** V8 indexes a pool's resizable buffer several times as slowly as a plain one, so the work is done on a copy. */
function onCopy(way: Way, pooled: Uint8Array, work: (copy: Uint8Array) => void): void {
  if (scratch.length < pooled.length) scratch = new Uint8Array(pooled.length);
  const copy = scratch.subarray(0, pooled.length);
  copy.set(pooled);
  work(copy);
  if (way === 'in') pooled.set(copy);
}

/** Copies tokens of a page. The `sides` are the keys and the values, as `[heads, tokens, size]` in float16. */
export function copyPage(
  way: Way,
  { heads, size }: PagedCache,
  page: Uint8Array,
  sides: readonly Uint8Array[],
  { inPage, inSides, count }: Tokens,
): void {
  const [keys, values] = [halvesOf(at(sides, 0)), halvesOf(at(sides, 1))];
  const numbers = halvesOf(page);
  const padded = numbers.length / (2 * heads * PAGE_TOKENS);
  for (let head = 0; head < heads; head++) {
    const handed = { start: (head * keys.length) / heads + inSides * size, stride: size };
    const start = 2 * head * PAGE_TOKENS * padded;
    const keyBytes = page.subarray(2 * start, 2 * (start + size * PAGE_TOKENS));
    onCopy(way, keyBytes, (copy) => {
      const ownKeys = { numbers: halvesOf(copy), start: inPage, stride: PAGE_TOKENS };
      copyTransposed(way, ownKeys, { ...handed, numbers: keys }, count, size);
    });
    const ownValues = { numbers, start: start + (PAGE_TOKENS + inPage) * padded, stride: padded };
    copyRows(way, ownValues, { ...handed, numbers: values }, count, size);
  }
}

/** Copies a convolution's `[channels, taps]`, or the delta rule's `[heads, key size, value size]`, in float32. */
export function copyRecurrent(
  way: Way,
  shape: readonly number[],
  pooled: Uint8Array,
  handed: Uint8Array,
): void {
  const [rows = 0, columns = 0] = shape.slice(-2);
  const handedAt = (start: number): Matrix => ({ numbers: words, start, stride: columns });
  const words = wordsOf(handed);
  onCopy(way, pooled, (copy) => {
    const numbers = wordsOf(copy);
    if (shape.length === 2)
      copyTransposed(way, { numbers, start: 0, stride: rows }, handedAt(0), rows, columns);
    for (let head = 0; shape.length === 3 && head < at(shape, 0); head++) {
      for (let first = 0; first < columns; first += STRIP) {
        const stride = Math.min(STRIP, columns - first);
        const strip = { numbers, start: (head * columns + first) * rows, stride };
        copyRows(way, strip, handedAt(head * rows * columns + first), rows, stride);
      }
    }
  });
}

function copyRows(way: Way, own: Matrix, handed: Matrix, rows: number, columns: number): void {
  const [from, to] = way === 'in' ? [handed, own] : [own, handed];
  const isWhole = from.stride === columns && to.stride === columns;
  for (let row = 0; row < (isWhole ? 1 : rows); row++) {
    const start = from.start + row * from.stride;
    const piece = from.numbers.subarray(start, start + (isWhole ? rows : 1) * columns);
    to.numbers.set(piece, to.start + row * to.stride);
  }
}

/** The rows and columns are the handed matrix's. */
function copyTransposed(
  way: Way,
  own: Matrix,
  handed: Matrix,
  rows: number,
  columns: number,
): void {
  if (way === 'in') transpose(handed, own, rows, columns);
  else transpose(own, handed, columns, rows);
}

function transpose(from: Matrix, to: Matrix, rows: number, columns: number): void {
  const isEven = (from.start | from.stride | to.start | to.stride | rows | columns) % 2 === 0;
  if (isEven && from.numbers instanceof Uint16Array) {
    transposePairs(from, to, rows, columns);
    return;
  }
  const [source, target, { stride }] = [from.numbers, to.numbers, to];
  for (let row = 0; row < rows; row++) {
    const first = from.start + row * from.stride;
    for (let column = 0, place = to.start + row; column < columns; column++, place += stride)
      target[place] = source[first + column] ?? 0;
  }
}

/** Moves two by two halves at a time, as two words. */
function transposePairs(from: Matrix, to: Matrix, rows: number, columns: number): void {
  const pairsOf = ({ numbers: { buffer, byteOffset, length } }: Matrix): Int32Array =>
    new Int32Array(buffer, byteOffset, length >> 1);
  const [source, target] = [pairsOf(from), pairsOf(to)];
  const [down, across] = [from.stride >> 1, to.stride >> 1];
  for (let row = 0; row < rows; row += 2) {
    const first = (from.start + row * from.stride) >> 1;
    const end = first + (columns >> 1);
    for (let index = first, place = (to.start + row) >> 1; index < end; index++) {
      const upper = source[index] ?? 0;
      const lower = source[index + down] ?? 0;
      target[place] = (upper & 0xffff) | (lower << 16);
      target[place + across] = (upper >>> 16) | (lower & ~0xffff);
      place += 2 * across;
    }
  }
}

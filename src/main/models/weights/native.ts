// Calls native/quantize.c and repack.c: in the kernel library, on Node's pool of threads, or where that library
// doesn't run, as WebAssembly on this thread. Both give the same bytes.
import fs from 'node:fs';
import { promisify } from 'node:util';
import { instructionSet, kernelLibrary } from '../../../shared/kernel-library.ts';
import { sum } from '../../../shared/lists.ts';
import { byteCount, bytesOf, elementCount } from '../../../shared/tensor.ts';
import { packagePath } from '../../programs/installation.ts';
import {
  groupsIn,
  ROUNDED_TYPES,
  zeroPointBytesIn,
  type Format,
  type RoundedType,
} from './quantize.ts';
import { rowBytesOf, SOURCE_TYPES, type Rows } from './source-tensor.ts';
import { tiledShape, unpackedPieces, type TiledType } from './tiles.ts';

const POINTER = 'void *';
const SOURCE = [POINTER, 'int', 'uint32_t', 'uint32_t'];
const SIGNATURES = {
  stagecoach_measure: ['void', [...SOURCE, POINTER, POINTER, POINTER]],
  stagecoach_convert: [
    'bool',
    [...SOURCE, POINTER, POINTER, POINTER, 'uint32_t', 'uint32_t', POINTER, POINTER, POINTER],
  ],
  stagecoach_round: [
    'bool',
    [...SOURCE, POINTER, POINTER, POINTER, 'uint32_t', 'uint32_t', POINTER],
  ],
  stagecoach_tile: ['bool', [...SOURCE, POINTER]],
  stagecoach_untile: ['void', [...SOURCE, POINTER, POINTER, POINTER]],
  stagecoach_dequantize: ['bool', [...SOURCE, POINTER]],
} as const;
type Name = keyof typeof SIGNATURES;
type Argument = number | Uint8Array | Float32Array;

/** Calls a function of the C file. An array stands for a pointer to its elements. */
export type Caller = (name: Name, ...parameters: Argument[]) => Promise<unknown>;

/** Undefined where the library doesn't run. */
export function libraryCaller(): Caller | undefined {
  const library = instructionSet() && kernelLibrary();
  if (!library) return undefined;
  const functions = new Map(
    Object.entries(SIGNATURES).map(([name, [result, parameters]]) => [
      name,
      promisify(library.func(name, result, [...parameters]).async) as (
        ...all: Argument[]
      ) => unknown,
    ]),
  );
  return async (name, ...parameters) => await functions.get(name)?.(...parameters);
}

/** Node's types leave this global to those of the browser. */
declare const WebAssembly: {
  Module: new (bytes: Uint8Array) => object;
  Instance: new (module: object) => {
    exports: Record<Name, (...parameters: number[]) => unknown> & {
      memory: { buffer: ArrayBuffer; grow: (pages: number) => void };
    };
  };
};
const PAGE_BYTES = 2 ** 16;

export function webAssemblyCaller(): Caller {
  const code = fs.readFileSync(packagePath('resources', 'kernels', 'quantize.wasm'));
  const { exports } = new WebAssembly.Instance(new WebAssembly.Module(code));
  const { memory } = exports;
  // The module sees only its own memory, so arrays are copied to the end of that, and back.
  const firstFree = memory.buffer.byteLength;
  const roomFor = (one: Argument): number =>
    typeof one === 'number' ? 0 : Math.ceil(one.byteLength / 16) * 16;
  return (name, ...parameters) => {
    const placeOf = (index: number): number =>
      firstFree + sum(parameters.slice(0, index).map(roomFor));
    const lacking = placeOf(parameters.length) - memory.buffer.byteLength;
    if (lacking > 0) memory.grow(Math.ceil(lacking / PAGE_BYTES));
    const copies = parameters.flatMap((one, index) =>
      typeof one === 'number'
        ? []
        : {
            own: bytesOf(one),
            copy: new Uint8Array(memory.buffer, placeOf(index), one.byteLength),
          },
    );
    for (const { own, copy } of copies) copy.set(own);
    const result = exports[name](
      ...parameters.map((one, index) => (typeof one === 'number' ? one : placeOf(index))),
    );
    for (const { own, copy } of copies) own.set(copy);
    return Promise.resolve(result);
  };
}

let chosen: Caller | undefined;

function bestCaller(): Caller {
  try {
    chosen ??= libraryCaller();
  } catch {
    // The library is missing or blocked. The host tells the owner so, and models still run without it.
  }
  return (chosen ??= webAssemblyCaller());
}

function sourceOf({ bytes, type, count, width }: Rows): Argument[] {
  const { code, weights } = SOURCE_TYPES[type];
  // C reads that many, whatever the array has.
  if (width % weights !== 0 || bytes.length !== count * rowBytesOf(type, width))
    throw new Error(`${bytes.length} bytes are not ${count} rows of ${width} in ${type}.`);
  return [bytes, code, count, width];
}

/** Blocks become float32, and floats stay as they are. If a scale is NaN or infinite, all become NaN. */
export async function dequantize(rows: Rows, call: Caller = bestCaller()): Promise<Rows> {
  if (SOURCE_TYPES[rows.type].weights === 1) return rows;
  const floats = new Float32Array(rows.count * rows.width);
  if (!(await call('stagecoach_dequantize', ...sourceOf(rows), floats))) floats.fill(NaN);
  return { ...rows, type: 'F32', bytes: bytesOf(floats) };
}

/** Undefined if a weight is NaN or infinite. The tiles overwrite `spare` if that has room for them. */
export async function tileRows(
  rows: Rows & { readonly type: TiledType },
  spare?: Uint8Array,
  call: Caller = bestCaller(),
): Promise<Uint8Array | undefined> {
  const length = elementCount(tiledShape(rows.type, rows.count, rows.width));
  const tiles =
    spare && spare.length >= length ? spare.subarray(0, length) : new Uint8Array(length);
  return (await call('stagecoach_tile', ...sourceOf(rows), tiles)) ? tiles : undefined;
}

let sandboxed: Caller | undefined;

/**
 * The `unpackedPieces` of some whole tiles. The host itself needs those, also when the library has
 * just crashed a worker, so this doesn't call the library.
 */
export async function untileRows(
  tiles: Uint8Array,
  type: TiledType,
  rows: number,
  width: number,
): Promise<Uint8Array[]> {
  const pieces = unpackedPieces(type, rows, width).map(
    ({ dtype, shape }) => new Uint8Array(byteCount(dtype, shape)),
  );
  const all = [0, 1, 2].map((index) => pieces[index] ?? new Uint8Array(0));
  sandboxed ??= webAssemblyCaller();
  await sandboxed('stagecoach_untile', tiles, SOURCE_TYPES[type].code, rows, width, ...all);
  return pieces;
}

/** Each has a number for every column of a matrix. */
export interface Measures {
  /** The sum of its weights' shares of their rows' sums of squares. */
  readonly shares: Float32Array;
  /** Its own sum of squares, and the largest of those squares. */
  readonly sums: Float32Array;
  readonly peaks: Float32Array;
}

/** Adds some rows to the measures. */
export async function measureRows(
  rows: Rows,
  { shares, sums, peaks }: Measures,
  call: Caller = bestCaller(),
): Promise<void> {
  await call('stagecoach_measure', ...sourceOf(await dequantize(rows, call)), shares, sums, peaks);
}

export interface Factors {
  /** What each column is multiplied by, and what each of these rows is divided by. */
  readonly columnFactors?: Float32Array;
  readonly rowFactors?: Float32Array;
  /** With 4 bits, how much each column's squared error counts. */
  readonly importance?: Float32Array;
}

/** Undefined if a weight is NaN or infinite, or its group's scale too large for a float16. */
export async function roundRows(
  rows: Rows,
  type: RoundedType,
  factors: Factors,
  call: Caller = bestCaller(),
): Promise<Rows | undefined> {
  const { bits, groupSize } = ROUNDED_TYPES[type];
  if (rows.width % groupSize !== 0) throw new Error(`Rows of ${rows.width} can't be ${type}.`);
  const bytes = new Uint8Array(rows.count * rowBytesOf(type, rows.width));
  const source = await weighted(rows, factors, call);
  const isFinite = await call('stagecoach_round', ...source, bits, groupSize, bytes);
  return isFinite ? { ...rows, type, bytes } : undefined;
}

/** Rows in the layout of `MatMulNBits`: a weight is its group's scale × (its level − the zero point). */
export interface Converted {
  /** The levels, or without a format the floats. */
  readonly data: Uint8Array;
  readonly scales: Float32Array;
  /** Empty with 8 bits, whose zero point is always 128. */
  readonly zeroPoints: Uint8Array;
  /** If not, the levels mean nothing. */
  readonly isFinite: boolean;
}

/** Floats have no groups, so this only says how many are converted at a time. */
const FLOATS = { bits: 32, groupSize: 256 };

/** Without a format, the rows become float32. */
export async function convertRows(
  rows: Rows,
  { format, ...factors }: Factors & { readonly format?: Format },
  call: Caller = bestCaller(),
): Promise<Converted> {
  const { count, width } = rows;
  const { bits, groupSize } = format ?? FLOATS;
  const groups = format ? groupsIn(width, format) : 0;
  const data = new Uint8Array((count * (format ? groups * groupSize : width) * bits) / 8);
  const scales = new Float32Array(count * groups);
  const zeroPoints = new Uint8Array(format ? count * zeroPointBytesIn(width, format) : 0);
  const isFinite = await call(
    'stagecoach_convert',
    ...(await weighted(rows, factors, call)),
    ...[bits, groupSize, data, scales, zeroPoints],
  );
  return { data, scales, zeroPoints, isFinite: Boolean(isFinite) };
}

async function weighted(rows: Rows, factors: Factors, call: Caller): Promise<Argument[]> {
  return [
    ...sourceOf(await dequantize(rows, call)),
    orOnes(factors.columnFactors, rows.width),
    orOnes(factors.rowFactors, rows.count),
    orOnes(factors.importance, rows.width),
  ];
}

/** C reads `length` of them, whatever the array has. */
function orOnes(values: Float32Array | undefined, length: number): Float32Array {
  if (values && values.length !== length)
    throw new Error(`${length} factors are needed, and there are ${values.length}.`);
  return values ?? new Float32Array(length).fill(1);
}

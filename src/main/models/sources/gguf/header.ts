// The header of a GGUF file: its metadata, and where its tensors lie. Every count is checked against
// the file's size before anything is made of it. `@huggingface/gguf` is not used, because it believes
// the counts, and so takes gigabytes and minutes over a header that lies.
import { StagecoachError } from '../../../../shared/errors.ts';
import { at } from '../../../../shared/lists.ts';
import { formatSize, MIB } from '../../../../shared/sizes.ts';
import { elementCount } from '../../../../shared/tensor.ts';
import type { ModelFiles } from '../model-files.ts';
import { ggmlTypeOf } from './ggml-types.ts';

/** Gemma 4 has the largest that we know, with 16 MiB. */
export const MAX_HEADER_BYTES = 64 * MIB;
export const MAX_KEYS = 10_000;
export const MAX_TENSORS = 100_000;
export const MAX_LIST_ITEMS = 2 ** 21;
const MAX_NAME_BYTES = 1024;
const MAX_AXES = 4;
const FIRST_READ_BYTES = MIB / 4;
const USUAL_ALIGNMENT = 32;

type GgufFile = Pick<GgufHeader, 'name'> & { readonly bytes: number };
type Scalar = number | boolean | string;
export type GgufValue = Scalar | readonly Scalar[];

export interface GgufTensor {
  readonly name: string;
  /** The outermost axis first, as in safetensors. The file has them the other way round. */
  readonly shape: readonly number[];
  /** ggml's name for it, such as `Q4_K`, or `type 137` for one that we don't know. */
  readonly type: string;
  /** Counted from the start of the file. */
  readonly start: number;
  /** 0 if Stagecoach doesn't read its type. */
  readonly bytes: number;
}

export interface GgufHeader {
  /** Of its file. */
  readonly name: string;
  readonly keys: readonly string[];
  /** A list is decoded only when it is asked for, so a vocabulary costs little to pass over. */
  get(key: string): GgufValue | undefined;
  readonly tensors: readonly GgufTensor[];
}

export function damagedGguf(name: string, reason: string): StagecoachError {
  const message = `"${name}" is not a whole GGUF file: ${reason}.`;
  return new StagecoachError('file_damaged', message, 'Download it again.');
}

/** Reads no more of the file than twice its header. */
export async function readGgufHeader(files: ModelFiles, name: string): Promise<GgufHeader> {
  const file = { name, bytes: files.sizeOf(name) };
  // This says what is wrong with a file that is missing.
  if (file.bytes === 0) await files.open(name);
  let held = Buffer.alloc(0);
  for (;;) {
    try {
      return parseHeader(new Cursor(held, file));
    } catch (error) {
      if (!(error instanceof NeedsMore)) throw error;
      const wanted = Math.max(error.end, 2 * held.length, FIRST_READ_BYTES);
      const end = Math.min(wanted, file.bytes, MAX_HEADER_BYTES);
      held = Buffer.concat([held, await files.read(name, held.length, end - held.length)]);
    }
  }
}

/** The header goes on past the bytes that have been read. It is then parsed again, with more. */
class NeedsMore extends Error {
  constructor(readonly end: number) {
    super();
  }
}

const [TEXT, LIST] = [8, 9];
/** The types of fixed size, by their numbers in the file. */
const SCALARS: Record<number, [bytes: number, read: (from: Buffer, offset: number) => Scalar]> = {
  0: [1, (from, offset) => from.readUInt8(offset)],
  1: [1, (from, offset) => from.readInt8(offset)],
  2: [2, (from, offset) => from.readUInt16LE(offset)],
  3: [2, (from, offset) => from.readInt16LE(offset)],
  4: [4, (from, offset) => from.readUInt32LE(offset)],
  5: [4, (from, offset) => from.readInt32LE(offset)],
  6: [4, (from, offset) => from.readFloatLE(offset)],
  7: [1, (from, offset) => from.readUInt8(offset) !== 0],
  10: [8, (from, offset) => Number(from.readBigUInt64LE(offset))],
  11: [8, (from, offset) => Number(from.readBigInt64LE(offset))],
  12: [8, (from, offset) => from.readDoubleLE(offset)],
};

class Cursor {
  /** What is being read, for messages. */
  subject = 'its header';

  constructor(
    private readonly held: Buffer,
    readonly file: GgufFile,
    public offset = 0,
  ) {}

  damaged(reason: string): StagecoachError {
    return damagedGguf(this.file.name, reason);
  }

  /** Passes over some bytes, and returns where they start. */
  skip(length: number): number {
    const [start, end] = [this.offset, this.offset + length];
    if (end > this.file.bytes)
      throw this.damaged(`${this.subject} needs ${end} bytes, and the file has ${this.file.bytes}`);
    if (end > MAX_HEADER_BYTES)
      throw this.damaged(`its header is larger than the limit of ${formatSize(MAX_HEADER_BYTES)}`);
    if (end > this.held.length) throw new NeedsMore(end);
    this.offset = end;
    return start;
  }

  uint32(): number {
    return this.held.readUInt32LE(this.skip(4));
  }

  uint64(): number {
    return this.uint32() + this.uint32() * 2 ** 32;
  }

  count(unit: string, limit: number): number {
    const count = this.uint64();
    if (count <= limit) return count;
    throw this.damaged(`${this.subject} claims ${count} ${unit}, and the limit is ${limit}`);
  }

  text(length = this.uint64()): string {
    return this.held.toString('utf8', this.skip(length), this.offset);
  }

  name(): string {
    return this.text(this.count('bytes for a name', MAX_NAME_BYTES));
  }

  /** Passes over a value, and returns what decodes it. */
  value(): () => GgufValue {
    const own = this.uint32();
    const [type, count] =
      own === LIST ? [this.uint32(), this.count('items', MAX_LIST_ITEMS)] : [own, 1];
    const scalar = SCALARS[type];
    if (!scalar && type !== TEXT)
      throw this.damaged(`${this.subject} has values of the unknown type ${type}`);
    const start = this.offset;
    if (scalar) this.skip(count * scalar[0]);
    else for (let index = 0; index < count; index++) this.skip(this.uint64());
    return () => {
      const again = new Cursor(this.held, this.file, start);
      const items = Array.from({ length: count }, () =>
        scalar ? scalar[1](this.held, again.skip(scalar[0])) : again.text(),
      );
      return own === LIST ? items : at(items, 0);
    };
  }
}

function parseHeader(cursor: Cursor): GgufHeader {
  if (cursor.text(4) !== 'GGUF') throw cursor.damaged('it does not begin with "GGUF"');
  checkVersion(cursor.file.name, cursor.uint32());
  const tensorCount = cursor.count('tensors', MAX_TENSORS);
  const keyCount = cursor.count('keys', MAX_KEYS);

  const values = new Map<string, () => GgufValue>();
  while (values.size < keyCount) {
    cursor.subject = 'its metadata';
    const key = cursor.name();
    if (values.has(key)) throw cursor.damaged(`it has the key "${key}" twice`);
    cursor.subject = `"${key}"`;
    values.set(key, cursor.value());
  }
  cursor.subject = 'its list of tensors';
  const listed = Array.from({ length: tensorCount }, () => readTensor(cursor));

  const alignment = values.get('general.alignment')?.() ?? USUAL_ALIGNMENT;
  if (typeof alignment !== 'number' || alignment < 1 || !Number.isInteger(Math.log2(alignment)))
    throw cursor.damaged('"general.alignment" is no power of two');
  const dataStart = Math.ceil(cursor.offset / alignment) * alignment;
  const tensors = listed.map((tensor) => ({ ...tensor, start: dataStart + tensor.start }));
  checkPlaces(cursor.file, tensors, alignment);
  const { name } = cursor.file;
  return { name, keys: [...values.keys()], get: (key) => values.get(key)?.(), tensors };
}

function checkVersion(name: string, version: number): void {
  if (version === 2 || version === 3) return;
  const isSwapped = version > 0 && version % 2 ** 24 === 0;
  throw new StagecoachError(
    'weight_format_unsupported',
    isSwapped
      ? `"${name}" is a GGUF file for big-endian machines.`
      : `"${name}" has GGUF version ${version}; Stagecoach reads versions 2 and 3.`,
    'Add another GGUF file of this model, or its safetensors checkpoint.',
  );
}

function readTensor(cursor: Cursor): GgufTensor {
  const name = cursor.name();
  const axes = cursor.uint32();
  if (axes > MAX_AXES) throw cursor.damaged(`"${name}" claims ${axes} axes`);
  const shape = Array.from({ length: axes }, () => cursor.uint64()).reverse();
  const { name: type, weights: blockSize, bytes: blockBytes } = ggmlTypeOf(cursor.uint32());
  if (shape.includes(0)) throw cursor.damaged(`"${name}" has no values`);
  if ((shape.at(-1) ?? 1) % blockSize !== 0)
    throw cursor.damaged(`the rows of "${name}" are no whole number of ${type} blocks`);
  const bytes = (elementCount(shape) / blockSize) * blockBytes;
  return { name, shape, type, start: cursor.uint64(), bytes };
}

function checkPlaces(file: GgufFile, tensors: readonly GgufTensor[], alignment: number): void {
  const damaged = (reason: string): StagecoachError => damagedGguf(file.name, reason);
  const names = new Set<string>();
  let end = 0;
  for (const { name, start, bytes } of tensors.toSorted((a, b) => a.start - b.start)) {
    if (names.has(name)) throw damaged(`it has the tensor "${name}" twice`);
    names.add(name);
    // If tensors could share their bytes, a small file could fill the disk when it is converted.
    if (start < end) throw damaged(`"${name}" overlaps another tensor`);
    end = start + bytes;
    if (end > file.bytes)
      throw damaged(`it is truncated: "${name}" needs ${end} bytes, and it has ${file.bytes}`);
    if (start % alignment !== 0) throw damaged(`"${name}" is not aligned to ${alignment} bytes`);
  }
}

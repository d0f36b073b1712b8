import type { Options } from 'msgpackr';
// The main entry also looks for an addon, which takes longer than it would ever save on our messages.
import { Packr } from 'msgpackr/pack';
import { MAX_DEPTH } from './json-limits.ts';

/** The bytes of each type from 0xca, float 32, to 0xd3, int 64. */
const NUMBER_BYTES = [4, 8, 1, 2, 4, 8, 1, 2, 4, 8];
/** Writers send `undefined` and times as these. The library's others define records and build programs. */
const HARMLESS_EXTENSIONS = [0, 0xff];

// Plain MessagePack, without msgpackr's extensions, so that any language can read it. Integers
// beyond 32 bits are read as numbers: other writers use them for sizes.
const packr = new Packr({
  useRecords: false,
  variableMapSize: true,
  int64AsType: 'number',
  structuredClone: false,
  // Documented, but missing from the library's types.
  skipValues: [undefined],
} as Options);

export function pack(value: unknown): Uint8Array {
  return packr.pack(value);
}

/** Unpacked, a value of one byte can take 60, so `maxValues` bounds memory where a size does not. */
export function unpack(bytes: Uint8Array, maxValues = Infinity): unknown {
  checkPacked(bytes, maxValues);
  return packr.unpack(bytes);
}

/** Throws unless the bytes are one plain MessagePack value within the limits. It builds nothing. */
function checkPacked(bytes: Uint8Array, maxValues: number): void {
  let offset = 0;
  let values = 1;
  const read = (count: number): number => {
    let value = 0;
    while (count-- > 0) {
      const byte = bytes[offset++];
      if (byte === undefined) throw new Error('it is cut short');
      value = value * 256 + byte;
    }
    return value;
  };
  const skip = (count: number): number => {
    offset += count;
    return 0;
  };
  const skipExtension = (count: number): number => {
    const type = read(1);
    if (!HARMLESS_EXTENSIONS.includes(type)) throw new Error(`it uses the extension ${type}`);
    return skip(count);
  };
  /** Passes one value's own bytes, and returns how many values it holds. */
  const pass = (type: number): number => {
    if (type < 0x80 || type >= 0xe0) return 0;
    if (type < 0x90) return 2 * (type - 0x80);
    if (type < 0xa0) return type - 0x90;
    if (type < 0xc0) return skip(type - 0xa0);
    if (type === 0xc1) throw new Error('it uses the reserved type 0xc1');
    if (type < 0xc4) return 0;
    if (type < 0xc7) return skip(read(1 << (type - 0xc4)));
    if (type < 0xca) return skipExtension(read(1 << (type - 0xc7)));
    if (type < 0xd4) return skip(NUMBER_BYTES[type - 0xca] ?? 0);
    if (type < 0xd9) return skipExtension(1 << (type - 0xd4));
    if (type < 0xdc) return skip(read(1 << (type - 0xd9)));
    return type < 0xde ? read(2 << (type - 0xdc)) : 2 * read(2 << (type - 0xde));
  };
  const walk = (count: number, depth: number): void => {
    while (count-- > 0) {
      const held = pass(read(1));
      if (held === 0) continue;
      if (depth === MAX_DEPTH) throw new Error(`it is nested more than ${MAX_DEPTH} deep`);
      if ((values += held) > maxValues) throw new Error(`it has more than ${maxValues} values`);
      walk(held, depth + 1);
    }
  };
  walk(1, 0);
  if (offset > bytes.length) throw new Error('it is cut short');
  if (offset < bytes.length) throw new Error('bytes follow its end');
}

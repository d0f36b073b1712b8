import { Packr, type Options } from 'msgpackr';
import { checkPacked } from './packing-limits.ts';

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

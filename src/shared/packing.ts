import { Packr, type Options } from 'msgpackr';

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

export function unpack(bytes: Uint8Array): unknown {
  return packr.unpack(bytes);
}

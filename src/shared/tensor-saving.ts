import { DTYPES, type Tensor } from './tensor.ts';

/** The pieces of a `.npy` file. */
export function encodeNpy({ dtype, shape, data }: Tensor): Uint8Array[] {
  const sizes = shape.length === 1 ? `${shape.join()},` : shape.join(', ');
  const fields = `{'descr': '${DTYPES[dtype].numpy}', 'fortran_order': False, 'shape': (${sizes}), }`;
  // The format pads its header so that the data start on a multiple of 64.
  const header = `${fields.padEnd(Math.ceil((fields.length + 11) / 64) * 64 - 11)}\n`;
  const { length } = header;
  const bytesOf = (text: string): Uint8Array => new TextEncoder().encode(text);
  const start = Uint8Array.of(0x93, ...bytesOf('NUMPY'), 1, 0, length & 0xff, length >> 8);
  return [start, bytesOf(header), data];
}

/** A name that is safe on Windows too, and differs from those `taken` in more than its case. */
export function fileStemFor(tensorName: string, taken = new Set<string>()): string {
  const safe = tensorName
    .replace(/[^\p{L}\p{N}_.-]/gu, '_')
    .replace(/^(?=\.|$|(con|prn|aux|nul|com\d|lpt\d)(\.|$))/i, '_')
    .slice(0, 60);
  let name = safe;
  for (let copy = 2; taken.has(name.toLowerCase()); copy++) name = `${safe}_${copy}`;
  taken.add(name.toLowerCase());
  return name;
}

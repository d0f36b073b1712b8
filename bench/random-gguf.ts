// GGUF files with seeded random weights. Their blocks are drawn as bytes and not quantised from floats,
// so a file of many gigabytes is written about as fast as the disk takes it.
import { createCipheriv } from 'node:crypto';
import fs from 'node:fs';
import { rowBytesOf, SOURCE_TYPES } from '../src/main/models/weights/source-tensor.ts';
import { MIB } from '../src/shared/sizes.ts';
import { halfFromFloat } from '../src/shared/tensor-values.ts';
import { bytesOf, elementCount } from '../src/shared/tensor.ts';

interface Block {
  /** The type's number in a file. */
  readonly code: number;
  /** The root mean square of a random block's weights, if its scale is 1. */
  readonly spread: number;
  /** Where its scale is. */
  readonly scaleAt: number;
  /** Of a type that subtracts a minimum: the middle level, which is made to stand for 0. */
  readonly middle?: number;
}

const BLOCKS = {
  Q8_0: { code: 8, spread: 74, scaleAt: 0 },
  Q3_K: { code: 11, spread: 43, scaleAt: 108 },
  Q4_K: { code: 12, spread: 168, scaleAt: 0, middle: 7.5 },
  Q5_K: { code: 13, spread: 337, scaleAt: 0, middle: 15.5 },
  Q6_K: { code: 14, spread: 1367, scaleAt: 208 },
  MXFP4: { code: 39, spread: 5.85, scaleAt: 0 },
} satisfies Record<string, Block>;

export interface RandomTensor {
  readonly name: string;
  /** The outermost axis first. */
  readonly shape: readonly number[];
  readonly type: 'F32' | keyof typeof BLOCKS;
  /** The weights' root mean square. */
  readonly spread?: number;
  /** What all its values are, in F32. A vector has ones unless this says otherwise. */
  readonly value?: number;
}

/** A bigint is a whole number, and a number is a float. */
export type Metadata = Record<string, bigint | number | string | (bigint | string)[]>;

/** What trained matrices have. */
const USUAL_SPREAD = 0.02;
const ALIGNMENT = 32;
const PIECE_BYTES = 4 * MIB;

const word = (value: number | bigint): Uint8Array => bytesOf(Uint32Array.of(Number(value)));
const long = (value: number): Uint8Array => bytesOf(BigUint64Array.of(BigInt(value)));
const text = (value: string): Uint8Array[] => [long(Buffer.byteLength(value)), Buffer.from(value)];
const padding = (bytes: number): number => (ALIGNMENT - (bytes % ALIGNMENT)) % ALIGNMENT;

/** A value's type, and then the value. */
function encode(value: Metadata[string]): Uint8Array[] {
  if (typeof value === 'bigint') return [word(4), word(value)];
  if (typeof value === 'number') return [word(6), bytesOf(Float32Array.of(value))];
  if (typeof value === 'string') return [word(8), ...text(value)];
  const items = value.flatMap((item) => encode(item).slice(1));
  return [word(9), word(typeof value[0] === 'string' ? 8 : 5), long(value.length), ...items];
}

/** A byte-level vocabulary. The benchmark speaks in ids, and each further token spells its own. */
function tokenizerOf(size: number): Metadata {
  let spare = 256;
  const isShown = (byte: number): boolean =>
    (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  const tokens = Array.from({ length: size }, (_, id) =>
    id < 256 ? String.fromCharCode(isShown(id) ? id : spare++) : `t${id}`,
  );
  return {
    'tokenizer.ggml.model': 'gpt2',
    'tokenizer.ggml.pre': 'qwen2',
    'tokenizer.ggml.tokens': tokens.with(256, 'tt').with(-1, '<|im_end|>'),
    'tokenizer.ggml.token_type': tokens.map((_, id) => (id === size - 1 ? 3n : 1n)),
    'tokenizer.ggml.merges': ['t t'],
    'tokenizer.ggml.eos_token_id': BigInt(size - 1),
  };
}

/** Whether Q4_K_M has Q6_K for a layer's values and its MLP's output: at both ends, and every third. */
export function isFinerLayer(index: number, layers: number): boolean {
  const eighth = Math.floor(layers / 8);
  return index < eighth || index >= Math.floor((7 * layers) / 8) || (index - eighth) % 3 === 2;
}

/** Makes random bytes into a tensor's values, in place. */
export function fillIn(
  bytes: Buffer,
  { type, shape, spread = USUAL_SPREAD, value }: RandomTensor,
): void {
  if (type === 'F32') {
    const same = value ?? (shape.length === 1 ? 1 : undefined);
    const factor = (spread * Math.sqrt(3)) / 2 ** 31;
    for (let at = 0; at < bytes.length; at += 4)
      bytes.writeFloatLE(same ?? factor * bytes.readInt32LE(at), at);
    return;
  }
  const block: Block = BLOCKS[type];
  if (type === 'MXFP4') {
    // Its scale is one byte, a power of two.
    const exponent = 128 + Math.round(Math.log2(spread / block.spread));
    for (let at = 0; at < bytes.length; at += SOURCE_TYPES[type].bytes) bytes[at] = exponent;
    return;
  }
  const scale = halfFromFloat(spread / block.spread);
  const minimum = halfFromFloat(((block.middle ?? 0) * spread) / block.spread);
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  for (let at = 0; at < bytes.length; at += SOURCE_TYPES[type].bytes) {
    view.setUint16(at + block.scaleAt, scale, true);
    if (!block.middle) continue;
    // Each group's factor for the minimum becomes the same as that for its scale.
    view.setUint16(at + 2, minimum, true);
    view.setUint32(at + 8, view.getUint32(at + 4));
    view.setUint32(at + 12, (view.getUint32(at + 12) & 0x0f0f0f0f) * 0x11);
  }
}

/** The keys of `settings` lack the architecture's name. The table `token_embd` gives the vocabulary's size. */
export function writeRandomGguf(
  file: string,
  architecture: string,
  settings: Metadata,
  tensors: readonly RandomTensor[],
): void {
  const [vocabularySize = 0] =
    tensors.find(({ name }) => name === 'token_embd.weight')?.shape ?? [];
  const metadata = [
    ['general.architecture', architecture] as const,
    ...Object.entries(settings).map(([key, value]) => [`${architecture}.${key}`, value] as const),
    ...Object.entries(tokenizerOf(vocabularySize)),
  ];
  const sizeOf = ({ type, shape }: RandomTensor): number => rowBytesOf(type, elementCount(shape));
  let offset = 0;
  const header = Buffer.concat([
    ...[Buffer.from('GGUF'), word(3), long(tensors.length), long(metadata.length)],
    ...metadata.flatMap(([key, value]) => [...text(key), ...encode(value)]),
    ...tensors.flatMap((tensor) => {
      const { name, shape, type } = tensor;
      const place = [word(type === 'F32' ? 0 : BLOCKS[type].code), long(offset)];
      offset += sizeOf(tensor) + padding(sizeOf(tensor));
      return [...text(name), word(shape.length), ...shape.toReversed().map(long), ...place];
    }),
  ]);

  const noise = createCipheriv('aes-128-ctr', Buffer.alloc(16), Buffer.alloc(16));
  const zeros = Buffer.alloc(PIECE_BYTES);
  const output = fs.openSync(file, 'w');
  try {
    fs.writeFileSync(output, Buffer.concat([header, zeros.subarray(0, padding(header.length))]));
    for (const tensor of tensors) {
      const pieceBytes = PIECE_BYTES - (PIECE_BYTES % SOURCE_TYPES[tensor.type].bytes);
      for (let left = sizeOf(tensor); left > 0; left -= pieceBytes) {
        const bytes = noise.update(zeros.subarray(0, Math.min(left, pieceBytes)));
        fillIn(bytes, tensor);
        fs.writeFileSync(output, bytes);
      }
      fs.writeFileSync(output, zeros.subarray(0, padding(sizeOf(tensor))));
    }
  } finally {
    fs.closeSync(output);
  }
}

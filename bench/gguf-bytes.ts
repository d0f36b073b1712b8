// Writes small GGUF files, for the benchmark of the parsers and for the tests.

const ALIGNMENT = 32;
const [UINT32, INT32, FLOAT32, FLAG, TEXT, LIST] = [4, 5, 6, 7, 8, 9];

export interface WrittenTensor {
  /** The outermost axis first. */
  readonly shape: readonly number[];
  /** ggml's number for it. */
  readonly type: number;
  readonly bytes: Uint8Array;
}

const int32 = (value: number): Buffer => Buffer.from(Int32Array.of(value).buffer);
const uint64 = (value: number): Buffer => Buffer.from(BigUint64Array.of(BigInt(value)).buffer);
const text = (value: string): Buffer[] => [uint64(Buffer.byteLength(value)), Buffer.from(value)];
const padding = (length: number): Buffer => Buffer.alloc(-length & (ALIGNMENT - 1));

function typeOf(items: readonly unknown[]): number {
  if (items.every((item) => typeof item === 'string')) return TEXT;
  if (items.every((item) => typeof item === 'boolean')) return FLAG;
  return items.every(Number.isInteger) ? INT32 : FLOAT32;
}

function encoded(value: unknown): Buffer[] {
  const items: unknown[] = Array.isArray(value) ? value : [value];
  const type = typeOf(items);
  const bodies = items.flatMap((item) => {
    if (type === TEXT) return text(String(item));
    if (type === FLAG) return Buffer.of(Number(item));
    return type === INT32 ? int32(Number(item)) : Buffer.from(Float32Array.of(Number(item)).buffer);
  });
  const head = Array.isArray(value)
    ? [int32(LIST), int32(type), uint64(items.length)]
    : // llama.cpp takes a single whole number only without a sign.
      [int32(type === INT32 && Number(value) >= 0 ? UINT32 : type)];
  return [...head, ...bodies];
}

/** What is undefined is left out. */
export function ggufBytes(
  metadata: Record<string, unknown>,
  tensors: Record<string, WrittenTensor | undefined> = {},
): Buffer {
  const values = Object.entries(metadata).filter(([, value]) => value !== undefined);
  const [listed, data]: [Buffer[][], Uint8Array[]] = [[], []];
  let offset = 0;
  for (const [name, tensor] of Object.entries(tensors)) {
    if (!tensor) continue;
    const { shape, type, bytes } = tensor;
    const sizes = shape.toReversed().map(uint64);
    listed.push([...text(name), int32(shape.length), ...sizes, int32(type), uint64(offset)]);
    data.push(bytes, padding(bytes.length));
    offset += Math.ceil(bytes.length / ALIGNMENT) * ALIGNMENT;
  }
  const header = Buffer.concat([
    ...[Buffer.from('GGUF'), int32(3), uint64(listed.length), uint64(values.length)],
    ...values.flatMap(([key, value]) => [...text(key), ...encoded(value)]),
    ...listed.flat(),
  ]);
  return Buffer.concat([header, padding(header.length), ...data]);
}

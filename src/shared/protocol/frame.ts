import { z } from 'zod';
import { messageOf, parseOrThrow, StagecoachError } from '../errors.ts';
import { JSON_LIMITS, jsonExcess, parsePythonJson } from '../json-limits.ts';
import { pack, unpack } from '../packing.ts';
import { formatExactSize, GIB, MIB } from '../sizes.ts';
import { byteCount, dtypeOfNumpy, DTYPES, MAX_RANK, type Tensor } from '../tensor.ts';

export type ProtocolVersion = 1 | 2;

export const MAX_HEADER_BYTES = MIB;
export const MAX_TENSOR_BYTES = 2 * GIB;
const KNOWN_FEATURES = ['host-copy', 'request-epochs'];
const REMEDY = 'Send frames as docs/protocol.md describes them.';

export interface Frame {
  readonly version: ProtocolVersion;
  readonly op: string;
  /** Version 2: the request, its epoch, and in replies the worker's generation. */
  readonly id?: number;
  readonly epoch?: number;
  readonly generation?: number;
  readonly body: Readonly<Record<string, unknown>>;
  readonly tensors: readonly Tensor[];
}

type TensorHeader = Omit<Tensor, 'data'> & { bigEndian: boolean };
type FrameHeader = Omit<Frame, 'tensors'> & { tensors: TensorHeader[] };

const count = z.int().nonnegative();
/**
 * The schemas on a token's way are compiled. The weights push everything out of the processor's caches
 * between two frames, and one function is fetched again much sooner than a tree of small parsers.
 */
const headerSchema = z.compile(
  z.object({
    version: z.literal([1, 2], 'this side speaks versions 1 and 2').default(1),
    required_features: z.array(z.string()).nullish(),
    op: z.string(),
    // In version 1 these are "other keys", which may hold anything.
    id: count.optional().catch(undefined),
    epoch: count.optional().catch(undefined),
    generation: count.optional().catch(undefined),
    body: z.record(z.string(), z.unknown()).nullish(),
    tensors: z
      .array(
        z.object({
          name: z.string(),
          dtype: z.string(),
          shape: z.array(count).max(MAX_RANK),
          nbytes: count,
        }),
      )
      .nullish(),
  }),
);

/** The reason is cut short, because it may quote the frame and must fit into the reply's header. */
export function badFrame(reason: string): StagecoachError {
  return new StagecoachError('bad_frame', `Bad frame: ${reason.slice(0, 1000)}.`, REMEDY);
}

export function checkLimit(what: string, bytes: number, limitBytes: number): void {
  if (bytes <= limitBytes) return;
  const message = `A frame has ${formatExactSize(bytes)} of ${what}, over the limit of ${limitBytes} bytes.`;
  throw new StagecoachError('bad_frame', message, 'Send less at a time.');
}

export function payloadBytes(tensors: readonly Omit<Tensor, 'data'>[]): number {
  return tensors.reduce((total, { dtype, shape }) => total + byteCount(dtype, shape), 0);
}

/** Reverses the bytes of each element, in place. */
export function swapByteOrder({ dtype, data }: Tensor): void {
  const swap = ({ 1: null, 2: 'swap16', 4: 'swap32', 8: 'swap64' } as const)[DTYPES[dtype].bytes];
  if (swap) Buffer.from(data.buffer, data.byteOffset, data.length)[swap]();
}

/** The pieces of a frame, to be written in order. Tensors are not copied. */
export function encodeFrame(frame: Frame): Uint8Array[] {
  const tensors = frame.tensors.map(({ name, dtype, shape, data }) => ({
    name,
    dtype: DTYPES[dtype].numpy,
    shape,
    nbytes: data.length,
  }));
  const header =
    frame.version === 1
      ? Buffer.from(JSON.stringify({ ...frame, required_features: ['host-copy'], tensors }))
      : pack({ ...frame, tensors });
  checkLimit('header', header.length, MAX_HEADER_BYTES);
  const length = Buffer.allocUnsafe(4);
  length.writeUInt32BE(header.length);
  return [length, header, ...frame.tensors.map(({ data }) => data)];
}

export function decodeHeader(bytes: Uint8Array, maxTensorBytes: number): FrameHeader {
  // JSON starts with an ASCII character, and a MessagePack map never does.
  const isPacked = (bytes[0] ?? 0) >= 0x80;
  const excess = isPacked ? undefined : jsonExcess(bytes, JSON_LIMITS.message);
  if (excess) throw badFrame(`its header is over a limit: ${excess}`);
  let value: unknown;
  try {
    value = isPacked
      ? unpack(bytes)
      : parsePythonJson(new TextDecoder('utf-8', { fatal: true }).decode(bytes));
  } catch (error) {
    const reason = messageOf(error).slice(0, 200);
    throw badFrame(`its header is not ${isPacked ? 'MessagePack' : 'JSON'} (${reason})`);
  }
  const { required_features: features, ...header } = parseOrThrow(headerSchema, value, {
    code: 'bad_frame',
    subject: "A frame's header",
    remedy: REMEDY,
  });
  if (isPacked !== (header.version === 2)) {
    throw badFrame(`a header of version ${header.version} is in the other version's encoding`);
  }
  const unknownFeature = features?.find((feature) => !KNOWN_FEATURES.includes(feature));
  if (unknownFeature !== undefined) {
    throw badFrame(`it requires the unknown feature "${unknownFeature}"`);
  }
  const tensors = (header.tensors ?? []).map(({ name, dtype, shape, nbytes }) => {
    const type = dtypeOfNumpy(dtype);
    if (!type) throw badFrame(`the tensor "${name}" has the unknown dtype "${dtype}"`);
    const expected = byteCount(type.dtype, shape);
    if (nbytes !== expected) {
      throw badFrame(`the tensor "${name}" declares ${nbytes} bytes; its shape has ${expected}`);
    }
    return { name, shape, ...type };
  });
  if (new Set(tensors.map(({ name }) => name)).size < tensors.length) {
    throw badFrame('two tensors have the same name');
  }
  if (header.op === 'hello' && tensors.length > 0) throw badFrame('a hello carries tensors');
  checkLimit('tensors', payloadBytes(tensors), maxTensorBytes);
  return { ...header, body: header.body ?? {}, tensors };
}

import { compress, decompress, init } from '@bokuweb/zstd-wasm';
import { KIB } from '../../../shared/sizes.ts';

const MAGIC = 0xfd2fb528;
/** Hidden states gain next to nothing from the slower levels. */
const LEVEL = 1;

let ready: Promise<void> | undefined;

/** A reply is sent compressed only if that saves at least this share of its bytes. */
const MIN_SAVING = 0.05;

/**
 * The smallest reply that is worth compressing. Hidden states shrink by only about a tenth, and a
 * LAN carries that tenth in less time than zstd takes. A single token is delayed by latency, not by
 * bandwidth. So compression pays only for a prefill over a slower route, such as a relay.
 */
function minBytes(route: string, isDecode: boolean): number {
  if (['lan', 'local', 'loopback'].includes(route.toLowerCase())) return Infinity;
  return isDecode ? 128 * KIB : 16 * KIB;
}

/** The reply as zstd, or undefined where that does not pay. */
export async function packIfItPays(
  bytes: Uint8Array,
  route: string,
  isDecode: boolean,
): Promise<Uint8Array | undefined> {
  if (bytes.length < minBytes(route, isDecode)) return undefined;
  const packed = await packZstd(bytes);
  return packed.length <= bytes.length * (1 - MIN_SAVING) ? packed : undefined;
}

/** The size that a frame's header states (RFC 8878, 3.1.1.1), or undefined if it states none. */
function statedBytes(frame: Buffer): number | undefined {
  if (frame.length < 6 || frame.readUInt32LE(0) !== MAGIC) throw new Error('it is no zstd frame');
  const descriptor = frame.readUInt8(4);
  const isSingleSegment = (descriptor & 0x20) !== 0;
  const dictionaryIdBytes = (1 << (descriptor & 3)) >> 1;
  const offset = 5 + Number(!isSingleSegment) + dictionaryIdBytes;
  switch (descriptor >> 6) {
    case 0:
      return isSingleSegment ? frame.readUInt8(offset) : undefined;
    case 1:
      return frame.readUInt16LE(offset) + 256;
    case 2:
      return frame.readUInt32LE(offset);
    default:
      return Number(frame.readBigUInt64LE(offset));
  }
}

/** Unpacks a frame into at most `maxBytes`, whatever it claims or holds. */
export async function unpackZstd(frame: Buffer, maxBytes: number): Promise<Uint8Array> {
  // The library allocates the size that the header states, or else `defaultHeapSize`, never more.
  const stated = statedBytes(frame);
  if (stated !== undefined && stated > maxBytes) throw new Error(`it holds ${stated} bytes`);
  await (ready ??= init());
  try {
    return decompress(frame, { defaultHeapSize: maxBytes });
  } catch (cause) {
    throw new Error('it is damaged, or holds more', { cause });
  }
}

export async function packZstd(bytes: Uint8Array): Promise<Uint8Array> {
  await (ready ??= init());
  return compress(bytes, LEVEL);
}

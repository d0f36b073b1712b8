import { byteCount, type Tensor } from '../tensor.ts';
import { checkLimit, decodeHeader, MAX_HEADER_BYTES, swapByteOrder, type Frame } from './frame.ts';

/**
 * Turns a byte stream into frames. Each tensor is filled into a buffer of its own, so it is
 * aligned for the runtime and copied once.
 */
export class FrameDecoder {
  private readonly reader: Generator<Uint8Array, never>;
  private target: Uint8Array;
  private filled = 0;

  constructor(
    public maxTensorBytes: number,
    private readonly onFrame: (frame: Frame, headerBytes: number) => void,
  ) {
    this.reader = this.readFrames();
    this.target = this.reader.next().value;
  }

  /** Throws on a bad frame. The stream has then lost its place, and can't be read further. */
  push(chunk: Uint8Array): void {
    let offset = 0;
    while (offset < chunk.length) {
      const piece = chunk.subarray(offset, offset + this.target.length - this.filled);
      this.target.set(piece, this.filled);
      this.filled += piece.length;
      offset += piece.length;
      while (this.filled === this.target.length) {
        this.filled = 0;
        this.target = this.reader.next().value;
      }
    }
  }

  /** Yields each buffer that must be filled before it can go on. */
  private *readFrames(): Generator<Uint8Array, never> {
    const length = Buffer.alloc(4);
    for (;;) {
      yield length;
      checkLimit('header', length.readUInt32BE(), MAX_HEADER_BYTES);
      const headerBytes = Buffer.allocUnsafe(length.readUInt32BE());
      yield headerBytes;
      const header = decodeHeader(headerBytes, this.maxTensorBytes);
      const tensors: Tensor[] = [];
      for (const { name, dtype, shape, bigEndian } of header.tensors) {
        const tensor = { name, dtype, shape, data: new Uint8Array(byteCount(dtype, shape)) };
        yield tensor.data;
        if (bigEndian) swapByteOrder(tensor);
        tensors.push(tensor);
      }
      this.onFrame({ ...header, tensors }, headerBytes.length);
    }
  }
}

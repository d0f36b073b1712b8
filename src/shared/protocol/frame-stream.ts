import type { Duplex } from 'node:stream';
import { asStagecoachError, StagecoachError } from '../errors.ts';
import { sum } from '../lists.ts';
import { KIB } from '../sizes.ts';
import { byteCount, type Tensor } from '../tensor.ts';
import { ignore } from '../waiting.ts';
import {
  checkLimit,
  decodeHeader,
  encodeFrame,
  MAX_HEADER_BYTES,
  MAX_TENSOR_BYTES,
  payloadBytes,
  swapByteOrder,
  type Frame,
} from './frame.ts';

/** Copying a token's frame into one piece takes less time than writing several. */
const MOST_JOINED_BYTES = 64 * KIB;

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

/** Frames over a byte stream: a worker's socket, or a lease's channel to a peer. */
export class FrameStream {
  onFrame: (frame: Frame, headerBytes: number) => void = ignore;
  /** Hears of a bad frame while a last reply can still be sent. */
  onBadFrame: (error: StagecoachError) => void = ignore;

  private readonly ending = new AbortController();
  private readonly decoder: FrameDecoder;

  constructor(
    private readonly stream: Duplex,
    maxTensorBytes = MAX_TENSOR_BYTES,
  ) {
    this.decoder = new FrameDecoder(maxTensorBytes, (frame, headerBytes) => {
      if (!this.ended.aborted) this.onFrame(frame, headerBytes);
    });
    stream.on('data', (chunk: Uint8Array) => this.receive(chunk));
    stream.on('error', ignore);
    const closed = (): void => {
      this.close(new StagecoachError('stage_closed', 'The connection closed.', 'Try again.'));
    };
    stream.on('end', closed).on('close', closed);
  }

  /** Aborts, with a StagecoachError as its reason, once no more frames can pass. */
  get ended(): AbortSignal {
    return this.ending.signal;
  }

  allowTensorBytes(bytes: number): void {
    this.decoder.maxTensorBytes = bytes;
  }

  /** Sends frames in one write, and resolves once the stream has taken them or has ended. */
  send(...frames: Frame[]): Promise<void> {
    for (const { tensors } of frames)
      checkLimit('tensors', payloadBytes(tensors), this.decoder.maxTensorBytes);
    const pieces = frames.flatMap(encodeFrame).filter((piece) => piece.length > 0);
    if (this.ended.aborted) return Promise.resolve();
    return new Promise((resolve) => {
      if (sum(pieces.map(({ length }) => length)) <= MOST_JOINED_BYTES) {
        this.stream.write(Buffer.concat(pieces), () => resolve());
        return;
      }
      this.stream.cork();
      pieces.forEach((piece, index) => {
        this.stream.write(piece, index === pieces.length - 1 ? () => resolve() : undefined);
      });
      this.stream.uncork();
    });
  }

  close(reason: StagecoachError): void {
    this.ending.abort(reason);
    this.stream.destroy();
  }

  private receive(chunk: Uint8Array): void {
    if (this.ended.aborted) return;
    try {
      this.decoder.push(chunk);
    } catch (thrown) {
      const error = asStagecoachError(thrown);
      this.onBadFrame(error);
      this.close(error);
    }
  }
}

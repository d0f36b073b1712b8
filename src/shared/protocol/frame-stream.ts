import type { Duplex } from 'node:stream';
import { asStagecoachError, StagecoachError } from '../errors.ts';
import { ignore } from '../waiting.ts';
import { FrameDecoder } from './frame-decoder.ts';
import { checkLimit, encodeFrame, MAX_TENSOR_BYTES, payloadBytes, type Frame } from './frame.ts';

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

import { randomInt } from 'node:crypto';
import { asStagecoachError, StagecoachError } from '../errors.ts';
import { sum } from '../lists.ts';
import { MIB } from '../sizes.ts';
import type { Tensor } from '../tensor.ts';
import { ignore, onAbort, SerialQueue } from '../waiting.ts';
import type { FrameStream } from './frame-stream.ts';
import { badFrame, payloadBytes, type Frame } from './frame.ts';

export interface Reply {
  readonly body?: Readonly<Record<string, unknown>>;
  readonly tensors?: readonly Tensor[];
  /** Runs once the reply is written. */
  readonly afterSending?: () => void;
}

type Address = Pick<Frame, 'version' | 'id' | 'epoch'>;

export type Handler = (request: Frame, signal: AbortSignal) => Promise<Reply>;

/** No run starts while this many replies, or this many of their bytes, are unacknowledged. */
export const CREDIT = { replies: 16, bytes: 64 * MIB };
/** Beyond this many waiting requests, or this many of their bytes, a request is refused. */
const BACKLOG = { requests: 256, bytes: 512 * MIB };
/** How many bytes of memory one byte of a header can take once it is parsed. */
const HEADER_GROWTH = 64;
/** Replies that skip the queue hold no credit. A caller that leaves this many unread is dropped. */
const MAX_UNSENT_REPLIES = 4096;

/** The answering side of the stage protocol: order, cancellation and credit. */
export class Responder {
  /** Tells this responder's replies from those of any that came before it. */
  private readonly generation = randomInt(2 ** 31);
  private readonly turns = new SerialQueue();
  private readonly open = new Map<Frame, { controller: AbortController; bytes: number }>();
  private readonly unacknowledged = new Map<string, number>();
  private unsentReplies = 0;
  private creditChanged: () => void = ignore;

  constructor(
    private readonly frames: FrameStream,
    private readonly handle: Handler,
    /** What the caller is told of an error. */
    private readonly tell: (error: StagecoachError) => Frame['body'] = wholeError,
  ) {
    frames.onFrame = (frame, headerBytes) => this.receive(frame, headerBytes);
    frames.onBadFrame = (error) => {
      void frames.send({ version: 1, op: 'err', body: tell(error), tensors: [] });
    };
    onAbort(frames.ended, () => {
      for (const { controller } of this.open.values()) controller.abort();
      this.creditChanged();
    });
  }

  private receive(frame: Frame, headerBytes: number): void {
    if (frame.version === 2 && frame.id === undefined) throw badFrame('a request has no id');
    switch (frame.version === 2 ? frame.op : undefined) {
      case 'ack':
        if (frame.generation === this.generation) this.unacknowledged.delete(keyOf(frame));
        this.creditChanged();
        break;
      case 'cancel':
        for (const [request, { controller }] of this.open) {
          if (keyOf(request) === keyOf(frame)) controller.abort();
        }
        this.creditChanged();
        break;
      case 'stats':
        // It skips the queue, so that a busy worker can be told from a frozen one.
        this.answerAtOnce(frame, this.handle(frame, this.frames.ended));
        break;
      default:
        this.enqueue(frame, payloadBytes(frame.tensors) + HEADER_GROWTH * headerBytes);
    }
  }

  private enqueue(request: Frame, bytes: number): void {
    const waitingBytes = sum([...this.open.values()].map((waiting) => waiting.bytes));
    if (this.open.size >= BACKLOG.requests || waitingBytes > BACKLOG.bytes) {
      const message = `${this.open.size} requests with ${waitingBytes} bytes are waiting already.`;
      const refusal = new StagecoachError('too_many_requests', message, 'Wait for their replies.');
      this.answerAtOnce(request, Promise.reject(refusal));
      return;
    }
    const controller = new AbortController();
    this.open.set(request, { controller, bytes });
    void this.turns.run(async () => {
      await this.answer(request, async () => {
        const needsCredit = request.op === 'run' || request.op === 'read_state';
        if (needsCredit && request.version === 2) await this.credit(controller.signal);
        controller.signal.throwIfAborted();
        return this.handle(request, controller.signal);
      });
      this.open.delete(request);
    });
  }

  /** Keeps only the request's address, so that an unread reply does not keep its tensors in memory. */
  private answerAtOnce({ version, id, epoch }: Frame, reply: Promise<Reply>): void {
    void this.answer({ version, id, epoch }, () => reply).then(() => (this.unsentReplies -= 1));
    if (++this.unsentReplies > MAX_UNSENT_REPLIES)
      throw badFrame(`it came while ${MAX_UNSENT_REPLIES} replies were unread`);
  }

  private async credit(signal: AbortSignal): Promise<void> {
    const held = this.unacknowledged;
    while (!signal.aborted && (held.size >= CREDIT.replies || sum(held.values()) >= CREDIT.bytes)) {
      await new Promise<void>((resolve) => (this.creditChanged = resolve));
    }
  }

  private async answer(
    request: Address & { op?: string },
    work: () => Promise<Reply>,
  ): Promise<void> {
    const { version, id, epoch = 0 } = request;
    const address =
      version === 2 ? { version, id, epoch, generation: this.generation } : { version };
    try {
      const { body = {}, tensors = [], afterSending } = await work();
      const written = this.frames.send({ ...address, op: 'ok', body, tensors });
      if (version === 2 && tensors.length > 0) {
        this.unacknowledged.set(keyOf(request), payloadBytes(tensors));
      }
      // State travels while the next chunk is computed. Credit bounds how much of it waits.
      if (request.op !== 'read_state' || tensors.length === 0) await written;
      afterSending?.();
    } catch (error) {
      const body = this.tell(asStagecoachError(error));
      await this.frames.send({ ...address, op: 'err', body, tensors: [] });
    }
  }
}

function wholeError(error: StagecoachError): Frame['body'] {
  return { ...error.toBody(), message: error.message.slice(0, 10_000) };
}

function keyOf({ id, epoch = 0 }: Address): string {
  return `${id ?? ''}/${epoch}`;
}

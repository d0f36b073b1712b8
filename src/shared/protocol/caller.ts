import { Overdue, StagecoachError } from '../errors.ts';
import type { Tensor } from '../tensor.ts';
import { onAbort, SerialQueue, unlessAborted } from '../waiting.ts';
import type { FrameStream } from './frame-stream.ts';
import { badFrame, type Frame, type ProtocolVersion } from './frame.ts';

export interface Request {
  readonly op: string;
  readonly epoch?: number;
  readonly body?: Readonly<Record<string, unknown>>;
  readonly tensors?: readonly Tensor[];
  /** In place of the caller's usual deadline. */
  readonly timeoutMs?: number;
}

interface Pending {
  readonly op: string;
  /** When it was sent, or when the request before it was answered, if that is later. */
  turnAtMs: number;
  readonly resolve: (reply: Frame) => void;
  readonly reject: (error: unknown) => void;
  readonly deadline: NodeJS.Timeout;
}

/** The asking side of the stage protocol. A reply that is late or makes no sense ends the stream. */
export class Caller {
  private readonly pending = new Map<number, Pending>();
  /** Version 1 has no request ids, so its requests take turns. */
  private readonly turns = new SerialQueue();
  private lastId = 0;
  /** While no request is open, acknowledgements wait for the next request, so that they don't wake the worker. */
  private acks: Frame[] = [];

  constructor(
    private readonly frames: FrameStream,
    private readonly version: ProtocolVersion,
    private readonly timeoutMs: number,
    /** Makes an error of the body of an `err` reply. */
    private readonly revive = (body: unknown): StagecoachError => StagecoachError.fromBody(body),
  ) {
    frames.onFrame = (frame) => this.receive(frame);
    onAbort(frames.ended, () => {
      for (const id of this.pending.keys()) this.take(id)?.reject(frames.ended.reason);
    });
  }

  get isIdle(): boolean {
    return this.pending.size === 0;
  }

  /** The request whose turn it is. A cancelled request keeps its turn until the other side has stopped. */
  get current(): Readonly<Pick<Pending, 'op' | 'turnAtMs'>> | undefined {
    for (const pending of this.pending.values()) if (pending.op !== 'stats') return pending;
    return undefined;
  }

  /** Resolves with the `ok` reply, and throws an `err` reply. */
  call(request: Request, signal?: AbortSignal): Promise<Frame> {
    const exchange = (): Promise<Frame> => this.exchange(request, signal);
    return unlessAborted(this.version === 1 ? this.turns.run(exchange) : exchange(), signal);
  }

  private async exchange(request: Request, signal?: AbortSignal): Promise<Frame> {
    signal?.throwIfAborted();
    this.frames.ended.throwIfAborted();
    const { version } = this;
    const { op, epoch = 0, body = {}, tensors = [], timeoutMs = this.timeoutMs } = request;
    const id = ++this.lastId;
    const address = version === 2 && { id, epoch };
    void this.frames.send(...this.acks, { version, op, ...address, body, tensors });
    this.acks = [];
    const stopListening = onAbort(version === 2 ? signal : undefined, () => {
      void this.frames.send({ version, op: 'cancel', id, epoch, body: {}, tensors: [] });
    });
    try {
      return await new Promise<Frame>((resolve, reject) => {
        const deadline = setTimeout(() => {
          const message = `No reply to "${op}" came within ${timeoutMs / 1000} s.`;
          this.frames.close(new Overdue('stage_closed', message, 'Try again.'));
        }, timeoutMs);
        this.pending.set(id, { op, turnAtMs: performance.now(), resolve, reject, deadline });
      });
    } finally {
      stopListening();
    }
  }

  private receive(reply: Frame): void {
    if (reply.op !== 'ok' && reply.op !== 'err') {
      throw badFrame(`a reply has the op "${reply.op}"`);
    }
    const { current } = this;
    const pending = this.take(this.version === 1 ? this.lastId : (reply.id ?? 0));
    if (!pending) {
      // An error without an id is the other side's last word on a frame that it couldn't read.
      throw reply.op === 'err'
        ? this.revive(reply.body)
        : badFrame('a reply came that nothing had asked for');
    }
    // The deadlines of the waiting requests start anew, since their turn had not come.
    if (pending === current) {
      for (const other of this.pending.values()) {
        other.deadline.refresh();
        other.turnAtMs = performance.now();
      }
    }
    if (this.version === 2 && reply.tensors.length > 0) {
      this.acks.push({ ...reply, op: 'ack', body: {}, tensors: [] });
      if (!this.isIdle) void this.frames.send(...this.acks.splice(0));
    }
    if (reply.op === 'ok') pending.resolve(reply);
    else pending.reject(this.revive(reply.body));
  }

  private take(id: number): Pending | undefined {
    const pending = this.pending.get(id);
    this.pending.delete(id);
    clearTimeout(pending?.deadline);
    return pending;
  }
}

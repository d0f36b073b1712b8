// The host's side of state that passes through shared memory. Over a socket it costs several times as much.
import { greatest } from '../../shared/lists.ts';
import type { Request } from '../../shared/protocol/caller.ts';
import type { Frame } from '../../shared/protocol/frame.ts';
import { parseBody } from '../../shared/protocol/messages.ts';
import {
  BUFFER_BYTES,
  BUFFERS,
  BufferSpace,
  ListReader,
  listedTensors,
  listTensors,
  sharedReplySchema,
} from '../../shared/protocol/shared-tensors.ts';
import type { SharedMemory } from '../../shared/shared-memory.ts';
import { Changes, SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import { stateBuffer } from './spent-buffers.ts';
import { unloaded } from './stage.ts';

type Send = (request: Request, signal?: AbortSignal) => Promise<Frame>;

/** Sends one worker's calls. Those that carry state do so in a shared buffer, which their callers never see. */
export class SharedState {
  private readonly taken = new Array<boolean>(BUFFERS).fill(false);
  private readonly freed = new Changes();
  /** The worker must get its calls in order, so all wait behind one that waits for a buffer. */
  private readonly turns = new SerialQueue();
  private readonly lists = new ListReader();
  private waiting = 0;

  constructor(
    private memory: SharedMemory | undefined,
    private readonly pid: number,
    private readonly send: Send,
  ) {}

  call(request: Request, signal?: AbortSignal): Promise<Frame> {
    const usesBuffer = this.memory && ['read_state', 'write_state'].includes(request.op);
    if (!usesBuffer && this.waiting === 0) return this.send(request, signal);
    this.waiting += 1;
    // A turn ends when its call has been sent. That is why it wraps the reply.
    const turn = this.turns.run(async (): Promise<[Promise<Frame>]> => {
      try {
        if (!usesBuffer) return [this.send(request, signal)];
        await this.freed.until(() => this.taken.includes(false), Infinity, signal);
        return [this.throughBuffer(request)];
      } finally {
        this.waiting -= 1;
      }
    });
    const reply = turn.then(([sent]) => sent);
    return unlessAborted(reply, signal);
  }

  close(): void {
    this.memory?.close();
    this.memory = undefined;
  }

  private get open(): SharedMemory {
    if (this.memory) return this.memory;
    throw unloaded();
  }

  /** It is never cancelled: only the reply shows that the worker has done with the buffer. */
  private async throughBuffer(request: Request): Promise<Frame> {
    const buffer = this.taken.indexOf(false);
    const offset = buffer * BUFFER_BYTES;
    this.taken[buffer] = true;
    try {
      const shared = { handle: this.open.shareWith(this.pid), buffer };
      const space = new BufferSpace();
      const { listed, rest } = listTensors(request.tensors ?? [], (data) => {
        const start = space.take(data.length);
        if (start !== undefined) this.open.write(offset + start, data);
        return start;
      });
      const body = { ...request.body, shared, shared_tensors: listed };
      const reply = await this.send({ ...request, body, tensors: rest });
      const answered = this.lists.read(parseBody(sharedReplySchema, reply).shared_tensors);
      if (answered.length === 0) return reply;
      const copy = stateBuffer(greatest(answered.map(({ end }) => end)));
      this.open.read(offset, copy);
      return { ...reply, tensors: [...listedTensors(answered, copy), ...reply.tensors] };
    } finally {
      this.taken[buffer] = false;
      this.freed.notify();
    }
  }
}

import os from 'node:os';
import { StagecoachError } from '../../../shared/errors.ts';
import { Changes, unlessAborted } from '../../../shared/waiting.ts';
import { currentBatch } from '../../placement/batch-context.ts';
import { Program } from '../../programs/program.ts';
import { OPERATION_TIMEOUT_MS } from './limits.ts';
import type * as operations from './operations.ts';

type Operations = typeof operations;
type Name = keyof Operations;
type Input<Of extends Name> = Parameters<Operations[Of]>[0];
type Output<Of extends Name> = Awaited<ReturnType<Operations[Of]>>;

export interface MediaRequest {
  readonly name: Name;
  readonly input: unknown;
}

/** Calls a function of `operations.ts` in the media program. */
export type Operate = <Of extends Name>(name: Of, input: Input<Of>) => Promise<Output<Of>>;

type Child = Program<MediaRequest, unknown>;

const IDLE_MS = 30_000;
/** Each takes about 80 MiB. Decoding a photo takes about as long as a small model does on one core. */
const MOST_RUNNING = Math.min(4, Math.ceil(os.availableParallelism() / 2));
/** Of one model's requests, and as many of its batches. A session's process mostly waits for the model. */
const MOST_SESSIONS = 8;

function failed(how: string): StagecoachError {
  const remedy = 'Check that the file opens elsewhere, or send a smaller one.';
  return new StagecoachError('media_unreadable', `Decoding the file ${how}`, remedy);
}

const PROGRAM = {
  entry: 'tasks/media/main.js',
  heapMib: 1024,
  isOffline: true,
  sendsBytes: true,
  died: failed,
};

/**
 * The host's side of the media program, which decodes and prepares pictures and sound. A process does
 * one operation at a time, so a file that crashes it fails alone. More start when several are needed.
 */
export class MediaProgram {
  private readonly children = new Set<Child>();
  /** With the timer that ends each. */
  private readonly idle = new Map<Child, NodeJS.Timeout>();
  private readonly changes = new Changes();
  /** The line in which each session has waited. */
  private readonly sessions: string[] = [];
  private running = 0;
  private isClosed = false;

  /** Aborting only skips an operation that hasn't begun, since a new process costs more than most operations. */
  async run<Of extends Name>(name: Of, input: Input<Of>, signal: AbortSignal): Promise<Output<Of>> {
    while (this.running >= MOST_RUNNING)
      await this.changes.until(() => this.running < MOST_RUNNING, Infinity, signal);
    signal.throwIfAborted();
    const child = this.take();
    this.running += 1;
    const result = ask(child, { name, input }).finally(() => {
      this.putBack(child);
      this.running -= 1;
      this.changes.notify();
    });
    return unlessAborted(result as Promise<Output<Of>>, signal);
  }

  /**
   * Gives `work` a process of its own, for operations that keep state between calls, as the decoder of a
   * long recording does. They must be called one after another. If `work` fails, the process ends with that state.
   * A session can last hours, so nothing waits for another model's, and no request for a batch's.
   */
  async session<Result>(
    modelId: string,
    signal: AbortSignal,
    work: (operate: Operate) => Promise<Result>,
  ): Promise<Result> {
    const { sessions } = this;
    const line = currentBatch() ? `batches of ${modelId}` : modelId;
    const hasRoom = (): boolean => sessions.filter((one) => one === line).length < MOST_SESSIONS;
    while (!hasRoom()) await this.changes.until(hasRoom, Infinity, signal);
    signal.throwIfAborted();
    const child = this.take();
    sessions.push(line);
    const operate = (name: Name, input: unknown): Promise<unknown> =>
      unlessAborted(ask(child, { name, input }), signal);
    try {
      const result = await work(operate as Operate);
      this.putBack(child);
      return result;
    } catch (error) {
      await this.end(child);
      throw error;
    } finally {
      sessions.splice(sessions.indexOf(line), 1);
      this.changes.notify();
    }
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await Promise.all([...this.children].map((child) => this.end(child)));
  }

  private take(): Child {
    if (this.isClosed) throw new StagecoachError('cancelled', 'The host is closing.', '');
    // The last one that was used, so that the others can end.
    const child = [...this.idle.keys()].findLast(({ isAlive }) => isAlive) ?? new Program(PROGRAM);
    clearTimeout(this.idle.get(child));
    this.idle.delete(child);
    this.children.add(child);
    return child;
  }

  private putBack(child: Child): void {
    if (!child.isAlive) return void this.end(child);
    this.idle.set(child, setTimeout(() => void this.end(child), IDLE_MS).unref());
  }

  private async end(child: Child): Promise<void> {
    clearTimeout(this.idle.get(child));
    this.idle.delete(child);
    await child.close();
    this.children.delete(child);
  }
}

/** Ends the process if the operation takes too long. */
async function ask(child: Child, request: MediaRequest): Promise<unknown> {
  if (!child.isAlive) throw failed('was stopped.');
  const deadline = new AbortController();
  const giveUp = (): void => deadline.abort(failed(`took over ${OPERATION_TIMEOUT_MS / 1000} s.`));
  const timer = setTimeout(giveUp, OPERATION_TIMEOUT_MS);
  try {
    return await child.ask(request, deadline.signal);
  } finally {
    clearTimeout(timer);
  }
}

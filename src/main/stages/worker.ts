import { randomBytes } from 'node:crypto';
import { messageOf, Overdue, StagecoachError } from '../../shared/errors.ts';
import { Caller, type Request } from '../../shared/protocol/caller.ts';
import type { FrameStream } from '../../shared/protocol/frame-stream.ts';
import type { Frame } from '../../shared/protocol/frame.ts';
import { statsSchema, type Hello } from '../../shared/protocol/messages.ts';
import { BUFFER_BYTES, BUFFERS } from '../../shared/protocol/shared-tensors.ts';
import type { Settings } from '../../shared/settings.ts';
import type { SharedMemory } from '../../shared/shared-memory.ts';
import { ignore, onAbort, settlesWithin, unlessAborted } from '../../shared/waiting.ts';
import { nodeBinary, packagePath } from '../programs/installation.ts';
import { DialBack, type Greeted } from './dial-back.ts';
import { SharedState } from './shared-state.ts';
import { unloaded } from './stage.ts';
import { WorkerChild } from './worker-child.ts';

export const WORKER_WAITS = {
  helloMs: 120_000,
  callMs: 300_000,
  /** For a load on a GPU or an NPU. Qualcomm's compiler takes 9 s for each graph of a single layer. */
  compileMs: 4 * 3_600_000,
  /** How long a request waits for a small stage's compile, before the CPU answers it. */
  quickCompileMs: 2_000,
  closeMs: 5_000,
  exitMs: 10_000,
  /** Our own workers answer `stats` even while they compute; silence this long is a freeze. */
  silenceMs: 30_000,
};
export type WorkerWaits = typeof WORKER_WAITS;

/** Silence is counted in ticks rather than by the clock, so that a PC's sleep is not taken for a freeze. */
const TICKS_OF_SILENCE = 15;

export interface WorkerOptions {
  /** An outside worker's executable and arguments; undefined for our own. */
  readonly command: readonly string[] | undefined;
  readonly lowPriority?: boolean;
  readonly waits: WorkerWaits;
  /** Called as the process starts, so that its memory can stay reserved until it is gone. */
  readonly onSpawn?: (child: WorkerChild) => void;
  /** Called each time that the worker's memory is measured. */
  readonly onMeasure?: (worker: Worker) => void;
}

/** The outside worker that the settings name, with its arguments. */
export function commandOf({ worker, worker_arg: parameters }: Settings): string[] | undefined {
  return worker === null ? undefined : [worker, ...parameters];
}

/** Wraps every call to a worker. A lent worker's `Confinement` is one. */
export interface Warden {
  call(request: Request, send: () => Promise<Frame>): Promise<Frame>;
  /** May give a better reason for the worker's death. */
  explain(error: StagecoachError): StagecoachError;
}

/** A worker that has said hello. This sends it calls, notices when it freezes or dies, and ends it. */
export class Worker {
  readonly hello: Hello;
  readonly isOurs: boolean;
  /** Resolves, once the worker has ended, with the reason and the end of its log. */
  readonly failure: Promise<StagecoachError>;
  rssBytes = 0;
  peakRssBytes = 0;
  deviceMemoryBytes: number | null = null;
  warden: Warden | undefined;
  /** Told how far a load has come, from 0 to 1, each time that the worker is measured. */
  onProgress: (fraction: number) => void = ignore;

  private readonly frames: FrameStream;
  private readonly caller: Caller;
  private readonly shared: SharedState;
  private pendingStats: Promise<void> | undefined;
  /** Why the host ended it, if it did. */
  private verdict: StagecoachError | undefined;
  private retired: Promise<void> | undefined;

  private constructor(
    private readonly child: WorkerChild,
    { frames, hello }: Greeted,
    private readonly options: WorkerOptions,
    memory: SharedMemory | undefined,
  ) {
    this.isOurs = options.command === undefined;
    this.frames = frames;
    this.hello = hello;
    this.caller = new Caller(frames, this.isOurs ? 2 : 1, options.waits.callMs);
    this.shared = new SharedState(memory, child.pid, (...given) => this.caller.call(...given));
    onAbort(frames.ended, () => this.shared.close());
    this.failure = new Promise((resolve) => {
      onAbort(frames.ended, () => {
        const explain = (error: StagecoachError): StagecoachError =>
          this.warden?.explain(error) ?? error;
        const reason: unknown = frames.ended.reason;
        resolve(
          this.verdict ?? child.failure(messageOf(reason), reason instanceof Overdue).then(explain),
        );
      });
    });
    void child.gone.then(() => this.hangUp('The connection closed.'));
    this.watch();
  }

  static async start(options: WorkerOptions, signal: AbortSignal): Promise<Worker> {
    signal.throwIfAborted();
    const { command, waits } = options;
    if (process.platform === 'win32' && /\.(cmd|bat)$/i.test(command?.[0] ?? '')) {
      const remedy =
        'Name the program that it starts with --worker, and the rest with --worker-arg.';
      throw new StagecoachError('invalid_setting', "A batch file can't be a worker.", remedy);
    }
    const secret = command ? undefined : randomBytes(16).toString('hex');
    const dialBack = new DialBack(secret ? { secret } : await import('./dialler-account.ts'));
    const port = String(await dialBack.listen());
    const address = ['--host', '127.0.0.1', '--port', port, '--token', dialBack.token];
    const program = command ?? [nodeBinary(), packagePath('dist/worker/main.js')];
    let memory: SharedMemory | undefined;
    try {
      if (!command) {
        const { createSharedMemory } = await import('../../shared/shared-memory.ts');
        memory = createSharedMemory(BUFFERS * BUFFER_BYTES);
      }
      const { lowPriority } = options;
      const child = new WorkerChild(
        [...program, ...address],
        secret,
        lowPriority,
        memory?.descriptor,
      );
      options.onSpawn?.(child);
      const first = unlessAborted(Promise.race([dialBack.greeted, child.gone]), signal);
      const outcome = (await settlesWithin(first, waits.helloMs))
        ? await first.catch(ignore)
        : undefined;
      if (outcome instanceof Object) return new Worker(child, outcome, options, memory);
      if (signal.aborted) child.killTree();
      signal.throwIfAborted();
      const silence = outcome
        ? 'It never said hello.'
        : `No hello came within ${waits.helloMs / 1000} s.`;
      throw await child.failure(dialBack.lastRefusal ?? silence, outcome === undefined);
    } catch (error) {
      memory?.close();
      throw error;
    } finally {
      dialBack.close();
    }
  }

  get pid(): number {
    return this.child.pid;
  }

  /** Resolves when its process has ended. */
  get gone(): Promise<unknown> {
    return this.child.gone;
  }

  /** Aborts as soon as the worker can take no more calls. */
  get ended(): AbortSignal {
    return this.frames.ended;
  }

  /** The request that it works on, and since when. */
  get current(): Caller['current'] {
    return this.caller.current;
  }

  call(request: Request, signal?: AbortSignal): Promise<Frame> {
    // Only our own workers show that they are alive while they compile.
    const compiles = this.isOurs && request.op === 'load' && request.body?.ep !== 'cpu';
    const timeoutMs = compiles ? this.options.waits.compileMs : undefined;
    const send = (): Promise<Frame> =>
      this.shared.call({ ...request, timeoutMs }, signal).catch(async (error: unknown) => {
        throw this.frames.ended.aborted && !signal?.aborted ? await this.failure : error;
      });
    return this.warden ? this.warden.call(request, send) : send();
  }

  /** Asks the worker for its memory, unless it would have to wait its turn. */
  measure(): Promise<void> {
    if (!this.isOurs && !this.caller.isIdle) return Promise.resolve();
    this.pendingStats ??= this.caller
      .call({ op: 'stats' })
      .then(({ body }) => {
        const stats = statsSchema.parse(body);
        this.record(stats);
        if (stats.progress !== null) this.onProgress(stats.progress);
      }, ignore)
      .finally(() => {
        this.pendingStats = undefined;
      });
    return this.pendingStats;
  }

  record(memory: {
    rss_bytes: number | null;
    peak_rss_bytes: number | null;
    device_memory_bytes?: number | null;
  }): void {
    this.rssBytes = memory.rss_bytes ?? this.rssBytes;
    this.peakRssBytes = Math.max(this.peakRssBytes, memory.peak_rss_bytes ?? 0, this.rssBytes);
    this.deviceMemoryBytes = memory.device_memory_bytes ?? this.deviceMemoryBytes;
    if (!this.verdict) this.options.onMeasure?.(this);
  }

  /** Kills the worker. Its calls fail with `reason`. */
  fail(reason: StagecoachError): void {
    this.verdict ??= reason;
    this.frames.close(reason);
    this.child.killTree();
  }

  /** Lets the worker finish what it was sent and close, and kills it if it doesn't. */
  retire(isUrgent = false): Promise<void> {
    if (isUrgent) this.fail(unloaded());
    return (this.retired ??= this.close());
  }

  private async close(): Promise<void> {
    const { closeMs, exitMs } = this.options.waits;
    const wasWell = !this.frames.ended.aborted;
    this.verdict ??= unloaded();
    const agreed = wasWell && (await settlesWithin(this.caller.call({ op: 'close' }), closeMs));
    this.hangUp('The stage was unloaded.');
    await this.failure;
    if (!agreed || !(await settlesWithin(this.child.gone, exitMs))) this.child.killTree();
    await settlesWithin(this.child.gone, exitMs);
  }

  private watch(): void {
    const { silenceMs } = this.options.waits;
    let silentTicks = 0;
    const timer = setInterval(() => {
      silentTicks = this.pendingStats && this.isOurs ? silentTicks + 1 : 0;
      if (silentTicks >= TICKS_OF_SILENCE)
        this.hangUp(`It did not respond for ${silenceMs / 1000} s.`);
      else void this.measure();
    }, silenceMs / TICKS_OF_SILENCE);
    onAbort(this.frames.ended, () => clearInterval(timer));
  }

  private hangUp(reason: string): void {
    this.frames.close(new StagecoachError('stage_closed', reason, 'Try again.'));
  }
}

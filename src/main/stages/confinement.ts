import os from 'node:os';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import type { Request } from '../../shared/protocol/caller.ts';
import { payloadBytes, type Frame } from '../../shared/protocol/frame.ts';
import { formatExactSize, GIB, MIB } from '../../shared/sizes.ts';
import { onAbort } from '../../shared/waiting.ts';
import { OverBudget, poolBytesOf, ramBytesOf, type Charge } from '../machine/charge.ts';
import type { Copy } from '../models/weights/unpacked.ts';
import type { MemoryCap } from './memory-cap.ts';
import type { Warden, Worker } from './worker.ts';

/** The least that `lend_run_seconds` can be, so a call that starts after one check is not overdue before the next. */
const TIME_CHECK_MS = 1_000;
/** The owner's own compiles may take hours. A peer's may not, and its requester would not wait. */
const MOST_SECONDS = 300;
/** Node ends at once if it can't get a few pages, so a limit stays this far above what is in use. */
const MARGIN_BYTES = 32 * MIB;
/** What a driver may commit and leave untouched. With ResNet-50, WebGPU on SwiftShader left 1.1 GiB. */
const DRIVER_SLACK_BYTES = 2 * GIB;
/** How ONNX Runtime, C++, V8, Vulkan, Direct3D and the two systems say that an allocation failed. */
const OUT_OF_MEMORY =
  /failed to allocate|bad[_ ]alloc|allocation failed|out[_ ]?of[_ ]?(\w+_)?memory|\bOOM\b|cannot allocate memory|8007000E|pthread_create failed|paging file is too small/i;

/** What a lender allows the workers of a peer's stage. */
export interface Terms {
  readonly runSeconds: () => number;
  /** What the system can really give now, whatever the ledger would allow. */
  readonly spareBytes: () => number;
  /** Whether `bytes` more may be stored for peers. */
  readonly mayStore: (bytes: number) => boolean;
  /** Keeps room for unpacked copies until the result is called. Throws if they can't fit. */
  readonly holdCopies: (copies: readonly Copy[]) => Promise<() => void>;
  /** Called after a load that may have stored a compiled graph. */
  readonly onLoaded: () => Promise<void>;
}

/** A load or a run that took longer than the terms allow. */
export class TooLong extends StagecoachError {
  constructor(readonly seconds: number) {
    super('run_too_long', `A load or a run took over ${seconds} s.`, 'Raise "lend_run_seconds".');
  }
}

/** Whether the system refused a worker an allocation. */
export function isOutgrown(error: unknown): boolean {
  return error instanceof OverBudget && error.neededBytes === undefined;
}

/** Ends a worker whose load or run takes too long, whether or not anyone still waits for it. */
export function limitTime(worker: Worker, terms: Terms, weightBytes: number): void {
  const check = (): void => {
    const { op, turnAtMs = Infinity } = worker.current ?? {};
    // Reading, packing and compiling take time in proportion to the weights.
    const shares = op === 'load' ? Math.max(Math.ceil(weightBytes / GIB), 1) : 1;
    const seconds = Math.min(shares * terms.runSeconds(), MOST_SECONDS);
    const leftMs = turnAtMs + 1000 * seconds - performance.now();
    if (leftMs < 0) worker.fail(new TooLong(seconds));
    else timer = setTimeout(check, Math.min(leftMs, TIME_CHECK_MS));
  };
  let timer = setTimeout(check, TIME_CHECK_MS);
  onAbort(worker.ended, () => clearTimeout(timer));
}

/** What a confinement needs to know of its worker's reservation. */
export interface Allowance {
  readonly charge: () => Charge;
  /** Does some work with all the memory that can be had, and then gives back what it did not need. */
  readonly widened: <Result>(work: () => Promise<Result>) => Promise<Result>;
  readonly weightBytes: number;
  /** Of those, what is mapped and never read, and so isn't reserved. */
  readonly unreadBytes: number;
  readonly threads: number | null;
}

/** Makes the operating system keep a lent worker's memory within its reservation. */
export class Confinement implements Warden {
  /** What the system counts but no RAM backs, such as the untouched part of Node's stacks. */
  private readonly untouchedBytes: number;
  private limitBytes = Infinity;
  private isLoaded = false;
  private driverBytes = 0;

  constructor(
    private readonly worker: Worker,
    private readonly cap: MemoryCap,
    private readonly allowance: Allowance,
  ) {
    this.untouchedBytes = Math.max(cap.committedBytes() - worker.rssBytes, 0);
    worker.warden = this;
    onAbort(worker.ended, () => cap.close());
    this.follow();
  }

  /** The least reservation under which the worker can go on. */
  get neededBytes(): number {
    if (this.worker.ended.aborted) return 0;
    return this.cap.committedBytes() + MARGIN_BYTES - this.beyondRam(this.allowance.charge());
  }

  /** Moves the limit with the reservation. It can't take back what the worker has already. */
  follow(): void {
    const { cap, worker } = this;
    if (worker.ended.aborted) return;
    const floorBytes = Math.min(this.limitBytes, cap.committedBytes() + MARGIN_BYTES);
    const charge = this.allowance.charge();
    this.limitBytes = Math.max(ramBytesOf(charge) + this.beyondRam(charge), floorBytes);
    try {
      cap.set(this.limitBytes);
    } catch (error) {
      worker.fail(unconfined(error));
    }
  }

  /** Once the stage has passed the gate, its driver keeps only as much slack as it has been seen to take. */
  settleDriverMemory(): void {
    if (this.driverBytes === 0 || this.worker.ended.aborted) return;
    const charge = this.allowance.charge();
    const explainedBytes = this.beyondRam(charge) - this.driverBytes + this.worker.rssBytes;
    const seenBytes = Math.max(this.cap.committedBytes() - explainedBytes, 0);
    this.driverBytes = Math.min(seenBytes, DRIVER_SLACK_BYTES);
    this.follow();
  }

  /** A run that lacks memory is repeated with more, since a graph's needs depend on its inputs. */
  async call(request: Request, send: () => Promise<Frame>): Promise<Frame> {
    const attempt = (): Promise<Frame> =>
      send().catch((error: unknown) => {
        throw error instanceof StagecoachError ? this.explain(error) : error;
      });
    if (request.op === 'load') {
      // The gate has run the same graph on the CPU first, without this slack.
      this.driverBytes = request.body?.ep === 'cpu' ? 0 : DRIVER_SLACK_BYTES;
      this.isLoaded = false;
      this.follow();
      const reply = await attempt();
      this.isLoaded = true;
      this.follow();
      return reply;
    }
    if (request.op !== 'run') return attempt();
    // A worker that can't even hold the inputs dies, so there would be no second try.
    const inputBytes = payloadBytes(request.tensors ?? []);
    if (inputBytes > MIB && this.neededBytes + inputBytes > ramBytesOf(this.allowance.charge()))
      return this.allowance.widened(attempt);
    try {
      return await attempt();
    } catch (error) {
      if (!isOutgrown(error) || this.worker.ended.aborted) throw error;
      return this.allowance.widened(attempt);
    }
  }

  explain(error: StagecoachError): StagecoachError {
    if (error instanceof OverBudget || !OUT_OF_MEMORY.test(error.message)) return error;
    const bytes = ramBytesOf(this.allowance.charge());
    return new OverBudget(
      `A lent worker asked for more memory than the ${formatExactSize(bytes)} that it could have. ${error.message}`,
      'Raise the memory limit (--memory).',
      bytes,
    );
  }

  /** What the system counts beside the RAM that is reserved. */
  private beyondRam(charge: Charge): number {
    const { cap, allowance } = this;
    const stackBytes = (allowance.threads ?? os.availableParallelism()) * cap.stackBytes;
    // A load maps the weights' files beside the copies that it packs.
    const mappedBytes = allowance.unreadBytes + (this.isLoaded ? 0 : allowance.weightBytes);
    const cardBytes = cap.countsCardMemory ? poolBytesOf(charge) : 0;
    return this.untouchedBytes + stackBytes + mappedBytes + cardBytes + this.driverBytes;
  }
}

/** Ends a worker whose memory can't be limited, since no peer's graph may run without the limit. */
export function unconfined(cause: unknown): StagecoachError {
  return new StagecoachError(
    'worker_failed',
    `The system would not limit a lent worker's memory: ${messageOf(cause)}.`,
    'If it recurs, report it.',
  );
}

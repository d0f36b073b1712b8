import { deviceOf } from '../../shared/devices.ts';
import { asStagecoachError, type StagecoachError } from '../../shared/errors.ts';
import { CPU_PROVIDER } from '../../shared/protocol/providers.ts';
import type { Settings } from '../../shared/settings.ts';
import { settlesWithin } from '../../shared/waiting.ts';
import type { Blobs } from '../models/blobs.ts';
import { smallestGraph } from '../models/self-test.ts';
import type { Hardware } from './hardware.ts';
import { loadOn } from './load.ts';
import { inWorker } from './probe.ts';
import { commandOf, type Worker } from './worker.ts';

/** The wait until the next try doubles, since a PC can stay broken for days. */
const RETRY_MS = { first: 2_000, last: 60_000 };
/** A worker that is slow to start must not hold up a readiness check. */
const ANSWER_WAIT_MS = 3_000;

/**
 * Whether this host's workers start at all. A worker that dies in a load may have been given a bad
 * graph, so the question is settled by a test worker, which loads a graph of a single node.
 */
export class WorkerHealth {
  /** Why workers don't start, as far as is known. */
  fault: StagecoachError | undefined;
  private hasWorked = false;
  /** How a worker died, until the test worker has shown whether all do. */
  private suspicion: StagecoachError | undefined;
  private trying: Promise<void> | undefined;
  private retry: NodeJS.Timeout | undefined;
  private retryMs = RETRY_MS.first;

  constructor(
    private readonly blobs: Blobs,
    private readonly hardware: Hardware,
    private readonly settings: () => Settings,
  ) {}

  /** Resolves with the fault, if any. Unless workers are known to start, a test worker is tried first. */
  async check(): Promise<StagecoachError | undefined> {
    if (!this.hasWorked) await settlesWithin(this.judge(), ANSWER_WAIT_MS);
    return this.fault ?? this.suspicion;
  }

  /** Called when a worker has loaded a graph. */
  confirm(): void {
    clearTimeout(this.retry);
    this.fault = undefined;
    this.suspicion = undefined;
    this.hasWorked = true;
    this.retryMs = RETRY_MS.first;
  }

  /** Called when a worker has died before it loaded its graph. Starts a test worker. */
  doubt(death: StagecoachError): void {
    this.hasWorked = false;
    this.suspicion = death;
    void this.judge();
  }

  private judge(): Promise<void> {
    return (this.trying ??= this.hardware
      .probe((signal) => this.tryWorker(signal))
      .finally(() => (this.trying = undefined)));
  }

  private async tryWorker(signal: AbortSignal): Promise<void> {
    const settings = this.settings();

    const composed = { graphs: [smallestGraph()], layout: undefined, rewrites: [], shapes: null };
    const load = { blobs: this.blobs, composed, device: deviceOf(CPU_PROVIDER), settings };
    let hasStarted = false as boolean;
    try {
      const work = (worker: Worker): Promise<unknown> => {
        hasStarted = true;
        return loadOn(worker, load, signal);
      };
      await inWorker(this.hardware.waits, signal, work, commandOf(settings));
      this.confirm();
    } catch (thrown) {
      if (signal.aborted) return;
      const error = asStagecoachError(thrown);
      // A worker that refuses the graph has at least started. An outside worker need not offer the CPU.
      if (hasStarted && error.code !== 'worker_failed') this.confirm();
      if (this.hasWorked) return;
      this.fault = error;
      clearTimeout(this.retry);
      this.retry = setTimeout(() => void this.judge(), this.retryMs).unref();
      this.retryMs = Math.min(2 * this.retryMs, RETRY_MS.last);
    }
  }
}

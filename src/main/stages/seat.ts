import { StagecoachError } from '../../shared/errors.ts';
import { ignore, settlesWithin } from '../../shared/waiting.ts';
import { coverRam, HEADROOM, overBudget, ramBytesOf, type Charge } from '../machine/charge.ts';
import type { Ledger, Reservation } from '../machine/ledger.ts';
import type { WorkerChild } from './worker-child.ts';
import { Worker, type WorkerWaits } from './worker.ts';

/** A reservation, and the workers that follow each other inside it. It outlasts them all. */
export class Seat {
  private readonly closing = new AbortController();
  private readonly children: WorkerChild[] = [];
  private readonly workers: Promise<Worker>[] = [];
  private closed: Promise<void> | undefined;

  constructor(
    private readonly ledger: Ledger,
    readonly reservation: Reservation,
    private readonly waits: WorkerWaits,
  ) {}

  get signal(): AbortSignal {
    return this.closing.signal;
  }

  /** Changes the reservation, or throws if the ledger has no room for that. */
  charge(charge: Charge): void {
    const shortfall = this.ledger.change(this.reservation, charge);
    if (shortfall) throw overBudget(`"${this.reservation.claim.owner}"`, shortfall);
  }

  /** Takes room for so much RAM, and a little more if there is any. Throws if there is too little. */
  cover(bytes: number): void {
    const { charge } = this.reservation;
    if (bytes <= ramBytesOf(charge)) return;
    if (this.ledger.change(this.reservation, coverRam(charge, bytes * HEADROOM)))
      this.charge(coverRam(charge, bytes));
  }

  /** Takes room for so much RAM if there is any, and else stays as it is. */
  tryToCover(bytes: number): void {
    this.ledger.change(this.reservation, coverRam(this.reservation.charge, bytes));
  }

  /** Starts an outside worker, or without a command, our own. */
  startWorker(command?: readonly string[]): Promise<Worker> {
    const worker = Worker.start(
      {
        command,
        lowPriority: this.reservation.claim.lent,
        waits: this.waits,
        onSpawn: (child) => this.children.push(child),
        onMeasure: (measured) => this.follow(measured),
      },
      this.signal,
    );
    this.workers.push(worker);
    return worker;
  }

  /** Retires the workers, and then gives the memory back or, if one may live on, quarantines it. */
  close(): Promise<void> {
    return (this.closed ??= this.empty());
  }

  private follow(worker: Worker): void {
    const { reservation } = this;
    reservation.measuredBytes = worker.rssBytes;
    // What an iGPU or NPU allocates is RAM too, and RSS may or may not count it.
    const onDevice = reservation.charge.pool === null ? (worker.deviceMemoryBytes ?? 0) : 0;
    try {
      this.cover(Math.max(worker.rssBytes, onDevice));
    } catch (error) {
      if (!(error instanceof StagecoachError)) throw error;
      worker.fail(
        new StagecoachError(
          error.code,
          `A worker outgrew its reservation. ${error.message}`,
          error.remedy,
        ),
      );
    }
  }

  private async empty(): Promise<void> {
    this.closing.abort();
    // The owner is back, and the requester has been told: nothing is left to drain.
    const isUrgent = this.reservation.claim.lent;
    await Promise.all(
      this.workers.map((worker) => worker.then((started) => started.retire(isUrgent), ignore)),
    );
    const gone = Promise.all(this.children.map((child) => child.gone)).then(() =>
      this.ledger.release(this.reservation),
    );
    this.reservation.isQuarantined = !(await settlesWithin(gone, this.waits.exitMs));
  }
}

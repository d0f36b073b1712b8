import { StagecoachError } from '../../shared/errors.ts';
import { ignore, onAbort, settlesWithin } from '../../shared/waiting.ts';
import {
  coverRam,
  HEADROOM,
  OverBudget,
  overBudget,
  ramBytesOf,
  type Charge,
  type Shortfall,
} from '../machine/charge.ts';
import type { Ledger, Reservation } from '../machine/ledger.ts';
import { Confinement, limitTime, unconfined, type Terms } from './confinement.ts';
import type { Job } from './job.ts';
import type { WorkerChild } from './worker-child.ts';
import { Worker } from './worker.ts';

/** A reservation, and the workers that follow each other inside it. It outlasts them all. */
export class Seat {
  private readonly closing = new AbortController();
  private readonly children: WorkerChild[] = [];
  private readonly workers: Promise<Worker>[] = [];
  private readonly confinements = new Set<Confinement>();
  /** How many works need the widened reservation, and what it was before the first. */
  private widening: { works: number; readonly before: Charge; peakBytes: number } | undefined;
  private closed: Promise<void> | undefined;

  constructor(
    private readonly ledger: Ledger,
    readonly reservation: Reservation,
    private readonly job: Job,
  ) {
    if (reservation.claim.lent) reservation.recall = () => this.close(recalled());
  }

  get signal(): AbortSignal {
    return this.closing.signal;
  }

  /** Changes the reservation, or throws if the ledger has no room for that. */
  async charge(charge: Charge): Promise<void> {
    await this.makeWay(charge, this.reservation);
    this.chargeNow(charge);
  }

  /** Takes room for so much RAM, and a little more if there is any. Throws if there is too little. */
  async cover(bytes: number): Promise<void> {
    const { reservation } = this;
    await this.makeWay(coverRam(reservation.charge, bytes), reservation);
    const { charge } = reservation;
    if (bytes <= ramBytesOf(charge)) return;
    if (this.change(coverRam(charge, bytes * HEADROOM))) this.chargeNow(coverRam(charge, bytes));
  }

  /** If this seat is the owner's, ends the loans that stand in the way of a charge. */
  async makeWay(charge: Charge, replaced?: Reservation): Promise<void> {
    while (!this.reservation.claim.lent && !this.signal.aborted) {
      const loan = this.ledger.loanInTheWay(charge, replaced);
      if (!loan) return;
      await loan.recall?.();
    }
  }

  /** Takes room for so much RAM if there is any, and else stays as it is. */
  tryToCover(bytes: number): void {
    this.change(coverRam(this.reservation.charge, bytes));
  }

  /** Hears that its stage is admitted. */
  settle(): void {
    for (const confinement of this.confinements) confinement.settle();
  }

  /**
   * Does a loan's work with all the memory that can be had, and then gives back what its worker no
   * longer holds. With `keepsPeak`, there stays room to do the same work again.
   */
  async widened<Result>(work: () => Promise<Result>, keepsPeak = false): Promise<Result> {
    const { ledger, reservation, job } = this;
    const widening = (this.widening ??= { works: 0, before: reservation.charge, peakBytes: 0 });
    const { before } = widening;
    if (widening.works++ === 0) {
      const mostBytes = ramBytesOf(before) + (job.terms?.spareBytes() ?? 0);
      this.change(coverRam(before, Math.min(mostBytes, ledger.mostRamFor(reservation))));
    }
    try {
      const result = await work();
      const worker = await this.workers.at(-1);
      await worker?.measure();
      if (keepsPeak) widening.peakBytes = HEADROOM * (worker?.peakRssBytes ?? 0);
      return result;
    } finally {
      if (--widening.works === 0) {
        this.widening = undefined;
        const needs = [...this.confinements].map(({ neededBytes }) => neededBytes);
        const keptBytes = Math.max(widening.peakBytes, ...needs);
        this.change(coverRam(before, Math.min(keptBytes, ramBytesOf(reservation.charge))));
      }
    }
  }

  /** Starts an outside worker, or without a command, our own. */
  startWorker(command?: readonly string[]): Promise<Worker> {
    const { terms, parts } = this.job;
    const worker = Worker.start(
      {
        command,
        lowPriority: this.reservation.claim.lent,
        waits: parts.hardware.waits,
        onSpawn: (child) => this.children.push(child),
        onMeasure: (measured) => void this.follow(measured),
      },
      this.signal,
    );
    this.workers.push(worker);
    return terms ? worker.then((started) => this.confine(started, terms)) : worker;
  }

  /** Retires the workers, and then gives the memory back or, if one may live on, quarantines it. */
  close(reason?: StagecoachError): Promise<void> {
    return (this.closed ??= this.empty(reason));
  }

  private async confine(worker: Worker, terms: Terms): Promise<Worker> {
    const { weightBytes, settings } = this.job;
    limitTime(worker, terms, weightBytes);
    // Nothing is known of what an outside worker commits, or of which of its processes does.
    if (!worker.isOurs) return worker;
    try {
      const [{ memoryCapOf }] = await Promise.all([import('./memory-cap.ts'), worker.measure()]);
      const cap = worker.ended.aborted ? undefined : memoryCapOf(worker.pid);
      if (!cap) return worker;
      const confinement = new Confinement(worker, cap, {
        ...{ weightBytes, threads: settings.threads },
        charge: () => this.reservation.charge,
        widened: (work) => this.widened(work, true),
      });
      this.confinements.add(confinement);
      onAbort(worker.ended, () => this.confinements.delete(confinement));
    } catch (error) {
      worker.fail(unconfined(error));
    }
    return worker;
  }

  /** The one place where the reservation changes, so that the system's limits follow it. */
  private change(charge: Charge): Shortfall | undefined {
    const shortfall = this.ledger.change(this.reservation, charge);
    if (!shortfall) for (const confinement of this.confinements) confinement.follow();
    return shortfall;
  }

  private chargeNow(charge: Charge): void {
    const shortfall = this.change(charge);
    if (shortfall) throw overBudget(`"${this.reservation.claim.owner}"`, shortfall);
  }

  private async follow(worker: Worker): Promise<void> {
    const { reservation } = this;
    reservation.measuredBytes = worker.rssBytes;
    // What an iGPU or NPU allocates is RAM too, and RSS may or may not count it.
    const onDevice = reservation.charge.pool === null ? (worker.deviceMemoryBytes ?? 0) : 0;
    try {
      await this.cover(Math.max(worker.rssBytes, onDevice));
    } catch (error) {
      if (!(error instanceof OverBudget)) throw error;
      const message = `A worker outgrew its reservation. ${error.message}`;
      worker.fail(new OverBudget(message, error.remedy, error.freeBytes, error.neededBytes));
    }
  }

  private async empty(reason: StagecoachError | undefined): Promise<void> {
    this.closing.abort(reason);
    // The owner is back, and the requester has been told: nothing is left to drain.
    const isUrgent = this.reservation.claim.lent;
    const retire = (worker: Worker): Promise<void> => {
      if (reason) worker.fail(reason);
      return worker.retire(isUrgent);
    };
    await Promise.all(this.workers.map((worker) => worker.then(retire, ignore)));
    const gone = Promise.all(this.children.map((child) => child.gone)).then(() =>
      this.ledger.release(this.reservation),
    );
    this.reservation.isQuarantined = !(await settlesWithin(
      gone,
      this.job.parts.hardware.waits.exitMs,
    ));
  }
}

/** The loan ends with its worker, and on this code its requesters plan again. */
function recalled(): StagecoachError {
  return new StagecoachError(
    'lease_refused',
    "The peer's owner took the memory back.",
    'Try again; the route is planned afresh.',
  );
}

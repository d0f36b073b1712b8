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
    const { ledger, reservation } = this;
    await this.makeWay(coverRam(reservation.charge, bytes), reservation);
    const { charge } = reservation;
    if (bytes <= ramBytesOf(charge)) return;
    if (ledger.change(reservation, coverRam(charge, bytes * HEADROOM)))
      this.chargeNow(coverRam(charge, bytes));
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
        onMeasure: (measured) => void this.follow(measured),
      },
      this.signal,
    );
    this.workers.push(worker);
    return worker;
  }

  /** Retires the workers, and then gives the memory back or, if one may live on, quarantines it. */
  close(reason?: StagecoachError): Promise<void> {
    return (this.closed ??= this.empty(reason));
  }

  private chargeNow(charge: Charge): void {
    const shortfall = this.ledger.change(this.reservation, charge);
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
    this.reservation.isQuarantined = !(await settlesWithin(gone, this.waits.exitMs));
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

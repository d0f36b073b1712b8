import type { DeviceInfo } from '../../shared/devices.ts';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { ignore, onAbort, settlesWithin, unlessAborted } from '../../shared/waiting.ts';
import {
  coverRam,
  fitToPeak,
  HEADROOM,
  overBudget,
  OverBudget,
  ramBytesOf,
  type Charge,
  type Shortfall,
} from '../machine/charge.ts';
import { unreadBytesOf } from '../machine/estimate.ts';
import type { Reservation } from '../machine/ledger.ts';
import { Confinement, isOutgrown, limitTime, unconfined, type Terms } from './confinement.ts';
import type { StageSpec } from './spec.ts';
import type { WorkerChild } from './worker-child.ts';
import { Worker } from './worker.ts';

/**
 * The memory of one worker, from before it starts until it is seen to be gone. The launcher may start
 * several workers in it, one after the other. It grows when a worker turns out to need more.
 */
export class WorkerReservation {
  /** Set while its new workers are to leave the cores to running answers. */
  yieldsCpu = false;
  private readonly closing = new AbortController();
  private readonly children: WorkerChild[] = [];
  private readonly workers: Promise<Worker>[] = [];
  private readonly confinements = new Set<Confinement>();
  /** How many calls of `widened` are under way, and the charge from before the first. */
  private widening: { calls: number; before: Charge; peakBytes: number } | undefined;
  /** Set once a graph has run. From then on the reservation follows its worker's peak, up and down. */
  private followsPeak = false;
  private closed: Promise<void> | undefined;

  constructor(
    private readonly spec: StageSpec,
    /** Its entry in the ledger. */
    readonly granted: Reservation,
  ) {
    if (granted.claim.lent) granted.recall = () => this.close(recalled());
  }

  /** Reserves for a worker on one of these devices, or throws. */
  static of(spec: StageSpec, devices: DeviceInfo[]): WorkerReservation {
    const granted = spec.host.ledger.reserve(`"${spec.model.name}"`, [spec.claim(devices)]);
    return new WorkerReservation(spec, at(granted, 0));
  }

  get signal(): AbortSignal {
    return this.closing.signal;
  }

  /** Changes the reservation, or throws if the ledger can't grant that. */
  async charge(charge: Charge): Promise<void> {
    await this.endLoansFor(charge, this.granted);
    this.chargeNow(charge);
  }

  /** Grows to `bytes` of RAM, and a little more if that is free. Throws if there is too little. */
  async cover(bytes: number): Promise<void> {
    await this.endLoansFor(coverRam(this.granted.charge, bytes), this.granted);
    const { charge } = this.granted;
    if (bytes <= ramBytesOf(charge)) return;
    if (this.change(coverRam(charge, bytes * HEADROOM))) this.chargeNow(coverRam(charge, bytes));
  }

  /** Grows by an adapter's bytes, or throws. With a negative number, it gives them back. */
  async addWeights(bytes: number): Promise<void> {
    const { granted, spec } = this;
    const changed = ({ items, ...charge }: Charge): Charge => ({
      ...charge,
      items: { ...items, weights_bytes: items.weights_bytes + bytes },
    });
    const freeBytes = Math.max(spec.terms?.spareBytes() ?? Infinity, 0);
    if (bytes > freeBytes) throw overBudget('An adapter', { neededBytes: bytes, freeBytes });
    await this.endLoansFor(changed(granted.charge), granted);
    this.chargeNow(changed(granted.charge));
    if (this.widening) this.widening.before = changed(this.widening.before);
  }

  /** Grows to `bytes` of RAM if that is free, and otherwise stays as it is. */
  tryToCover(bytes: number): void {
    this.change(coverRam(this.granted.charge, bytes));
  }

  /** Ends the loans that keep a charge from fitting, unless this is itself for a loan or a replica. */
  async endLoansFor(charge: Charge, replaced?: Reservation): Promise<void> {
    while (!this.granted.claim.lent && !this.granted.recall && !this.signal.aborted) {
      const loan = this.spec.host.ledger.loanInTheWay(charge, replaced);
      if (!loan) return;
      await loan.recall?.();
    }
  }

  settleDriverMemory(): void {
    for (const confinement of this.confinements) confinement.settleDriverMemory();
  }

  /**
   * Does some work with as much of `wantedBytes` as can be had, and then gives back what its worker no
   * longer holds. With `keepsPeak`, enough stays reserved to do the same work again.
   */
  async widened<Result>(
    work: () => Promise<Result>,
    keepsPeak = false,
    wantedBytes = Infinity,
  ): Promise<Result> {
    const { granted, spec } = this;
    const widening = (this.widening ??= { calls: 0, before: granted.charge, peakBytes: 0 });
    widening.calls += 1;
    const spareBytes = spec.terms?.spareBytes() ?? (wantedBytes < Infinity ? Infinity : 0);
    const mostBytes = Math.min(wantedBytes, ramBytesOf(widening.before) + spareBytes);
    this.tryToCover(Math.min(mostBytes, spec.host.ledger.mostRamFor(granted)));
    try {
      const result = await work();
      const worker = await this.workers.at(-1);
      await worker?.measure();
      if (keepsPeak) widening.peakBytes = HEADROOM * (worker?.peakRssBytes ?? 0);
      return result;
    } finally {
      if (--widening.calls === 0) {
        this.widening = undefined;
        const keptBytes = Math.max(widening.peakBytes, this.leastBytes, granted.measuredBytes ?? 0);
        this.change(coverRam(widening.before, Math.min(keptBytes, ramBytesOf(granted.charge))));
      }
    }
  }

  /** Repeats a load for a peer that met its memory limit. A driver may crash there without saying why. */
  async retryingWithMoreMemory<Result>(
    load: () => Promise<Result>,
    hasDriver = false,
  ): Promise<Result> {
    try {
      return await load();
    } catch (error) {
      const mayLackMemory = isOutgrown(error) || (hasDriver && codeOf(error) === 'worker_failed');
      if (!this.spec.terms || !mayLackMemory) throw error;
      return this.widened(load);
    }
  }

  /**
   * Replaces a graph's estimate with what its worker has been seen to need, now and from now on. Throws,
   * and ends the worker, if that is more than the ledger can grant.
   */
  async followPeak(worker: Worker): Promise<void> {
    this.followsPeak = true;
    const failure = await this.follow(worker);
    if (failure) throw failure;
    this.spec.host.onMemoryFreed();
  }

  /** Starts an outside worker, or without a command, our own. */
  startWorker(command?: readonly string[]): Promise<Worker> {
    const { terms, host } = this.spec;
    const worker = Worker.start(
      {
        command,
        lowPriority: this.granted.claim.lent || this.yieldsCpu,
        waits: host.hardware.waits,
        onSpawn: (child) => this.children.push(child),
        onMeasure: (measured) => void this.follow(measured),
      },
      this.signal,
    );
    this.workers.push(worker);
    return terms ? worker.then((started) => this.confine(started, terms)) : worker;
  }

  /** Ends the workers and gives the memory back. While a worker may still live, the memory is quarantined. */
  close(reason?: StagecoachError): Promise<void> {
    return (this.closed ??= this.empty(reason));
  }

  /** What a lent worker needs to go on under the system's limit. */
  private get leastBytes(): number {
    return Math.max(0, ...[...this.confinements].map(({ neededBytes }) => neededBytes));
  }

  private async confine(worker: Worker, terms: Terms): Promise<Worker> {
    const { weightBytes, settings, model, part } = this.spec;
    limitTime(worker, terms, weightBytes);
    // We don't know how much an outside worker commits, or in which of its processes.
    if (!worker.isOurs) return worker;
    try {
      const [{ memoryCapOf }] = await Promise.all([import('./memory-cap.ts'), worker.measure()]);
      const cap = worker.ended.aborted ? undefined : memoryCapOf(worker.pid);
      if (!cap) return worker;
      const confinement = new Confinement(worker, cap, {
        ...{ weightBytes, threads: settings.threads },
        unreadBytes: unreadBytesOf(model.manifest, part),
        charge: () => this.granted.charge,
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
    const shortfall = this.spec.host.ledger.change(this.granted, charge);
    if (!shortfall) for (const confinement of this.confinements) confinement.follow();
    return shortfall;
  }

  private chargeNow(charge: Charge): void {
    const shortfall = this.change(charge);
    if (shortfall) throw overBudget(`"${this.granted.claim.owner}"`, shortfall);
  }

  /** A graph was placed for its earlier inputs, so unused models make way for larger ones only now. */
  private async makeWayFor(bytes: number): Promise<void> {
    const { granted, spec } = this;
    const fits = (released: readonly Reservation[]): boolean =>
      !spec.host.ledger.shortfallFor(coverRam(granted.charge, bytes), granted, released);
    if (granted.claim.lent || granted.recall || fits([])) return;
    await unlessAborted(spec.host.makeWay(fits), this.signal).catch(ignore);
  }

  /** Grows with the worker's measured memory, and ends a worker for which there is no more. */
  private async follow(worker: Worker): Promise<OverBudget | undefined> {
    const { granted } = this;
    granted.measuredBytes = worker.rssBytes;
    // What an iGPU or NPU allocates is RAM too, and RSS may or may not count it.
    const onDevice = granted.charge.pool === null ? (worker.deviceMemoryBytes ?? 0) : 0;
    // The peak shows what came and went between two measurements.
    const bytes = Math.max(this.followsPeak ? worker.peakRssBytes : worker.rssBytes, onDevice);
    try {
      if (this.followsPeak || this.widening) await this.makeWayFor(bytes);
      await this.cover(bytes);
      if (this.followsPeak && !this.widening && !worker.ended.aborted)
        this.change(coverRam(fitToPeak(granted.charge, worker.peakRssBytes), this.leastBytes));
      return undefined;
    } catch (error) {
      if (!(error instanceof OverBudget)) throw error;
      const message = `A worker outgrew its reservation. ${error.message}`;
      const failure = new OverBudget(message, error.remedy, error.freeBytes, error.neededBytes);
      worker.fail(failure);
      return failure;
    }
  }

  private async empty(reason: StagecoachError | undefined): Promise<void> {
    this.closing.abort(reason);
    const { granted, spec } = this;
    const retire = (worker: Worker): Promise<void> => {
      if (reason) worker.fail(reason);
      // A lent worker is killed at once: its owner may be back, and its requester has been told.
      return worker.retire(granted.claim.lent);
    };
    await Promise.all(this.workers.map((worker) => worker.then(retire, ignore)));
    const gone = Promise.all(this.children.map((child) => child.gone)).then(() => {
      spec.host.ledger.release(granted);
      spec.host.onMemoryFreed();
    });
    granted.isQuarantined = !(await settlesWithin(gone, spec.host.hardware.waits.exitMs));
  }
}

/** On this code, the loan's requesters plan again without blaming the lender. */
function recalled(): StagecoachError {
  return new StagecoachError(
    'lease_refused',
    "The peer's owner took the memory back.",
    'Try again; the route is planned afresh.',
  );
}

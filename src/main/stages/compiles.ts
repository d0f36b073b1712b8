// A first compile for a GPU or an NPU can take many minutes. The stage then starts on the CPU, and the
// devices that it put off are tried here, one stage at a time, in memory that anything else may take back.
import { EventEmitter } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { DeviceInfo } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { CompileStatus, Progress } from '../../shared/status.ts';
import { Changes, ignore, onAbort } from '../../shared/waiting.ts';
import { overBudget, ramBytesOf, type Shortfall } from '../machine/charge.ts';
import type { Reservation } from '../machine/ledger.ts';
import { Launcher, shapesKeyOf, type Launched } from './launcher.ts';
import { WorkerReservation } from './reservation.ts';
import type { SampleRun } from './sample-run.ts';
import type { StageSpec } from './spec.ts';

/** Memory comes free in many ways, a raised limit among them, so a compile that lacks it looks this often. */
const RETRY_MS = 1_000;
/** A stage that never pauses has its devices timed beside its work, after `patienceMs`. */
const IDLE = { lookMs: 100, patienceMs: 30_000 };

/** A loaded stage that has put devices off, and answers in their place. */
export interface StandIn {
  readonly spec: StageSpec;
  readonly sample: SampleRun | undefined;
  readonly launched: Launched;
  /** The only devices to try, for a variant. */
  readonly devices: readonly DeviceInfo[] | undefined;
  readonly ended: AbortSignal;
  readonly isIdle: () => boolean;
  /** How many runs it has finished. */
  readonly runs: () => number;
  /** Offers it a worker on a better device. Resolves with whether that has taken its place. */
  readonly handOver: (launched: Launched, reservation: WorkerReservation) => Promise<boolean>;
}

class Job {
  progress: Progress;
  /** Set while it runs. */
  reservation: WorkerReservation | undefined;
  running: Promise<void> | undefined;
  /** Set if it `isRequired`, and has failed. */
  refusal: StagecoachError | undefined;

  constructor(
    readonly key: string,
    /** A later load of the same stage takes the place of an earlier one. */
    public standIn: StandIn,
  ) {
    this.progress = { text: `Waiting to compile ${this.subject}` };
  }

  get subject(): string {
    const { spec, launched } = this.standIn;
    return `${spec.model.name} for ${launched.putOff.map(({ name }) => name).join(' and ')}`;
  }

  /** Whether the owner has named the device, so that the CPU may not go on without it. */
  get isRequired(): boolean {
    return !this.standIn.spec.allows(this.standIn.launched.device);
  }

  /** Answers would slow a timing down, most of all the CPU's. So it waits for a pause, and is repeated if that ends. */
  async whileIdle<Result>(time: () => Promise<Result>, signal: AbortSignal): Promise<Result> {
    const endMs = performance.now() + IDLE.patienceMs;
    const isLate = (): boolean => performance.now() > endMs;
    for (;;) {
      while (!this.standIn.isIdle() && !isLate()) await sleep(IDLE.lookMs, undefined, { signal });
      const runs = this.standIn.runs();
      const result = await time();
      if (isLate() || (this.standIn.isIdle() && this.standIn.runs() === runs)) return result;
    }
  }

  /** Why there is no memory for it, even with the `released` gone. */
  shortfall(released: readonly Reservation[] = []): Shortfall | undefined {
    const { spec, launched } = this.standIn;
    const claim = spec.claim([...launched.putOff]);
    const neededBytes = ramBytesOf(at(claim.options, 0));
    const freeBytes = spec.terms?.spareBytes() ?? Infinity;
    if (neededBytes > freeBytes) return { neededBytes, freeBytes };
    return spec.host.ledger.shortfall([claim], released);
  }
}

/** This host's compiles in the background. Each goes on after its model is unloaded for lack of use. */
export class Compiles {
  /**
   * `done` says that a model's devices have been tried, so that their times and refusals are known. `expired`
   * says that a model is still on the CPU, which was to answer only until the named device was ready.
   */
  readonly events = new EventEmitter<{ done: [modelId: string]; expired: [name: string] }>();
  private readonly jobs = new Map<string, Job>();
  private readonly changes = new Changes();
  private isCompiling = false;
  private retry: NodeJS.Timeout | undefined;

  add(standIn: StandIn): void {
    const { spec, sample, ended } = standIn;
    // It was unloaded in the last moment of its load.
    if (ended.aborted) return;
    const key = keyOf(spec, sample);
    const job = this.jobs.get(key) ?? new Job(key, standIn);
    job.standIn = standIn;
    this.jobs.set(key, job);
    // Files from a peer are kept only for as long as a stage uses them, and a loan's terms end with it.
    if (spec.terms || spec.model.isBorrowed)
      onAbort(ended, () => void (job.standIn === standIn && this.end(job)));
    this.advance();
  }

  hasModel(id: string): boolean {
    return this.all().some(({ standIn }) => standIn.spec.model.id === id);
  }

  isRequiredBy(name: string): boolean {
    return this.all(name).some(({ isRequired }) => isRequired);
  }

  status(name?: string): CompileStatus[] {
    return this.all(name).map(({ standIn: { spec, launched }, progress, reservation }) => ({
      model: spec.model.name,
      stage: spec.name,
      devices: launched.putOff.map(({ type }) => type),
      state: reservation ? 'running' : 'waiting',
      progress,
      lent: spec.lentTo !== undefined,
    }));
  }

  /** A compile that gives its memory up starts again when there is enough, from what it has compiled. */
  holders(): { reservations: Reservation[]; unload: () => Promise<void> }[] {
    return this.all().flatMap((job) =>
      job.reservation
        ? { reservations: [job.reservation.granted], unload: () => this.interrupt(job) }
        : [],
    );
  }

  /**
   * Resolves when the owner's model has no compile left. For a compile that lacks memory, unused models
   * make way, this one too. If that is not enough, or a named device refuses the model, this throws.
   */
  async finish(
    name: string,
    signal: AbortSignal,
    onProgress: (progress: Progress) => void,
  ): Promise<void> {
    for (const awaited = this.all(name); ;) {
      for (const { refusal } of awaited) if (refusal) throw refusal;
      const jobs = this.all(name).filter(({ standIn }) => standIn.spec.lentTo === undefined);
      const job = jobs.find(({ reservation }) => reservation) ?? jobs[0];
      if (!job) return;
      onProgress(job.progress);
      if (!this.isCompiling && !job.reservation) {
        await job.standIn.spec.host.makeWay((released) => !job.shortfall(released));
        this.advance();
        const shortfall = this.holders().length === 0 && this.jobs.has(job.key) && job.shortfall();
        if (shortfall) throw overBudget(`Compiling ${job.subject}`, shortfall);
      }
      const { count } = this.changes;
      await this.changes.until(() => this.changes.count > count, RETRY_MS, signal);
    }
  }

  /** Ends the compiles of one model, or of all. Resolves when their memory is back. */
  async cancel(name?: string): Promise<void> {
    const jobs = this.all(name);
    // All go before any is stopped, or the next would start in its place.
    for (const { key } of jobs) this.jobs.delete(key);
    await Promise.all(jobs.map((job) => this.end(job)));
  }

  /** Ends the compile that holds a reservation. False if none does. */
  async cancelHolder(granted: Reservation): Promise<boolean> {
    const job = this.all().find(({ reservation }) => reservation?.granted === granted);
    if (job) await this.end(job);
    return job !== undefined;
  }

  private all(name?: string): Job[] {
    return [...this.jobs.values()].filter(
      ({ standIn: { spec } }) => spec.model.name === (name ?? spec.model.name),
    );
  }

  /** Starts the first job for which there is memory, unless one is compiling. */
  private advance(): void {
    clearTimeout(this.retry);
    const waiting = this.all().filter(({ running }) => !running);
    for (const job of this.isCompiling ? [] : waiting) {
      const shortfall = job.shortfall();
      if (!shortfall) {
        job.running = this.run(job);
        break;
      }
      const size = formatSize(shortfall.neededBytes);
      job.progress = { text: `Waiting for ${size} of memory to compile ${job.subject}` };
      // The launcher puts off only what could fit, but the limit may have been lowered since.
      if (job.shortfall(job.standIn.spec.host.ledger.reservations)) this.jobs.delete(job.key);
    }
    if (waiting.length > 0) this.retryLater();
    this.changes.notify();
  }

  private retryLater(): void {
    clearTimeout(this.retry);
    this.retry = setTimeout(() => this.advance(), RETRY_MS).unref();
  }

  private async run(job: Job): Promise<void> {
    const { spec, sample, devices, launched: present } = job.standIn;
    const reservation = WorkerReservation.of(spec, [...present.putOff]);
    const { granted, signal } = reservation;
    const usualRecall = granted.recall;
    granted.recall = () => this.interrupt(job);
    const report = (progress: Progress): void => {
      job.progress = progress;
      this.changes.notify();
    };
    const launcher = new Launcher(spec, reservation, sample, {
      onProgress: report,
      whileIdle: (time) => job.whileIdle(time, signal),
    });
    job.reservation = reservation;
    this.isCompiling = true;
    // The launcher keeps each refusal, and the stand-in goes on answering.
    const better = await launcher.launchBetterThan(present.device, devices).catch(ignore);
    this.isCompiling = false;
    const { standIn } = job;
    let hasMoved = false;
    if (better && !signal.aborted) {
      report({
        text: `Moving ${spec.model.name} to ${better.device.name} after the running answers`,
      });
      this.advance();
      hasMoved = await standIn.handOver(better, reservation);
    }
    const wasStopped = !hasMoved && signal.aborted;
    if (hasMoved) granted.recall = usualRecall;
    else await reservation.close();
    // The model may have been loaded again meanwhile, and that stage is to move too.
    const isDone = !wasStopped && job.standIn === standIn;
    if (isDone) standIn.launched.refusals.push(...launcher.refusalsOf(present.putOff));
    if (isDone && this.jobs.get(job.key) === job) this.jobs.delete(job.key);
    Object.assign(job, { reservation: undefined, running: undefined });
    job.progress = { text: `Waiting to compile ${job.subject}` };
    // Whoever took the memory must have the time to reserve it.
    this.retryLater();
    if (!isDone) return;
    if (job.isRequired && !better) job.refusal = launcher.refusal();
    if (job.isRequired && !hasMoved) this.events.emit('expired', spec.model.name);
    this.events.emit('done', spec.model.id);
    this.advance();
  }

  private async interrupt({ reservation, running }: Job): Promise<void> {
    // With a reason, the worker is killed at once. A compile can't be asked to stop.
    await reservation?.close(new StagecoachError('cancelled', 'The compile was stopped.', ''));
    await running;
  }

  private async end(job: Job): Promise<void> {
    if (this.jobs.get(job.key) === job) this.jobs.delete(job.key);
    await this.interrupt(job);
    this.changes.notify();
  }
}

function keyOf({ model, part, lentTo }: StageSpec, sample: SampleRun | undefined): string {
  return JSON.stringify([model.id, model.name, part, lentTo !== undefined, shapesKeyOf(sample)]);
}

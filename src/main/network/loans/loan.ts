import { setMaxListeners } from 'node:events';
import type { StagecoachError } from '../../../shared/errors.ts';
import { Changes, ignore } from '../../../shared/waiting.ts';
import type { Blobs } from '../../models/blobs.ts';
import { quantizationOf } from '../../models/inspect-block.ts';
import { totalBytes, type Model } from '../../models/manifest.ts';
import { filesOfPart, type Part } from '../../models/part.ts';
import { TooLong } from '../../stages/confinement.ts';
import type { LocalStage } from '../../stages/local-stage.ts';
import { ADVERT_LIMITS, type Advert } from '../adverts/advert.ts';
import type { LentFiles } from '../files/lent-files.ts';
import type { Supply } from '../files/supply.ts';

/** A waiting requester hears of a download each time that this share of it has arrived. */
const PROGRESS_SHARE = 0.01;
/** A shorter pause may lie between the runs of one batch. */
const PAUSE_MS = 5_000;

export interface LoanParts {
  readonly blobs: Blobs;
  readonly supply: Supply;
  readonly files: LentFiles;
  /** Throws while nothing may be fetched. */
  readonly checkAllowed: () => Promise<void>;
  readonly runSeconds: () => number;
}

/** A stage that this host runs for peers: fetched, checked, loaded, and shared by their leases. */
export class Loan {
  readonly model: Model;
  readonly part: Part;
  isReady = false;
  quantization = 'none';
  fetchedBytes = 0;
  neededBytes = 0;
  leases = 0;
  /** Resolves once its files may be fetched and stored here, with the function that lets go of them. */
  readonly accepted: Promise<() => Promise<void>>;
  private readonly ending = new AbortController();
  private readonly progress = new Changes();
  private calls = 0;
  private lastRunMs = 0;
  private lastWantedMs = 0;
  private deadline: NodeJS.Timeout | undefined;

  constructor(
    readonly stage: LocalStage,
    private readonly parts: LoanParts,
  ) {
    this.model = stage.model;
    this.part = stage.part;
    // Each lease listens.
    setMaxListeners(0, this.ended);
    this.accepted = this.accept();
    stage.files = {
      fetch: (signal) => this.fetch(signal),
      release: () => this.accepted.then((release) => release(), ignore),
    };
    void stage.failure.then((reason) => this.ending.abort(reason));
    stage.open().then(() => {
      this.isReady = true;
      this.keep();
      this.progress.notify();
    }, ignore);
  }

  /** Aborts with the reason that the stage could not start, or has stopped. */
  get ended(): AbortSignal {
    return this.ending.signal;
  }

  get unusedMs(): number {
    const sinceMs = Math.max(this.lastRunMs, this.lastWantedMs);
    return this.isReady && this.calls === 0 ? performance.now() - sinceMs : 0;
  }

  /** Whether a new loan would get a better device, and no requester is in the middle of anything. */
  get isDueToMove(): boolean {
    const isPaused = this.calls === 0 && performance.now() - this.lastRunMs > PAUSE_MS;
    const { stage } = this;
    // Adapters run only on the CPU.
    return stage.isOutdated && isPaused && stage.isIdle && stage.adapters.ids.length === 0;
  }

  /** Counts as a use. A requester that keeps its model loaded causes this at each renewal. */
  keep(): void {
    this.lastWantedMs = performance.now();
  }

  /** Resolves when the stage is ready, or when clearly more than `seenBytes` has been fetched. */
  async untilProgress(seenBytes: number, timeoutMs: number, signal: AbortSignal): Promise<void> {
    const dueBytes = Math.min(seenBytes + PROGRESS_SHARE * this.neededBytes, this.neededBytes);
    const hasNews = (): boolean => this.fetchedBytes > seenBytes && this.fetchedBytes >= dueBytes;
    await this.progress.until(() => this.isReady || hasNews(), timeoutMs, signal);
  }

  advert(): Advert['loaded'][number] {
    const { model, part, stage, isReady } = this;
    const adapters = stage.adapters.ids.slice(-ADVERT_LIMITS.adapters);
    return {
      model: model.id,
      part,
      device: isReady ? stage.running.device.id : '',
      is_ready: isReady,
      active_sequences: isReady ? stage.figures().active_sequences : 0,
      ...(adapters.length > 0 && { adapters }),
    };
  }

  /** Runs a requester's call. Its seconds leave out the wait behind other requesters' calls. */
  async use<Result>(call: () => Promise<Result>): Promise<{ result: Result; seconds: number }> {
    const startMs = performance.now();
    if (this.calls++ === 0) this.setDeadline();
    try {
      const result = await call();
      return { result, seconds: (performance.now() - Math.max(startMs, this.lastRunMs)) / 1000 };
    } finally {
      this.lastRunMs = performance.now();
      clearTimeout(this.deadline);
      if (--this.calls > 0) this.setDeadline();
    }
  }

  /** Resolves when its memory is back. */
  close(reason: StagecoachError): Promise<void> {
    this.ending.abort(reason);
    return this.stage.close();
  }

  /** Each worker's time is limited too. But one call can use several workers, to load and gate a variant. */
  private setDeadline(): void {
    const seconds = this.parts.runSeconds();
    const end = (): void => this.ending.abort(new TooLong(seconds));
    this.deadline = setTimeout(end, 1000 * seconds);
  }

  private async accept(): Loan['accepted'] {
    const { supply, files, checkAllowed } = this.parts;
    const needed = filesOfPart(this.model.manifest, this.part);
    this.neededBytes = totalBytes(supply.missing(needed));
    if (this.neededBytes > 0) await checkAllowed();
    return files.hold(this.model.id, needed);
  }

  private async fetch(signal: AbortSignal): Promise<void> {
    const { supply, blobs, checkAllowed } = this.parts;
    const onBytes = (count: number): void => {
      this.fetchedBytes += count;
      this.progress.notify();
    };
    await this.accepted;
    await supply.providePart(this.model, this.part, { signal, checkAllowed, onBytes });
    // Another stage may have fetched some of the files meanwhile.
    onBytes(this.neededBytes - this.fetchedBytes);
    const first = this.model.manifest.blocks[this.part.start];
    if (first?.layers) this.quantization = await quantizationOf(blobs, first);
  }
}

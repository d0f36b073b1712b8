import { setMaxListeners } from 'node:events';
import { asStagecoachError, type StagecoachError } from '../../../shared/errors.ts';
import { onAbort } from '../../../shared/waiting.ts';
import type { Blobs } from '../../models/blobs.ts';
import { totalBytes, type Model } from '../../models/manifest.ts';
import { filesOfPart, type Part } from '../../models/part.ts';
import { quantizationOf } from '../../models/quantization.ts';
import { TooLong } from '../../stages/confinement.ts';
import type { LocalStage } from '../../stages/local-stage.ts';
import type { Berth } from '../../stages/stage.ts';
import type { Advert } from '../adverts/advert.ts';
import type { LentFiles } from '../files/lent-files.ts';
import type { Supply } from '../files/supply.ts';
import { SlotTurns } from './slot-turns.ts';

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
  stage: LocalStage | undefined;
  quantization = 'none';
  fetchedBytes = 0;
  neededBytes = 0;
  leases = 0;
  readonly turns = new SlotTurns();
  /** Resolves once its files may be fetched and stored here. */
  readonly accepted: Promise<void>;
  private readonly ending = new AbortController();
  private readonly prepared: Promise<void>;
  private releaseFiles: (() => Promise<void>) | undefined;
  private calls = 0;
  private lastRunMs = 0;
  private lastWantedMs = 0;
  private deadline: NodeJS.Timeout | undefined;

  constructor(
    readonly model: Model,
    readonly part: Part,
    readonly berth: Berth<LocalStage>,
    private readonly parts: LoanParts,
  ) {
    // Each lease listens.
    setMaxListeners(0, this.ended);
    this.accepted = this.accept();
    this.prepared = this.accepted
      .then(() => this.prepare())
      .catch((error: unknown) => this.ending.abort(asStagecoachError(error)));
  }

  /** Aborts with the reason that the stage could not start, or has stopped. */
  get ended(): AbortSignal {
    return this.ending.signal;
  }

  get unusedMs(): number {
    const sinceMs = Math.max(this.lastRunMs, this.lastWantedMs);
    return this.stage && this.calls === 0 ? performance.now() - sinceMs : 0;
  }

  /** Counts as a use, for a stage of a model that its requester keeps loaded. */
  keep(): void {
    this.lastWantedMs = performance.now();
  }

  advert(): Advert['loaded'][number] {
    const { model, part, stage } = this;
    const active = stage?.figures().active_sequences ?? 0;
    return {
      model: model.id,
      part,
      device: stage?.admitted.device.id ?? '',
      is_ready: stage !== undefined,
      active_sequences: active,
      cache_tokens_left: Math.max(part.slots - active, 0) * part.context,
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

  async close(reason: StagecoachError): Promise<void> {
    this.ending.abort(reason);
    await Promise.all([this.berth.close(), this.prepared]);
    await this.releaseFiles?.();
  }

  /** Each worker's time is limited too. But one call can take several: a variant's load, and its gate. */
  private setDeadline(): void {
    const seconds = this.parts.runSeconds();
    const end = (): void => this.ending.abort(new TooLong(seconds));
    this.deadline = setTimeout(end, 1000 * seconds);
  }

  private async accept(): Promise<void> {
    const { supply, files, checkAllowed } = this.parts;
    const needed = filesOfPart(this.model.manifest, this.part);
    this.neededBytes = totalBytes(supply.missing(needed));
    if (this.neededBytes > 0) await checkAllowed();
    this.releaseFiles = await files.hold(this.model.id, needed);
  }

  private async prepare(): Promise<void> {
    await this.parts.supply.providePart(this.model, this.part, {
      signal: this.ended,
      checkAllowed: this.parts.checkAllowed,
      onBytes: (count) => (this.fetchedBytes += count),
    });
    this.fetchedBytes = this.neededBytes;
    this.ended.throwIfAborted();
    const stage = await this.berth.open();
    onAbort(stage.ended, () => void stage.failure.then((reason) => this.ending.abort(reason)));
    const first = this.model.manifest.blocks[this.part.start];
    if (first?.layers) this.quantization = await quantizationOf(this.parts.blobs, first);
    this.stage = stage;
    this.keep();
  }
}

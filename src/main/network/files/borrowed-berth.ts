import { StagecoachError } from '../../../shared/errors.ts';
import type { Progress } from '../../../shared/status.ts';
import type { Tensor } from '../../../shared/tensor.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { Reservation } from '../../machine/ledger.ts';
import { totalBytes, type Model } from '../../models/manifest.ts';
import { filesOfPart, type Part } from '../../models/part.ts';
import type { Berth, Stage } from '../../stages/stage.ts';
import type { Supply } from './supply.ts';

/** Room on this host for a part of a peer's model, which is fetched and checked before it loads. */
export class BorrowedBerth implements Berth {
  readonly wantsInputs: boolean;
  private readonly closing = new AbortController();
  private readonly pinned: Promise<() => void>;
  private provided: Promise<void> | undefined;

  constructor(
    private readonly inner: Berth,
    private readonly supply: Supply,
    private readonly model: Model,
    private readonly part: Part,
    private readonly report: (progress: Progress) => void,
  ) {
    this.wantsInputs = inner.wantsInputs;
    this.pinned = supply.pin(model, part);
  }

  get reservations(): readonly Reservation[] {
    return this.inner.reservations;
  }

  async open(inputs?: readonly Tensor[]): Promise<Stage> {
    await (this.provided ??= this.provide());
    return this.inner.open(inputs);
  }

  async close(): Promise<void> {
    this.closing.abort(
      new StagecoachError('stage_closed', 'The model was unloaded.', 'Try again.'),
    );
    await Promise.all([this.inner.close(), this.provided?.catch(ignore)]);
    (await this.pinned)();
  }

  private provide(): Promise<void> {
    const { supply, model, part } = this;
    const total = totalBytes(supply.missing(filesOfPart(model.manifest, part)));
    let done = 0;
    return supply.providePart(model, part, {
      signal: this.closing.signal,
      onBytes: (count) => {
        done = Math.min(done + count, total);
        this.report({ text: `Fetching ${model.name}`, done_bytes: done, total_bytes: total });
      },
    });
  }
}

import type { StepResult } from '../../shared/decoder/step.ts';
import { at } from '../../shared/lists.ts';
import type { Passage } from './passage.ts';

interface Waiting {
  readonly passage: Passage;
  readonly resolve: (result: StepResult) => void;
  readonly reject: (error: unknown) => void;
}

/** Gathers sequences' decode steps into batches. A sequence joins or leaves at any token. */
export class Batcher {
  private readonly waiting: Waiting[] = [];
  private inFlight = 0;
  private isDue = false;

  /** With a batch on its way for each of the `lanes`, no device waits for another. */
  constructor(
    private readonly lanes: number,
    private readonly sequences: () => number,
    private readonly pass: (passages: Passage[]) => Promise<StepResult[]>,
  ) {}

  get isBusy(): boolean {
    return this.inFlight + this.waiting.length > 0;
  }

  add(passage: Passage): Promise<StepResult> {
    return new Promise((resolve, reject) => {
      this.waiting.push({ passage, resolve, reject });
      if (this.sequences() > 1) this.dispatchSoon();
      else this.dispatch();
    });
  }

  /** Lets the sequences of the last batch come round again. */
  private dispatchSoon(): void {
    if (this.isDue) return;
    this.isDue = true;
    setImmediate(() => {
      this.isDue = false;
      this.dispatch();
    });
  }

  private dispatch(): void {
    const size = Math.max(Math.ceil(this.sequences() / this.lanes), 1);
    while (this.inFlight < this.lanes && this.waiting.length > 0)
      void this.send(this.waiting.splice(0, size));
  }

  private async send(batch: readonly Waiting[]): Promise<void> {
    this.inFlight += 1;
    try {
      const results = await this.pass(batch.map(({ passage }) => passage));
      batch.forEach(({ resolve }, index) => resolve(at(results, index)));
    } catch (error) {
      for (const { reject } of batch) reject(error);
    } finally {
      this.inFlight -= 1;
      if (this.waiting.length > 0) this.dispatchSoon();
    }
  }
}

import { CopiedCache } from '../../shared/decoder/cache.ts';
import { Decoder } from '../../shared/decoder/decoder.ts';
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import type { Step, StepResult } from '../../shared/decoder/step.ts';
import type { StagecoachError } from '../../shared/errors.ts';
import { callsOver, type StageCalls } from '../../shared/protocol/stage-calls.ts';
import type { StageFigures, StageStatus } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { SerialQueue, settlesWithin } from '../../shared/waiting.ts';
import type { Model } from '../models/manifest.ts';
import { layoutOf, type Part } from '../models/part.ts';
import type { Admitted } from './admission.ts';
import { stageStatus, type Stage } from './stage.ts';

const REFRESH_WAIT_MS = 500;

/** Version 1 knows no sequences, so for an outside worker the host keeps the cache and samples. */
function withSequences(plain: StageCalls, layout: DecoderLayout): StageCalls {
  const run: StageCalls['run'] = (inputs, signal) => plain.run(inputs, signal);
  const decoder = new Decoder({ ...layout, batches: false }, new CopiedCache(layout, run));
  const turns = new SerialQueue();
  return {
    run,
    claim: (sequence) => turns.run(() => decoder.claim(sequence)),
    step: (steps, epoch, signal) => turns.run(() => decoder.step(steps, epoch, signal)),
    release: (sequence) => turns.run(() => decoder.release(sequence)),
  };
}

/** A stage in a worker of this host. */
export class LocalStage implements Stage {
  private readonly calls: StageCalls;
  private readonly sequences = new Set<string>();
  private runs = 0;

  constructor(
    private readonly model: Model,
    private readonly part: Part,
    private readonly admitted: Admitted,
  ) {
    const { worker, report } = admitted;
    const calls = callsOver((request, signal) => worker.call(request, signal));
    const layout = layoutOf(model.manifest, part);
    this.calls = layout && !worker.isOurs ? withSequences(calls, layout) : calls;
    worker.record(report);
  }

  get ended(): AbortSignal {
    return this.admitted.worker.ended;
  }

  get failure(): Promise<StagecoachError> {
    return this.admitted.worker.failure;
  }

  async run(inputs: readonly Tensor[], signal?: AbortSignal): Promise<readonly Tensor[]> {
    const outputs = await this.calls.run(inputs, signal);
    this.runs += 1;
    return outputs;
  }

  async claim(sequence: string): Promise<void> {
    // Before the wait, so that a release that overtakes it still finds it.
    this.sequences.add(sequence);
    await this.calls.claim(sequence).catch((error: unknown) => {
      this.sequences.delete(sequence);
      throw error;
    });
  }

  async step(steps: readonly Step[], epoch: number, signal?: AbortSignal): Promise<StepResult[]> {
    const results = await this.calls.step(steps, epoch, signal);
    this.runs += 1;
    return results;
  }

  async release(sequence: string): Promise<void> {
    this.sequences.delete(sequence);
    await this.calls.release(sequence);
  }

  async refresh(): Promise<void> {
    await settlesWithin(this.admitted.worker.measure(), REFRESH_WAIT_MS);
  }

  figures(): StageFigures {
    const { worker, provider, report, refusals } = this.admitted;
    return {
      device: provider.device,
      provider: provider.name,
      pid: worker.pid,
      fraction_on_target: report.fraction_on_target,
      node_counts: report.node_counts,
      rss_bytes: worker.rssBytes,
      peak_rss_bytes: worker.peakRssBytes,
      runs: this.runs,
      active_sequences: this.sequences.size,
      refusals,
    };
  }

  status(): StageStatus {
    return stageStatus(this.model, this.part, this.figures(), null);
  }
}

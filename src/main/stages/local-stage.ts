import type { Step, StepResult } from '../../shared/decoder/step.ts';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import type { StageFigures, StageStatus } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { settlesWithin } from '../../shared/waiting.ts';
import { blocksOf } from '../models/part.ts';
import type { Admitted } from './admission.ts';
import type { Job } from './job.ts';
import { stageStatus, type Stage } from './stage.ts';

const REFRESH_WAIT_MS = 500;
/** A shorter step is bound by memory, like one token, and says little of a prompt's rate. */
const PREFILL_TOKENS = 16;
/** DXGI's removed, hung, reset and driver error; and how WebGPU, Level Zero and QNN say it. */
const DEVICE_LOST = /887A000[5-7]|887A0020|device[ _\w]{0,20}(lost|removed)|\bSSR\b/i;

type Run = Stage['run'];

/** A stage in a worker of this host. */
export class LocalStage implements Stage {
  readonly failure: Promise<StagecoachError>;
  private readonly sequences = new Set<string>();
  /** The bytes of weights that one token reads. Plans measure speed in these too. */
  private readonly readBytes: number;
  private runs = 0;
  private totalRunMs = 0;
  private lastEndMs = 0;

  constructor(
    private readonly job: Job,
    readonly admitted: Admitted,
    /** Runs inputs of shapes other than those that the graph was fixed to. */
    private readonly runOtherShapes?: Run,
  ) {
    const blocks = blocksOf(job.model.manifest, job.part);
    this.readBytes = sum(blocks.map((block) => block.read_bytes));
    this.failure = admitted.worker.failure.then((error) => this.noteEnd(error));
  }

  get ended(): AbortSignal {
    return this.admitted.worker.ended;
  }

  takes(inputs: readonly Tensor[]): boolean {
    const { shapes } = this.admitted;
    return inputs.every(({ name, shape }) => (shapes?.[name] ?? shape).join() === shape.join());
  }

  run(inputs: readonly Tensor[], signal?: AbortSignal): Promise<readonly Tensor[]> {
    if (this.runOtherShapes && !this.takes(inputs))
      return this.watched(this.runOtherShapes(inputs, signal));
    return this.counted(this.admitted.calls.run(inputs, signal));
  }

  claim(sequence: string, position?: number): Promise<number> {
    // Before the wait, so that a release that overtakes it still finds it.
    this.sequences.add(sequence);
    return this.watched(this.admitted.calls.claim(sequence, position)).catch((error: unknown) => {
      this.sequences.delete(sequence);
      throw error;
    });
  }

  step(steps: readonly Step[], epoch: number, signal?: AbortSignal): Promise<StepResult[]> {
    const { calls, device } = this.admitted;
    const { speeds } = this.job.parts;
    const tokens = sum(steps.map(({ length }) => length));
    return this.counted(calls.step(steps, epoch, signal), (seconds, [result]) => {
      const runs = 1 + (result?.earlier?.length ?? 0);
      if (tokens === 1) speeds.note(`decode ${device.id}`, this.readBytes, runs, seconds);
      else if (tokens >= PREFILL_TOKENS)
        speeds.note(`prefill ${device.id}`, this.readBytes, tokens, seconds);
    });
  }

  async release(sequence: string, keeps?: boolean): Promise<void> {
    this.sequences.delete(sequence);
    await this.admitted.calls.release(sequence, keeps);
  }

  async refresh(): Promise<void> {
    await settlesWithin(this.admitted.worker.measure(), REFRESH_WAIT_MS);
  }

  figures(): StageFigures {
    const { worker, device, report, refusals, verified, rewrites } = this.admitted;
    return {
      device: device.type,
      device_name: device.name,
      provider: device.provider,
      pid: worker.pid,
      fraction_on_target: report.fraction_on_target,
      weight_fraction_on_target: report.weight_fraction_on_target,
      node_counts: report.node_counts,
      fallback_ops: report.fallback_ops,
      verified,
      rewrites,
      rss_bytes: worker.rssBytes,
      peak_rss_bytes: worker.peakRssBytes,
      device_memory_bytes: worker.deviceMemoryBytes,
      runs: this.runs,
      total_run_s: this.totalRunMs / 1000,
      active_sequences: this.sequences.size,
      refusals,
    };
  }

  status(): StageStatus {
    const { model, part, lentTo } = this.job;
    return { ...stageStatus(model, part, this.figures(), null), lent: lentTo !== undefined };
  }

  private async counted<Result>(
    call: Promise<Result>,
    onTime?: (seconds: number, result: Result) => void,
  ): Promise<Result> {
    const startMs = performance.now();
    const result = await this.watched(call);
    this.runs += 1;
    // Calls that overlap wait for each other, and that time counts once.
    const runMs = performance.now() - Math.max(startMs, this.lastEndMs);
    this.totalRunMs += runMs;
    // The first run also pages the weights in.
    if (this.runs > 1) onTime?.(runMs / 1000, result);
    this.lastEndMs = performance.now();
    return result;
  }

  /** Ends the stage if a call shows that its device is gone, or a variant has run out of time. */
  private async watched<Result>(call: Promise<Result>): Promise<Result> {
    try {
      return await call;
    } catch (thrown) {
      const error = asStagecoachError(thrown);
      const isFatal = error.code === 'device_lost' || error.code === 'run_too_long';
      if (isFatal || (error.code === 'runtime_error' && this.isLoss(error)))
        this.admitted.worker.fail(error);
      throw this.ended.aborted && error.code !== 'cancelled' ? await this.failure : thrown;
    }
  }

  private isLoss({ code, message }: StagecoachError): boolean {
    // A driver that crashes or hangs its worker has lost the device as surely as one that says so.
    return (
      this.admitted.device.ep !== 'cpu' &&
      (code === 'worker_failed' || (code === 'runtime_error' && DEVICE_LOST.test(message)))
    );
  }

  private noteEnd(error: StagecoachError): StagecoachError {
    const {
      job,
      admitted: { device, worker },
    } = this;
    if (worker.peakRssBytes > 0) job.note(device, { peak_bytes: worker.peakRssBytes });
    if (!this.isLoss(error)) return error;
    const loss = new StagecoachError(
      'device_lost',
      `${device.name} was lost while it ran "${job.name}". ${error.message}`,
      'The stage moves to its next device, if it may use another. If this recurs, update the driver.',
    );
    job.parts.hardware.markLost(device);
    job.note(device, {
      refusal: { device: device.type, device_name: device.name, ...loss.toBody() },
    });
    return loss;
  }
}

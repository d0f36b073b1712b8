import type { StateRange } from '../../shared/decoder/hand-over.ts';
import type { Step, StepResult } from '../../shared/decoder/step.ts';
import type { DeviceInfo } from '../../shared/devices.ts';
import { asStagecoachError, codeOf, StagecoachError } from '../../shared/errors.ts';
import { at, sum } from '../../shared/lists.ts';
import type { Progress, StageFigures, StageStatus } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import {
  ignore,
  onAbort,
  SerialQueue,
  settlesWithin,
  unlessAborted,
} from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import { activityOf } from '../machine/speeds.ts';
import type { Adapter } from '../models/adapter.ts';
import { needsFixedShapes } from '../models/lower/for-device.ts';
import type { Block } from '../models/manifest.ts';
import { blocksOf, namedStageOf } from '../models/part.ts';
import { prefillBytes } from '../models/reads.ts';
import { CacheGrowth } from './cache-growth.ts';
import type { StandIn } from './compiles.ts';
import { GraphMemory } from './graph-memory.ts';
import { hasCompiled, Launcher, type Launched } from './launcher.ts';
import { LocalAdapters } from './local-adapters.ts';
import { WorkerReservation } from './reservation.ts';
import { sampleRunFor, sampleRunWith, type SampleRun } from './sample-run.ts';
import { SlotQueue } from './slot-queue.ts';
import type { StageSpec } from './spec.ts';
import { Stage } from './stage.ts';

const REFRESH_WAIT_MS = 500;
/** A shorter step is bound by memory, like one token, and says little of a prompt's rate. */
const PREFILL_TOKENS = 16;
/** How many variants a stage may have. Each costs a compile, a worker and a copy of the weights. */
const MAX_VARIANTS = 2;
/** DXGI's removed, hung, reset and driver error; and how WebGPU, Level Zero and QNN say it. */
const DEVICE_LOST = /887A000[5-7]|887A0020|device[ _\w]{0,20}(lost|removed)|\bSSR\b/i;

/** A stage in a worker of this host. Its memory is reserved from the start. */
export class LocalStage extends Stage {
  readonly wantsInputs: boolean;
  /** Set for a part of a peer's model, whose files must be fetched first and kept while it runs. */
  files?: { fetch(signal: AbortSignal): Promise<void>; release(): Promise<void> };
  onProgress: (progress: Progress) => void = ignore;
  /** Offers whoever uses the stage its successor on a better device, which they then `open`. Resolves with whether they took it. */
  onSuccessor: ((next: LocalStage, signal: AbortSignal) => Promise<boolean>) | undefined;
  /** Set if a better device is ready, and nobody took the successor. A new load would go there. */
  isOutdated = false;
  private sample: SampleRun | undefined;
  private launched: Launched | undefined;
  private graphMemory: GraphMemory | undefined;
  private adapterLoader: LocalAdapters | undefined;
  private slotQueue: SlotQueue | undefined;
  /** Copies of a graph of fixed shapes for inputs of other shapes, the least recently used first. */
  private readonly variants = new Set<LocalStage>();
  /** Variants run one at a time, so that none is evicted during its run. */
  private readonly variantRuns = new SerialQueue();
  private readonly blocks: readonly Block[];
  private runs = 0;
  private callsUnderWay = 0;
  private totalRunMs = 0;
  private lastEndMs = 0;

  constructor(
    private readonly spec: StageSpec,
    private readonly reservation: WorkerReservation,
    private readonly onLoaded: (stage: LocalStage) => void = ignore,
    /** Set for a variant: the only devices to try. */
    private readonly variantDevices?: readonly DeviceInfo[],
  ) {
    super(spec.model, spec.part, null);
    const { manifest } = spec.model;
    const hasOwnInputs = this.layout ?? namedStageOf(manifest, spec.part)?.example_inputs;
    this.wantsInputs = spec.mayBeGated && !hasOwnInputs;
    this.blocks = blocksOf(manifest, spec.part);
  }

  get reservations(): Reservation[] {
    return [this, ...this.variants].map(({ reservation }) => reservation.granted);
  }

  /** Its worker and its device, once it is loaded. */
  get running(): Launched {
    if (!this.launched) throw new RangeError('The stage is not loaded');
    return this.launched;
  }

  /** Whether it is on the CPU or is sure to load there, as an adapter needs. */
  get isOnCpu(): boolean {
    return (this.launched ? [this.launched.device] : this.spec.devices).every(
      ({ ep }) => ep === 'cpu',
    );
  }

  get isIdle(): boolean {
    return this.queue.active + this.callsUnderWay === 0;
  }

  private get queue(): SlotQueue {
    const { spec, reservation, running } = this;
    return (this.slotQueue ??= new SlotQueue(
      spec.part.slots,
      running.calls,
      CacheGrowth.of(spec, reservation, running),
    ));
  }

  run(inputs: readonly Tensor[], signal?: AbortSignal): Promise<readonly Tensor[]> {
    const run = (): Promise<readonly Tensor[]> => this.running.calls.run(inputs, signal);
    if (this.takes(inputs)) return this.counted(this.graphMemory?.during(inputs, run) ?? run());
    const onVariant = this.variantRuns.run(async () => {
      signal?.throwIfAborted();
      return (await this.variantFor(inputs)).run(inputs, signal);
    });
    return this.watched(unlessAborted(onVariant, signal));
  }

  async claim(sequence: string, position?: number): Promise<number> {
    return this.watched(this.queue.claim(sequence, position));
  }

  waitForSlot(sequence: string, signal: AbortSignal): Promise<boolean> {
    return this.queue.waitForSlot(sequence, signal);
  }

  step(steps: readonly Step[], epoch: number, signal?: AbortSignal): Promise<StepResult[]> {
    const { calls, device, kernels } = this.running;
    const { speeds } = this.spec.host;
    const tokens = sum(steps.map(({ length }) => length));
    const stepping = this.queue.withRoomFor(steps, () => calls.step(steps, epoch, signal));
    return this.counted(stepping, (seconds, [result]) => {
      const runs = 1 + (result?.earlier?.length ?? 0);
      // For one token, that is just what it reads.
      const bytes = sum(this.blocks.map((block) => prefillBytes(block, tokens)));
      if (tokens === 1) speeds.note(activityOf('decode', device.id, kernels), bytes, runs, seconds);
      else if (tokens >= PREFILL_TOKENS)
        speeds.note(activityOf('prefill', device.id, kernels), bytes, tokens, seconds);
    });
  }

  async release(sequence: string, keeps?: boolean): Promise<void> {
    await this.queue.release(sequence, keeps);
  }

  readState(range: StateRange, signal?: AbortSignal): Promise<readonly Tensor[]> {
    const read = (): Promise<readonly Tensor[]> => this.running.calls.readState(range, signal);
    return this.watched(this.queue.inOrder(range.sequence, read));
  }

  writeState(range: StateRange, tensors: readonly Tensor[]): Promise<void> {
    const write = (): Promise<void> => this.running.calls.writeState(range, tensors);
    return this.watched(this.queue.withRoomFor([range], write));
  }

  async refresh(): Promise<void> {
    await settlesWithin(this.running.worker.measure(), REFRESH_WAIT_MS);
  }

  figures(): StageFigures {
    const { worker, device, report, refusals, verified, rewrites, kernels } = this.running;
    return {
      device: device.type,
      device_name: device.name,
      provider: device.provider,
      kernels,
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
      active_sequences: this.queue.active,
      refusals,
    };
  }

  override status(): StageStatus {
    return { ...super.status(), lent: this.spec.lentTo !== undefined };
  }

  /** The loaded stage, as its compile in the background sees it. */
  asStandIn(): StandIn {
    const { spec, sample, ended, variantDevices: devices } = this;
    return {
      ...{ spec, sample, ended, devices, launched: this.running },
      isIdle: () => this.isIdle,
      runs: () => this.runs,
      handOver: async (launched, reservation) => {
        const next = new LocalStage(spec, reservation, this.onLoaded, devices);
        next.launched = launched;
        const signal = AbortSignal.any([ended, reservation.signal]);
        const hasMoved = (await this.onSuccessor?.(next, signal).catch(ignore)) ?? false;
        // Only the release of its files is left, if it was given any.
        if (!hasMoved) await next.files?.release();
        this.isOutdated =
          !hasMoved && !signal.aborted && hasCompiled(spec, launched.device, sample);
        return hasMoved;
      },
    };
  }

  protected async load(inputs: readonly Tensor[] | undefined): Promise<void> {
    const { spec, reservation } = this;
    // A successor has been launched in the background.
    this.launched ??= await this.launch(inputs);
    const { worker } = this.launched;
    this.graphMemory = GraphMemory.of(spec, reservation, this.launched);
    onAbort(worker.ended, () => void this.end(worker.failure.then((why) => this.noteEnd(why))));
    this.onLoaded(this);
  }

  protected async unload(): Promise<void> {
    const closing = [this.reservation, ...this.variants].map((held) => held.close());
    await Promise.all([...closing, this.opening?.catch(ignore)]);
    await this.files?.release();
  }

  protected loadAdapter(
    adapter: Adapter,
    onProgress: (progress: Progress) => void,
  ): Promise<() => Promise<void>> {
    this.adapterLoader ??= new LocalAdapters(this.spec, this.reservation, this.running);
    return this.watched(this.adapterLoader.load(adapter, onProgress));
  }

  private async launch(inputs: readonly Tensor[] | undefined): Promise<Launched> {
    const { spec, reservation, variantDevices, onProgress } = this;
    const { blobs, hardware, health } = spec.host;
    await this.files?.fetch(reservation.signal);
    if (variantDevices) this.sample = sampleRunWith(inputs ?? []);
    else {
      await unlessAborted(hardware.prepareFor(spec.preference), reservation.signal);
      if (spec.mayBeGated)
        this.sample = await sampleRunFor(blobs, spec.model.manifest, spec.part, inputs);
    }
    const launcher = new Launcher(spec, reservation, this.sample, { onProgress });
    return launcher.launch(variantDevices, !!this.onSuccessor).catch((error: unknown) => {
      if (codeOf(error) === 'worker_failed') health.doubt(asStagecoachError(error));
      throw error;
    });
  }

  private takes(inputs: readonly Tensor[]): boolean {
    const { shapes } = this.running;
    return inputs.every(({ name, shape }) => (shapes?.[name] ?? shape).join() === shape.join());
  }

  /** A new shape is compiled for the same device. Failing that, or meanwhile, it runs on a device that takes any shape. */
  private async variantFor(inputs: readonly Tensor[]): Promise<LocalStage> {
    const { variants, running } = this;
    for (const variant of variants) if (variant.ended.aborted) await this.dropVariant(variant);
    const known = [...variants].find((variant) => variant.takes(inputs));
    if (known) {
      variants.delete(known);
      variants.add(known);
      return known;
    }
    const flexible = this.spec.devices.filter((device) => !needsFixedShapes(device));
    const isFull = variants.size >= MAX_VARIANTS;
    if (flexible.length === 0) {
      if (isFull) await this.dropVariant(at([...variants], 0));
      return this.addVariant(inputs, [running.device]);
    }
    return this.addVariant(inputs, isFull ? flexible : [running.device, ...flexible]);
  }

  private async addVariant(inputs: readonly Tensor[], devices: DeviceInfo[]): Promise<LocalStage> {
    const { spec, reservation } = this;
    await reservation.endLoansFor(at(spec.claim(devices).options, 0));
    reservation.signal.throwIfAborted();
    const variant = new LocalStage(
      spec,
      WorkerReservation.of(spec, devices),
      this.onLoaded,
      devices,
    );
    variant.onSuccessor = (next, signal) => this.replaceVariant(variant, next, signal);
    this.variants.add(variant);
    return variant.open(inputs).catch(async (error: unknown) => {
      await this.dropVariant(variant);
      throw error;
    });
  }

  private async replaceVariant(
    old: LocalStage,
    next: LocalStage,
    signal: AbortSignal,
  ): Promise<boolean> {
    const replaced = this.variantRuns.run(async () => {
      signal.throwIfAborted();
      this.variants.add(await next.open());
      await this.dropVariant(old);
    });
    // The end of the old one aborts the signal too.
    await unlessAborted(replaced, signal).catch(ignore);
    return this.variants.has(next);
  }

  private async dropVariant(variant: LocalStage): Promise<void> {
    await variant.close();
    this.variants.delete(variant);
  }

  private async counted<Result>(
    call: Promise<Result>,
    onTime?: (seconds: number, result: Result) => void,
  ): Promise<Result> {
    const startMs = performance.now();
    this.callsUnderWay += 1;
    const result = await this.watched(call).finally(() => (this.callsUnderWay -= 1));
    this.runs += 1;
    // Calls that overlap wait for each other, and that time counts only once.
    const runMs = performance.now() - Math.max(startMs, this.lastEndMs);
    this.totalRunMs += runMs;
    // The first run also pages the weights in.
    if (this.runs > 1) onTime?.(runMs / 1000, result);
    this.lastEndMs = performance.now();
    return result;
  }

  /** Ends the stage if a call shows that its device is gone, or that a variant has run out of time. */
  private async watched<Result>(call: Promise<Result>): Promise<Result> {
    try {
      return await call;
    } catch (thrown) {
      const error = asStagecoachError(thrown);
      const isFatal = error.code === 'device_lost' || error.code === 'run_too_long';
      if (isFatal || (error.code === 'runtime_error' && this.isDeviceLost(error)))
        this.running.worker.fail(error);
      throw this.ended.aborted && error.code !== 'cancelled' ? await this.failure : thrown;
    }
  }

  /** A driver that crashes or hangs its worker has lost the device as surely as a driver that says so. */
  private isDeviceLost({ code, message }: StagecoachError): boolean {
    const saysSo = code === 'runtime_error' && DEVICE_LOST.test(message);
    return this.running.device.ep !== 'cpu' && (code === 'worker_failed' || saysSo);
  }

  /** Remembers the worker's peak memory, and a lost device, for the next plan. */
  private noteEnd(error: StagecoachError): StagecoachError {
    const { spec } = this;
    const { device, worker } = this.running;
    // The next stage starts with a cache that has not grown.
    const peakBytes = worker.peakRssBytes - (this.queue.growth?.peakBytes ?? 0);
    if (peakBytes > 0) spec.note(device, { peak_bytes: peakBytes });
    if (!this.isDeviceLost(error)) return error;
    const loss = new StagecoachError(
      'device_lost',
      `${device.name} was lost while it ran "${spec.name}". ${error.message}`,
      'The stage moves to its next device, if it may use another. If this recurs, update the driver.',
    );
    spec.host.hardware.markLost(device);
    const refusal = { device: device.type, device_name: device.name, ...loss.toBody() };
    spec.note(device, { refusal });
    return loss;
  }
}

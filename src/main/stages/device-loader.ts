import fs from 'node:fs';
import { deviceOf, RUNTIME_KERNELS, type DeviceInfo } from '../../shared/devices.ts';
import { codeOf, messageOf, Overdue, StagecoachError } from '../../shared/errors.ts';
import type { LoadReport } from '../../shared/protocol/messages.ts';
import { CPU_PROVIDER, PROVIDERS } from '../../shared/protocol/providers.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import type { Progress, StageFigures } from '../../shared/status.ts';
import { ignore, settlesWithin } from '../../shared/waiting.ts';
import type { DecoderTimes } from '../machine/findings.ts';
import { isDecoder } from '../models/manifest.ts';
import type { Composed } from '../models/lower/for-device.ts';
import { needsOf } from '../models/lower/needs.ts';
import { TooLong } from './confinement.ts';
import { graphsFor, type Graphs } from './device-graphs.ts';
import {
  checkNumbers,
  checkPlacement,
  deviationOn,
  DRIVER_REMEDY,
  nameOf,
  toleranceOf,
  withQuantizeRemedy,
} from './gate.ts';
import { blamingKernels, gateKernels, withKernelFallback } from './kernel-fallback.ts';
import { composeTestLayer } from './kernel-gate.ts';
import { loadOn } from './load.ts';
import { findReference, type Reference } from './reference.ts';
import type { WorkerReservation } from './reservation.ts';
import type { SampleRun } from './sample-run.ts';
import { outputsByToken, SELF_TOLERANCE } from './self-check.ts';
import type { StageSpec } from './spec.ts';
import { quickestMs, timeDecoder } from './timing.ts';
import { commandOf, type Worker } from './worker.ts';

/** A worker that has loaded a stage on a device, and has passed the gate. */
export interface Loaded extends Pick<Composed, 'rewrites' | 'shapes'> {
  readonly worker: Worker;
  readonly device: DeviceInfo;
  readonly kernels: StageFigures['kernels'];
  readonly calls: StageCalls;
  readonly report: LoadReport;
  readonly verified: StageFigures['verified'];
}

/** What is measured of a device on the way, whether it passes or not. */
export interface Measures {
  /** Whether to compare the CPU, too, with the exact reference. */
  readonly wantsError?: boolean;
  report?: LoadReport;
  error?: number;
  /** Of the worker's load, with any compile. */
  loadMs?: number;
  /** Of a graph's sample run, or of a decoder's single token. */
  runMs?: number;
  times?: DecoderTimes;
  peakRssBytes?: number;
}

export interface LoaderOptions {
  readonly onProgress?: (progress: Progress) => void;
  /** Wraps each timing, so that it can wait until other work has paused. */
  readonly whileIdle?: <Result>(time: () => Promise<Result>) => Promise<Result>;
}

/** A compile that was stopped because a request waited for it. It says nothing against the device. */
export class SlowCompile extends Overdue {
  constructor() {
    super('cancelled', 'The compile goes on in the background.', '');
  }
}

/** The refusals that another form of the same graphs may avoid. */
const FORM_CODES = [
  'numeric_gate_failed',
  'execution_provider_declined_graph',
  'no_runnable_device',
];

/** Loads a stage on a given device, each time in a new worker, and puts it through the gate. */
export class DeviceLoader {
  private reference: Promise<Reference> | undefined;
  private unusedWorker: Promise<Worker> | undefined;

  constructor(
    private readonly spec: StageSpec,
    private readonly reservation: WorkerReservation,
    private readonly sample: SampleRun | undefined,
    private readonly options: LoaderOptions = {},
  ) {}

  /**
   * Throws the device's refusal. With `measures`, the device is timed too. If it compiles for longer
   * than `patienceMs`, this throws `SlowCompile`.
   */
  load(device: DeviceInfo, measures?: Measures, patienceMs?: number): Promise<Loaded> {
    const { spec } = this;
    return withKernelFallback(spec, () =>
      this.composeAndLoad(spec.asFound(device), measures, patienceMs),
    );
  }

  /** An outside worker lists its devices in its hello. The first attempt then uses that same worker. */
  async outsideDevices(): Promise<DeviceInfo[]> {
    const listed = (await this.nextWorker()).hello.available_providers;
    const names = listed.length > 0 ? listed : [CPU_PROVIDER.name];
    return PROVIDERS.filter(({ name }) => names.includes(name)).map(deviceOf);
  }

  private async composeAndLoad(
    device: DeviceInfo,
    measures?: Measures,
    patienceMs?: number,
  ): Promise<Loaded> {
    const { spec, reservation, sample } = this;
    const isGated = device.ep !== 'cpu';
    if (isGated && !sample) {
      throw noDevice(
        `There are no inputs to check the ${device.type} with.`,
        'Run the model rather than only loading it, or give the stage "shapes" or "example_inputs".',
      );
    }
    if (isGated) this.report('Preparing', device);
    // Composing may unpack weights to the disk, which would be in vain for a stage that can't fit.
    await reservation.charge(spec.chargeOn(device));
    // The worker starts while its graph is composed.
    if (!isGated && !measures?.wantsError) this.nextWorker().catch(ignore);
    const composed = await graphsFor(spec, device, sample, reservation.signal);
    await reservation.charge(spec.chargeOn(device));
    const reference =
      sample && (isGated || measures?.wantsError)
        ? await (this.reference ??= findReference(spec, reservation, sample))
        : undefined;
    try {
      return await this.loadComposed(device, composed, reference, measures, patienceMs);
    } catch (error) {
      const hasTwoForms = device.type === 'gpu' || needsOf(device).matrixForm === 'int8';
      const mayBeForm = hasTwoForms && FORM_CODES.includes(String(codeOf(error)));
      if (!mayBeForm || device.takes_plain_form)
        throw withQuantizeRemedy(error, spec.model.manifest, device);
      const plain = { ...device, takes_plain_form: true };
      const simpler = await graphsFor(spec, plain, sample, reservation.signal);
      if (simpler.rewrites.join() === composed.rewrites.join()) throw error;
      await reservation.charge(spec.chargeOn(plain));
      const loaded = await this.loadComposed(plain, simpler, reference, measures, patienceMs);
      spec.note(device, { takes_plain_form: true });
      return loaded;
    }
  }

  private async loadComposed(
    device: DeviceInfo,
    composed: Graphs,
    reference: Reference | undefined,
    measures?: Measures,
    patienceMs?: number,
  ): Promise<Loaded> {
    const { spec, reservation } = this;
    const isGated = device.ep !== 'cpu';
    const folder = spec.compiledFolderOn(device);
    const gate = (): Promise<Loaded> =>
      this.loadAndGate(device, composed, reference, measures, patienceMs);
    // A graph that was compiled earlier may be the fault, so it is compiled once more from scratch.
    for (let triesLeft = folder && fs.existsSync(folder) ? 2 : 1; ; triesLeft--) {
      try {
        return await reservation.retryingWithMoreMemory(gate, isGated);
      } catch (error) {
        reservation.signal.throwIfAborted();
        // What was compiled so far is sound, and the next try goes on from there.
        if (codeOf(error) === 'budget_exceeds_device' || error instanceof Overdue) throw error;
        const keepsFolder =
          error instanceof TooLong && folder && spec.host.compiled.holdsGraph(folder);
        if (folder && !keepsFolder) await spec.host.compiled.delete(folder);
        if (triesLeft > 1 && !(error instanceof TooLong)) continue;
        const hasCrashed = ['runtime_error', 'worker_failed'].includes(String(codeOf(error)));
        const message = `${nameOf(device)} could not run the graph. ${messageOf(error).trim()}`;
        throw isGated && hasCrashed ? noDevice(message, DRIVER_REMEDY) : error;
      } finally {
        if (device.plugin) await spec.terms?.onLoaded();
      }
    }
  }

  private async loadAndGate(
    device: DeviceInfo,
    composed: Graphs,
    reference: Reference | undefined,
    measures?: Measures,
    patienceMs?: number,
  ): Promise<Loaded> {
    const { spec, sample } = this;
    const { signal } = this.reservation;
    const starting = this.nextWorker();
    this.unusedWorker = undefined;
    const needsTest = composed.kernels && !spec.host.hardware.kernels.hasPassed;
    const [worker, testLayer] = await Promise.all([
      starting,
      needsTest && composeTestLayer(spec.host.blobs),
    ]);
    const isGated = device.ep !== 'cpu';
    const measured = measures ?? {};
    try {
      const { kernels, shapes } = composed;
      const rewrites = [...composed.rewrites, ...(device.takes_plain_form ? ['plain form'] : [])];
      if (testLayer) await gateKernels(spec, worker, device, testLayer, signal);
      const load = {
        ...spec.loadOptions,
        ...{ composed, device, kernels },
        compiledFolder: spec.compiledFolderOn(device),
        examples: sample?.inputs,
        site: { model: spec.model.name, stage: spec.name, device: device.type, peer: null },
      };
      const startMs = performance.now();
      const loading = loadOn(worker, load, signal);
      if (isGated) await this.followCompile(worker, device, loading, patienceMs);
      const { report, calls } = await (kernels ? blamingKernels(loading, signal) : loading);
      spec.host.health.confirm();
      measured.report = report;
      measured.loadMs = performance.now() - startMs;
      if (isGated) this.report('Checking', device);
      if (isGated) checkPlacement(device, report, spec.preference.minFraction);
      if (sample && reference) {
        const isAlone = reference.source === 'itself';
        const expected = isAlone
          ? await outputsByToken(sample, calls, device, signal)
          : reference.outputs;
        const deviation = await deviationOn(calls, composed.layout, sample, expected, signal);
        measured.error = deviation.error;
        if (isGated)
          checkNumbers(
            device,
            deviation,
            isAlone ? SELF_TOLERANCE : toleranceOf(spec.model.manifest, spec.part, device),
          );
      }
      if (sample && measures) {
        const whileIdle = <Result>(time: () => Promise<Result>): Promise<Result> =>
          this.options.whileIdle?.(time) ?? time();
        this.report('Timing', device);
        const { manifest } = spec.model;
        if (isDecoder(manifest))
          measures.times = await whileIdle(() => timeDecoder(calls, manifest, spec.part, signal));
        measures.runMs =
          measures.times?.decode_ms ??
          (await whileIdle(() => quickestMs(() => sample.run(calls, signal))));
      }
      if (isGated || measures) await worker.measure();
      measured.peakRssBytes = worker.peakRssBytes;
      const verified = isGated && reference ? reference.source : null;
      const figures = { kernels: kernels ?? RUNTIME_KERNELS, verified, rewrites, shapes };
      return { worker, device, calls, report, ...figures };
    } catch (error) {
      // Only ending a worker is sure to get back what a driver allocated.
      await worker.retire();
      throw error;
    }
  }

  /** Reports a compile's progress until it ends, and stops it once `patienceMs` have passed. */
  private async followCompile(
    worker: Worker,
    device: DeviceInfo,
    loading: Promise<unknown>,
    patienceMs: number | undefined,
  ): Promise<void> {
    this.report('Compiling', device);
    worker.onProgress = (fraction) => this.report('Compiling', device, fraction);
    if (patienceMs !== undefined && !(await settlesWithin(loading, patienceMs)))
      worker.fail(new SlowCompile());
    await loading.catch(ignore);
    worker.onProgress = ignore;
  }

  private report(
    doing: 'Preparing' | 'Compiling' | 'Checking' | 'Timing',
    device: DeviceInfo,
    fraction?: number,
  ): void {
    const { model, part, name } = this.spec;
    const isWhole = part.end - part.start === model.manifest.blocks.length;
    const where = `${['Preparing', 'Compiling'].includes(doing) ? 'for' : 'on'} ${device.name}`;
    const text = `${doing} ${model.name}${isWhole ? '' : ` (${name})`} ${where}`;
    this.options.onProgress?.({ text, fraction });
  }

  private nextWorker(): Promise<Worker> {
    return (this.unusedWorker ??= this.reservation.startWorker(commandOf(this.spec.settings)));
  }
}

export function noDevice(message: string, remedy: string): StagecoachError {
  return new StagecoachError('no_runnable_device', message, remedy);
}

import fs from 'node:fs';
import { isRecurrent } from '../../shared/decoder/state.ts';
import { deviceOf, RUNTIME_KERNELS, type DeviceInfo, type Refusal } from '../../shared/devices.ts';
import { asStagecoachError, codeOf, messageOf, StagecoachError } from '../../shared/errors.ts';
import type { InstructionSet } from '../../shared/kernels.ts';
import type { LoadReport } from '../../shared/protocol/messages.ts';
import { CPU_PROVIDER, PROVIDERS, type Device } from '../../shared/protocol/providers.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import type { StageFigures } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { ignore } from '../../shared/waiting.ts';
import { isQuantized } from '../machine/quantized-blocks.ts';
import { withCompileBytes } from '../machine/charge.ts';
import { estimateBytes } from '../machine/estimate.ts';
import { composeModel } from '../models/compose.ts';
import { hasPrecompiledBlock } from '../models/inspect-block.ts';
import {
  composeAsStored,
  composeFor,
  composeForKernels,
  composeReference,
  type Composed,
} from '../models/lower/for-device.ts';
import { copiesFor } from '../models/lower/unpack-tiles.ts';
import { isOutgrown, TooLong } from './confinement.ts';
import { devicesOfType } from './device-preference.ts';
import {
  checkNumbers,
  checkPlacement,
  deviationOf,
  DRIVER_REMEDY,
  nameOf,
  toleranceOf,
} from './gate.ts';
import { checkTestLayer, composeTestLayer, runTestLayer, type TestLayer } from './kernel-gate.ts';
import { loadOn } from './load.ts';
import type { WorkerReservation } from './reservation.ts';
import { SAMPLE_TOKENS, type SampleRun } from './sample-run.ts';
import type { StageSpec } from './spec.ts';
import { commandOf, type Worker } from './worker.ts';

const CPU_REMEDY =
  'The CPU can run it: set the device to "auto" (--device), unpin the stage, and allow "cpu" in its "devices".';
const TIMED_RUNS = 5;
const TIMING_MS = 1_000;
/** Refusals that are the device's own fault. Others may be due to the moment, or to one request's inputs. */
const FINAL_CODES = [
  'execution_provider_declined_graph',
  'numeric_gate_failed',
  'weight_format_unsupported',
  'no_runnable_device',
];

/** A worker that has loaded a stage on a device, and has passed the gate. */
export interface Launched extends Pick<Composed, 'rewrites' | 'shapes'> {
  readonly worker: Worker;
  readonly device: DeviceInfo;
  readonly kernels: StageFigures['kernels'];
  readonly calls: StageCalls;
  readonly report: LoadReport;
  readonly verified: StageFigures['verified'];
  /** Why the devices before it were not taken. */
  readonly refusals: readonly Refusal[];
}

/** What is measured of a device on the way, whether it passes or not. */
export interface Measures {
  /** Whether to compare the CPU, too, with the exact reference. */
  readonly wantsError?: boolean;
  report?: LoadReport;
  error?: number;
  runMs?: number;
  peakRssBytes?: number;
}

/** The outputs that a device should give for the sample run. */
interface Reference {
  readonly outputs: readonly Tensor[];
  readonly source: StageFigures['verified'];
}

/** A stage's graphs, with the set of our kernels that they need, if any. */
type Graphs = Composed & { readonly kernels?: InstructionSet };

/** A failure that may be due to our kernels, so that the runtime's are worth a try. */
class KernelFailure extends StagecoachError {
  constructor(cause: unknown) {
    const { code, message, remedy } = asStagecoachError(cause);
    super(code, message, remedy);
  }
}

/** A device to try, or a type of device that was asked for and of which this PC has none. */
type Candidate = DeviceInfo | Device;

/** Starts a stage's worker. It tries one device after another, each in a new worker, until one passes the gate. */
export class Launcher {
  private readonly refusals: Refusal[] = [];
  /** The errors behind the refusals. Unlike those, they keep their numbers for a peer. */
  private readonly causes = new Map<Refusal, StagecoachError>();
  private reference: Promise<Reference> | undefined;
  private unusedWorker: Promise<Worker> | undefined;

  constructor(
    private readonly spec: StageSpec,
    private readonly reservation: WorkerReservation,
    private readonly sample: SampleRun | undefined,
  ) {}

  /** Tries the devices in the order of the stage's preference. Those that were lost lately come last. */
  async launch(): Promise<Launched> {
    const { preference, settings, host } = this.spec;
    const all = settings.worker === null ? host.hardware.devices : await this.outsideDevices();
    const order = preference.wantsFastest
      ? await this.fastestFirst()
      : preference.types.flatMap((type): Candidate[] => {
          const devices = devicesOfType(type, preference, all);
          return devices.length > 0 ? devices : [type];
        });
    const wasLost = (device: Candidate): number =>
      Number(typeof device !== 'string' && host.hardware.wasLost(device));
    order.sort((a, b) => wasLost(a) - wasLost(b));
    return this.launchOn(order, all);
  }

  /** Tries only these devices, in this order. If none passes, it throws the most telling refusal. */
  async launchOn(order: readonly Candidate[], all: readonly DeviceInfo[] = []): Promise<Launched> {
    const { spec, reservation, refusals } = this;
    for (const device of order) {
      if (typeof device === 'string') refusals.push({ device, ...absent(device, all).toBody() });
      const launched = typeof device !== 'string' && (await this.attempt(device));
      if (!launched) continue;
      reservation.settleDriverMemory();
      if (device.ep !== 'cpu')
        await reservation.charge(withCompileBytes(reservation.granted.charge, 0));
      await reservation.cover(launched.worker.rssBytes);
      reservation.tryToCover(spec.findingOn(device)?.peak_bytes ?? 0);
      return launched;
    }
    const telling =
      refusals.findLast(({ code }) => code !== 'no_runnable_device') ?? refusals.at(-1);
    if (telling) throw this.causes.get(telling) ?? StagecoachError.fromBody(telling);
    const message = `The stage "${spec.name}" does not allow the device that is named for it.`;
    throw noDevice(message, 'Use --device auto, or take its pin away.');
  }

  /** Loads the stage on one device, or throws the refusal. With `measures`, the device is timed too. */
  async tryDevice(device: DeviceInfo, measures?: Measures): Promise<Launched> {
    try {
      return await this.composeAndLoad(device, measures);
    } catch (failure) {
      if (!(failure instanceof KernelFailure)) throw failure;
      const { spec } = this;
      spec.kernels = undefined;
      try {
        const launched = await this.composeAndLoad(device, measures);
        this.excludeFromKernels(failure);
        return launched;
      } catch (error) {
        // If the stored graph fails too, the fault is the model's. A lack of memory leaves that open.
        if (codeOf(error) === 'budget_exceeds_device') this.excludeFromKernels(failure);
        throw error;
      }
    }
  }

  private async composeAndLoad(device: DeviceInfo, measures?: Measures): Promise<Launched> {
    const { spec, reservation, sample } = this;
    const isGated = device.ep !== 'cpu';
    if (isGated && !sample) {
      throw noDevice(
        `There are no inputs to check the ${device.type} with.`,
        'Run the model rather than only loading it, or give the stage "shapes" or "example_inputs".',
      );
    }
    // Composing may unpack weights to the disk, which would be in vain for a stage that can't fit.
    await reservation.charge(spec.chargeOn(device));
    // The worker starts while its graph is composed.
    if (!isGated && !measures?.wantsError) this.nextWorker().catch(ignore);
    const composed = (await this.composeWithKernels(device)) ?? (await this.compose(device));
    await reservation.charge(spec.chargeOn(device));
    const reference =
      sample && (isGated || measures?.wantsError)
        ? await (this.reference ??= this.findReference(sample))
        : undefined;
    const folder = spec.compiledFolderOn(device);
    const gate = (): Promise<Launched> => this.loadAndGate(device, composed, reference, measures);
    // A graph that was compiled earlier may be the fault, so it is compiled once more from scratch.
    for (let triesLeft = folder && fs.existsSync(folder) ? 2 : 1; ; triesLeft--) {
      try {
        return await this.retryingWithMoreMemory(gate, isGated);
      } catch (error) {
        reservation.signal.throwIfAborted();
        if (codeOf(error) === 'budget_exceeds_device') throw error;
        if (folder) await spec.host.compiled.delete(folder);
        if (triesLeft > 1 && !(error instanceof TooLong)) continue;
        const hasCrashed = ['runtime_error', 'worker_failed'].includes(String(codeOf(error)));
        const message = `${nameOf(device)} could not run the graph. ${messageOf(error).trim()}`;
        throw isGated && hasCrashed ? noDevice(message, DRIVER_REMEDY) : error;
      } finally {
        if (device.plugin) await spec.terms?.onLoaded();
      }
    }
  }

  /** The devices that pass. A device's time or refusal is remembered, so it is tried only once. */
  private async fastestFirst(): Promise<DeviceInfo[]> {
    const { spec } = this;
    const times = new Map<DeviceInfo, number>();
    for (const device of spec.devices) {
      const finding = spec.findingOn(device);
      const isKnown = finding?.run_ms !== undefined || (device.ep === 'cpu' && times.size === 0);
      if (finding?.refusal && (finding.is_final || spec.host.hardware.wasLost(device)))
        this.refusals.push(finding.refusal);
      else if (isKnown) times.set(device, finding?.run_ms ?? 0);
      else {
        const measures: Measures = {};
        const launched = await this.attempt(device, measures);
        if (!launched) continue;
        await launched.worker.retire();
        spec.note(device, { run_ms: measures.runMs });
        times.set(device, measures.runMs ?? 0);
      }
    }
    return [...times].sort((a, b) => a[1] - b[1]).map(([device]) => device);
  }

  /** Tries a device, and remembers how that went. */
  private async attempt(device: DeviceInfo, measures?: Measures): Promise<Launched | undefined> {
    const { spec } = this;
    try {
      const launched = await this.tryDevice(device, measures);
      const { peakRssBytes } = launched.worker;
      // A load from the compile cache says nothing of the memory that compiling takes.
      const peak = !launched.report.from_cache &&
        peakRssBytes > 0 && { load_peak_bytes: peakRssBytes };
      spec.note(device, { refusal: undefined, is_final: undefined, ...peak });
      return launched;
    } catch (error) {
      this.reservation.signal.throwIfAborted();
      const cause = asStagecoachError(error);
      const refusal = { device: device.type, device_name: device.name, ...cause.toBody() };
      const wasGated = device.ep !== 'cpu' && this.sample !== undefined;
      this.causes.set(refusal, cause);
      this.refusals.push(refusal);
      spec.note(device, { refusal, is_final: wasGated && FINAL_CODES.includes(refusal.code) });
      return undefined;
    }
  }

  private async loadAndGate(
    device: DeviceInfo,
    composed: Graphs,
    reference: Reference | undefined,
    measures?: Measures,
  ): Promise<Launched> {
    const { spec, sample, refusals } = this;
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
      const { kernels, rewrites, shapes } = composed;
      if (testLayer) await this.gateKernels(worker, device, testLayer);
      const load = {
        ...spec.loadOptions,
        ...{ composed, device, kernels },
        compiledFolder: spec.compiledFolderOn(device),
        examples: sample?.inputs,
        site: { model: spec.model.name, stage: spec.name, device: device.type, peer: null },
      };
      const loading = loadOn(worker, load, signal);
      const { report, calls } = await (kernels ? this.blamingKernels(loading) : loading);
      spec.host.health.confirm();
      measured.report = report;
      if (isGated) checkPlacement(device, report, spec.preference.minFraction);
      if (sample && reference) {
        const deviation = deviationOf(await sample.run(calls, signal), reference.outputs);
        measured.error = deviation.error;
        if (isGated) checkNumbers(device, deviation, toleranceOf(spec.model.manifest, spec.part));
      }
      if (sample && measures) measures.runMs = await quickestMs(() => sample.run(calls, signal));
      if (isGated || measures) await worker.measure();
      measured.peakRssBytes = worker.peakRssBytes;
      const verified = isGated && reference ? reference.source : null;
      const figures = { kernels: kernels ?? RUNTIME_KERNELS, verified, refusals, rewrites, shapes };
      return { worker, device, calls, report, ...figures };
    } catch (error) {
      // Only ending a worker is sure to get back what a driver allocated.
      await worker.retire();
      throw error;
    }
  }

  /** At their first use in each run of the host, our kernels must give the runtime's results. */
  private async gateKernels(
    worker: Worker,
    device: DeviceInfo,
    { reference, lowered }: TestLayer,
  ): Promise<void> {
    const { host, loadOptions, kernels: set } = this.spec;
    const { kernels } = host.hardware;
    const { signal } = this.reservation;
    const run = async (composed: Composed, own?: InstructionSet): Promise<Tensor[]> => {
      const load = { ...loadOptions, composed, device, kernels: own };
      return runTestLayer((await loadOn(worker, load, signal)).calls, signal);
    };
    const expected = await run(reference);
    try {
      await this.blamingKernels(run(lowered, set).then((got) => checkTestLayer(got, expected)));
      kernels.hasPassed = true;
    } catch (error) {
      if (error instanceof KernelFailure) kernels.refuse(error);
      throw error;
    }
  }

  /** The host's own limits on memory and time, and an unload, say nothing against our kernels. */
  private blamingKernels<Result>(work: Promise<Result>): Promise<Result> {
    return work.catch((error: unknown) => {
      this.reservation.signal.throwIfAborted();
      const isLimit = codeOf(error) === 'budget_exceeds_device' || error instanceof TooLong;
      throw isLimit ? error : new KernelFailure(error);
    });
  }

  /** Later plans then reserve for the runtime's kernels. What a peer asked for decides nothing here. */
  private excludeFromKernels(failure: KernelFailure): void {
    const { host, model, settings, lentTo } = this.spec;
    const { kernels } = host.hardware;
    if (lentTo === undefined && kernels.choose(settings, model)) kernels.exclude(model, failure);
  }

  /** The CPU's outputs. For a graph that the CPU can't run, those that its author gave. */
  private async findReference(sample: SampleRun): Promise<Reference> {
    const { spec, reservation } = this;
    const { blobs } = spec.host;
    const { manifest } = spec.model;
    const given = sample.givenOutputs && {
      outputs: sample.givenOutputs,
      source: 'example' as const,
    };
    if (await hasPrecompiledBlock(blobs, manifest, spec.part))
      return given ?? { outputs: [], source: 'unverified' };
    const { context, slots } = spec.part;
    const part = {
      ...spec.part,
      context: Math.min(context, SAMPLE_TOKENS),
      slots: Math.min(slots, 1),
    };
    const composed = await composeReference(blobs, manifest, part);
    const load = { ...spec.loadOptions, composed, device: deviceOf(CPU_PROVIDER) };
    await reservation.cover(estimateBytes(manifest, part));
    const compute = async (): Promise<readonly Tensor[]> => {
      const worker = await reservation.startWorker();
      try {
        const { calls } = await loadOn(worker, load, reservation.signal);
        return await sample.run(calls, reservation.signal);
      } finally {
        await worker.retire();
      }
    };
    try {
      return { outputs: await this.retryingWithMoreMemory(compute), source: 'cpu' };
    } catch (error) {
      // Give up, or the CPU, as the last of the devices, would use up the same time again.
      if (error instanceof TooLong) void reservation.close(error);
      else if (given) return given;
      throw error;
    }
  }

  /** Repeats a load for a peer that met its memory limit. A driver may crash there without saying why. */
  private async retryingWithMoreMemory<Result>(
    load: () => Promise<Result>,
    hasDriver = false,
  ): Promise<Result> {
    try {
      return await load();
    } catch (error) {
      const mayLackMemory = isOutgrown(error) || (hasDriver && codeOf(error) === 'worker_failed');
      if (!this.spec.terms || !mayLackMemory) throw error;
      return this.reservation.widened(load);
    }
  }

  /** Undefined unless our kernels may run the stage, and it has something for them. */
  private async composeWithKernels(device: DeviceInfo): Promise<Graphs | undefined> {
    const { spec } = this;
    const { manifest } = spec.model;
    const kernels = spec.kernelsOn(device);
    if (!kernels) return undefined;
    const composing = composeForKernels(spec.host.blobs, manifest, spec.part);
    const composed = await this.blamingKernels(composing);
    // The estimate has counted on our products, and on our pages in place of fused attention's cache.
    const lacksPages =
      composed?.layout?.in_place === true && !composed.layout.state.every(isRecurrent);
    if ((!composed || lacksPages) && isQuantized(manifest, spec.part))
      spec.host.hardware.kernels.misjudged.add(spec.model.id);
    return composed && { ...composed, kernels };
  }

  private async compose(device: DeviceInfo): Promise<Composed> {
    const { host, model, part, terms } = this.spec;
    const release = await terms?.holdCopies(
      copiesFor(await composeModel(host.blobs, model.manifest, part), {
        withLookups: device.ep !== 'cpu',
      }),
    );
    return this.lower(device).finally(release);
  }

  private async lower(device: DeviceInfo): Promise<Composed> {
    const { host, model, part, settings } = this.spec;
    const staysAsStored =
      settings.worker !== null ||
      (device.ep !== 'cpu' && (await hasPrecompiledBlock(host.blobs, model.manifest, part)));
    if (staysAsStored) return composeAsStored(host.blobs, model.manifest, part);
    const shapes = this.sample?.inputs?.map(({ name, shape }): [string, number[]] => [
      name,
      [...shape],
    ]);
    return composeFor(
      host.blobs,
      model.manifest,
      part,
      device,
      shapes && Object.fromEntries(shapes),
    );
  }

  /** An outside worker lists its devices in its hello. The first attempt then uses that same worker. */
  private async outsideDevices(): Promise<DeviceInfo[]> {
    const listed = (await this.nextWorker()).hello.available_providers;
    const names = listed.length > 0 ? listed : [CPU_PROVIDER.name];
    return PROVIDERS.filter(({ name }) => names.includes(name)).map(deviceOf);
  }

  private nextWorker(): Promise<Worker> {
    return (this.unusedWorker ??= this.reservation.startWorker(commandOf(this.spec.settings)));
  }
}

function noDevice(message: string, remedy: string): StagecoachError {
  return new StagecoachError('no_runnable_device', message, remedy);
}

function absent(type: Device, all: readonly DeviceInfo[]): StagecoachError {
  const providers = [...new Set(all.map(({ provider }) => provider))].join(', ');
  return noDevice(
    `No ${type.toUpperCase()} was found that can be used. The providers here are: ${providers}.`,
    `The list of devices ("stagecoach devices") shows what can be installed. ${CPU_REMEDY}`,
  );
}

async function quickestMs(run: () => Promise<unknown>): Promise<number> {
  const endMs = performance.now() + TIMING_MS;
  const times: number[] = [];
  while (times.length < TIMED_RUNS && performance.now() < endMs) {
    const startMs = performance.now();
    await run();
    times.push(performance.now() - startMs);
  }
  return Math.min(...times);
}

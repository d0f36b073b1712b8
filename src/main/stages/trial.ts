import fs from 'node:fs';
import { deviceOf, type DeviceInfo } from '../../shared/devices.ts';
import { codeOf, messageOf, StagecoachError } from '../../shared/errors.ts';
import type { LoadReport } from '../../shared/protocol/messages.ts';
import { CPU_PROVIDER } from '../../shared/protocol/providers.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import type { StageFigures } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { estimateBytes } from '../machine/estimate.ts';
import {
  composeAsStored,
  composeFor,
  composeReference,
  type Composed,
} from '../models/lower/for-device.ts';
import { namedStageOf } from '../models/part.ts';
import { hasPrecompiledBlock } from '../models/precompiled.ts';
import { isOutgrown, TooLong } from './confinement.ts';
import { EXERCISE_TOKENS, type Exercise } from './exercise.ts';
import {
  checkNumbers,
  checkPlacement,
  deviationOf,
  DRIVER_REMEDY,
  nameOf,
  TOLERANCES,
} from './gate.ts';
import type { Job } from './job.ts';
import { loadOn } from './load.ts';
import type { Seat } from './seat.ts';
import type { Worker } from './worker.ts';

const CPU = deviceOf(CPU_PROVIDER);
export const CPU_REMEDY =
  'The CPU can run it: set the device to "auto" (--device), unpin the stage, and allow "cpu" in its "devices".';
const TIMED_RUNS = 5;
const TIMING_MS = 1_000;

/** A stage that is loaded on a device, and has passed the gate. */
export interface Proven extends Pick<Composed, 'rewrites' | 'shapes'> {
  readonly worker: Worker;
  readonly device: DeviceInfo;
  readonly calls: StageCalls;
  readonly report: LoadReport;
  readonly verified: StageFigures['verified'];
}

/** What is measured on the way, whether the device passes or not. */
export interface Measures {
  /** Whether to compare the CPU, too, with the exact reference. */
  readonly wantsError?: boolean;
  report?: LoadReport;
  error?: number;
  runMs?: number;
  peakRssBytes?: number;
}

interface Reference {
  readonly outputs: readonly Tensor[];
  readonly source: StageFigures['verified'];
}

export function noDevice(message: string, remedy = CPU_REMEDY): StagecoachError {
  return new StagecoachError('no_runnable_device', message, remedy);
}

/** Tries one stage on devices, one at a time, each in a new worker. */
export class Trials {
  private reference: Promise<Reference> | undefined;
  private unspent: Promise<Worker> | undefined;

  constructor(
    private readonly job: Job,
    private readonly seat: Seat,
    private readonly exercise: Exercise | undefined,
  ) {}

  /** The worker of the next trial. An outside one says in its hello which devices it has. */
  nextWorker(): Promise<Worker> {
    const { worker, worker_arg: parameters } = this.job.settings;
    return (this.unspent ??= this.seat.startWorker(
      worker === null ? undefined : [worker, ...parameters],
    ));
  }

  /** Loads the stage on a device, or throws the refusal. With `measures`, it is timed too. */
  async run(device: DeviceInfo, measures?: Measures): Promise<Proven> {
    const { job, seat, exercise } = this;
    const isGated = device.ep !== 'cpu';
    if (isGated && !exercise) {
      throw noDevice(
        `There are no inputs to check the ${device.type} with.`,
        'Run the model rather than only loading it, or give the stage "shapes" or "example_inputs".',
      );
    }
    const composed = await this.compose(device);
    await seat.charge(job.chargeOn(device));
    const reference =
      exercise && (isGated || measures?.wantsError)
        ? await (this.reference ??= this.findReference(exercise))
        : undefined;
    const folder = job.compiledFolderOn(device);
    // What was compiled earlier may be what is wrong, so it gets a second try from scratch.
    for (let triesLeft = folder && fs.existsSync(folder) ? 2 : 1; ; triesLeft--) {
      try {
        return await this.withRoom(
          () => this.prove(device, composed, reference, measures),
          isGated,
        );
      } catch (error) {
        seat.signal.throwIfAborted();
        if (codeOf(error) === 'budget_exceeds_device') throw error;
        if (folder) await job.parts.compiled.delete(folder);
        if (triesLeft > 1 && !(error instanceof TooLong)) continue;
        const isDeviceAtFault =
          isGated && ['runtime_error', 'worker_failed'].includes(String(codeOf(error)));
        throw isDeviceAtFault
          ? noDevice(
              `${nameOf(device)} could not run the graph. ${messageOf(error).trim()}`,
              DRIVER_REMEDY,
            )
          : error;
      } finally {
        if (device.plugin) await job.terms?.onLoaded();
      }
    }
  }

  /** A loan's load that meets its memory limit is tried again with more. A driver may just crash at it. */
  private async withRoom<Result>(load: () => Promise<Result>, hasDriver = false): Promise<Result> {
    try {
      return await load();
    } catch (error) {
      const mayLackRoom = isOutgrown(error) || (hasDriver && codeOf(error) === 'worker_failed');
      if (!this.job.terms || !mayLackRoom) throw error;
      return this.seat.widened(load);
    }
  }

  private async compose(device: DeviceInfo): Promise<Composed> {
    const {
      parts: { blobs },
      model: { manifest },
      part,
      settings,
    } = this.job;
    const isAsItIs =
      settings.worker !== null ||
      (device.ep !== 'cpu' && (await hasPrecompiledBlock(blobs, manifest, part)));
    if (isAsItIs) return composeAsStored(blobs, manifest, part);
    const inputs = this.exercise?.inputs;
    const shapes =
      inputs && Object.fromEntries(inputs.map(({ name, shape }) => [name, [...shape]]));
    return composeFor(blobs, manifest, part, device, shapes);
  }

  private async prove(
    device: DeviceInfo,
    composed: Composed,
    reference: Reference | undefined,
    measures?: Measures,
  ): Promise<Proven> {
    const {
      job,
      exercise,
      seat: { signal },
    } = this;
    const started = this.nextWorker();
    this.unspent = undefined;
    const worker = await started;
    const isGated = device.ep !== 'cpu';
    const measured = measures ?? {};
    try {
      const load = {
        blobs: job.parts.blobs,
        composed,
        device,
        settings: job.settings,
        compiledFolder: job.compiledFolderOn(device),
        isLoan: job.terms !== undefined,
        examples: exercise?.inputs,
        site: { model: job.model.name, stage: job.name, device: device.type, peer: null },
      };
      const { report, calls } = await loadOn(worker, load, signal);
      job.parts.health.confirm();
      measured.report = report;
      if (isGated) checkPlacement(device, report, job.wish.minFraction);
      if (exercise && reference) {
        const deviation = deviationOf(await exercise.run(calls, signal), reference.outputs);
        const { manifest } = job.model;
        const usual = TOLERANCES[manifest.kind === 'language' ? 'decoder' : 'graph'];
        measured.error = deviation.error;
        if (isGated)
          checkNumbers(device, deviation, namedStageOf(manifest, job.part)?.tolerance ?? usual);
      }
      if (exercise && measures)
        measures.runMs = await quickestMs(() => exercise.run(calls, signal));
      if (isGated || measures) await worker.measure();
      measured.peakRssBytes = worker.peakRssBytes;
      const verified = isGated && reference ? reference.source : null;
      return {
        worker,
        device,
        calls,
        report,
        verified,
        rewrites: composed.rewrites,
        shapes: composed.shapes,
      };
    } catch (error) {
      // Only ending a worker is sure to get back what a driver allocated.
      await worker.retire();
      throw error;
    }
  }

  /** The CPU's outputs; or for a graph that the CPU can't run, the ones that its author gave. */
  private async findReference(exercise: Exercise): Promise<Reference> {
    const { job, seat } = this;
    const {
      parts: { blobs },
      model: { manifest },
    } = job;
    const given = exercise.givenOutputs && {
      outputs: exercise.givenOutputs,
      source: 'example' as const,
    };
    if (await hasPrecompiledBlock(blobs, manifest, job.part))
      return given ?? { outputs: [], source: 'unverified' };
    const part = {
      ...job.part,
      context: Math.min(job.part.context, EXERCISE_TOKENS),
      slots: Math.min(job.part.slots, 1),
    };
    const composed = await composeReference(blobs, manifest, part);
    await seat.cover(estimateBytes(manifest, part));
    const compute = async (): Promise<readonly Tensor[]> => {
      const worker = await seat.startWorker();
      try {
        const load = {
          blobs,
          composed,
          device: CPU,
          settings: job.settings,
          isLoan: job.terms !== undefined,
        };
        return await exercise.run((await loadOn(worker, load, seat.signal)).calls, seat.signal);
      } finally {
        await worker.retire();
      }
    };
    try {
      return { outputs: await this.withRoom(compute), source: 'cpu' };
    } catch (error) {
      // Or the CPU would get the same time again, as the last of the devices.
      if (error instanceof TooLong) void seat.close(error);
      else if (given) return given;
      throw error;
    }
  }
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

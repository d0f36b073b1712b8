import type { DeviceInfo } from '../../shared/devices.ts';
import { asStagecoachError, codeOf } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { ignore, SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import { needsFixedShapes } from '../models/lower/for-device.ts';
import { namedStageOf } from '../models/part.ts';
import { Admission } from './admission.ts';
import { exerciseFor, exerciseWith } from './exercise.ts';
import type { Job } from './job.ts';
import { LocalStage } from './local-stage.ts';
import type { Seat } from './seat.ts';
import type { Berth } from './stage.ts';

/** Beside the first. Each costs a compile, a worker and a copy of the weights. */
const MAX_VARIANTS = 2;

export interface BerthParts {
  /** Reserves for one more worker of the same job, on one of these devices. */
  readonly addSeat: (devices: DeviceInfo[]) => Seat;
  readonly onOpen: (stage: LocalStage) => void;
}

/** Room for a stage on this host, and for the variants that inputs of other shapes call for. */
export class LocalBerth implements Berth<LocalStage> {
  readonly wantsInputs: boolean;
  private readonly seats: Set<Seat>;
  /** In the order of their last use. */
  private variants: { stage: LocalStage; seat: Seat }[] = [];
  private readonly variantRuns = new SerialQueue();
  private opening: Promise<LocalStage> | undefined;

  constructor(
    private readonly job: Job,
    private readonly first: Seat,
    private readonly parts: BerthParts,
  ) {
    const {
      model: { manifest },
      part,
      settings,
    } = job;
    const hasExercise =
      manifest.kind === 'language' || namedStageOf(manifest, part)?.example_inputs;
    this.wantsInputs =
      !hasExercise && (settings.worker !== null || job.devices.some(({ ep }) => ep !== 'cpu'));
    this.seats = new Set([first]);
  }

  get reservations(): Reservation[] {
    return [...this.seats].map(({ reservation }) => reservation);
  }

  open(inputs?: readonly Tensor[]): Promise<LocalStage> {
    return (this.opening ??= this.load(inputs));
  }

  async close(): Promise<void> {
    await Promise.all([
      ...[...this.seats].map((seat) => seat.close()),
      this.opening?.catch(ignore),
    ]);
  }

  private async load(inputs: readonly Tensor[] | undefined): Promise<LocalStage> {
    const { job, first } = this;
    const { blobs, hardware } = job.parts;
    await unlessAborted(hardware.prepareFor(job.wish), first.signal);
    const mayBeGated = job.settings.worker !== null || job.devices.some(({ ep }) => ep !== 'cpu');
    const exercise = mayBeGated
      ? await exerciseFor(blobs, job.model.manifest, job.part, inputs)
      : undefined;
    const admitted = await new Admission(job, first, exercise).run().catch((error: unknown) => {
      if (codeOf(error) === 'worker_failed') job.parts.health.doubt(asStagecoachError(error));
      throw error;
    });
    const stage = new LocalStage(job, admitted, (others, signal) =>
      // In turn, so that no variant makes way while it runs.
      unlessAborted(
        this.variantRuns.run(async () => {
          signal?.throwIfAborted();
          return (await this.variantFor(others, admitted.device)).run(others, signal);
        }),
        signal,
      ),
    );
    this.parts.onOpen(stage);
    return stage;
  }

  /** A new shape compiles a variant; with too many, or no room, it runs on a device that takes any. */
  private async variantFor(inputs: readonly Tensor[], device: DeviceInfo): Promise<LocalStage> {
    for (const { stage, seat } of this.variants) if (stage.ended.aborted) await this.dropSeat(seat);
    const known = this.variants.find(({ stage }) => stage.takes(inputs));
    if (known) {
      this.variants = [...this.variants.filter((variant) => variant !== known), known];
      return known.stage;
    }
    const flexible = this.job.devices.filter((other) => !needsFixedShapes(other));
    if (flexible.length === 0) {
      if (this.variants.length >= MAX_VARIANTS) await this.dropSeat(at(this.variants, 0).seat);
      return this.addVariant(inputs, [device]);
    }
    const compiled =
      this.variants.length < MAX_VARIANTS
        ? await this.addVariant(inputs, [device]).catch(ignore)
        : undefined;
    return compiled ?? this.addVariant(inputs, flexible);
  }

  private async addVariant(inputs: readonly Tensor[], devices: DeviceInfo[]): Promise<LocalStage> {
    const { job } = this;
    await this.first.makeWay(at(job.claim(devices).options, 0));
    this.first.signal.throwIfAborted();
    const seat = this.parts.addSeat(devices);
    this.seats.add(seat);
    try {
      const stage = new LocalStage(
        job,
        await new Admission(job, seat, exerciseWith(inputs)).runOn(devices),
      );
      this.variants.push({ stage, seat });
      this.parts.onOpen(stage);
      return stage;
    } catch (error) {
      await this.dropSeat(seat);
      throw error;
    }
  }

  private async dropSeat(seat: Seat): Promise<void> {
    this.variants = this.variants.filter((variant) => variant.seat !== seat);
    await seat.close();
    this.seats.delete(seat);
  }
}

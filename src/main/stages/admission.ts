import { deviceOf, type DeviceInfo, type Refusal } from '../../shared/devices.ts';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { CPU_PROVIDER, PROVIDERS, type Device } from '../../shared/protocol/providers.ts';
import { withCompileBytes } from '../machine/charge.ts';
import type { Exercise } from './exercise.ts';
import type { Job } from './job.ts';
import type { Seat } from './seat.ts';
import { CPU_REMEDY, noDevice, Trials, type Measures, type Proven } from './trial.ts';
import { devicesOfType } from './wish.ts';

export interface Admitted extends Proven {
  readonly refusals: readonly Refusal[];
}

/** Loads a part on the device that its wish picks among those that prove themselves. */
export class Admission {
  private readonly trials: Trials;
  private readonly refusals: Refusal[] = [];
  /** The errors behind this admission's own refusals, which have their numbers. */
  private readonly causes = new Map<Refusal, StagecoachError>();

  constructor(
    private readonly job: Job,
    private readonly seat: Seat,
    private readonly exercise: Exercise | undefined,
  ) {
    this.trials = new Trials(job, seat, exercise);
  }

  /** Tries only these devices, in this order. */
  async runOn(
    devices: readonly (DeviceInfo | Device)[],
    all: readonly DeviceInfo[] = [],
  ): Promise<Admitted> {
    for (const device of devices) {
      if (typeof device === 'string')
        this.refusals.push({ device, ...absent(device, all).toBody() });
      const proven = typeof device === 'string' ? undefined : await this.attempt(device);
      if (proven) return this.settle(proven);
    }
    const telling =
      this.refusals.findLast(({ code }) => code !== 'no_runnable_device') ?? this.refusals.at(-1);
    throw telling
      ? (this.causes.get(telling) ?? StagecoachError.fromBody(telling))
      : noDevice(
          `The stage "${this.job.name}" does not allow the device that is named for it.`,
          'Use --device auto, or take its pin away.',
        );
  }

  async run(): Promise<Admitted> {
    const { job } = this;
    const all =
      job.settings.worker === null ? job.parts.hardware.devices : await this.outsideDevices();
    const allowed = job.wish.types.flatMap((type): (DeviceInfo | Device)[] => {
      const devices = devicesOfType(type, job.wish, all);
      return devices.length > 0 || job.wish.isRace ? devices : [type];
    });
    const wasLost = (device: DeviceInfo | Device): number =>
      Number(typeof device !== 'string' && job.parts.hardware.wasLost(device));
    const order = job.wish.isRace ? await this.race(job.devices) : allowed;
    return this.runOn(
      order.sort((a, b) => wasLost(a) - wasLost(b)),
      all,
    );
  }

  /** The devices that pass, the fastest first. Each is tried only once for as long as nothing changes. */
  private async race(devices: readonly DeviceInfo[]): Promise<(DeviceInfo | Device)[]> {
    const { job } = this;
    const times = new Map<DeviceInfo, number>();
    for (const device of devices) {
      const finding = job.findingOn(device);
      const isKnown = finding?.run_ms !== undefined || (device.ep === 'cpu' && times.size === 0);
      if (finding?.refusal && (finding.is_final || job.parts.hardware.wasLost(device)))
        this.refusals.push(finding.refusal);
      else if (isKnown) times.set(device, finding?.run_ms ?? 0);
      else {
        const measures: Measures = {};
        const proven = await this.attempt(device, measures);
        await proven?.worker.retire();
        if (!proven) continue;
        job.note(device, { run_ms: measures.runMs });
        times.set(device, measures.runMs ?? 0);
      }
    }
    return [...times].sort((a, b) => a[1] - b[1]).map(([device]) => device);
  }

  private async attempt(device: DeviceInfo, measures?: Measures): Promise<Proven | undefined> {
    const { job } = this;
    try {
      const proven = await this.trials.run(device, measures);
      const { report, worker } = proven;
      // Loading what was compiled says nothing of what compiling takes.
      const loadPeak =
        report.from_cache || worker.peakRssBytes === 0
          ? {}
          : { load_peak_bytes: worker.peakRssBytes };
      job.note(device, { refusal: undefined, is_final: undefined, ...loadPeak });
      return proven;
    } catch (error) {
      this.seat.signal.throwIfAborted();
      const cause = asStagecoachError(error);
      const refusal = { device: device.type, device_name: device.name, ...cause.toBody() };
      this.causes.set(refusal, cause);
      const isFinal =
        device.ep !== 'cpu' && this.exercise !== undefined && FINAL_CODES.includes(refusal.code);
      this.refusals.push(refusal);
      job.note(device, { refusal, is_final: isFinal });
      return undefined;
    }
  }

  private async settle(proven: Proven): Promise<Admitted> {
    const { job, seat } = this;
    const { device, worker } = proven;
    seat.settle();
    if (device.ep !== 'cpu') await seat.charge(withCompileBytes(seat.reservation.charge, 0));
    await seat.cover(worker.rssBytes);
    seat.tryToCover(job.findingOn(device)?.peak_bytes ?? 0);
    return { ...proven, refusals: this.refusals };
  }

  private async outsideDevices(): Promise<DeviceInfo[]> {
    const listed = (await this.trials.nextWorker()).hello.available_providers;
    const names = listed.length > 0 ? listed : [CPU_PROVIDER.name];
    return PROVIDERS.filter(({ name }) => names.includes(name)).map(deviceOf);
  }
}

/** Refusals that are the device's own, and not those of the moment or of one request's inputs. */
const FINAL_CODES = [
  'execution_provider_declined_graph',
  'numeric_gate_failed',
  'weight_format_unsupported',
  'no_runnable_device',
];

function absent(type: Device, all: readonly DeviceInfo[]): StagecoachError {
  const providers = [...new Set(all.map(({ provider }) => provider))].join(', ');
  return noDevice(
    `No ${type.toUpperCase()} was found that can be used. The providers here are: ${providers}.`,
    `The list of devices ("stagecoach devices") shows what can be installed. ${CPU_REMEDY}`,
  );
}

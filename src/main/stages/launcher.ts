import type { DeviceInfo, Refusal } from '../../shared/devices.ts';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import type { Device } from '../../shared/protocol/providers.ts';
import { withCompileBytes } from '../machine/charge.ts';
import { DeviceLoader, noDevice, type Loaded, type Measures } from './device-loader.ts';
import { devicesOfType } from './device-preference.ts';
import type { WorkerReservation } from './reservation.ts';
import type { SampleRun } from './sample-run.ts';
import type { StageSpec } from './spec.ts';

const CPU_REMEDY =
  'The CPU can run it: set the device to "auto" (--device), unpin the stage, and allow "cpu" in its "devices".';
/** Refusals that are the device's own fault. Others may be due to the moment, or to one request's inputs. */
const FINAL_CODES = [
  'execution_provider_declined_graph',
  'numeric_gate_failed',
  'weight_format_unsupported',
  'no_runnable_device',
];

export interface Launched extends Loaded {
  /** Why the devices before it were not taken. */
  readonly refusals: readonly Refusal[];
}

/** A device to try, or a type of device that was asked for and of which this PC has none. */
type Candidate = DeviceInfo | Device;

/** Chooses a stage's device: it tries one after another until one passes the gate, and remembers how each did. */
export class Launcher {
  private readonly refusals: Refusal[] = [];
  /** The errors behind the refusals. Unlike those, they keep their numbers for a peer. */
  private readonly causes = new Map<Refusal, StagecoachError>();
  private readonly loader: DeviceLoader;

  constructor(
    private readonly spec: StageSpec,
    private readonly reservation: WorkerReservation,
    private readonly sample: SampleRun | undefined,
  ) {
    this.loader = new DeviceLoader(spec, reservation, sample);
  }

  /** Tries the devices in the order of the stage's preference. Those that were lost lately come last. */
  async launch(): Promise<Launched> {
    const { preference, settings, host } = this.spec;
    const all =
      settings.worker === null ? host.hardware.devices : await this.loader.outsideDevices();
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
      return { ...launched, refusals };
    }
    const telling =
      refusals.findLast(({ code }) => code !== 'no_runnable_device') ?? refusals.at(-1);
    if (telling) throw this.causes.get(telling) ?? StagecoachError.fromBody(telling);
    const message = `The stage "${spec.name}" does not allow the device that is named for it.`;
    throw noDevice(message, 'Use --device auto, or take its pin away.');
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
  private async attempt(device: DeviceInfo, measures?: Measures): Promise<Loaded | undefined> {
    const { spec } = this;
    try {
      const launched = await this.loader.load(device, measures);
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
}

function absent(type: Device, all: readonly DeviceInfo[]): StagecoachError {
  const providers = [...new Set(all.map(({ provider }) => provider))].join(', ');
  return noDevice(
    `No ${type.toUpperCase()} was found that can be used. The providers here are: ${providers}.`,
    `The list of devices ("stagecoach devices") shows what can be installed. ${CPU_REMEDY}`,
  );
}

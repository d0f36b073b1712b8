import { createHash } from 'node:crypto';
import type { DeviceInfo, Refusal } from '../../shared/devices.ts';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import type { Device } from '../../shared/protocol/providers.ts';
import { MIB } from '../../shared/sizes.ts';
import { withCompileBytes } from '../machine/charge.ts';
import { isForSlowness } from '../machine/findings.ts';
import { hasPrecompiledBlock } from '../models/inspect-block.ts';
import { namedStageOf } from '../models/part.ts';
import {
  DeviceLoader,
  noDevice,
  SlowCompile,
  type Loaded,
  type LoaderOptions,
  type Measures,
} from './device-loader.ts';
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

/** A stage with more weights takes a while even to be rewritten and checked, so no request waits for that. */
const SMALL_STAGE_BYTES = 64 * MIB;
/** A stage and its variants. */
const REMEMBERED_SHAPES = 4;

export interface Launched extends Loaded {
  /** Why the devices before it were not taken. */
  readonly refusals: Refusal[];
  /** The devices that may be better, but have yet to compile the stage. */
  readonly putOff: readonly DeviceInfo[];
}

/** A device to try, or a type of device that was asked for and of which this PC has none. */
type Candidate = DeviceInfo | Device;

/** Chooses a stage's device: it tries one after another until one passes the gate, and remembers how each did. */
export class Launcher {
  private readonly refusals: Refusal[] = [];
  /** The errors behind the refusals. Unlike those, they keep their numbers for a peer. */
  private readonly causes = new Map<Refusal, StagecoachError>();
  private readonly loader: DeviceLoader;
  private readonly putOff = new Set<DeviceInfo>();
  /** Whether the CPU may answer in place of a device that has yet to compile the stage. */
  private mayPutOff = false;

  constructor(
    private readonly spec: StageSpec,
    private readonly reservation: WorkerReservation,
    private readonly sample: SampleRun | undefined,
    options?: LoaderOptions,
  ) {
    this.loader = new DeviceLoader(spec, reservation, sample, options);
  }

  /**
   * Tries the stage's devices in the order of its preference, or else only the given ones. If the CPU is among
   * them, or the stage `canMove` from it, first compiles are put off. If none passes, this throws `refusal()`.
   */
  async launch(devices?: readonly DeviceInfo[], canMove = false): Promise<Launched> {
    const { spec } = this;
    const { worker } = spec.settings;
    const all = worker === null ? spec.host.hardware.devices : await this.loader.outsideDevices();
    const standIn = canMove && !devices ? await this.standInForNamed() : [];
    this.mayPutOff =
      worker === null && [...(devices ?? spec.devices), ...standIn].some(({ ep }) => ep === 'cpu');
    let launched = await this.launchFirstOf(devices ?? (await this.order(all)), all);
    if (this.putOff.size > 0) launched ??= await this.launchFirstOf(standIn, all);
    if (!launched && this.putOff.size > 0) {
      // Nothing else can answer, so the request waits for the compile.
      const putOff = [...this.putOff];
      this.mayPutOff = false;
      this.putOff.clear();
      launched = await this.launchFirstOf(putOff, all);
    }
    if (launched) return launched;
    throw this.refusal();
  }

  /** The most telling reason why no device has passed. */
  refusal(): StagecoachError {
    const { spec, refusals } = this;
    const telling =
      refusals.findLast(({ code }) => code !== 'no_runnable_device') ?? refusals.at(-1);
    if (telling) return this.causes.get(telling) ?? StagecoachError.fromBody(telling);
    const message = `The stage "${spec.name}" does not allow the device that is named for it.`;
    return noDevice(message, 'Use --device auto, or take its pin away.');
  }

  /** For the background: waits for every compile. Undefined if no device beats the `present` one. */
  async launchBetterThan(
    present: DeviceInfo,
    devices?: readonly DeviceInfo[],
  ): Promise<Launched | undefined> {
    const all = this.spec.host.hardware.devices;
    this.reservation.yieldsCpu = true;
    const order = devices ?? (await this.order(all));
    // A process can't get its priority back, and this one is to answer requests.
    this.reservation.yieldsCpu = false;
    const rank = order.findIndex(
      (device) => typeof device !== 'string' && device.id === present.id,
    );
    const better = this.spec.allows(present) ? order.slice(0, Math.max(rank, 0)) : order;
    return this.launchFirstOf(better, all);
  }

  refusalsOf(devices: readonly DeviceInfo[]): Refusal[] {
    return this.refusals.filter((refusal) =>
      devices.some(({ name, type }) => name === refusal.device_name && type === refusal.device),
    );
  }

  /**
   * The CPU, if it may answer until a device that the owner has named is ready. That is only for the compiles that
   * take minutes, and only where nothing will hold them up: the host stays, and there is memory for both.
   */
  private async standInForNamed(): Promise<DeviceInfo[]> {
    const { spec } = this;
    const { host, model, part, devices } = spec;
    const cpus = host.hardware.devices.filter(({ ep }) => ep === 'cpu');
    const isSlow = (device: DeviceInfo): boolean =>
      device.type !== 'cpu' && !!device.plugin && !spec.findingOn(device)?.refusal;
    const isWanted =
      host.outlivesCommand &&
      spec.weightBytes > SMALL_STAGE_BYTES &&
      devices.some(isSlow) &&
      !cpus.some((cpu) => spec.allows(cpu)) &&
      !model.forAdapters &&
      (namedStageOf(model.manifest, part)?.devices?.includes('cpu') ?? true) &&
      !host.ledger.shortfall([spec.claim(cpus)]);
    return isWanted && !(await hasPrecompiledBlock(host.blobs, model.manifest, part)) ? cpus : [];
  }

  /** The order of the stage's preference. Devices that were lost lately come last. */
  private async order(all: readonly DeviceInfo[]): Promise<Candidate[]> {
    const { preference, host } = this.spec;
    const order = preference.wantsFastest
      ? await this.fastestFirst()
      : preference.types.flatMap((type): Candidate[] => {
          const devices = devicesOfType(type, preference, all);
          return devices.length > 0 || preference.target ? devices : [type];
        });
    const wasLost = (device: Candidate): number =>
      Number(typeof device !== 'string' && host.hardware.wasLost(device));
    return order.sort((a, b) => wasLost(a) - wasLost(b));
  }

  private async launchFirstOf(
    order: readonly Candidate[],
    all: readonly DeviceInfo[],
  ): Promise<Launched | undefined> {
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
      return { ...launched, refusals, putOff: [...this.putOff] };
    }
    return undefined;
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
        spec.note(device, { run_ms: measures.runMs, times: measures.times });
        times.set(device, measures.runMs ?? 0);
      }
    }
    return [...times].sort((a, b) => a[1] - b[1]).map(([device]) => device);
  }

  /** Tries a device, and remembers how that went. */
  private async attempt(device: DeviceInfo, measures?: Measures): Promise<Loaded | undefined> {
    const { spec, sample } = this;
    const patienceMs = this.patienceWith(device);
    try {
      if (patienceMs === 0) throw new SlowCompile();
      const launched = await this.loader.load(device, measures, patienceMs);
      const { peakRssBytes } = launched.worker;
      // A load from the compile cache says nothing of the memory that compiling takes.
      const peak = !launched.report.from_cache &&
        peakRssBytes > 0 && { load_peak_bytes: peakRssBytes };
      const shapes = new Set([shapesKeyOf(sample), ...(spec.findingOn(device)?.passed_with ?? [])]);
      const passed = device.ep !== 'cpu' && {
        passed_with: [...shapes].slice(0, REMEMBERED_SHAPES),
      };
      spec.note(device, { refusal: undefined, is_final: undefined, ...peak, ...passed });
      return launched;
    } catch (error) {
      this.reservation.signal.throwIfAborted();
      if (error instanceof SlowCompile) {
        this.putOff.add(device);
        return undefined;
      }
      const cause = asStagecoachError(error);
      const refusal = { device: device.type, device_name: device.name, ...cause.toBody() };
      const wasGated = device.ep !== 'cpu' && this.sample !== undefined;
      this.causes.set(refusal, cause);
      this.refusals.push(refusal);
      if (!isForSlowness(refusal))
        spec.note(device, { refusal, is_final: wasGated && FINAL_CODES.includes(refusal.code) });
      return undefined;
    }
  }

  /** How long to wait for a device's compile before it is put off. Undefined is to its end. */
  private patienceWith(device: DeviceInfo): number | undefined {
    const { spec, sample } = this;
    const { hardware, ledger } = spec.host;
    if (!this.mayPutOff || device.ep === 'cpu' || !sample) return undefined;
    if (hasCompiled(spec, device, sample)) return undefined;
    // The ledger refuses this at once, which tells the owner why.
    if (ledger.shortfall([spec.claim([device])], ledger.reservations)) return undefined;
    return spec.weightBytes > SMALL_STAGE_BYTES ? 0 : hardware.waits.quickCompileMs;
  }
}

/** Whether a load would go straight to the device. */
export function hasCompiled(spec: StageSpec, device: DeviceInfo, sample?: SampleRun): boolean {
  const folder = spec.compiledFolderOn(device);
  const hasPassed = spec.findingOn(device)?.passed_with?.includes(shapesKeyOf(sample)) ?? false;
  // Only plugins store what they compile, and for a loan only while the disk has room.
  return hasPassed && (!device.plugin || !folder || spec.host.compiled.holdsGraph(folder));
}

/** Tells apart the sample runs for which a device with fixed shapes compiles different graphs. */
export function shapesKeyOf(sample: SampleRun | undefined): string {
  const shapes = sample?.inputs?.map(({ name, shape }) => `${name} ${shape.join()}`) ?? [];
  return createHash('sha256').update(shapes.sort().join('\n')).digest('hex').slice(0, 8);
}

function absent(type: Device, all: readonly DeviceInfo[]): StagecoachError {
  const providers = [...new Set(all.map(({ provider }) => provider))].join(', ');
  return noDevice(
    `No ${type.toUpperCase()} was found that can be used. The providers here are: ${providers}.`,
    `The list of devices ("stagecoach devices") shows what can be installed. ${CPU_REMEDY}`,
  );
}

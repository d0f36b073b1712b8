import fs from 'node:fs';
import type { DeviceInfo } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { InstructionSet } from '../../shared/kernels.ts';
import { describeTarget, lacksTarget, PORTABLE_REMEDY } from '../../shared/precompiled.ts';
import { deviceSchema } from '../../shared/protocol/providers.ts';
import type { Settings } from '../../shared/settings.ts';
import {
  coverRam,
  fitToPeak,
  HEADROOM,
  ramBytesOf,
  withCompileBytes,
  type Charge,
} from '../machine/charge.ts';
import { CPU_WORKER, estimateCharge, type WorkerKind } from '../machine/estimate.ts';
import type { Finding, Findings, Subject } from '../machine/findings.ts';
import type { Claim, Ledger, Reservation } from '../machine/ledger.ts';
import { poolOf } from '../machine/limits.ts';
import type { Speeds } from '../machine/speeds.ts';
import type { Blobs } from '../models/blobs.ts';
import { isDecoder, pipelineOf, totalBytes, type Model } from '../models/manifest.ts';
import { describePart, filesOfPart, type Part } from '../models/part.ts';
import { VERSION } from '../programs/installation.ts';
import type { CompiledFolders } from './compiled-folders.ts';
import type { Terms } from './confinement.ts';
import { devicesOfType, type DevicePreference } from './device-preference.ts';
import type { Hardware } from './hardware.ts';
import type { Load } from './load.ts';
import type { WorkerHealth } from './worker-health.ts';

/** What the stages of one host share. */
export interface StageHost {
  readonly blobs: Blobs;
  readonly ledger: Ledger;
  readonly hardware: Hardware;
  readonly findings: Findings;
  readonly speeds: Speeds;
  readonly health: WorkerHealth;
  readonly compiled: CompiledFolders;
  /** False for a host that ends with one command. */
  readonly outlivesCommand: boolean;
  readonly onMemoryFreed: () => void;
  /** Unloads unused models until something `fits`, if that is enough. */
  readonly makeWay: (fits: (released: readonly Reservation[]) => boolean) => Promise<void>;
}

/** Whom a stage is for, if not for the owner. */
export interface Borrower {
  readonly name: string;
  readonly terms?: Terms;
}

/** Describes a part that is to run on this host: the devices that it may use, and its cost on each. */
export class StageSpec {
  readonly name: string;
  /** The set of our kernels that it may use on the CPU. The launcher clears this if they fail. */
  kernels: InstructionSet | undefined;

  constructor(
    readonly host: StageHost,
    readonly model: Model,
    readonly part: Part,
    readonly settings: Settings,
    readonly preference: DevicePreference,
    /** The name of the peer that it is for. */
    readonly lentTo?: string,
    readonly terms?: Terms,
  ) {
    this.name = describePart(model.manifest, part);
    this.kernels = host.hardware.kernels.choose(settings, model);
  }

  /** Whether it may end up on an accelerator, and so needs a sample run for the gate. */
  get mayBeGated(): boolean {
    return this.settings.worker !== null || this.devices.some(({ ep }) => ep !== 'cpu');
  }

  get loadOptions(): Pick<Load, 'blobs' | 'settings' | 'isLoan'> {
    return { blobs: this.host.blobs, settings: this.settings, isLoan: this.terms !== undefined };
  }

  get weightBytes(): number {
    return totalBytes(filesOfPart(this.model.manifest, this.part));
  }

  /** The devices that it may use, as far as they are known. */
  get devices(): DeviceInfo[] {
    return this.preference.types.flatMap((type) =>
      devicesOfType(type, this.preference, this.host.hardware.devices),
    );
  }

  allows(device: DeviceInfo): boolean {
    return this.devices.some(({ id }) => id === device.id);
  }

  /** Throws if the stage was published for something that it can't have here. The devices must be known. */
  checkRunnable(): void {
    const { model, preference, settings } = this;
    const refuse = (message: string, remedy: string): StagecoachError =>
      new StagecoachError('no_runnable_device', `"${model.name}" ${message}.`, remedy);
    if (settings.worker !== null && pipelineOf(model.manifest))
      throw refuse("is a pipeline, which only Stagecoach's own workers run", 'Leave out --worker.');
    const { target, types } = preference;
    if (!target || this.devices.length > 0) return;
    if (
      target.device ? types.includes(target.device) : types.length === deviceSchema.options.length
    )
      throw lacksTarget(`"${model.name}"`, target);
    throw refuse(
      `is compiled for ${describeTarget(target)}, and may use only the ${types.join(' or ').toUpperCase() || 'device that is named'}`,
      `Set the device to "auto" (--device), and unpin the stage. Or, without that device: ${PORTABLE_REMEDY}`,
    );
  }

  /** What to ask of the ledger. The launcher later moves the reservation to each device that it tries. */
  claim(devices = this.devices): Claim {
    const { model, name, lentTo } = this;
    const planned = devices.filter(({ id }) => id === this.part.device);
    const options = (planned.length > 0 ? planned : devices).map((device) => this.chargeOn(device));
    // There may be no such device, which the launcher reports, or an outside worker has yet to list its own.
    const unknown = {
      ...this.estimateOn(CPU_WORKER),
      device: this.preference.types.at(-1) ?? 'cpu',
    };
    const isCpu = ({ device }: Charge): number => Number(device === 'cpu');
    return {
      owner: `${model.name}: ${name}${lentTo === undefined ? '' : `, for ${lentTo}`}`,
      model: model.name,
      lent: lentTo !== undefined,
      options: options.length > 0 ? options.sort((a, b) => isCpu(b) - isCpu(a)) : [unknown],
    };
  }

  /** The estimate, corrected by the peaks that were measured the last time. */
  chargeOn(device: DeviceInfo): Charge {
    const { manifest } = this.model;
    const estimate = this.firstEstimateOn(device);
    const {
      load_peak_bytes: loadPeak,
      peak_bytes: peak = 0,
      graph_run: run,
    } = this.findingOn(device) ?? {};
    const fitted = run && fitToPeak(estimate, run.peak_bytes);
    if (fitted && ramBytesOf(fitted) < ramBytesOf(estimate)) return fitted;
    if (loadPeak === undefined) return estimate;
    const loaded = ramBytesOf(withCompileBytes(estimate, 0));
    const corrected = withCompileBytes(estimate, loadPeak * HEADROOM - loaded);
    // A graph's peak depends on its inputs, and one large input must not bar the small ones.
    return isDecoder(manifest) && peak > ramBytesOf(corrected)
      ? coverRam(corrected, peak * HEADROOM)
      : corrected;
  }

  /** What it is thought to need before anything has been measured. */
  firstEstimateOn(device: DeviceInfo): Charge {
    return this.estimateOn({ ...this.asFound(device), pool: poolOf(device) });
  }

  /** The device, marked if it is known to need this stage in the plain form. */
  asFound(device: DeviceInfo): DeviceInfo {
    return this.findingOn(device)?.takes_plain_form
      ? { ...device, takes_plain_form: true }
      : device;
  }

  kernelsOn({ ep }: Pick<DeviceInfo, 'ep'>): InstructionSet | undefined {
    return ep === 'cpu' ? this.kernels : undefined;
  }

  /** Whether its cache is reserved as texts grow. A peer is promised all its slots from the start. */
  growsCacheOn({ ep }: Pick<DeviceInfo, 'ep'>): boolean {
    const isOurs = this.settings.worker === null && !pipelineOf(this.model.manifest);
    return ep !== 'cpu' && isOurs && this.lentTo === undefined;
  }

  findingOn(device: DeviceInfo): Finding | undefined {
    return this.host.findings.get(this.subject(device));
  }

  note(device: DeviceInfo, news: Partial<Finding>): void {
    this.host.findings.note(this.subject(device), news);
  }

  /** Undefined for a loan whose compiled graphs would not fit in the lender's disk limit. */
  compiledFolderOn(device: DeviceInfo): string | undefined {
    // OpenVINO's CPU compiles quickly, and computes wrong keys for one token in a graph that it has stored.
    // A precompiled model needs the folder all the same, for its files.
    const { model, part, terms } = this;
    const isPrecompiled = model.manifest.blocks.some((block) => block.compiled_for);
    if (device.ep === 'openvino' && device.type === 'cpu' && !isPrecompiled) return undefined;
    const folder = this.host.compiled.folderOf(model.id, part, device.id, terms !== undefined);
    if (!terms || !device.plugin || fs.existsSync(folder)) return folder;
    return terms.mayStore(this.chargeOn(device).items.weights_bytes) ? folder : undefined;
  }

  private estimateOn(worker: Omit<WorkerKind, 'isOutside' | 'hasKernels'>): Charge {
    const isOutside = this.settings.worker !== null;
    const isMisjudged = this.host.hardware.kernels.misjudged.has(this.model.id);
    const hasKernels = this.kernelsOn(worker) !== undefined && !isMisjudged;
    const kind = { ...worker, isOutside, hasKernels, growsCache: this.growsCacheOn(worker) };
    return estimateCharge(this.model.manifest, this.part, kind);
  }

  /** What was measured on a device holds only for as long as none of this changes. */
  private subject({ id, ep, driver, plugin }: DeviceInfo): Subject {
    const { part, preference, settings } = this;
    const { threads, worker, worker_arg: parameters, provider_option: options } = settings;
    const builtAt = plugin && fs.statSync(plugin.path, { throwIfNoEntry: false })?.mtimeMs;
    const software = [VERSION, driver, plugin, builtAt, this.kernelsOn({ ep })];
    const chosen = [threads, preference.minFraction, worker, parameters, options];
    const conditions = JSON.stringify([...software, { ...part, device: undefined }, ...chosen]);
    return { modelId: this.model.id, stage: this.name, deviceId: id, conditions };
  }
}

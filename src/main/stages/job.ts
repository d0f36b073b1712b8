import fs from 'node:fs';
import type { DeviceInfo } from '../../shared/devices.ts';
import type { Settings } from '../../shared/settings.ts';
import {
  coverRam,
  HEADROOM,
  ramBytesOf,
  withCompileBytes,
  type Charge,
} from '../machine/charge.ts';
import { CPU_WORKER, estimateCharge, type WorkerKind } from '../machine/estimate.ts';
import type { Finding, Findings, Subject } from '../machine/findings.ts';
import type { Claim } from '../machine/ledger.ts';
import { poolOf } from '../machine/limits.ts';
import type { Speeds } from '../machine/speeds.ts';
import type { Blobs } from '../models/blobs.ts';
import { isDecoder, totalBytes, type Model } from '../models/manifest.ts';
import { describePart, filesOfPart, type Part } from '../models/part.ts';
import { VERSION } from '../programs/installation.ts';
import type { CompiledFolders } from './compiled-folders.ts';
import type { Terms } from './confinement.ts';
import type { Hardware } from './hardware.ts';
import { devicesOfType, type Wish } from './wish.ts';
import type { WorkerHealth } from './worker-health.ts';

export interface JobParts {
  readonly blobs: Blobs;
  readonly hardware: Hardware;
  readonly findings: Findings;
  readonly speeds: Speeds;
  readonly health: WorkerHealth;
  readonly compiled: CompiledFolders;
}

/** A part that is to run on this host: where it may, what it costs there, and what is known of that. */
export class Job {
  readonly name: string;

  constructor(
    readonly parts: JobParts,
    readonly model: Model,
    readonly part: Part,
    readonly settings: Settings,
    readonly wish: Wish,
    /** The peer that it is for. */
    readonly lentTo?: string,
    readonly terms?: Terms,
  ) {
    this.name = describePart(model.manifest, part);
  }

  /** The size of its files. */
  get weightBytes(): number {
    return totalBytes(filesOfPart(this.model.manifest, this.part));
  }

  /** The devices that it may use, as far as they are known. */
  get devices(): DeviceInfo[] {
    return this.wish.types.flatMap((type) =>
      devicesOfType(type, this.wish, this.parts.hardware.devices),
    );
  }

  /** For the cheapest of the devices that fits. The gate moves the reservation to the one that it tries. */
  claim(devices = this.devices): Claim {
    const { model, name, lentTo } = this;
    const planned = devices.filter(({ id }) => id === this.part.device);
    const options = (planned.length > 0 ? planned : devices).map((device) => this.chargeOn(device));
    // With no such device, the gate says so. An outside worker's are not known before it starts.
    const unknown = { ...this.estimateOn(CPU_WORKER), device: this.wish.types.at(-1) ?? 'cpu' };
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
    const estimate = this.estimateOn({ type: device.type, ep: device.ep, pool: poolOf(device) });
    const { load_peak_bytes: loadPeak, peak_bytes: peak = 0 } = this.findingOn(device) ?? {};
    if (loadPeak === undefined) return estimate;
    const loaded = ramBytesOf(withCompileBytes(estimate, 0));
    const corrected = withCompileBytes(estimate, loadPeak * HEADROOM - loaded);
    // A graph's peak depends on its inputs, and one large input must not bar the small ones.
    return isDecoder(manifest) && peak > ramBytesOf(corrected)
      ? coverRam(corrected, peak * HEADROOM)
      : corrected;
  }

  findingOn(device: DeviceInfo): Finding | undefined {
    return this.parts.findings.get(this.subject(device));
  }

  note(device: DeviceInfo, news: Partial<Finding>): void {
    this.parts.findings.note(this.subject(device), news);
  }

  /** Undefined for a loan whose compiled graphs would find no room. */
  compiledFolderOn(device: DeviceInfo): string | undefined {
    const { model, part, terms } = this;
    const folder = this.parts.compiled.folderOf(model.id, part, device.id, terms !== undefined);
    if (!terms || !device.plugin || fs.existsSync(folder)) return folder;
    return terms.mayStore(this.chargeOn(device).items.weights_bytes) ? folder : undefined;
  }

  private estimateOn(worker: Omit<WorkerKind, 'isOutside'>): Charge {
    const isOutside = this.settings.worker !== null;
    return estimateCharge(this.model.manifest, this.part, { ...worker, isOutside });
  }

  private subject({ id, driver, plugin }: DeviceInfo): Subject {
    const {
      part,
      wish,
      settings: { threads, worker, worker_arg: parameters, provider_option: options },
    } = this;
    const builtAt = plugin && fs.statSync(plugin.path, { throwIfNoEntry: false })?.mtimeMs;
    const conditions = JSON.stringify([
      VERSION,
      driver,
      plugin,
      builtAt,
      { ...part, device: undefined },
      threads,
      wish.minFraction,
      worker,
      parameters,
      options,
    ]);
    return { modelId: this.model.id, stage: this.name, deviceId: id, conditions };
  }
}

import fs from 'node:fs';
import type { DeviceInfo } from '../../shared/devices.ts';
import { at } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { bytesForPeak, coverRam, ramBytesOf, type Shortfall } from '../machine/charge.ts';
import { Findings } from '../machine/findings.ts';
import type { Ledger, Reservation } from '../machine/ledger.ts';
import { Speeds } from '../machine/speeds.ts';
import type { Blobs } from '../models/blobs.ts';
import { isDecoder, type Model } from '../models/manifest.ts';
import { describePart, type Part } from '../models/part.ts';
import type { Store } from '../models/store.ts';
import { CompiledFolders } from './compiled-folders.ts';
import { Compiles } from './compiles.ts';
import { devicesAllowed, preferenceOf } from './device-preference.ts';
import type { Hardware } from './hardware.ts';
import { LocalStage } from './local-stage.ts';
import { WorkerReservation } from './reservation.ts';
import { StageSpec, type Borrower, type StageHost } from './spec.ts';
import { WorkerHealth } from './worker-health.ts';

export interface LocalStagesParts {
  readonly home: Home;
  readonly store: Store;
  readonly ledger: Ledger;
  readonly hardware: Hardware;
  readonly settings: () => Settings;
  readonly outlivesCommand: boolean;
}

/** This host's stages, for its own models and for peers'. Each lives inside a reservation. */
export class LocalStages implements StageHost {
  readonly blobs: Blobs;
  readonly hardware: Hardware;
  readonly ledger: Ledger;
  readonly findings: Findings;
  readonly speeds: Speeds;
  readonly health: WorkerHealth;
  readonly compiled: CompiledFolders;
  readonly outlivesCommand: boolean;
  readonly compiles = new Compiles();
  onMemoryFreed: () => void = ignore;
  makeWay: StageHost['makeWay'] = () => Promise.resolve();
  private readonly loaded = new Set<LocalStage>();

  constructor(private readonly parts: LocalStagesParts) {
    const { home, store, ledger, hardware } = parts;
    this.blobs = store.blobs;
    this.hardware = hardware;
    this.ledger = ledger;
    this.outlivesCommand = parts.outlivesCommand;
    this.findings = new Findings(home);
    this.speeds = new Speeds(home);
    this.health = new WorkerHealth(store.blobs, hardware, parts.settings);
    this.compiled = new CompiledFolders(home.path('compiled'));
  }

  list(): LocalStage[] {
    return [...this.loaded];
  }

  specFor(model: Model, part: Part, overrides?: Partial<Settings>, borrower?: Borrower): StageSpec {
    const settings = { ...this.parts.settings(), ...overrides };
    const entry = this.parts.store.entriesOf(model.id).find(({ name }) => name === model.name);
    const pin = entry?.pins?.[describePart(model.manifest, part)];
    const usual = preferenceOf(model.manifest, part, settings, pin);
    // If the owner has ruled the CPU out, the stage loads where they said, and refuses the adapter.
    const needsCpu = model.forAdapters && usual.types.includes('cpu');
    const preference = needsCpu ? { ...usual, types: ['cpu' as const] } : usual;
    return new StageSpec(this, model, part, settings, preference, borrower?.name, borrower?.terms);
  }

  /** Looks for the devices that a model may use, so that a plan knows of their memory. Throws if it is bound to another. */
  async prepareFor(model: Model): Promise<void> {
    const { manifest } = model;
    const parts =
      'stages' in manifest
        ? manifest.stages.map((_, start) => partOf(start, start + 1))
        : [partOf(0, manifest.blocks.length)];
    for (const part of parts) {
      const spec = this.specFor(model, part);
      await this.hardware.prepareFor(spec.preference);
      spec.checkRunnable();
    }
  }

  /** The devices to plan a model with. For a decoder, not those that have refused a stage of it. */
  devicesFor(model: Model): DeviceInfo[] {
    const { manifest, id } = model;
    if (!isDecoder(manifest)) return devicesAllowed(this.parts.settings(), this.hardware.devices);
    const { devices } = this.specFor(model, partOf(0, manifest.blocks.length));
    const refusing = this.findings.refusalsOf(id).map((refusal) => refusal.device_name);
    return devices.filter(({ ep, name }) => ep === 'cpu' || !refusing.includes(name));
  }

  /** Why the parts would not fit, even with the `released` gone; undefined if they would. */
  shortfall(
    model: Model,
    parts: readonly Part[],
    released: readonly Reservation[],
    overrides?: Partial<Settings>,
  ): Shortfall | undefined {
    const claims = parts.map((part) => this.specFor(model, part, overrides).claim());
    const adapterBytes = model.forAdapters?.bytes ?? 0;
    const [first, ...others] = claims;
    if (!first || adapterBytes === 0) return this.ledger.shortfall(claims, released);
    const options = first.options.map((charge) =>
      coverRam(charge, ramBytesOf(charge) + adapterBytes),
    );
    return this.ledger.shortfall([{ ...first, options }, ...others], released);
  }

  /** What the parts of shared graphs reserve on the CPU, for those that have run here. */
  graphNeeds(): { model: string; blocks: [number, number]; bytes: number }[] {
    const { store } = this.parts;
    const ids = new Set([...store.sharedEntries().map(({ id }) => id), ...store.lentIds()]);
    return [...ids]
      .filter((model) => !store.isPrivate(model))
      .flatMap((model) =>
        this.findings.graphRunsOf(model).map(({ start, end, peak_bytes: peakBytes }) => ({
          model,
          blocks: [start, end] as [number, number],
          bytes: bytesForPeak(peakBytes),
        })),
      );
  }

  /** Reserves memory for all the parts, or throws. The stages are not loaded yet. */
  reserve(
    model: Model,
    parts: readonly Part[],
    borrower?: Borrower,
    overrides?: Partial<Settings>,
  ): LocalStage[] {
    const specs = parts.map((part) => this.specFor(model, part, overrides, borrower));
    const claims = specs.map((spec) => spec.claim());
    return this.ledger.reserve(`"${model.name}"`, claims).map((granted, index) => {
      const spec = at(specs, index);
      return new LocalStage(spec, new WorkerReservation(spec, granted), (stage) => {
        this.loaded.add(stage);
        if (stage.running.putOff.length > 0) this.compiles.add(stage.asStandIn());
        onAbort(stage.ended, () => this.loaded.delete(stage));
      });
    });
  }

  /** A stage that serves no route. It runs on the CPU, yields like a loan, and is not listed. */
  reserveInBackground(model: Model, part: Part, purpose: string): LocalStage {
    const spec = this.specFor(model, part, { device: 'cpu', worker: null }, { name: purpose });
    return new LocalStage(spec, WorkerReservation.of(spec, spec.devices));
  }

  /** Forgets what was measured and compiled for models that are no longer stored. */
  async sweep(): Promise<void> {
    const { store } = this.parts;
    this.findings.keepOnly((id) => fs.existsSync(store.blobs.pathOf(id)));
    const ownIds = store.entries().flatMap(({ id }) => store.withEncoder(id));
    await this.compiled.keepOnly(ownIds, store.lentIds());
  }
}

/** For questions about devices, to which context and slots don't matter. */
function partOf(start: number, end: number): Part {
  return { start, end, context: 0, slots: 0 };
}

import fs from 'node:fs';
import type { DeviceInfo } from '../../shared/devices.ts';
import { at } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import type { Shortfall } from '../machine/charge.ts';
import { Findings } from '../machine/findings.ts';
import type { Ledger, Reservation } from '../machine/ledger.ts';
import { Speeds } from '../machine/speeds.ts';
import type { Model } from '../models/manifest.ts';
import { describePart, type Part } from '../models/part.ts';
import type { Store } from '../models/store.ts';
import { CompiledFolders } from './compiled-folders.ts';
import type { Terms } from './confinement.ts';
import type { Hardware } from './hardware.ts';
import { Job, type JobParts } from './job.ts';
import { LocalBerth } from './local-berth.ts';
import type { LocalStage } from './local-stage.ts';
import { Seat } from './seat.ts';
import { devicesAllowed, wishOf } from './wish.ts';
import { WorkerHealth } from './worker-health.ts';

export interface LocalStagesParts {
  readonly home: Home;
  readonly store: Store;
  readonly ledger: Ledger;
  readonly hardware: Hardware;
  readonly settings: () => Settings;
}

/** This host's workers, for its own models and for peers'. Each lives inside a reservation. */
export class LocalStages {
  readonly ledger: Ledger;
  readonly findings: Findings;
  readonly speeds: Speeds;
  readonly health: WorkerHealth;
  readonly compiled: CompiledFolders;
  private readonly jobParts: JobParts;
  private readonly running = new Set<LocalStage>();

  constructor(private readonly parts: LocalStagesParts) {
    const { home, store, ledger, hardware } = parts;
    this.ledger = ledger;
    this.findings = new Findings(home);
    this.speeds = new Speeds(home);
    this.health = new WorkerHealth(store.blobs, hardware, parts.settings);
    this.compiled = new CompiledFolders(home.path('compiled'));
    this.jobParts = {
      blobs: store.blobs,
      hardware,
      findings: this.findings,
      speeds: this.speeds,
      health: this.health,
      compiled: this.compiled,
    };
  }

  list(): LocalStage[] {
    return [...this.running];
  }

  jobFor(
    model: Model,
    part: Part,
    lentTo?: string,
    settings = this.parts.settings(),
    terms?: Terms,
  ): Job {
    const entry = this.parts.store
      .entries()
      .find(({ name, id }) => name === model.name && id === model.id);
    const pin = entry?.pins?.[describePart(model.manifest, part)];
    return new Job(
      this.jobParts,
      model,
      part,
      settings,
      wishOf(model.manifest, part, settings, pin),
      lentTo,
      terms,
    );
  }

  /** Finds the devices that a model may use, so that a plan knows of their memory. */
  async prepareFor(model: Model): Promise<void> {
    const { kind, blocks } = model.manifest;
    const ranges =
      kind === 'stage_graph'
        ? blocks.map((_, start) => ({ start, end: start + 1 }))
        : [{ start: 0, end: blocks.length }];
    for (const range of ranges)
      await this.parts.hardware.prepareFor(
        this.jobFor(model, { ...range, context: 0, slots: 0 }).wish,
      );
  }

  /** Those that it may use, but for any that have refused a stage of it. */
  devicesFor(model: Model): DeviceInfo[] {
    const { devices } = this.jobFor(model, {
      start: 0,
      end: model.manifest.blocks.length,
      context: 0,
      slots: 0,
    });
    if (model.manifest.kind !== 'language')
      return devicesAllowed(this.parts.settings(), this.parts.hardware.devices);
    const refusing = this.findings.refusalsOf(model.id).map((refusal) => refusal.device_name);
    return devices.filter(({ ep, name }) => ep === 'cpu' || !refusing.includes(name));
  }

  /** Why the parts would not fit, even with the `released` gone; undefined if they would. */
  shortfall(
    model: Model,
    parts: readonly Part[],
    released: readonly Reservation[],
  ): Shortfall | undefined {
    return this.ledger.shortfall(
      parts.map((part) => this.jobFor(model, part).claim()),
      released,
    );
  }

  /** Reserves memory for all the parts, or throws. `lentTo` names the peer that they are for. */
  reserve(model: Model, parts: readonly Part[], lentTo?: string, terms?: Terms): LocalBerth[] {
    const jobs = parts.map((part) => this.jobFor(model, part, lentTo, undefined, terms));
    const reservations = this.ledger.reserve(
      `"${model.name}"`,
      jobs.map((job) => job.claim()),
    );
    return jobs.map(
      (job, index) =>
        new LocalBerth(job, new Seat(this.ledger, at(reservations, index), job), {
          addSeat: (devices) => this.seatFor(job, devices),
          onOpen: (stage) => {
            this.running.add(stage);
            onAbort(stage.ended, () => this.running.delete(stage));
          },
        }),
    );
  }

  /** Room for a worker that serves no route: on the CPU, at low priority, and not among the stages. */
  reserveAside(model: Model, part: Part, purpose: string): LocalBerth {
    const job = this.jobFor(model, part, purpose, {
      ...this.parts.settings(),
      device: 'cpu',
      worker: null,
    });
    return new LocalBerth(job, this.seatFor(job, job.devices), {
      addSeat: (devices) => this.seatFor(job, devices),
      onOpen: ignore,
    });
  }

  seatFor(job: Job, devices: DeviceInfo[]): Seat {
    const reservations = this.ledger.reserve(`"${job.model.name}"`, [job.claim(devices)]);
    return new Seat(this.ledger, at(reservations, 0), job);
  }

  /** Forgets what was found and compiled for models that are no longer stored. */
  async sweep(): Promise<void> {
    const { store } = this.parts;
    this.findings.keepOnly((id) => fs.existsSync(store.blobs.pathOf(id)));
    await this.compiled.keepOnly(
      store.entries().map(({ id }) => id),
      store.lentIds(),
    );
  }
}

import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import type { Settings } from '../../shared/settings.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Model } from '../models/manifest.ts';
import { LocalStage } from '../stages/local-stage.ts';
import { unloaded } from '../stages/stage.ts';
import { demandOf } from './demand.ts';
import { evictUntil, type Holder, type RouteRequest } from './placer.ts';
import { LEAST_GAIN, prefillParts } from './plan/prefill.ts';
import { wholeParts } from './plan/replica.ts';
import {
  canPrefillApart,
  deviceSites,
  namedDevice,
  ownSite,
  peerSites,
  type PrefillSite,
} from './prefill-sites.ts';
import type { ReplicasParts } from './replicas.ts';
import type { Route } from './route.ts';

/** After a loss or a refusal, a site is tried again at doubling intervals. */
const RETRY_MS = { first: 2_000, longest: 300_000 };
/** The losses after which the state that was handed over may be wrong. */
const DOUBTED = ['spot_check_failed', 'file_damaged'];

interface Placed {
  readonly route: Route;
  site: PrefillSite;
  /** Whether the owner's settings ask for it. Otherwise it yields its memory, as a replica does. */
  readonly isAsked: boolean;
  loading?: Promise<void>;
  loadedAtMs?: number;
}

/**
 * The route that reads one loaded model's prompts, if that is not its main route. The main route never
 * waits for one that is loading again or is lost: it reads the prompts itself meanwhile.
 */
export class Prefill {
  private main: Route | undefined;
  private placed: Placed | undefined;
  private readonly retries = new Map<string, { atMs: number; pauseMs: number }>();
  private closing: Promise<unknown> = Promise.resolve();
  private isClosed: boolean;
  private staysHere = false;

  constructor(
    private readonly model: Model,
    private readonly settings: Settings,
    private readonly parts: ReplicasParts,
  ) {
    this.isClosed = !canPrefillApart(model, settings);
  }

  /** With one that is still loading. */
  get routes(): Route[] {
    return this.placed ? [this.placed.route] : [];
  }

  holders(): Holder[] {
    const { placed } = this;
    if (!placed || placed.isAsked) return [];
    return [{ reservations: placed.route.reservations, unload: () => this.end(placed) }];
  }

  /** Reserves the workers that the owner asks for, before the main route takes all memory for its slots. */
  async reserveAhead({ settled, evictable, dropped }: RouteRequest): Promise<void> {
    const { model, settings } = this;
    const { stages } = this.parts.placer.parts;
    const named = namedDevice(model, settings);
    const isSeparate = settings.prefill_workers === 'separate';
    if (this.isClosed || !(named ?? isSeparate)) return;
    await Promise.all([settled(), stages.prepareFor(model)]);
    if (!isSeparate && stages.devicesFor(model).every(({ type }) => type === named)) return;
    const demand = demandOf(model, settings);
    const overrides = named && { device: named };
    const specs = prefillParts(model.manifest, demand).map((part) =>
      stages.specFor(model, part, overrides),
    );
    for (const { preference } of specs) await stages.hardware.prepareFor(preference);
    const leanest = wholeParts(model, demand).at(-1) ?? [];
    specs.push(...leanest.map((part) => stages.specFor(model, part)));
    const claims = specs.map((spec) => spec.claim());
    const fits = (released: readonly Reservation[]): boolean =>
      !stages.ledger.shortfall(claims, released);
    await evictUntil(fits, evictable);
    // What is reserved here must not push a model that fits this PC to peers.
    if (fits([]) && !dropped.aborted)
      this.place(ownSite(model, this.parts.placer, settings, overrides ?? {}), true);
  }

  /** For the model's first main route. Resolves when the workers that the owner asks for are ready, or throws. */
  async start(main: Route, { report, dropped }: RouteRequest): Promise<void> {
    this.main = main;
    const asked = this.askedSite(main);
    if (this.placed?.site.id !== asked?.id) await this.end(this.placed);
    if (!asked || this.isClosed) return;
    report({ text: `Loading ${this.model.name} for prompts` });
    try {
      const placed = this.placed ?? this.place(asked, true);
      await this.open(placed);
      const cause = await placed.route.cause;
      if (cause && !dropped.aborted) throw cause;
    } catch (thrown) {
      const { code, message, remedy } = asStagecoachError(thrown);
      const setting = namedDevice(this.model, this.settings)
        ? '--prefill-device auto'
        : '--prefill-workers shared';
      // The usual remedy is about --device, which changes nothing here.
      const first =
        code === 'no_runnable_device' ? '"stagecoach devices" lists what this PC has.' : remedy;
      throw new StagecoachError(
        code,
        `The workers for prompts can't start. ${message}`,
        `${first} With ${setting}, the model does without them.`,
      );
    }
  }

  /** Called with each main route, once it is loaded. */
  follow(main: Route): void {
    this.main = main;
    this.tend();
  }

  /** Starts, changes or ends the prefill route, by the times and peers that are known now. Nothing waits for it. */
  tend(): void {
    const { main, placed } = this;
    if (!main || main.broken.aborted || this.isClosed) return;
    const asked = this.askedSite(main);
    const faster = this.fasterSites(main);
    const mayTry = ({ id }: PrefillSite): boolean =>
      performance.now() >= (this.retries.get(id)?.atMs ?? 0);
    if (placed) {
      // A peer whose memory this route has filled may offer no device any more.
      const isLent = placed.route.usesPeers && !main.usesPeers;
      const same =
        faster.find(({ id }) => id === placed.site.id) ?? (isLent ? placed.site : undefined);
      // It stays through small changes in the rates, since starting another takes long.
      if ((same?.gain ?? 0) < 1 / LEAST_GAIN && placed.site.id !== asked?.id)
        return void this.end(placed).then(() => this.tend());
      placed.site = same ?? placed.site;
      this.attach();
    }
    const toBeat = LEAST_GAIN * Math.max(placed?.site.gain ?? 1, 1);
    const sites = faster.filter(({ gain }) => gain >= toBeat);
    for (const site of [...sites, ...(asked && !placed ? [asked] : [])].filter(mayTry)) {
      try {
        return void this.open(this.place(site, site === asked));
      } catch {
        this.retryLater(site.id);
      }
    }
  }

  /** From now on no peer reads a prompt. */
  keepHere(): void {
    this.staysHere = true;
    if (this.placed?.route.usesPeers) void this.end(this.placed);
  }

  /** Resolves when its memory is back. */
  close(): Promise<void> {
    this.isClosed = true;
    return this.end(this.placed);
  }

  /** A main route with peers reads its prompts itself: state goes only into workers of this host. */
  private askedSite(main: Route): PrefillSite | undefined {
    const { model, settings, parts } = this;
    if (main.usesPeers || this.isClosed) return undefined;
    const named = namedDevice(model, settings);
    const used = main.stages.flatMap((stage) =>
      stage instanceof LocalStage && stage.layout?.state.length ? stage.running.device.type : [],
    );
    const isElsewhere = named !== undefined && used.some((type) => type !== named);
    if (!isElsewhere && settings.prefill_workers === 'shared') return undefined;
    return ownSite(model, parts.placer, settings, { device: named ?? used[0] });
  }

  /** The fastest first. */
  private fasterSites(main: Route): PrefillSite[] {
    const { settings, parts } = this;
    if (main.usesPeers || settings.prefill_device !== 'auto') return [];
    const sites = [
      ...deviceSites(main, parts.placer, settings),
      ...(this.staysHere ? [] : peerSites(main, parts.placer, settings)),
    ];
    return sites.sort((a, b) => b.gain - a.gain);
  }

  /** Takes the place of the present route, unless this throws for lack of memory. */
  private place(site: PrefillSite, isAsked: boolean): Placed {
    const route = this.parts.placer.replicaOf(this.model, site.reserve());
    void this.end(this.placed);
    const placed = (this.placed = { route, site, isAsked });
    for (const stage of route.stages) stage.role = 'prefill';
    for (const reservation of isAsked ? [] : route.reservations)
      reservation.recall = () => this.end(placed, true);
    onAbort(route.broken, () => void this.end(placed, true));
    return placed;
  }

  private open(placed: Placed): Promise<void> {
    const { route } = placed;
    return (placed.loading ??= route.load(true).then(
      () => {
        placed.loadedAtMs = performance.now();
        this.attach();
      },
      (error: unknown) => void route.break(Promise.resolve(asStagecoachError(error))),
    ));
  }

  /** Tells the main route, and through it the engine, who reads prompts now. */
  private attach(): void {
    const { main, placed, settings, parts } = this;
    if (!main) return;
    const ready = placed?.loadedAtMs === undefined ? undefined : placed;
    for (const stage of main.stages) stage.role = ready ? 'decode' : 'both';
    if (main.prefill?.route === ready?.route) return;
    main.prefill = ready && {
      route: ready.route,
      pays: (tokens, lacking) =>
        settings.prefill_workers === 'separate' || ready.site.pays(tokens, lacking),
      check: ready.route.usesPeers ? parts.checks.stateCheck() : undefined,
    };
  }

  private retryLater(site: string, servedMs = 0): void {
    const lastMs = servedMs > RETRY_MS.longest ? 0 : (this.retries.get(site)?.pauseMs ?? 0);
    const pauseMs = Math.min(Math.max(2 * lastMs, RETRY_MS.first), RETRY_MS.longest);
    this.retries.set(site, { atMs: performance.now() + pauseMs, pauseMs });
  }

  private async end(placed: Placed | undefined, isLost = false): Promise<void> {
    if (placed && placed === this.placed) {
      const { route, site, loadedAtMs = Infinity } = placed;
      const { main, model, parts } = this;
      this.placed = undefined;
      this.attach();
      if (isLost) this.retryLater(site.id, performance.now() - loadedAtMs);
      void route.cause?.then((cause) => {
        parts.log(`The workers for the prompts of ${model.name} ended. ${cause.message}`);
        if (loadedAtMs === Infinity || !route.usesPeers || !DOUBTED.includes(cause.code)) return;
        if (cause.code === 'file_damaged') parts.checks.reportDamage(model);
        // That ends the running answers, and empties the prefix cache.
        void main?.break(Promise.resolve(cause));
      });
      void route.break(Promise.resolve(unloaded()));
      // A frozen peer answers nothing, so only this host's own stages are waited for.
      route.close().catch(ignore);
      const own = route.stages.filter(({ peer }) => !peer).map((stage) => stage.close());
      this.closing = Promise.allSettled([this.closing, ...own]).then(ignore);
    }
    await this.closing;
  }
}

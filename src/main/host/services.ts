import os from 'node:os';
import type { BridgeEvent, Command, Parameters, Result } from '../../shared/bridge.ts';
import type { DoctorReport } from '../../shared/devices.ts';
import { asStagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { QdqReport } from '../../shared/qdq.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Progress } from '../../shared/status.ts';
import { ignore, onAbort, SerialQueue } from '../../shared/waiting.ts';
import { Batches } from '../batches/batches.ts';
import { Engine } from '../engine/engine.ts';
import type { Home } from '../home/home.ts';
import { LiveSettings } from '../home/settings-file.ts';
import { Ledger } from '../machine/ledger.ts';
import { limitsOf } from '../machine/limits.ts';
import type { Sensors } from '../machine/sensors/sensors.ts';
import { Importer } from '../models/importer.ts';
import { encoderOf, hasStaticState } from '../models/manifest.ts';
import { OtherStores } from '../models/other-stores.ts';
import { Store } from '../models/store.ts';
import { Supply } from '../network/files/supply.ts';
import { Library } from '../network/library.ts';
import { Network, type Reach } from '../network/network.ts';
import { slotChoicesOf } from '../placement/demand.ts';
import { Placer, type Holder } from '../placement/placer.ts';
import { Routes } from '../placement/routes.ts';
import { SpotChecks } from '../placement/spot-checks.ts';
import { Hardware } from '../stages/hardware.ts';
import { LocalStages } from '../stages/local-stages.ts';
import { WORKER_WAITS, type WorkerWaits } from '../stages/worker.ts';
import { CHAT } from '../tasks/chat.ts';
import { Generator } from '../tasks/generator.ts';
import { MediaProgram } from '../tasks/media/media-program.ts';
import { TaskRunner } from '../tasks/runner.ts';
import { tasksOf } from '../tasks/tasks.ts';
import { TextProgram } from '../tasks/text/text-program.ts';
import { dropRemovedAdapters } from './adapters.ts';
import { Conversations } from './conversations.ts';
import { DamageWatch } from './damage.ts';
import { generate } from './generate.ts';
import { Jobs } from './jobs.ts';
import { Lending } from './lending.ts';
import { Profiler } from './profiler.ts';
import { ShardKeeper } from './shard/keeper.ts';

export interface HostOptions {
  readonly home: Home;
  /** From `home.tryLock()`. The host calls it when it closes, or fails to start. */
  readonly unlock: () => void;
  /** These override the stored settings. */
  readonly flags: Partial<Settings>;
  /** Only a host that listens outlives its command, so only that one lends and loads the kept models. */
  readonly reach: Reach;
  readonly log: (line: string) => void;
  readonly waits?: Partial<WorkerWaits>;
  /** These take the place of the system's own sensors. */
  readonly sensors?: Partial<Sensors>;
}

/** What a command works with, besides its parameters. */
export interface Call {
  readonly host: Services;
  readonly signal: AbortSignal;
  readonly emit: (event: BridgeEvent) => void;
  readonly onProgress: (progress: Progress) => void;
}

/** A command whose result is null need return nothing. */
export type Handler<Name extends Command> = (
  call: Call,
  parameters: Parameters<Name>,
) => Result<Name> extends null ? unknown : Result<Name> | Promise<Result<Name>>;
export type Handlers<Names extends Command> = { [Name in Names]: Handler<Name> };

/**
 * The services of one host, wired together, and the few operations that span several of them. No
 * service knows this class. `Host` extends it with the commands, and with starting and closing.
 */
export class Services {
  readonly home: Home;
  readonly log: (line: string) => void;
  readonly settings: LiveSettings;
  readonly store: Store;
  readonly importer: Importer;
  readonly otherStores: OtherStores;
  readonly hardware: Hardware;
  readonly ledger: Ledger;
  readonly stages: LocalStages;
  readonly lending: Lending;
  readonly network: Network;
  readonly library: Library;
  readonly placer: Placer;
  readonly routes: Routes;
  readonly text: TextProgram;
  readonly media = new MediaProgram();
  readonly engine: Engine;
  readonly generator: Generator;
  readonly tasks: TaskRunner;
  readonly batches: Batches;
  readonly shard: ShardKeeper;
  readonly profiler: Profiler;
  readonly conversations: Conversations;
  readonly damage: DamageWatch;
  readonly jobs = new Jobs();
  /** Self-tests take turns, or each would slow the other down and report that as a device's speed. */
  readonly doctorRuns = new SerialQueue();
  doctorReport: DoctorReport | null = null;
  /** The report of each model's last quantised copy, by the model's id. */
  readonly qdqReports = new Map<string, QdqReport>();
  /** Set by whoever serves this host over HTTP. */
  url: string | null = null;

  protected readonly closing = new AbortController();
  protected readonly calls = new Set<Promise<unknown>>();
  private readonly limitChecks = new SerialQueue();
  private readonly keptFailures = new Map<string, string>();

  constructor(protected readonly options: HostOptions) {
    const { home, log, reach } = options;
    home.identity();
    const settings = (): Settings => this.settings.current;
    const store = new Store(home, log);
    this.home = home;
    this.log = log;
    this.settings = new LiveSettings(home, options.flags);
    this.store = store;
    this.importer = new Importer(home, store);
    this.otherStores = new OtherStores(store);
    const hardware = new Hardware(home, settings, { ...WORKER_WAITS, ...options.waits });
    const ledger = new Ledger(() => limitsOf(settings(), os.totalmem(), hardware.devices));
    this.hardware = hardware;
    this.ledger = ledger;
    const outlivesCommand = reach === 'listen';
    this.stages = new LocalStages({ home, store, ledger, hardware, settings, outlivesCommand });
    const { stages } = this;
    const { speeds } = stages;
    const supply = new Supply(store, () => this.network, speeds);
    this.lending = new Lending({
      ...{ home, store, stages, supply, hardware, ledger, settings, log, reach },
      network: () => this.network,
      sensors: options.sensors,
    });
    const network = new Network(home, reach, {
      ...{ store, speeds, settings, tasksOf, log },
      lender: this.lending.lender,
      hostName: () => this.name,
      isMetered: () => this.lending.isMetered(),
    });
    const placer = new Placer({ store, stages, network, supply, settings });
    const checks = new SpotChecks({ placer, stages, network, settings, log });
    this.network = network;
    this.placer = placer;
    this.library = new Library(store, network, supply);
    this.routes = new Routes({
      ...{ placer, checks, settings, log },
      onReloaded: () => void this.loadKeptModels(),
      isKept: (name) => store.isKept(name),
      isStored: (name) => store.has(name),
      loans: () => this.loans(),
    });
    stages.compiles.events.on('expired', (name) => void this.routes.reload(name));
    this.text = new TextProgram(store.blobs);
    this.engine = new Engine({
      routes: this.routes,
      checks,
      limits: () => ({
        slots: at(slotChoicesOf(settings()), 0),
        mostWaiting: settings().max_queue,
      }),
    });
    this.generator = new Generator(this.library, this.engine, this.text, this.media, settings);
    const tools = { blobs: store.blobs, text: this.text, media: this.media, engine: this.engine };
    this.tasks = new TaskRunner(this.library, this.routes, tools);
    this.batches = new Batches({
      ...{ home, network, checks },
      library: this.library,
      tasks: this.tasks,
      generator: this.generator,
    });
    this.shard = new ShardKeeper({
      ...{ supply, placer, settings },
      library: this.library,
      loans: () => this.loans(),
    });
    this.profiler = new Profiler(home.path('traces'), () => this.name);
    this.conversations = new Conversations(
      home,
      (request, { signal, onEvent }) =>
        this.track(signal, (own) => generate(this.generator, CHAT, request, own, onEvent)),
      (model, signal) => this.track(signal, (own) => this.generator.reasoningOf(model, own)),
    );
    this.damage = new DamageWatch({
      ...{ home, store, stages, supply, log },
      routes: this.routes,
      shard: this.shard,
      lender: this.lending.lender,
    });
  }

  get name(): string {
    return this.settings.current.name ?? os.hostname();
  }

  /** Runs work that is aborted when its caller leaves or the host closes. Closing waits for it to end. */
  async track<Result>(
    signal: AbortSignal | undefined,
    work: (signal: AbortSignal) => Promise<Result>,
  ): Promise<Result> {
    const own = new AbortController();
    const stops = [signal, this.closing.signal].map((source) => onAbort(source, () => own.abort()));
    const running = own.signal.aborted
      ? Promise.reject(own.signal.reason as Error)
      : work(own.signal);
    this.calls.add(running);
    try {
      return await running;
    } catch (error) {
      throw asStagecoachError(error);
    } finally {
      this.calls.delete(running);
      for (const stop of stops) stop();
    }
  }

  /** Whatever holds memory, in the order in which to unload it: loans go before the owner's models. */
  holders(): Holder[] {
    return [...this.loans(), ...this.routes.holders(), ...this.shard.holders()];
  }

  /** Unloads what the memory limits no longer allow. */
  applyLimits(): Promise<void> {
    return this.limitChecks.run(async () => {
      // Workers that are ending already may give enough memory back.
      if (this.ledger.mustGo(this.holders()).length > 0) await this.routes.settled();
      await Promise.all(this.ledger.mustGo(this.holders()).map(({ unload }) => unload()));
    });
  }

  async load(
    { model: name, keep, wait }: Parameters<'load'>,
    call: Pick<Call, 'signal' | 'onProgress'>,
  ): Promise<Result<'load'>> {
    const { store, library, routes } = this;
    const { compiles } = this.stages;
    const { model, adapter } = await library.withBase(name, call.signal);
    // A model is not kept yet, so that it can make way for its own compile.
    if (wait && (await this.load({ model: name }, call)).compiles.length > 0)
      await compiles.finish(model.name, call.signal, call.onProgress);
    const named = adapter ?? model;
    const loaded = await routes.use(model, { ...call, adapter, lane: 'main' }, async (route) => {
      await route.load(true);
      // A model that can do nothing without its encoder is not ready until that is loaded too.
      const encoder = hasStaticState(model.manifest) ? encoderOf(model) : undefined;
      const before =
        encoder &&
        (await routes.use(encoder, call, (own) => own.load(true).then(() => own.freshStatus())));
      if (keep !== undefined) store.put({ ...store.entry(named.name), kept: keep });
      void routes.tendSpares();
      const stages = [...(before ?? []), ...(await route.freshStatus())];
      return { model: named.name, stages, compiles: compiles.status(model.name) };
    });
    // Other requests have the CPU meanwhile, but a load is to tell whether the named device takes the model.
    if (!compiles.isRequiredBy(model.name)) return loaded;
    await compiles.finish(model.name, call.signal, call.onProgress);
    return this.load({ model: name }, call);
  }

  loadInBackground(model: string): Promise<unknown> {
    return this.track(undefined, (signal) => this.load({ model }, { signal, onProgress: ignore }));
  }

  /** Deletes what no stored model needs. */
  async sweep(options?: { atStart: boolean }): Promise<void> {
    await dropRemovedAdapters(this);
    await this.shard.dropIfOutdated();
    await this.store.sweep(options);
    await this.stages.sweep();
    this.home.reserve.refill();
  }

  /** Loads the shard and the kept models that aren't loaded, if this host listens. */
  async loadKeptModels(): Promise<void> {
    if (this.options.reach !== 'listen') return;
    const report = async (name: string, loading: Promise<unknown>): Promise<void> => {
      try {
        await loading;
        this.keptFailures.delete(name);
      } catch (error) {
        const reason = asStagecoachError(error).describe();
        const isNews = reason !== this.keptFailures.get(name) && !this.closing.signal.aborted;
        if (isNews) this.log(`${name} could not be loaded. ${reason}`);
        this.keptFailures.set(name, reason);
      }
    };
    await report('The shard', this.shard.tend());
    for (const { name, kept } of this.store.entries()) {
      if (!kept || this.routes.has(name)) continue;
      await report(name, this.loadInBackground(name));
    }
  }

  private loans(): Holder[] {
    const { lender } = this.lending;
    return lender.list().map((loan) => ({
      reservations: loan.stage.reservations,
      unload: () => lender.recall(loan),
    }));
  }
}

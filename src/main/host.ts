import { setMaxListeners } from 'node:events';
import os from 'node:os';
import type { Bridge } from '../shared/bridge.ts';
import { asStagecoachError } from '../shared/errors.ts';
import { at } from '../shared/lists.ts';
import type { Settings } from '../shared/settings.ts';
import { onAbort, SerialQueue } from '../shared/waiting.ts';
import { Engine } from './engine/engine.ts';
import type { Home } from './home/home.ts';
import { LiveSettings } from './home/settings-file.ts';
import { bridgeTo } from './host/commands.ts';
import { Conversations } from './host/conversations.ts';
import { DamageWatch } from './host/damage.ts';
import { Lending, type LendingOptions } from './host/lending.ts';
import { drainToLimits, loansOf } from './host/memory.ts';
import { Profiler } from './host/profiler.ts';
import { ShardKeeper } from './host/shard/keeper.ts';
import { Ledger } from './machine/ledger.ts';
import { limitsOf } from './machine/limits.ts';
import { Importer } from './models/importer.ts';
import { migrateHome } from './models/migration.ts';
import { Store } from './models/store.ts';
import { Supply } from './network/files/supply.ts';
import { Library } from './network/library.ts';
import { Network, type Reach } from './network/network.ts';
import { slotChoicesOf } from './placement/demand.ts';
import { Placer } from './placement/placer.ts';
import { Routes } from './placement/routes.ts';
import { SpotChecks } from './placement/spot-checks.ts';
import { Hardware } from './stages/hardware.ts';
import { LocalStages } from './stages/local-stages.ts';
import { WORKER_WAITS, type WorkerWaits } from './stages/worker.ts';
import { Embedder } from './tasks/embedding.ts';
import { Generator } from './tasks/generator.ts';
import { TextProgram } from './tasks/text/text-program.ts';

/** How often unused models are unloaded, and kept ones that a crash or a peer took are loaded again. */
const TEND_INTERVAL_MS = 30_000;

export interface HostOptions extends LendingOptions {
  readonly home: Home;
  /** From `home.tryLock()`. The host calls it when it closes, or fails to start. */
  readonly unlock: () => void;
  /** Override stored settings. */
  readonly flags: Partial<Settings>;
  /** Only a host that listens is there to stay: it alone lends, and loads the kept models. */
  readonly reach: Reach;
  readonly log: (line: string) => void;
  readonly waits?: Partial<WorkerWaits>;
}

/** One running Stagecoach: its parts, joined. The window, `serve` and every command build this. */
export class Host {
  readonly home: Home;
  readonly log: (line: string) => void;
  readonly settings: LiveSettings;
  readonly store: Store;
  readonly importer: Importer;
  readonly hardware: Hardware;
  readonly ledger: Ledger;
  readonly stages: LocalStages;
  readonly lending: Lending;
  readonly network: Network;
  readonly library: Library;
  readonly placer: Placer;
  readonly routes: Routes;
  readonly text: TextProgram;
  readonly engine: Engine;
  readonly generator: Generator;
  readonly embedder: Embedder;
  readonly shard: ShardKeeper;
  readonly profiler: Profiler;
  readonly conversations: Conversations;
  readonly damage: DamageWatch;
  readonly call: Bridge;
  /** Set by whoever serves this host over HTTP. */
  url: string | null = null;

  private readonly closing = new AbortController();
  private readonly calls = new Set<Promise<unknown>>();
  private readonly limitChecks = new SerialQueue();
  private readonly keptFailures = new Map<string, string>();
  private readonly timers: NodeJS.Timeout[] = [];

  private constructor(private readonly options: HostOptions) {
    const { home, log, reach } = options;
    home.identity();
    const settings = (): Settings => this.settings.current;
    const store = new Store(home, log);
    this.home = home;
    this.log = log;
    this.settings = new LiveSettings(home, options.flags);
    this.store = store;
    this.importer = new Importer(home, store);
    const hardware = new Hardware(home, settings, { ...WORKER_WAITS, ...options.waits });
    const ledger = new Ledger(() => limitsOf(settings(), os.totalmem(), hardware.devices));
    this.hardware = hardware;
    this.ledger = ledger;
    this.stages = new LocalStages({ home, store, ledger, hardware, settings });
    const { stages } = this;
    const { speeds } = stages;
    const supply = new Supply(store, () => this.network, speeds);
    this.lending = new Lending(this, supply, options);
    const network = new Network(home, reach, {
      ...{ store, speeds, settings, log },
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
      isKept: (name) => store.entries().some((entry) => entry.name === name && entry.kept),
      isStored: (name) => store.has(name),
      loans: () => loansOf(this),
    });
    this.text = new TextProgram(store.blobs);
    this.engine = new Engine({
      routes: this.routes,
      checks,
      limits: () => ({
        slots: at(slotChoicesOf(settings()), 0),
        mostWaiting: settings().max_queue,
      }),
    });
    this.generator = new Generator(this.library, this.engine, this.text, settings);
    this.embedder = new Embedder(this.library, this.routes, this.text);
    this.shard = new ShardKeeper({
      ...{ stages, supply, placer, settings },
      library: this.library,
      loans: () => loansOf(this),
    });
    this.profiler = new Profiler(home.path('traces'), () => this.name);
    this.conversations = new Conversations(this);
    this.damage = new DamageWatch(this);
    this.call = bridgeTo(this);
  }

  static async open(options: HostOptions): Promise<Host> {
    let host: Host | undefined;
    try {
      await migrateHome(options.home);
      host = new Host(options);
      await host.start();
      return host;
    } catch (error) {
      if (host) await host.close();
      else options.unlock();
      throw error;
    }
  }

  get name(): string {
    return this.settings.current.name ?? os.hostname();
  }

  /** Runs work that ends when its caller leaves or the host closes, and that closing waits for. */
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

  applyLimits(): Promise<void> {
    return this.limitChecks.run(() => drainToLimits(this));
  }

  /** Deletes what no stored model needs. */
  async sweep(options?: { atStart: boolean }): Promise<void> {
    await this.shard.dropIfOutdated();
    await this.store.sweep(options);
    await this.stages.sweep();
    this.home.reserve.refill();
  }

  /** Loads the shard and the kept models that aren't loaded, if this host is there to stay. */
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
      await report(name, this.call('load', { model: name }));
    }
  }

  async close(): Promise<void> {
    if (this.closing.signal.aborted) return;
    this.closing.abort();
    this.conversations.close();
    this.timers.forEach(clearInterval);
    this.lending.close();
    this.profiler.close();
    await Promise.all([this.routes.unloadAll('now'), this.shard.close()]);
    await this.damage.close({ finishes: this.options.reach !== 'listen' });
    await Promise.all([this.network.close(), this.text.close(), this.hardware.close()]);
    await Promise.allSettled(this.calls);
    await this.routes.unloadAll('now');
    this.stages.speeds.save();
    this.home.announce(undefined);
    this.options.unlock();
  }

  private async start(): Promise<void> {
    setMaxListeners(0, this.closing.signal);
    await this.importer.deleteAbandoned();
    await this.sweep({ atStart: true });
    this.home.closeToOthers();
    await this.startNetwork();
    if (this.options.reach !== 'listen') return;
    await this.lending.start();
    this.timers.push(setInterval(() => void this.tend(), TEND_INTERVAL_MS));
    void this.loadKeptModels();
  }

  /** A stored address for links that no longer works must not lock the owner out. */
  private async startNetwork(): Promise<void> {
    const { network, settings, home } = this;
    try {
      await network.start();
    } catch (thrown) {
      const { code, message } = asStagecoachError(thrown);
      const isStored = !settings.isFlag('peer_host') && !settings.isFlag('peer_port');
      if (code !== 'address_unavailable' || !isStored) throw thrown;
      await network.close();
      // Not the default address, which is open to more than the owner chose.
      settings.startWith({ peer_host: '127.0.0.1', peer_port: 0 });
      await network.start();
      home.notices.add(
        `${message} So this PC dials its peers, but they can't dial it. Check the settings for links.`,
      );
    }
  }

  private async tend(): Promise<void> {
    void this.importer.deleteAbandoned();
    this.damage.tend();
    const { unload_after: minutes } = this.settings.current;
    if (minutes > 0) await this.routes.unloadUnused(minutes * 60_000);
    await this.loadKeptModels();
    await this.routes.tendSpares();
    this.stages.speeds.save();
  }
}

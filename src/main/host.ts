import { setMaxListeners } from 'node:events';
import type { Bridge } from '../shared/bridge.ts';
import { asStagecoachError } from '../shared/errors.ts';
import { bridgeTo } from './host/commands.ts';
import { Services, type HostOptions } from './host/services.ts';
import { migrateHome } from './models/migration.ts';

export type { HostOptions };

/** How often unused models are unloaded, and kept ones that a crash or a peer took are loaded again. */
const TEND_INTERVAL_MS = 30_000;

/** One running Stagecoach, from its start to its end. The window, `serve` and every command open one. */
export class Host extends Services {
  readonly call: Bridge = bridgeTo(this);
  private timer: NodeJS.Timeout | undefined;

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

  async close(): Promise<void> {
    if (this.closing.signal.aborted) return;
    this.closing.abort();
    this.conversations.close();
    clearInterval(this.timer);
    this.lending.close();
    this.profiler.close();
    // Batches stop first, or they would take the end of their routes for a failure.
    const stopped = this.batches.close();
    await Promise.all([stopped, this.routes.unloadAll('now'), this.shard.close()]);
    await this.damage.close({ finishes: this.options.reach !== 'listen' });
    await Promise.all([
      this.network.close(),
      this.text.close(),
      this.media.close(),
      this.hardware.close(),
    ]);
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
    if (this.hardware.wrongBuild) this.log(this.hardware.wrongBuild.describe());
    await this.lending.start();
    this.timer = setInterval(() => void this.tend(), TEND_INTERVAL_MS);
    void this.loadKeptModels();
    this.batches.resumeAll();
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
    await this.routes.unloadUnused();
    await this.loadKeptModels();
    await this.routes.tendSpares();
    this.stages.speeds.save();
  }
}

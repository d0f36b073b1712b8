import { z } from 'zod';
import { messageOf } from '../../shared/errors.ts';
import type { LendingStatus } from '../../shared/lending.ts';
import { sum } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import { ignore } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import type { Ledger } from '../machine/ledger.ts';
import { lendingVerdict, spareBytes, type Verdict } from '../machine/lending-policy.ts';
import { Lookout, platformSensors } from '../machine/lookout.ts';
import { PLAIN_SENSORS, type Sensors, type Vigil } from '../machine/sensors/sensors.ts';
import type { Store } from '../models/store.ts';
import type { Supply } from '../network/files/supply.ts';
import { Lender } from '../network/loans/lender.ts';
import { WorkBook } from '../network/loans/work-book.ts';
import type { Network, Reach } from '../network/network.ts';
import type { Reason } from '../network/peer-errors.ts';
import { defaultPreference } from '../stages/device-preference.ts';
import type { Hardware } from '../stages/hardware.ts';
import type { LocalStages } from '../stages/local-stages.ts';

const FILE = 'lending.json';
/** If the stored pause can't be read, it is taken for the longest that the owner can ask for. */
const LOST_PAUSE_MS = 7 * 24 * 3_600_000;
const storedSchema = z.object({ paused_until: z.iso.datetime({ offset: true }).nullable() });

interface LendingParts {
  readonly home: Home;
  readonly store: Store;
  readonly stages: LocalStages;
  readonly supply: Supply;
  readonly hardware: Hardware;
  readonly ledger: Ledger;
  /** The network is built later, since it needs the lender. */
  readonly network: () => Network;
  readonly settings: () => Settings;
  readonly reach: Reach;
  readonly sensors: Partial<Sensors> | undefined;
  readonly log: (line: string) => void;
}

/** Lends to peers while the owner's policy allows it, and takes everything back when it doesn't. */
export class Lending {
  readonly lender: Lender;
  private readonly sensors: Sensors;
  private readonly lookout: Lookout;
  private pausedUntil: Date | undefined;
  private vigil: Vigil | undefined;
  private isRunning = false;
  private loggedReason = '';

  constructor(private readonly parts: LendingParts) {
    const { home, store, stages, supply, hardware, settings, log } = parts;
    this.sensors = { ...PLAIN_SENSORS, ...parts.sensors };
    this.pausedUntil = this.storedPause();
    this.lookout = new Lookout({
      sensors: this.sensors,
      cpuLimitPercent: () => settings().idle_cpu_percent,
      hasLoans: () => this.lender.list().length > 0,
      onLook: () => void this.act(),
      log,
    });
    this.lender = new Lender({
      store,
      stages,
      supply,
      work: new WorkBook(home, log),
      settings,
      devices: () => hardware.devices,
      whyNot: () => this.whyNot(),
      spareBytes: () => this.spareBytes(),
      isMetered: () => this.lookout.isMetered(),
      log,
    });
  }

  /** Only a host that listens calls this. One that serves a single command lends nothing. */
  async start(): Promise<void> {
    this.isRunning = true;
    const platform = await platformSensors().catch((error: unknown) => {
      this.parts.log(`The sensors of this PC can't be used: ${messageOf(error)}.`);
    });
    Object.assign(this.sensors, platform, this.parts.sensors);
    this.parts.network().onChange = () => this.enforce();
    await this.enforce();
  }

  verdict(): Verdict {
    const { network, settings } = this.parts;
    const pausedUntil = this.pauseEnd();
    if (this.parts.reach !== 'listen' && network().isMember && !pausedUntil)
      return { lends: false, isAvailable: false, reason: 'No host is running on this home.' };
    const verdict = lendingVerdict(settings(), {
      ...this.lookout.conditions(),
      now: new Date(this.sensors.nowMs()),
      isInNetwork: network().isMember,
      pausedUntil,
    });
    const { fault } = this.parts.stages.health;
    if (!fault || !verdict.isAvailable) return verdict;
    // The worker's process id is left out, or the log would repeat the reason at every try.
    const cause = fault.message
      .replace(/^The worker \d+/, 'The last one')
      .replace(/\s+/g, ' ')
      .trim();
    return { lends: false, isAvailable: false, reason: `Workers don't start on this PC. ${cause}` };
  }

  isMetered(): Promise<boolean> {
    return this.lookout.isMetered();
  }

  status(): LendingStatus {
    return {
      paused_until: this.pauseEnd()?.toISOString() ?? null,
      sees_input: this.lookout.conditions().idleSeconds !== undefined,
      keeps_awake: this.vigil?.isHeld() ?? false,
      ...this.lender.work.status(),
      disk_bytes: this.lender.files.storedBytes(),
    };
  }

  /** With 0 minutes, ends a pause. */
  async pause(minutes: number): Promise<Pick<LendingStatus, 'paused_until'>> {
    const until = minutes > 0 ? new Date(this.sensors.nowMs() + minutes * 60_000) : undefined;
    const stored = { paused_until: until?.toISOString() ?? null };
    this.parts.home.write(FILE, stored);
    this.pausedUntil = until;
    await this.enforce();
    return stored;
  }

  /** Follows a change of the settings or the network. Resolves once the loans that had to end are gone. */
  async enforce(): Promise<void> {
    const { network, settings, hardware } = this.parts;
    const mayLend = network().isMember && settings().contribute !== 'never';
    if (this.isRunning && mayLend) this.lookout.start();
    else this.lookout.stop();
    // The advert lists this PC's devices, so they are probed now.
    if (this.isRunning && mayLend) hardware.prepareFor(defaultPreference(settings())).catch(ignore);
    if (this.isRunning) await this.lookout.look();
    await this.act();
    await this.lender.withdraw();
    await this.lender.files.trim();
  }

  close(): void {
    this.isRunning = false;
    this.lookout.stop();
    this.keepAwake(false);
    this.sensors.close();
  }

  private async act(): Promise<void> {
    if (!this.isRunning) return;
    const { network, settings, log } = this.parts;
    const { lends, isAvailable, reason } = this.verdict();
    const whyNot = this.whyNot();
    const ending = whyNot ? this.lender.endAll(whyNot) : this.lender.endUnused();
    const { isOnBattery } = this.lookout.conditions();
    this.keepAwake(settings().keep_awake && isAvailable && !isOnBattery);
    if (reason !== this.loggedReason && network().isMember)
      log(`${lends ? 'Lending' : 'Not lending'}. ${reason}`);
    this.loggedReason = reason;
    await ending;
  }

  /** The reason that peers are given. The verdict's own words would tell them the owner's hours. */
  private whyNot(): Reason | undefined {
    const { lends, isAvailable } = this.verdict();
    if (lends) return undefined;
    const { isNearSleep, isShortOfMemory } = this.lookout.conditions();
    if (this.pauseEnd()) return 'paused';
    if (isNearSleep) return 'asleep';
    if (!isAvailable) return this.parts.stages.health.fault ? 'workers_fail' : 'not_lending';
    return isShortOfMemory ? 'short_of_memory' : 'in_use';
  }

  private keepAwake(isWanted: boolean): void {
    if (isWanted) {
      this.vigil ??= this.lookout.keepAwake();
    } else {
      this.vigil?.release();
      this.vigil = undefined;
    }
  }

  private storedPause(): Date | undefined {
    const { home } = this.parts;
    const consequence =
      'It may have held a pause, so lending is paused for a week. "Resume lending" (stagecoach resume) ends that.';
    const stored = home.readOrSetAside(FILE, storedSchema, consequence);
    if (stored !== null) return stored?.paused_until ? new Date(stored.paused_until) : undefined;
    const until = new Date(this.sensors.nowMs() + LOST_PAUSE_MS);
    try {
      home.write(FILE, { paused_until: until.toISOString() });
    } catch (error) {
      this.parts.log(`The pause could not be saved: ${messageOf(error)}.`);
    }
    return until;
  }

  private pauseEnd(): Date | undefined {
    const { pausedUntil } = this;
    return pausedUntil && pausedUntil.getTime() > this.sensors.nowMs() ? pausedUntil : undefined;
  }

  private spareBytes(): number {
    const { ledger, stages } = this.parts;
    const touchedBytes = sum(stages.list().map((stage) => stage.figures().rss_bytes));
    return spareBytes(this.sensors.memory(), Math.max(ledger.reservedBytes - touchedBytes, 0));
  }
}

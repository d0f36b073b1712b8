import fs from 'node:fs';
import os from 'node:os';
import { z } from 'zod';
import {
  deviceInfoSchema,
  deviceOf,
  offerSchema,
  type DeviceInfo,
  type DeviceList,
} from '../../shared/devices.ts';
import { errorBodySchema, StagecoachError } from '../../shared/errors.ts';
import { CPU_PROVIDER } from '../../shared/protocol/providers.ts';
import type { Settings } from '../../shared/settings.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { wrongBuild } from '../machine/emulation.ts';
import { VERSION } from '../programs/installation.ts';
import { isNamedBy, type DevicePreference } from './device-preference.ts';
import { Kernels } from './kernels.ts';
import { PluginStore } from './plugins/plugin-store.ts';
import { probeDevices, type FoundDevices } from './probe.ts';
import type { WorkerWaits } from './worker.ts';

const FILE = 'devices.json';
const KEPT_MS = 24 * 3600 * 1000;
/** A library that failed may work later, but trying it at every load would cost seconds each time. */
const KEPT_WITH_PROBLEMS_MS = 5 * 60_000;
/** How long a device that was lost comes after all others. */
const LOST_MS = 5 * 60_000;
/** Linux has no accelerator without one of these files. */
const DEVICE_FILES = ['/dev/dri', '/dev/accel', '/dev/dxg', '/dev/nvidiactl'];

const storedSchema = z.object({
  conditions: z.string(),
  probed_at: z.number(),
  list: z.object({
    onnxruntime: z.string().nullable(),
    devices: z.array(deviceInfoSchema),
    offers: z.array(offerSchema),
    problems: z.array(errorBodySchema.extend({ source: z.string() })),
  }),
});

type Probed = Omit<z.infer<typeof storedSchema>, 'list'> & { readonly list: FoundDevices };

function isFresh({ conditions, probed_at: atMs, list }: Probed, conditionsNow: string): boolean {
  const ageMs = Date.now() - atMs;
  const keptMs = list.problems.length > 0 ? KEPT_WITH_PROBLEMS_MS : KEPT_MS;
  // An adapter's LUID lasts only until the next boot.
  return conditions === conditionsNow && ageMs >= 0 && ageMs < Math.min(keptMs, os.uptime() * 1000);
}

/** This PC's devices. Looking for them takes seconds on Windows, so the list lasts a day or a boot. */
export class Hardware {
  readonly kernels: Kernels;
  readonly plugins: PluginStore;
  readonly wrongBuild = wrongBuild();
  private probed: Probed | undefined;
  private readonly cpu = { ...deviceOf(CPU_PROVIDER), name: os.cpus()[0]?.model.trim() ?? 'CPU' };
  private readonly probes = new SerialQueue();
  private readonly otherProbes = new SerialQueue();
  private readonly lostAtMs = new Map<string, number>();
  private readonly closing = new AbortController();

  constructor(
    private readonly home: Home,
    private readonly settings: () => Settings,
    readonly waits: WorkerWaits,
  ) {
    this.kernels = new Kernels(home.notices, settings);
    this.plugins = new PluginStore(home);
  }

  get known(): DeviceList | undefined {
    return this.probed && this.completed(this.probed.list);
  }

  /** The devices that are known now. This starts no search. */
  get devices(): readonly DeviceInfo[] {
    const found = this.probed?.list.devices ?? [];
    return found.some(({ ep }) => ep === 'cpu') ? found : [this.cpu, ...found];
  }

  async list({ refresh = false } = {}): Promise<DeviceList> {
    const found = await this.probes.run(async () => {
      const settings = this.settings();
      const { provider_library: libraries, provider_option: options } = settings;
      const stamps = libraries.map((file) => fs.statSync(file, { throwIfNoEntry: false })?.mtimeMs);
      const own = this.plugins.libraries();
      const conditions = JSON.stringify([
        VERSION,
        own,
        libraries,
        stamps,
        options,
        process.env.VK_ICD_FILENAMES,
      ]);
      const stored = this.probed ? undefined : this.home.readCache(FILE, storedSchema);
      // After a restart, libraries that failed are tried again at once.
      const kept = this.probed ?? (stored?.list.problems.length === 0 ? stored : undefined);
      if (!refresh && kept && isFresh(kept, conditions)) return (this.probed = kept).list;
      const seen = await probeDevices(settings, own, this.waits, this.closing.signal);
      const list = { ...seen, offers: [...this.plugins.offers(seen.offers), ...seen.offers] };
      this.probed = { conditions, probed_at: Date.now(), list };
      this.home.writeCache(FILE, this.probed);
      return list;
    });
    return this.completed(found);
  }

  /** Looks for devices, unless the preference could use none but the CPU. */
  async prepareFor({ types, wantsFastest, adapter }: DevicePreference): Promise<void> {
    const { worker, provider_library: libraries } = this.settings();
    const hasNone =
      process.platform === 'linux' &&
      libraries.length === 0 &&
      !process.env.STAGECOACH_WINDOWS_ML &&
      !DEVICE_FILES.some(fs.existsSync);
    const isCpuOnly =
      adapter === null && (types.every((type) => type === 'cpu') || (wantsFastest && hasNone));
    if (worker !== null || isCpuOnly) return;
    const { devices } = await this.list();
    if (adapter === null || devices.some((device) => isNamedBy(adapter, device))) return;
    throw new StagecoachError(
      'no_runnable_device',
      `No device is called "${adapter}".`,
      `Set --adapter to one of ${devices.map(({ id, name }) => `${id} (${name})`).join(', ')}, or to null.`,
    );
  }

  /** Runs another test that needs a worker. `close` aborts the test, and waits for it. */
  probe(look: (signal: AbortSignal) => Promise<void>): Promise<void> {
    return this.otherProbes.run(() => look(this.closing.signal));
  }

  markLost({ id }: DeviceInfo): void {
    this.lostAtMs.set(id, performance.now());
  }

  wasLost({ id }: DeviceInfo): boolean {
    return performance.now() - (this.lostAtMs.get(id) ?? -Infinity) < LOST_MS;
  }

  async close(): Promise<void> {
    this.closing.abort();
    await Promise.all([this.probes.run(ignore), this.otherProbes.run(ignore)]);
  }

  private completed(found: FoundDevices): DeviceList {
    // It is not stored with the list, which a problem would keep fresh for only minutes.
    const build = this.wrongBuild ? [{ source: 'This build', ...this.wrongBuild.toBody() }] : [];
    return { ...found, problems: [...build, ...found.problems], kernels: this.kernels.status() };
  }
}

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
import { VERSION } from '../programs/installation.ts';
import { probeDevices } from './probe.ts';
import { isNamedBy, type Wish } from './wish.ts';
import type { WorkerWaits } from './worker.ts';

const FILE = 'devices.json';
const KEPT_MS = 24 * 3600 * 1000;
/** How long a device that was lost comes after all others. */
const LOST_MS = 5 * 60_000;
/** Linux has no accelerator without one of these. */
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

/** This PC's devices. Looking for them takes seconds on Windows, so the list lasts a day or a boot. */
export class Hardware {
  known: DeviceList | undefined;
  private readonly cpu = { ...deviceOf(CPU_PROVIDER), name: os.cpus()[0]?.model.trim() ?? 'CPU' };
  private readonly probes = new SerialQueue();
  private readonly lostAtMs = new Map<string, number>();
  private readonly closing = new AbortController();

  constructor(
    private readonly home: Home,
    private readonly settings: () => Settings,
    readonly waits: WorkerWaits,
  ) {}

  /** What is known now, without looking. */
  get devices(): readonly DeviceInfo[] {
    const found = this.known?.devices ?? [];
    return found.some(({ ep }) => ep === 'cpu') ? found : [this.cpu, ...found];
  }

  list({ refresh = false } = {}): Promise<DeviceList> {
    return this.probes.run(async () => {
      const libraries = this.settings().provider_library;
      const stamps = libraries.map((file) => fs.statSync(file, { throwIfNoEntry: false })?.mtimeMs);
      const conditions = JSON.stringify([VERSION, libraries, stamps, process.env.VK_ICD_FILENAMES]);
      const kept = refresh ? undefined : (this.known ?? this.stored(conditions));
      const list = kept ?? (await probeDevices(libraries, this.waits, this.closing.signal));
      this.known = list;
      if (!kept) this.home.writeCache(FILE, { conditions, probed_at: Date.now(), list });
      return list;
    });
  }

  /** Looks for devices, unless the wish could use none but the CPU. */
  async prepareFor({ types, isRace, adapter }: Wish): Promise<void> {
    const { worker, provider_library: libraries } = this.settings();
    const hasNone =
      process.platform === 'linux' &&
      libraries.length === 0 &&
      !process.env.STAGECOACH_WINDOWS_ML &&
      !DEVICE_FILES.some(fs.existsSync);
    const isCpuOnly =
      adapter === null && (types.every((type) => type === 'cpu') || (isRace && hasNone));
    if (worker !== null || isCpuOnly) return;
    const { devices } = await this.list();
    if (adapter === null || devices.some((device) => isNamedBy(adapter, device))) return;
    throw new StagecoachError(
      'no_runnable_device',
      `No device is called "${adapter}".`,
      `Set --adapter to one of ${devices.map(({ id, name }) => `${id} (${name})`).join(', ')}, or to null.`,
    );
  }

  markLost({ id }: DeviceInfo): void {
    this.lostAtMs.set(id, performance.now());
  }

  wasLost({ id }: DeviceInfo): boolean {
    return performance.now() - (this.lostAtMs.get(id) ?? -Infinity) < LOST_MS;
  }

  async close(): Promise<void> {
    this.closing.abort();
    await this.probes.run(ignore);
  }

  private stored(conditions: string): DeviceList | undefined {
    try {
      const stored = this.home.read(FILE, storedSchema);
      const ageMs = Date.now() - (stored?.probed_at ?? 0);
      // An adapter's LUID lasts only until the next boot. A library that failed may work now.
      const isFresh =
        ageMs >= 0 &&
        ageMs < Math.min(KEPT_MS, os.uptime() * 1000) &&
        stored?.list.problems.length === 0;
      return isFresh && stored.conditions === conditions ? stored.list : undefined;
    } catch {
      return undefined;
    }
  }
}

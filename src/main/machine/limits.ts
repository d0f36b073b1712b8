import type { DeviceInfo } from '../../shared/devices.ts';
import { deviceSchema, type Device } from '../../shared/protocol/providers.ts';
import type { MEMORY_SETTINGS, Settings } from '../../shared/settings.ts';
import { parseSize } from '../../shared/sizes.ts';

/** The account for all RAM that workers use. */
export const MACHINE = 'machine';

/** Not all of a discrete GPU's memory, which also holds the desktop and other programs' work. */
const DEFAULT_POOL_SHARE = '80%';

/** An account of the ledger. */
export interface Limit {
  /** Null for the account that covers the whole PC. */
  readonly device: Device | null;
  /** The discrete GPU whose own memory this is; null for system RAM. */
  readonly poolName: string | null;
  readonly setting: (typeof MEMORY_SETTINGS)[number];
  readonly totalBytes: number;
  readonly capacityBytes: number;
  /** Whether the PC is known to have such a device. */
  readonly isPresent: boolean;
}

/** By the account's name: `machine`, a type of device, or a pool, which is one device's own memory. */
export type Limits = ReadonlyMap<string, Limit>;

/** The account of a device's own memory, which all its providers share. Null if it has none. */
export function poolOf(device: DeviceInfo): string | null {
  return device.own_memory_bytes === null ? null : `pool ${device.adapter_id ?? device.id}`;
}

export function limitsOf(
  settings: Settings,
  ramBytes: number,
  devices: readonly DeviceInfo[],
): Limits {
  const capacity = (size: string, totalBytes: number): number =>
    Math.min(parseSize(size, totalBytes) ?? 0, totalBytes);
  const machineBytes = capacity(settings.memory, ramBytes);
  const inRam = { poolName: null, totalBytes: ramBytes };
  const limits = new Map<string, Limit>();
  const whole = { device: null, setting: 'memory', isPresent: true } as const;
  limits.set(MACHINE, { ...inRam, ...whole, capacityBytes: machineBytes });
  for (const device of deviceSchema.options) {
    const setting = `${device}_memory` as const;
    const capacityBytes = Math.min(capacity(settings[setting] ?? '100%', ramBytes), machineBytes);
    const isPresent =
      device === 'cpu' || devices.some((info) => info.type === device && poolOf(info) === null);
    limits.set(device, { ...inRam, device, setting, capacityBytes, isPresent });
  }
  for (const info of devices) {
    const [pool, totalBytes] = [poolOf(info), info.own_memory_bytes ?? 0];
    const setting = `${info.type}_memory` as const;
    const capacityBytes = capacity(settings[setting] ?? DEFAULT_POOL_SHARE, totalBytes);
    const inPool = { poolName: info.name, totalBytes, isPresent: true };
    if (pool !== null) limits.set(pool, { ...inPool, device: info.type, setting, capacityBytes });
  }
  return limits;
}

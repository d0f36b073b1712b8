import type { DeviceInfo } from './devices.ts';

/**
 * Whether it is the NPU of Phoenix or Hawk Point (Ryzen 7040, 8040 and 200), which computes only on
 * integers. AMD tells them by the PCI ids, which are a part of ours. Strix and later have others.
 */
export function isFirstAmdNpu({ ep, id = '' }: Pick<DeviceInfo, 'ep'> & { id?: string }): boolean {
  return ep === 'vitisai' && id.includes(':1022:1502');
}

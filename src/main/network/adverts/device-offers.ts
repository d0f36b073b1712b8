import type { DeviceInfo } from '../../../shared/devices.ts';
import { uniqueBy } from '../../../shared/lists.ts';
import { poolOf } from '../../machine/limits.ts';
import { needsFixedShapes } from '../../models/lower/for-device.ts';
import type { LocalStages } from '../../stages/local-stages.ts';
import { ADVERT_LIMITS, type DeviceOffer } from './advert.ts';

/** Each piece of hardware once, although several providers may offer it. */
function piecesOf(devices: readonly DeviceInfo[]): DeviceInfo[] {
  return uniqueBy(devices, ({ type, name, adapter_id: adapter }) =>
    type === 'cpu' ? type : (adapter ?? name),
  );
}

export function deviceOffers(
  { ledger, speeds }: LocalStages,
  usable: readonly DeviceInfo[],
  all: readonly DeviceInfo[],
): DeviceOffer[] {
  const limits = ledger.limits();
  return piecesOf([...usable, ...all])
    .slice(0, ADVERT_LIMITS.devices)
    .map((device) => {
      const { id, type, name, ep } = device;
      const account = poolOf(device) ?? type;
      const freeBytes = (limits.get(account)?.capacityBytes ?? 0) - ledger.bytesUnder(account);
      return {
        id,
        type,
        name,
        ep,
        free_bytes: usable.includes(device) ? Math.max(freeBytes, 0) : 0,
        has_own_memory: poolOf(device) !== null,
        fixes_shapes: needsFixedShapes(device),
        decode_bytes_per_s: speeds.of(`decode ${id}`),
        prefill_bytes_per_s: speeds.of(`prefill ${id}`),
      };
    });
}

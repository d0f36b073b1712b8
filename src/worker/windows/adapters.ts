import type { DeviceInfo } from '../../shared/devices.ts';
import { MIB } from '../../shared/sizes.ts';
import { functionAt, pointerAt } from '../runtime/library.ts';
import { bindIfPresent, failed, systemFile } from './system-library.ts';

// From dxcore_interface.h: two interfaces, the places of their methods, and a property.
const FACTORY_ID = '78ee5945-c36e-4b13-a669-005dd11c0f06';
const ADAPTER_ID = 'f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e';
const RELEASE = { slot: 2, parameters: [] };
const GET_ADAPTER_BY_LUID = { slot: 4, parameters: ['void *', 'void *', 'void *'] };
const GET_PROPERTY = { slot: 6, parameters: ['uint32_t', 'size_t', 'void *'] };
const DRIVER_VERSION = 1;

/**
 * What the runtime's metadata of a hardware device says, and the driver's version, which it omits.
 * `Discrete` is missing where DXCore is; such a device counts against system RAM, the safe side.
 */
export function adapterFacts(
  metadata: Readonly<Record<string, string>>,
  library = systemFile('dxcore.dll'),
): Pick<DeviceInfo, 'adapter_id' | 'shared_memory' | 'own_memory_bytes' | 'driver'> {
  const luid = /^\d+$/.exec(metadata.LUID ?? '')?.[0];
  // An integrated GPU reports video memory too: RAM that the firmware set aside. An NPU has none.
  const videoBytes = Number(/^(\d+) MB$/.exec(metadata.DxgiVideoMemory ?? '')?.[1] ?? 0) * MIB;
  const hasOwnMemory = metadata.Discrete === '1' && videoBytes > 0;
  return {
    adapter_id: luid ?? null,
    shared_memory: !hasOwnMemory,
    own_memory_bytes: hasOwnMemory ? videoBytes : null,
    driver: luid === undefined ? null : driverVersion(BigInt(luid), library),
  };
}

/** DXCore knows NPUs as well as GPUs, which DXGI does not. */
function driverVersion(luid: bigint, library: string | null): string | null {
  const api = bindIfPresent(library, { create: 'int DXCoreCreateAdapterFactory(void *, void *)' });
  const factory = new BigUint64Array(1);
  const adapter = new BigUint64Array(1);
  const parts = new Uint16Array(4);
  try {
    const isRead =
      api &&
      !failed(api.create(guid(FACTORY_ID), factory)) &&
      !failed(
        invoke(factory, GET_ADAPTER_BY_LUID, BigUint64Array.of(luid), guid(ADAPTER_ID), adapter),
      ) &&
      !failed(invoke(adapter, GET_PROPERTY, DRIVER_VERSION, parts.byteLength, parts));
    return isRead ? parts.reverse().join('.') : null;
  } finally {
    for (const object of [adapter, factory]) if (object[0]) invoke(object, RELEASE);
  }
}

/** Calls a method of the COM object whose address is the array's one element. */
function invoke(
  [object = 0n]: BigUint64Array,
  { slot, parameters }: { slot: number; parameters: string[] },
  ...values: unknown[]
): unknown {
  const methods = pointerAt(object, 0);
  return functionAt(methods, slot, 'int', ['void *', ...parameters])(object, ...values);
}

/** In memory, a GUID's first three groups are little-endian. */
function guid(text: string): Buffer {
  const groups = text.split('-').map((group) => Buffer.from(group, 'hex'));
  return Buffer.concat(groups.map((bytes, index) => (index < 3 ? bytes.reverse() : bytes)));
}

import os from 'node:os';
import { deviceOf, type DeviceInfo, type Plugin } from '../../shared/devices.ts';
import { at } from '../../shared/lists.ts';
import { deviceSchema, PROVIDERS } from '../../shared/protocol/providers.ts';
import { adapterFacts } from '../windows/adapters.ts';
import { pointerAt, stringAt, type Pointer, type Runtime } from './library.ts';

export interface RuntimeDevice {
  readonly info: DeviceInfo;
  /** Null for a provider's default adapter. */
  readonly pointer: Pointer | null;
  /** DXGI's number of the adapter, which is how DirectML is told. */
  readonly adapterNumber: number;
}

export function devicePointers(runtime: Runtime): Pointer[] {
  return runtime.getList('GetEpDevices', runtime.environment).items;
}

/** The devices of the providers that are part of the runtime. It must have no plugin yet. */
export function builtInDevices(runtime: Runtime): RuntimeDevice[] {
  const listed = describeDevices(runtime, devicePointers(runtime), null);
  const names = runtime.availableProviders();
  return PROVIDERS.filter(({ name }) => names.includes(name)).flatMap((provider) => {
    const own = listed.filter(({ info }) => info.provider === provider.name);
    // The runtime lists no software adapter, and none under WSL or Wine, though they may work.
    return own.length > 0 ? own : { info: deviceOf(provider), pointer: null, adapterNumber: 0 };
  });
}

export function describeDevices(
  runtime: Runtime,
  pointers: readonly Pointer[],
  plugin: Plugin | null,
): RuntimeDevice[] {
  const devices = pointers.map((pointer) => describeDevice(runtime, pointer, plugin));
  // Two cards of one make differ only by their place.
  return devices
    .sort((a, b) => a.adapterNumber - b.adapterNumber)
    .map((device, index) => {
      const { id } = device.info;
      const twins = devices.slice(0, index).filter(({ info }) => info.id === id).length;
      return twins === 0 ? device : { ...device, info: { ...device.info, id: `${id}:${twins}` } };
    });
}

function describeDevice(runtime: Runtime, pointer: Pointer, plugin: Plugin | null): RuntimeDevice {
  const provider = runtime.read('EpDevice_EpName', pointer) as string;
  const hardware = runtime.read('EpDevice_Device', pointer);
  const facts = pairsOf(runtime, runtime.read('HardwareDevice_Metadata', hardware));
  const providerFacts = pairsOf(runtime, runtime.read('EpDevice_EpMetadata', pointer));
  const type = at(deviceSchema.options, runtime.read('HardwareDevice_Type', hardware) as number);
  const vendor = (runtime.read('HardwareDevice_Vendor', hardware) as string | null) ?? '';
  const ep =
    PROVIDERS.find(({ name }) => name === provider)?.ep ??
    provider.replace('ExecutionProvider', '').toLowerCase();
  const make = (['HardwareDevice_VendorId', 'HardwareDevice_DeviceId'] as const).map((name) =>
    (runtime.read(name, hardware) as number).toString(16).padStart(4, '0'),
  );
  const adapter = adapterFacts(facts);
  const processor = type === 'cpu' ? os.cpus()[0]?.model : undefined;
  const info: DeviceInfo = {
    id: ep === 'cpu' ? ep : [plugin ? `${ep}-plugin` : ep, type, ...make].join(':'),
    type,
    ep,
    provider,
    vendor,
    name: (facts.Description ?? processor ?? `${vendor} ${type.toUpperCase()}`).trim(),
    ...adapter,
    driver: adapter.driver ?? providerFacts.os_driver_version ?? null,
    plugin: plugin && { ...plugin, version: providerFacts.version ?? plugin.version },
  };
  return { info, pointer, adapterNumber: Number(facts.DxgiAdapterNumber ?? 0) };
}

function pairsOf(runtime: Runtime, pairs: unknown): Record<string, string> {
  if (!pairs) return {};
  const [keys, values] = [new BigUint64Array(1), new BigUint64Array(1)];
  const length = Number(runtime.get('GetKeyValuePairs', pairs, keys, values));
  const textAt = (array: BigUint64Array, index: number): string =>
    stringAt(pointerAt(at(array, 0), index));
  return Object.fromEntries(
    Array.from({ length }, (_, index) => [textAt(keys, index), textAt(values, index)]),
  );
}

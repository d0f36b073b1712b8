import fs from 'node:fs';
import path from 'node:path';
import type { Plugin, ProviderOffer } from '../shared/devices.ts';
import { messageOf, StagecoachError } from '../shared/errors.ts';
import type { LoadRequest } from '../shared/protocol/messages.ts';
import { PROVIDERS } from '../shared/protocol/providers.ts';
import {
  builtInDevices,
  describeDevices,
  devicePointers,
  type RuntimeDevice,
} from './runtime/devices.ts';
import type { Runtime } from './runtime/library.ts';
import { listCatalog, readyInstalled } from './windows/catalog.ts';
import { installedProviderLibraries, prepareLibraryFolder } from './windows/packages.ts';

/** The devices that this worker can reach: the runtime's own, and those of plugins that it loads. */
export class Providers {
  private listed: readonly RuntimeDevice[] | undefined;
  private readonly registered = new Map<string, RuntimeDevice[]>();

  constructor(private readonly runtime: Runtime) {}

  /** Not listed before they are needed, since that makes the runtime's environment. */
  get builtIn(): readonly RuntimeDevice[] {
    return (this.listed ??= builtInDevices(this.runtime));
  }

  async devicesOf(plugin: Plugin): Promise<RuntimeDevice[]> {
    const devices = this.registered.get(plugin.path) ?? (await this.register(plugin));
    this.registered.set(plugin.path, devices);
    return devices;
  }

  /** The device that a `load` asks for. */
  async chosenBy(request: LoadRequest): Promise<RuntimeDevice> {
    const { device, ep, ep_dir: folder, device_id: number } = request;
    const plugin = device ? device.plugin : folder && pluginIn(folder, ep);
    const offered = plugin ? await this.devicesOf(plugin) : this.builtIn;
    const usualType = PROVIDERS.find((provider) => provider.ep === ep)?.device;
    const chosen = offered.find(({ info }) =>
      device ? info.id === device.id : info.ep === ep && info.type === usualType,
    );
    if (chosen)
      return device ? chosen : { ...chosen, adapterNumber: number ?? chosen.adapterNumber };
    const names = offered.map(({ info }) => (device ? info.name : info.ep));
    throw new StagecoachError(
      'no_runnable_device',
      device
        ? `The device "${device.name}" is gone.`
        : `This worker has no execution provider "${ep}".`,
      `Use one of: ${[...new Set(names)].join(', ') || 'none'}.`,
    );
  }

  private async register(plugin: Plugin): Promise<RuntimeDevice[]> {
    const { runtime } = this;
    this.listed ??= builtInDevices(runtime);
    const before = new Set(devicePointers(runtime));
    const file = path.basename(plugin.path).toLowerCase();
    // Some plugins take their provider's name from the name that they are registered under. Only an
    // NPU's usual name is given, because the runtime has a "webgpu" of its own.
    const usual = PROVIDERS.find(({ ep, device }) => device === 'npu' && file.includes(ep));
    const name = plugin.catalog ?? usual?.name ?? file;
    let library = plugin.path;
    try {
      // Windows updates a provider by itself, into a new folder, while the host keeps its list.
      if (plugin.catalog) library = await readyInstalled(plugin.catalog, plugin.catalog_library);
      prepareLibraryFolder(library);
      await runtime.callAsync(
        'RegisterExecutionProviderLibrary',
        runtime.environment,
        name,
        library,
      );
    } catch (error) {
      throw new StagecoachError(
        'no_runnable_device',
        `The provider library ${library} could not be loaded. ${messageOf(error)}`,
        `It must be a plugin for ONNX Runtime ${runtime.version} on ${process.platform} ${process.arch}, with its own files beside it.`,
      );
    }
    const added = devicePointers(runtime).filter((pointer) => !before.has(pointer));
    // OpenVINO also lists each device under "….AUTO", which may run on any other.
    return describeDevices(runtime, added, { ...plugin, path: library }).filter(
      ({ info }) => !info.provider.includes('.'),
    );
  }
}

function pluginIn(folder: string, ep: string): Plugin | undefined {
  const pattern = new RegExp(
    `^(lib)?onnxruntime_(providers_)?${ep.replace(/\W/g, '')}(_plugin|_ep)?\\.(dll|so)$`,
    'i',
  );
  // Of a plugin and the library that it wraps, the plugin has the longer name.
  const [file] = fs
    .readdirSync(folder)
    .filter((name) => pattern.test(name))
    .sort((a, b) => b.length - a.length);
  return file === undefined ? undefined : { path: path.resolve(folder, file), version: null };
}

/** What Windows offers and has installed. Nothing is downloaded. */
export async function vendorProviders(
  source: 'catalog' | 'packages',
  library?: string,
): Promise<{ offers: ProviderOffer[]; plugins: Plugin[] }> {
  if (source === 'packages') {
    const libraries = await installedProviderLibraries();
    const plugins = libraries.map(({ library_path: path, version }) => ({ path, version }));
    return { offers: [], plugins };
  }
  const entries = listCatalog(library);
  const plugins: Plugin[] = [];
  for (const { name, version, installed, library_path: known } of entries) {
    if (!installed) continue;
    // A provider that can't be made ready says why later, when it is asked for its devices.
    const path = known ?? (await readyInstalled(name, library).catch(() => name));
    plugins.push({ path, version, catalog: name, catalog_library: library });
  }
  const offers = entries.map(({ name, version, installed }) => ({ name, version, installed }));
  return { offers, plugins };
}

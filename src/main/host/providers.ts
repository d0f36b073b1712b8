// Installing and removing providers: from Windows' catalog, or as their makers' own packages.
import type { DeviceList } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { installProvider } from '../stages/probe.ts';
import type { PluginPackage } from '../stages/plugins/packages.ts';
import type { Call, Handlers } from './services.ts';

export const PROVIDER_HANDLERS: Handlers<'provider_install' | 'provider_remove'> = {
  async provider_install(call, { name }) {
    const { host } = call;
    const before = await host.hardware.list();
    const list = await install(call, name);
    // A loaded model would go on without the new device, and a kept one for good.
    if (list.devices.some(({ id }) => !before.devices.some((old) => old.id === id))) {
      await host.routes.reload();
      void host.loadKeptModels();
    }
    return list;
  },

  async provider_remove({ host: { hardware }, signal }, { name }) {
    const fetched = hardware.plugins.packages.filter((one) => hardware.plugins.isFetched(one));
    const known = packageNamed(name, fetched);
    if (!known) {
      throw new StagecoachError(
        'not_found',
        `Stagecoach has fetched no provider "${name}".`,
        fetched.length > 0
          ? `It has fetched ${fetched.map((one) => one.name).join(', ')}.`
          : 'Those that came with the app or from Windows stay.',
      );
    }
    await hardware.plugins.remove(known, signal);
    return hardware.list({ refresh: true });
  },
};

async function install(call: Call, name: string): Promise<DeviceList> {
  const { hardware } = call.host;
  const { packages } = hardware.plugins;
  const inCatalog = (await hardware.list()).offers.filter((offer) => !offer.package);
  const offer = inCatalog.find((one) => one.name.toLowerCase().startsWith(name.toLowerCase()));
  if (offer) return installFromCatalog(call, offer.name);
  const known = packageNamed(name, packages);
  if (!known) {
    const names = [...inCatalog, ...packages].map((one) => one.name);
    throw new StagecoachError(
      'not_found',
      `There is no provider "${name}" to install on this PC.`,
      `${names.length > 0 ? `Use one of ${names.join(', ')}; or name` : 'Name'} a library with --provider-library.`,
    );
  }
  await hardware.plugins.install(known, call.signal, call.onProgress);
  call.onProgress({ text: 'Looking for devices' });
  const list = await hardware.list({ refresh: true });
  const brought = list.offers.find((one) => one.name === known.brings && !one.installed);
  return brought ? installFromCatalog(call, brought.name) : list;
}

/** By its whole name or that name's last word, as `qnn` for `onnxruntime-qnn`. */
function packageNamed(name: string, among: readonly PluginPackage[]): PluginPackage | undefined {
  return among.find((known) => `-${known.name}`.endsWith(`-${name.toLowerCase()}`));
}

async function installFromCatalog(call: Call, name: string): Promise<DeviceList> {
  const { hardware } = call.host;
  await installProvider(
    { name, library: hardware.plugins.libraries().windowsMl },
    hardware.waits,
    call.signal,
    (fraction) => call.onProgress({ text: `Installing ${name}`, fraction }),
  );
  return hardware.list({ refresh: true });
}

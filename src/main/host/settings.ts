import { lookup } from 'node:dns/promises';
import os from 'node:os';
import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../shared/errors.ts';
import {
  FILE_ONLY_SETTINGS,
  isLoopback,
  parseAddress,
  parseShard,
  type SettingKey,
  type Settings,
} from '../../shared/settings.ts';
import type { PendingSettings } from '../../shared/status.ts';
import { checkSettings, readSettings, settingKey } from '../home/settings-file.ts';
import { blocksOfShard } from '../models/shard-files.ts';
import type { Call, Handler, Services } from './services.ts';

const READ_AT_START: readonly SettingKey[] = ['host', 'port', 'peer_host', 'peer_port'];
const SHAPES_SHARD: readonly SettingKey[] = [
  'threads',
  'context',
  'parallel',
  'device',
  'adapter',
  'kernels',
];
const READ_AT_LOAD: readonly SettingKey[] = [
  ...SHAPES_SHARD,
  'stages',
  'max_layers',
  'offload',
  'prefill_device',
  'prefill_workers',
];

/** Stores a setting, unless the next start would fail on it, and applies it as soon as that can be done. */
export const setSetting: Handler<'config_set'> = async (call, parameters) => {
  const { host } = call;
  const key = settingKey(parameters.key);
  if (FILE_ONLY_SETTINGS.includes(key)) {
    const message = `"${key}" names a program to run, so it can't be set from here.`;
    throw new StagecoachError(
      'forbidden',
      message,
      `Use "stagecoach config set ${key}" on that PC.`,
    );
  }
  const value = parameters.value ?? null;
  await checkUsable(call, key, { ...readSettings(host.home), ...checkSettings({ [key]: value }) });
  const before = host.settings.current[key];
  host.settings.set(key, value);
  await host.lending.enforce();
  await host.applyLimits();
  if (['peer', 'discovery', 'bootstrap'].includes(key)) await host.network.redial();
  if (!isDeepStrictEqual(before, host.settings.current[key])) await reloadFor(host, key);
  const waitsFor = pendingSettings(host)[key];
  return {
    key,
    value: host.settings.current[key],
    restart_needed: waitsFor === 'restart',
    waits_for_requests: waitsFor === 'requests',
  };
};

/** The settings that have been changed but are not in force yet, and what each waits for. */
export function pendingSettings({ settings, routes, url }: Services): PendingSettings {
  const changed = (keys: readonly SettingKey[], earlier: readonly Settings[]): SettingKey[] =>
    keys.filter((key) => earlier.some((old) => old[key] !== settings.current[key]));
  const pending: PendingSettings = {};
  for (const key of changed(READ_AT_LOAD, routes.settingsInUse())) pending[key] = 'requests';
  for (const key of changed(READ_AT_START, url === null ? [] : [settings.atStart]))
    pending[key] = 'restart';
  return pending;
}

async function reloadFor(host: Services, key: SettingKey): Promise<void> {
  if (READ_AT_LOAD.includes(key)) await host.routes.reload();
  // A shard doesn't make models give way, as another model would.
  else if (key === 'shard') await host.routes.unloadAll('if_idle');
  else return;
  if (SHAPES_SHARD.includes(key)) await host.shard.unload();
  void host.loadKeptModels();
}

function refusal(key: SettingKey, message: string, remedy: string): StagecoachError {
  return new StagecoachError('invalid_setting', message, remedy, key);
}

/** `stored` is what the settings file would hold. Flags don't count, as the next start may lack them. */
async function checkUsable(
  { host, signal }: Call,
  key: SettingKey,
  stored: Settings,
): Promise<void> {
  if (key === 'host' || key === 'peer_host') await checkOwnAddress(key, stored[key]);
  const isOpenToAll = !isLoopback(stored.host) && stored.api_key === null;
  if (key === 'host' && isOpenToAll) {
    const message = `At ${stored.host}, other PCs could use this one's models, so it needs an API key.`;
    throw refusal(key, message, 'Set the API key first.');
  }
  if (key === 'api_key' && isOpenToAll) {
    const message = `The API is open to other PCs at ${stored.host}, so it needs a key.`;
    throw refusal(key, message, 'Set its address to 127.0.0.1 first.');
  }
  if (key === 'api_key' && !/^[!-~]([ -~]*[!-~])?$/.test(stored.api_key ?? 'none')) {
    const remedy = 'Use ASCII letters, digits and signs, with no space at either end.';
    throw refusal(key, "Clients couldn't send this key in an HTTP header.", remedy);
  }
  const shard = key === 'shard' ? parseShard(stored.shard ?? '') : undefined;
  if (shard) blocksOfShard((await host.library.model(shard.model, signal)).manifest, shard);
}

async function checkOwnAddress(key: 'host' | 'peer_host', text: string): Promise<void> {
  if (parseAddress(text)) {
    const remedy = 'Leave the port out: it has a setting of its own.';
    throw refusal(key, `"${text}" is an address and a port.`, remedy);
  }
  const own = Object.values(os.networkInterfaces()).flatMap((interfaces = []) =>
    interfaces.map(({ address }) => address),
  );
  const address = await lookup(text).then(
    (found) => found.address,
    () => '',
  );
  if (isLoopback(address) || ['0.0.0.0', '::', ...own].includes(address)) return;
  const remedy = `Use 0.0.0.0 for all of this PC's addresses, or one of: ${own.join(', ')}.`;
  throw refusal(key, `"${text}" is not an address of this PC.`, remedy);
}

import type { Result } from '../../shared/bridge.ts';
import { FILE_ONLY_SETTINGS } from '../../shared/settings.ts';
import { readSettings, settingKey, storeSetting } from '../home/settings-file.ts';
import { settingFromText } from './flags.ts';
import { lockOrFindHost, withHost, type Context } from './session.ts';
import { table } from './terminal.ts';

function show(value: unknown): string {
  return typeof value === 'string' ? value : JSON.stringify(value);
}

export function getSetting({ home, terminal }: Context, name: string | undefined): void {
  const settings = readSettings(home);
  if (name === undefined)
    terminal.result(
      settings,
      table(Object.entries(settings).map(([key, value]) => [key, show(value)])),
    );
  else terminal.result(settings[settingKey(name)], show(settings[settingKey(name)]));
}

export async function setSetting(
  context: Context,
  name: string,
  texts: readonly string[],
): Promise<void> {
  const { home, terminal } = context;
  const key = settingKey(name);
  const value = settingFromText(key, texts);
  const report = (result: Result<'config_set'>): void => {
    const lines = [
      `${key} = ${show(result.value)}`,
      result.restart_needed && 'The running host takes this up when it starts again.',
      result.waits_for_requests && 'A model that is answering takes this up when it has finished.',
    ];
    terminal.result(result, lines.filter(Boolean).join('\n'));
  };
  if (!FILE_ONLY_SETTINGS.includes(key)) {
    // A shard may be of a peer's model.
    await withHost(context, key === 'shard' ? 'dial' : 'none', async (call) =>
      report(await call('config_set', { key, value })),
    );
    return;
  }
  const found = await lockOrFindHost(context);
  try {
    storeSetting(home, key, value);
  } finally {
    if ('unlock' in found) found.unlock();
  }
  report({ key, value, restart_needed: 'url' in found, waits_for_requests: false });
}

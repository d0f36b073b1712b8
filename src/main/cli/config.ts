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
  const report = (result: { value: unknown; restart_needed: boolean }): void => {
    const note = result.restart_needed
      ? '\nThe running host takes this up when it starts again.'
      : '';
    terminal.result({ key, ...result }, `${key} = ${show(result.value)}${note}`);
  };
  if (!FILE_ONLY_SETTINGS.includes(key)) {
    await withHost(context, 'none', async (call) =>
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
  report({ value, restart_needed: 'url' in found });
}

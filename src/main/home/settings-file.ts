import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import {
  DEFAULT_SETTINGS,
  settingsSchema,
  type SettingKey,
  type Settings,
} from '../../shared/settings.ts';
import type { Home } from './home.ts';

const FILE = 'settings.json';

/** Takes a key as the settings file spells it, or as its flag does. */
export function settingKey(text: string): SettingKey {
  const key = text.replace(/^--/, '').replaceAll('-', '_');
  if (Object.hasOwn(DEFAULT_SETTINGS, key)) return key as SettingKey;
  throw new StagecoachError(
    'invalid_setting',
    `There is no setting "${text}".`,
    `The settings are: ${Object.keys(DEFAULT_SETTINGS).join(', ')}.`,
  );
}

export function checkSettings(values: unknown): Partial<Settings> {
  return parseOrThrow(settingsSchema.partial(), values, {
    code: 'invalid_setting',
    subject: 'A setting',
    remedy: '"stagecoach serve --help" shows what each takes.',
  });
}

export function readSettings(home: Home): Settings {
  return { ...DEFAULT_SETTINGS, ...home.read(FILE, settingsSchema.partial()) };
}

/** Changes one key. The others stay as they were written, also those of a newer version. */
export function storeSetting(home: Home, key: SettingKey, value: unknown): void {
  const checked = checkSettings({ [key]: value });
  home.write(FILE, { ...home.read(FILE, z.looseObject({})), ...checked });
}

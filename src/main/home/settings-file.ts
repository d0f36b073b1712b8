import { randomBytes } from 'node:crypto';
import fs from 'node:fs';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import {
  DEFAULT_SETTINGS,
  settingsSchema,
  type SettingKey,
  type Settings,
} from '../../shared/settings.ts';
import type { Home } from './home.ts';

/** The settings of a running host: what is stored, overridden by its flags. */
export class LiveSettings {
  current: Settings;
  /** The settings as they were when the host began to listen. */
  atStart: Settings;

  constructor(
    private readonly home: Home,
    private flags: Partial<Settings>,
  ) {
    this.current = { ...readSettings(home), ...flags };
    this.atStart = this.current;
  }

  isFlag(key: SettingKey): boolean {
    return key in this.flags;
  }

  /** Starts with these values, as if they were flags, in place of stored ones that don't work. */
  startWith(values: Partial<Settings>): void {
    this.flags = { ...this.flags, ...values };
    this.current = { ...this.current, ...values };
    this.atStart = this.current;
  }

  /** Applies a change both to the stored value and to the flag's value, which is not stored. */
  rewrite<Key extends SettingKey>(key: Key, change: (value: Settings[Key]) => Settings[Key]): void {
    const stored = readSettings(this.home)[key];
    if (change(stored) !== stored) storeSetting(this.home, key, change(stored));
    if (key in this.flags) this.flags = { ...this.flags, [key]: change(this.current[key]) };
    this.current = { ...readSettings(this.home), ...this.flags };
  }

  /** Stores a value. It is newer than any flag, so it overrides that too. */
  set(key: SettingKey, value: unknown): void {
    storeSetting(this.home, key, value);
    this.flags = Object.fromEntries(Object.entries(this.flags).filter(([flag]) => flag !== key));
    this.current = { ...readSettings(this.home), ...this.flags };
  }
}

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

/**
 * Lets the app start with a damaged settings file, so that its owner can reach the Settings screen.
 * The file is set aside and its valid settings are kept. A lost setting that protects the owner, such
 * as the API key, gets its safest value.
 */
export function repairSettings(home: Home): void {
  const written = home.readCache(FILE, z.looseObject({}));
  const isSound = (key: string): boolean =>
    written !== undefined && settingsSchema.partial().safeParse({ [key]: written[key] }).success;
  const lost = Object.keys(written ?? {}).filter((key) => !isSound(key));
  const consequence = written
    ? `Check these in Settings: ${lost.join(', ')}.`
    : 'Until you change that in Settings, this PC lends nothing, looks for no peers and has a new API key.';
  if (home.readOrSetAside(FILE, settingsSchema.partial(), consequence) !== null) return;
  // If the damaged file could not be moved aside, it must not be overwritten.
  if (fs.existsSync(home.path(FILE))) return;
  const safeguards: Partial<Settings> = {
    api_key: randomBytes(16).toString('hex'),
    contribute: 'never',
    lend_models: 'approved',
    peer_host: '127.0.0.1',
    discovery: 'off',
  };
  const settings = [
    ...Object.entries(written ?? {}).filter(([key]) => isSound(key)),
    ...Object.entries(safeguards).filter(([key]) => !isSound(key)),
  ];
  home.write(FILE, Object.fromEntries(settings));
}

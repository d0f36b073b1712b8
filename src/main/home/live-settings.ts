import type { SettingKey, Settings } from '../../shared/settings.ts';
import type { Home } from './home.ts';
import { readSettings, storeSetting } from './settings-file.ts';

/** The settings of a running host: what is stored, overridden by its flags. */
export class LiveSettings {
  current: Settings;
  /** As they were when the host began to listen. */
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

  /** Changes a stored value and a flag's alike, without storing the flag's. */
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

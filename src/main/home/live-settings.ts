import type { SettingKey, Settings } from '../../shared/settings.ts';
import type { Home } from './home.ts';
import { readSettings, storeSetting } from './settings-file.ts';

/** The settings of a running host: what is stored, overridden by its flags. */
export class LiveSettings {
  current: Settings;

  constructor(
    private readonly home: Home,
    private flags: Partial<Settings>,
  ) {
    this.current = { ...readSettings(home), ...flags };
  }

  /** Stores a value. It is newer than any flag, so it overrides that too. */
  set(key: SettingKey, value: unknown): void {
    storeSetting(this.home, key, value);
    this.flags = Object.fromEntries(Object.entries(this.flags).filter(([flag]) => flag !== key));
    this.current = { ...readSettings(this.home), ...this.flags };
  }
}

import { useState } from 'react';
import type { SettingKey, Settings } from '../../shared/settings.ts';
import { call } from './bridge.ts';
import { runTask, type TaskState } from './task.ts';

export interface Setting<Value> {
  /** While a change is on its way, the new value. */
  readonly value: Value;
  readonly set: (value: Value) => void;
  readonly state: TaskState;
  readonly needsRestart: boolean;
}

/** A setting that is stored as soon as it is changed. */
export function useSetting<Key extends SettingKey>(
  key: Key,
  stored: Settings[Key],
): Setting<Settings[Key]> {
  const [change, setChange] = useState<{ value: Settings[Key]; state: TaskState }>();
  const [needsRestart, setNeedsRestart] = useState(false);
  const set = (value: Settings[Key]): void => {
    setChange({ value, state: { phase: 'idle' } });
    void runTask(
      async () => setNeedsRestart((await call('config_set', { key, value })).restart_needed),
      // The end of an earlier change must not undo a later one.
      (state) => setChange((latest) => (latest?.value === value ? { value, state } : latest)),
    );
  };
  const value = change?.state.phase === 'running' ? change.value : stored;
  return { value, set, state: change?.state ?? { phase: 'idle' }, needsRestart };
}

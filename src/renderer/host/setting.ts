import { useState } from 'react';
import type { SettingKey, Settings } from '../../shared/settings.ts';
import { call } from './bridge.ts';
import { runTask, type TaskState } from './task.ts';

export interface Setting<Value> {
  /** While a change is on its way, the new value. */
  readonly value: Value;
  readonly set: (value: Value) => void;
  readonly state: TaskState;
  /** What the host has refused, until another value is set or `dismiss` is called. */
  readonly refused: Value | undefined;
  readonly dismiss: () => void;
}

/** A setting that is stored as soon as it is changed. */
export function useSetting<Key extends SettingKey>(
  key: Key,
  stored: Settings[Key],
): Setting<Settings[Key]> {
  const [change, setChange] = useState<{ value: Settings[Key]; state: TaskState }>();
  const set = (value: Settings[Key]): void => {
    setChange({ value, state: { phase: 'idle' } });
    void runTask(
      () => call('config_set', { key, value }),
      // The end of an earlier change must not undo a later one.
      (state) => setChange((latest) => (latest?.value === value ? { value, state } : latest)),
    );
  };
  const value = change?.state.phase === 'running' ? change.value : stored;
  const refused = change?.state.phase === 'failed' ? change.value : undefined;
  const dismiss = (): void =>
    setChange((latest) => (latest?.state.phase === 'failed' ? undefined : latest));
  return { value, set, state: change?.state ?? { phase: 'idle' }, refused, dismiss };
}

import { create } from 'zustand';
import { call } from '../host/bridge.ts';
import { runTask, type TaskState } from '../host/task.ts';

/** The state of the search. What it finds arrives in the status. */
export const useDeviceSearch = create<TaskState>(() => ({ phase: 'idle' }));

export function findDevices(refresh = false): void {
  void runTask(
    (options) => call('devices', { refresh }, options),
    (state) => useDeviceSearch.setState(state, true),
  );
}

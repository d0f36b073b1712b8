import type { Sensors } from '../../src/main/machine/sensors/sensors.ts';
import { GIB } from '../../src/shared/sizes.ts';

/** A PC whose owner, power and load a test sets, so that none depends on the machine that runs it. */
export function fakePc() {
  const state = {
    idleSeconds: 0 as number | undefined,
    isOnBattery: false,
    isMetered: false,
    availableBytes: 2 ** 50,
    othersCpuSeconds: 0,
    clockAheadMs: 0,
    vigils: 0,
    readings: 0,
    sleepListeners: new Set<() => void>(),
  };
  const counted =
    <Value>(read: () => Value) =>
    () => {
      state.readings += 1;
      return read();
    };
  const sensors: Sensors = {
    nowMs: () => Date.now() + state.clockAheadMs,
    idleSeconds: counted(() => state.idleSeconds),
    isOnBattery: counted(() => state.isOnBattery),
    isMetered: counted(() => state.isMetered),
    memory: counted(() => ({ totalBytes: 10 * GIB, availableBytes: state.availableBytes })),
    othersCpuSeconds: counted(() => state.othersCpuSeconds),
    onSleep(listener) {
      state.sleepListeners.add(listener);
      return () => state.sleepListeners.delete(listener);
    },
    keepAwake() {
      state.vigils += 1;
      return { isHeld: () => true, release: () => (state.vigils -= 1) };
    },
    close() {},
  };
  return Object.assign(state, { sensors });
}

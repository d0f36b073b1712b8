import { powerMonitor, powerSaveBlocker } from 'electron';
import type { Sensors } from '../machine/sensors/sensors.ts';

/** What a window can tell beyond the host's own sensors. */
export function windowSensors(): Partial<Sensors> {
  // There the host's own make the same calls as Electron, and know of other users' sessions too.
  if (process.platform === 'win32') return {};
  return {
    idleSeconds: () => powerMonitor.getSystemIdleTime(),
    ...(process.platform !== 'linux' && { isOnBattery: () => powerMonitor.isOnBatteryPower() }),
    onSleep(listener) {
      powerMonitor.on('suspend', listener);
      return () => powerMonitor.off('suspend', listener);
    },
    keepAwake() {
      const id = powerSaveBlocker.start('prevent-app-suspension');
      return {
        isHeld: () => powerSaveBlocker.isStarted(id),
        release: () => powerSaveBlocker.stop(id),
      };
    },
  };
}

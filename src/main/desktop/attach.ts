import { powerMonitor, powerSaveBlocker } from 'electron';
import type { Bridge } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { httpBridge } from '../../shared/http-bridge.ts';
import { serveAtSetAddress } from '../api/server.ts';
import { lockOrFindHost, type Context } from '../cli/session.ts';
import { Host } from '../host.ts';
import type { Sensors } from '../machine/sensors/sensors.ts';

export interface Attachment {
  readonly bridge: Bridge;
  close(): Promise<void>;
}

/** Builds the home's host, or attaches to the one that runs there and leaves it running. */
export async function attachToHost(
  context: Context,
  log: (line: string) => void,
): Promise<Attachment> {
  const { home, flags } = context;
  const found = await lockOrFindHost(context);
  if ('url' in found) {
    const token = home.identity().owner_token;
    return {
      bridge: async (...call) => {
        // A host that is started again may have another port, and the old port another owner.
        const url = home.runningUrl();
        if (url !== undefined) return httpBridge(url, token)(...call);
        const message = `The host at ${found.url} has stopped.`;
        throw new StagecoachError('host_unreachable', message, 'Start it again.');
      },
      close: () => Promise.resolve(),
    };
  }
  const host = await Host.open({
    home,
    unlock: found.unlock,
    flags,
    reach: 'listen',
    log,
    sensors: windowSensors(),
  });
  try {
    const server = await serveAtSetAddress(host, true);
    return { bridge: host.call, close: () => server.close().finally(() => host.close()) };
  } catch (error) {
    await host.close();
    throw error;
  }
}

/** What a window can tell beyond the host's own sensors. */
function windowSensors(): Partial<Sensors> {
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

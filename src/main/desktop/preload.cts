// A sandboxed preload must be CommonJS, and can load nothing but Electron.
import { contextBridge, ipcRenderer, webUtils } from 'electron';
import type { BridgeMessage } from '../../shared/bridge.ts';
import type { CallChannel, DesktopApi } from '../../shared/desktop-api.ts';

const CHANNEL: CallChannel = 'stagecoach:call';

const api: DesktopApi<File> = {
  call(request, onMessage) {
    const { port1, port2 } = new MessageChannel();
    port1.addEventListener('message', (event) => {
      onMessage((event as MessageEvent).data as BridgeMessage);
    });
    port1.start();
    ipcRenderer.postMessage(CHANNEL, request, [port2]);
    return () => port1.close();
  },
  pathOf: (file) => webUtils.getPathForFile(file),
};

contextBridge.exposeInMainWorld('stagecoach', api);

// A sandboxed preload must be CommonJS, and can load nothing but Electron.
import { contextBridge, ipcRenderer, webUtils } from 'electron';
import type { BridgeMessage } from '../../shared/bridge.ts';
import type {
  CallChannel,
  DesktopApi,
  OpenChannel,
  OpenRequest,
} from '../../shared/desktop-api.ts';

const CALL: CallChannel = 'stagecoach:call';
const OPEN: OpenChannel = 'stagecoach:open';

const listeners = new Set<(request: OpenRequest) => void>();
const unheard: OpenRequest[] = [];

function deliver(): void {
  if (listeners.size === 0) return;
  for (const request of unheard.splice(0)) {
    for (const listener of listeners) listener(request);
  }
}

ipcRenderer.on(OPEN, (_event, request: OpenRequest) => {
  unheard.push(request);
  deliver();
});

const api: DesktopApi<File> = {
  call(request, onMessage) {
    const { port1, port2 } = new MessageChannel();
    port1.addEventListener('message', (event) => {
      onMessage(event.data as BridgeMessage);
    });
    port1.start();
    ipcRenderer.postMessage(CALL, request, [port2]);
    return () => port1.close();
  },
  pathOf: (file) => webUtils.getPathForFile(file),
  onOpen(listener) {
    listeners.add(listener);
    // Later, so that a listener which React removes at once takes nothing with it.
    setTimeout(deliver);
    return () => void listeners.delete(listener);
  },
};

contextBridge.exposeInMainWorld('stagecoach', api);

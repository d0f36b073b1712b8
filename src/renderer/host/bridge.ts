import type { Bridge } from '../../shared/bridge.ts';
import type { DesktopApi } from '../../shared/desktop-api.ts';
import { httpBridge } from '../../shared/http-bridge.ts';
import { ipcBridge } from './ipc-bridge.ts';
import { takeOwnerToken } from './token.ts';

declare global {
  interface Window {
    readonly stagecoach?: DesktopApi<File>;
  }
}

/** Undefined in a browser. */
export const desktop = window.stagecoach;

export const ownerToken = desktop ? '' : takeOwnerToken();

export const call: Bridge = desktop ? ipcBridge(desktop) : httpBridge(location.origin, ownerToken);

import type { Bridge } from '../../shared/bridge.ts';
import type { DesktopApi } from '../../shared/desktop-api.ts';
import { ownerClient } from '../../shared/http-bridge.ts';
import { ipcBridge } from './ipc-bridge.ts';
import { tabKeyring, takeOwnerToken } from './token.ts';

declare global {
  interface Window {
    readonly stagecoach?: DesktopApi<File>;
  }
}

/** Undefined in a browser. */
export const desktop = window.stagecoach;

/** Empty unless the address had one. */
export const ownerToken = desktop ? '' : takeOwnerToken();

const overHttp = ownerClient(location.origin, tabKeyring(ownerToken));

export const call: Bridge = desktop ? ipcBridge(desktop) : overHttp.call;

/** For a browser, which can't name a file by its path. */
export const { sendFile } = overHttp;

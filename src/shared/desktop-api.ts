import type { BridgeMessage, Command } from './bridge.ts';

/** The one IPC channel. The preload can import no values, so it is held to this type instead. */
export type CallChannel = 'stagecoach:call';

export interface CallRequest {
  readonly command: Command;
  readonly parameters: unknown;
}

/** What the preload gives the page, as `window.stagecoach`. Node's types have no DOM `File`. */
export interface DesktopApi<DomFile> {
  /** Starts a call, and returns how to end it. Ending an unfinished call cancels it. */
  call(request: CallRequest, onMessage: (message: BridgeMessage) => void): () => void;
  /** Empty for a file that is not on a disk. */
  pathOf(file: DomFile): string;
}

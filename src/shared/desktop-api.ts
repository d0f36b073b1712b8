import type { BridgeMessage, Command } from './bridge.ts';

/** The IPC channels. The preload can import no values, so it is held to these types instead. */
export type CallChannel = 'stagecoach:call';
export type OpenChannel = 'stagecoach:open';

export interface CallRequest {
  readonly command: Command;
  readonly parameters: unknown;
}

/** What the system asked the app to open. Any web page can send a link: ask before joining. */
export type OpenRequest =
  | { readonly type: 'files'; readonly paths: string[] }
  | { readonly type: 'invite'; readonly invite: string };

/** What the preload gives the page, as `window.stagecoach`. Node's types have no DOM `File`. */
export interface DesktopApi<DomFile> {
  /** Starts a call, and returns how to end it. Ending an unfinished call cancels it. */
  call(request: CallRequest, onMessage: (message: BridgeMessage) => void): () => void;
  /** Empty for a file that is not on a disk. */
  pathOf(file: DomFile): string;
  /** Gives each request once, also those from before anyone listened. Returns how to stop. */
  onOpen(listener: (request: OpenRequest) => void): () => void;
}

import { pathToFileURL } from 'node:url';
import { app, net, protocol, type MessagePortMain, type Session, type WebContents } from 'electron';
import type { Bridge, BridgeMessage } from '../../shared/bridge.ts';
import type { CallChannel, CallRequest } from '../../shared/desktop-api.ts';
import { asStagecoachError } from '../../shared/errors.ts';
import { packagePath } from '../programs/installation.ts';

const CHANNEL: CallChannel = 'stagecoach:call';

// Under file:, the content policy's 'self' would mean every file on the disk.
const SCHEME = 'app';
export const PAGE_ORIGIN = `${SCHEME}://stagecoach`;

/** Holds every renderer to the sandbox and to the page it was given. Call it before the app is ready. */
export function confinePages(): void {
  // This would override --no-sandbox, without which Chromium doesn't run as root.
  if (!app.commandLine.hasSwitch('no-sandbox')) app.enableSandbox();
  app.on('web-contents-created', (_event, contents) => {
    contents.on('will-frame-navigate', (event) => event.preventDefault());
    contents.on('will-attach-webview', (event) => event.preventDefault());
    contents.setWindowOpenHandler(() => ({ action: 'deny' }));
  });
  protocol.registerSchemesAsPrivileged([
    { scheme: SCHEME, privileges: { standard: true, secure: true } },
  ]);
}

/** A page may write to the clipboard. Ours may also use the microphone, but no camera and no screen. */
function isAllowed(
  permission: string,
  { isMainFrame, requestingUrl }: { isMainFrame: boolean; requestingUrl?: string },
  media: readonly (string | undefined)[] = [],
): boolean {
  if (permission === 'clipboard-sanitized-write') return true;
  const isOurPage = isMainFrame && requestingUrl?.startsWith(`${PAGE_ORIGIN}/`) === true;
  return permission === 'media' && isOurPage && media.join() === 'audio';
}

/** Serves the UI's files to a session, and cuts that session off from all else. */
export function servePage(session: Session): void {
  const root = pathToFileURL(packagePath('dist', 'renderer')).href;
  session.protocol.handle(SCHEME, ({ url }) => {
    // A parsed URL's path has no ".." left in it, unless a separator beside it is encoded.
    const { pathname } = new URL(url);
    const isOurs = url.startsWith(`${PAGE_ORIGIN}/`) && !/%2f|%5c/i.test(pathname);
    return isOurs ? net.fetch(`${root}${pathname}`) : new Response(null, { status: 404 });
  });
  session.webRequest.onBeforeRequest(
    { urls: ['http://*/*', 'https://*/*', 'ws://*/*', 'wss://*/*'] },
    (_details, respond) => respond({ cancel: true }),
  );
  session.setPermissionCheckHandler((_contents, permission, _origin, details) =>
    isAllowed(permission, details, [details.mediaType]),
  );
  session.setPermissionRequestHandler((_contents, permission, respond, details) =>
    respond(isAllowed(permission, details, 'mediaTypes' in details ? details.mediaTypes : [])),
  );
  // Chromium downloads a dictionary for each of these languages, even with checking off.
  session.setSpellCheckerLanguages([]);
  session.setSpellCheckerEnabled(false);
}

/** Answers the calls of our own page in `contents`, and of nothing else. */
export function serveIpc(contents: WebContents, bridge: Bridge): void {
  contents.ipc.on(CHANNEL, ({ senderFrame, ports: [port] }, request: CallRequest) => {
    const isOurPage = senderFrame?.parent === null && senderFrame.origin === PAGE_ORIGIN;
    if (isOurPage && port) void answer(bridge, request, port);
    else port?.close();
  });
}

/** Each call has a port of its own, which closes when the page cancels, reloads or crashes. */
async function answer(bridge: Bridge, request: CallRequest, port: MessagePortMain): Promise<void> {
  const closed = new AbortController();
  const send = (message: BridgeMessage): void => port.postMessage(message);
  port.once('close', () => closed.abort());
  port.start();
  try {
    // The host checks the command and its parameters.
    const result = await bridge(request.command, request.parameters as never, {
      signal: closed.signal,
      onEvent: (event) => send({ event }),
    });
    send({ result });
  } catch (error) {
    send({ error: asStagecoachError(error).toBody() });
  }
}

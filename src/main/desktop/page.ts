import { pathToFileURL } from 'node:url';
import { net, protocol, type Session } from 'electron';
import { packagePath } from '../programs/installation.ts';

// Under file:, the content policy's 'self' would mean every file on the disk.
const SCHEME = 'app';
export const PAGE_ORIGIN = `${SCHEME}://stagecoach`;

/** Must be called before the app is ready. */
export function registerPageScheme(): void {
  protocol.registerSchemesAsPrivileged([
    { scheme: SCHEME, privileges: { standard: true, secure: true } },
  ]);
}

/** Serves the UI's files to a session, and cuts that session off from all else. */
export function servePage(session: Session): void {
  const root = pathToFileURL(packagePath('dist', 'renderer')).href;
  // A parsed URL's path has no ".." left in it.
  session.protocol.handle(SCHEME, ({ url }) => net.fetch(`${root}${new URL(url).pathname}`));
  session.webRequest.onBeforeRequest(
    { urls: ['http://*/*', 'https://*/*', 'ws://*/*', 'wss://*/*'] },
    (_details, respond) => respond({ cancel: true }),
  );
  const isAllowed = (permission: string): boolean => permission === 'clipboard-sanitized-write';
  session.setPermissionCheckHandler((_contents, permission) => isAllowed(permission));
  session.setPermissionRequestHandler((_contents, permission, respond) =>
    respond(isAllowed(permission)),
  );
  // Chromium downloads a dictionary for each of these languages, even with checking off.
  session.setSpellCheckerLanguages([]);
  session.setSpellCheckerEnabled(false);
}

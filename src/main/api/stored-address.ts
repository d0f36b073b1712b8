import { asStagecoachError } from '../../shared/errors.ts';
import { DEFAULT_SETTINGS, isLoopback } from '../../shared/settings.ts';
import type { Host } from '../host.ts';
import { serveHttp, type HttpServer } from './server.ts';

/**
 * Serves at the address that is set. A stored one may no longer work, as on a laptop in another
 * network, and must not lock the owner out of the page where it is changed: then loopback serves.
 * With `takesAnyPort`, a port that another program holds doesn't stop it either.
 */
export async function serveAtSetAddress(host: Host, takesAnyPort: boolean): Promise<HttpServer> {
  const { settings, home } = host;
  const wanted = settings.current;
  const mayLeaveAddress = !settings.isFlag('host') && !isLoopback(wanted.host);
  const names = mayLeaveAddress ? [wanted.host, DEFAULT_SETTINGS.host] : [wanted.host];
  const ports = takesAnyPort ? [wanted.port, 0] : [wanted.port];
  const failures: unknown[] = [];
  for (const name of names) {
    for (const port of ports) {
      try {
        const server = await serveHttp(host, { host: name, port });
        if (name !== wanted.host) {
          const { message } = asStagecoachError(failures[0]);
          home.notices.add(`${message} So the API serves only this PC. Check its address setting.`);
        }
        return server;
      } catch (error) {
        failures.push(error);
      }
    }
  }
  throw failures[0];
}

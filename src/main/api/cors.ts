import type { FastifyInstance, FastifyReply } from 'fastify';
import { admitsOrigin, type AccessRules, type Audience } from './access.ts';

/** How long a browser may go on without asking again. The request itself is always checked. */
const PREFLIGHT_SECONDS = 600;

/** Lets a page of an allowed origin read the reply. */
export function shareWithOrigin(
  rules: AccessRules,
  audience: Audience,
  origin: string | undefined,
  { raw }: FastifyReply,
): void {
  // On the raw reply, because a stream is written past Fastify and its CORS plugin.
  raw.setHeader('vary', 'origin');
  if (origin === undefined || !admitsOrigin(rules, audience, origin)) return;
  raw.setHeader('access-control-allow-origin', origin);
  raw.setHeader('access-control-expose-headers', '*');
}

export function preflightRoute(app: FastifyInstance): void {
  app.options('*', ({ headers }, reply) =>
    reply
      .code(204)
      .headers({
        // Tells `stagecoach query` that this server answers here however busy it is.
        server: 'stagecoach',
        'access-control-allow-methods': 'GET, POST',
        // Echoed, because a wildcard leaves out Authorization.
        'access-control-allow-headers': headers['access-control-request-headers'] ?? '',
        // Chromium asks for this before a public site may call loopback.
        'access-control-allow-private-network': 'true',
        'access-control-max-age': PREFLIGHT_SECONDS,
      })
      .send(),
  );
}

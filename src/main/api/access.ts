import { createHash, timingSafeEqual } from 'node:crypto';
import type { IncomingHttpHeaders } from 'node:http';
import type { FastifyInstance, FastifyReply } from 'fastify';
import { StagecoachError } from '../../shared/errors.ts';
import { isLoopback, parseOrigin } from '../../shared/settings.ts';

/** How long a browser may cache a preflight's answer. Each request is still checked. */
const PREFLIGHT_SECONDS = 600;

function isSecret(given: unknown, secret: string | null): boolean {
  const digest = (text: string): Buffer => createHash('sha256').update(text).digest();
  if (secret === null || typeof given !== 'string') return false;
  return timingSafeEqual(digest(given), digest(secret));
}

export interface AccessRules {
  readonly ownerToken: string;
  /** Whether the server listens on loopback alone. */
  readonly isLocal: boolean;
  // These two are functions, because the owner can change the settings while the server runs.
  readonly apiKey: () => string | null;
  readonly allowedOrigins: () => readonly string[];
}

/**
 * Whom a route is for. `page` is the UI's static files, which hold nothing private. `preflight` is
 * the question that a browser asks before a client's request, and it never carries the API key.
 */
export type Audience = 'owner' | 'client' | 'preflight' | 'page';

/** Whether pages of another origin may use a route. They may never use the owner's routes. */
function admitsOrigin(rules: AccessRules, audience: Audience, origin: string): boolean {
  if (audience !== 'client' && audience !== 'preflight') return false;
  return rules.allowedOrigins().some((text) => text === '*' || parseOrigin(text) === origin);
}

export function notOwner(): StagecoachError {
  const remedy = 'Open the address that "stagecoach serve" prints.';
  return new StagecoachError('unauthorized', "This route needs the owner's token.", remedy);
}

/** Throws unless a request may use a route meant for `audience`. */
export function checkAccess(
  rules: AccessRules,
  audience: Audience,
  headers: IncomingHttpHeaders,
): void {
  const { host = '', origin } = headers;
  const bearer = /^Bearer\s+(.+)$/i.exec(headers.authorization ?? '')?.[1];
  const isOwner = isSecret(bearer, rules.ownerToken);
  const apiKey = rules.apiKey();
  // Anthropic's clients send the key in a header of their own.
  const hasKey = isOwner || isSecret(bearer, apiKey) || isSecret(headers['x-api-key'], apiKey);
  const forbidden = (what: string, remedy: string): StagecoachError =>
    new StagecoachError('forbidden', `The ${what} is not this server's.`, remedy);
  const isForeign = origin !== undefined && origin !== `http://${host}`;
  // A web page can make the owner's browser call loopback, under its own origin or a rebound name.
  if (isForeign && !hasKey && !admitsOrigin(rules, audience, origin))
    throw forbidden(`Origin "${origin}"`, 'Its owner can open the API to it with --allow-origin.');
  if (rules.isLocal && !hasKey && !isLoopback(host.replace(/:\d+$/, '')))
    throw forbidden(`Host "${host}"`, 'Use its own address, or an API key.');
  if (audience === 'owner' && !isOwner) throw notOwner();
  // Beyond loopback, taking the key away must not open the API.
  const needsKey = apiKey !== null || !rules.isLocal;
  if (audience === 'client' && needsKey && !hasKey) {
    const message = 'The API key is missing or wrong.';
    throw new StagecoachError('unauthorized', message, 'Send it as a bearer token.');
  }
}

/** Lets a page of an allowed origin read the reply. */
export function shareWithOrigin(
  rules: AccessRules,
  audience: Audience,
  origin: string | undefined,
  { raw }: FastifyReply,
): void {
  // Set on the raw reply, because streams bypass Fastify, and so would miss its CORS plugin.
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
        // `stagecoach query` reads this, and then uses preflights to see that the server is alive.
        server: 'stagecoach',
        'access-control-allow-methods': 'GET, POST, DELETE',
        // Echoed, because a wildcard leaves out Authorization.
        'access-control-allow-headers': headers['access-control-request-headers'] ?? '',
        // Chromium asks for this before a public site may call loopback.
        'access-control-allow-private-network': 'true',
        'access-control-max-age': PREFLIGHT_SECONDS,
      })
      .send(),
  );
}

import type { AddressInfo } from 'node:net';
import fastifyStatic from '@fastify/static';
import Fastify, { type FastifyInstance } from 'fastify';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { formatAddress, isLoopback, type Address } from '../../shared/settings.ts';
import type { Host } from '../host.ts';
import { packagePath } from '../programs/installation.ts';
import { checkAccess, preflightRoute, shareWithOrigin, type Audience } from './access.ts';
import { BODY_LIMITS, takeJson } from './bodies.ts';
import { completionRoutes } from './completions.ts';
import { embeddingRoutes } from './embeddings.ts';
import { failureOf } from './failures.ts';
import { inferenceRoutes } from './inference.ts';
import { informationRoutes } from './information.ts';
import { Intake, outlastRefusedBodies, takeTurns } from './intake.ts';
import { downloadRoute } from './meshnet/download.ts';
import { forwardRoute } from './meshnet/forward.ts';
import { stepRoute } from './meshnet/infer.ts';
import { metricsRoute } from './metrics.ts';
import { openApiRoute } from './openapi/document.ts';
import { ownerRoutes } from './owner.ts';
import { profileRoutes } from './profile.ts';
import { Traffic } from './traffic.ts';

/** Room for the longest model name, percent-encoded. */
const MAX_NAME_IN_URL = 4096;
/** Above the longest queue that can be set. */
const MAX_CONNECTIONS = 16_384;

export interface HttpServer {
  readonly url: string;
  /** The UI's address, with the owner's token in the fragment, which browsers never send. */
  readonly uiUrl: string;
  /** Those for clients, each as `METHOD PATH`. */
  readonly routes: readonly string[];
  close(): Promise<void>;
}

/** Serves a host's API and UI, and tells other commands on its home where. */
export async function serveHttp(
  host: Host,
  address: Address = host.settings.current,
): Promise<HttpServer> {
  const rules = {
    ownerToken: host.home.identity().owner_token,
    apiKey: () => host.settings.current.api_key,
    isLocal: isLoopback(address.host),
    allowedOrigins: () => host.settings.current.allow_origin,
  };
  if (!rules.isLocal && rules.apiKey() === null) {
    const message = `The address ${address.host} is beyond loopback, where anyone could use this PC.`;
    throw new StagecoachError('invalid_setting', message, 'Set --api-key too.');
  }
  const app = Fastify({
    bodyLimit: BODY_LIMITS.json,
    forceCloseConnections: true,
    routerOptions: { maxParamLength: MAX_NAME_IN_URL },
  });
  app.server.maxConnections = MAX_CONNECTIONS;
  takeTurns(app);
  outlastRefusedBodies(app);
  takeJson(app);
  const intake = new Intake();
  app.setErrorHandler((error, request, reply) => {
    const { status, body } = failureOf(error, request, reply);
    return reply.code(status).send(body);
  });
  const traffic = new Traffic(host.profiler);
  app.setNotFoundHandler(({ method, url }) => {
    throw new StagecoachError(
      'not_found',
      `There is no route ${method} ${url}.`,
      'See docs/api.md.',
    );
  });
  const routes: string[] = [];
  const serveTo = (audience: Audience, addRoutes: (scope: FastifyInstance) => unknown): unknown =>
    app.register(async (scope) => {
      if (audience === 'client') {
        traffic.watch(scope);
        intake.watch(scope);
        scope.addHook('onRoute', ({ method, url }) => {
          if (method !== 'HEAD') routes.push(`${String(method)} ${url}`);
        });
      }
      scope.addHook('onRequest', ({ headers }, reply) =>
        Promise.resolve().then(() => {
          shareWithOrigin(rules, audience, headers.origin, reply);
          checkAccess(rules, audience, headers);
        }),
      );
      await addRoutes(scope);
    });
  serveTo('client', (scope) => completionRoutes(scope, host));
  serveTo('client', (scope) => embeddingRoutes(scope, host));
  serveTo('client', (scope) => inferenceRoutes(scope, host, intake));
  serveTo('client', (scope) => informationRoutes(scope, host, traffic));
  serveTo('client', (scope) => meshnetRoutes(scope, host, intake));
  serveTo('client', (scope) => metricsRoute(scope, host, traffic));
  serveTo('client', (scope) => profileRoutes(scope, host));
  serveTo('client', openApiRoute);
  serveTo('preflight', preflightRoute);
  void app.register((scope, _options, done) => {
    ownerRoutes(scope, host, rules);
    done();
  });
  serveTo('page', (scope) =>
    scope.register(fastifyStatic, {
      root: packagePath('dist', 'renderer'),
      setHeaders: (response) => void response.setHeader('x-frame-options', 'DENY'),
    }),
  );

  await app.listen({ host: address.host, port: address.port }).catch((error: unknown) => {
    const message = `${formatAddress(address)} can't be served: ${messageOf(error)}.`;
    throw new StagecoachError(
      'address_unavailable',
      message,
      'Choose another --host or --port; port 0 takes a free one.',
    );
  });
  const { port } = app.server.address() as AddressInfo;
  const url = `http://${formatAddress({ host: ['0.0.0.0', '::'].includes(address.host) ? '127.0.0.1' : address.host, port })}`;
  host.url = url;
  host.home.announce(url);
  return {
    url,
    routes,
    uiUrl: `${url}/#token=${rules.ownerToken}`,
    async close() {
      host.home.announce(undefined);
      await app.close();
    },
  };
}

/** Meshnet's routes. They answer 404 while the host has no shard. */
async function meshnetRoutes(app: FastifyInstance, host: Host, intake: Intake): Promise<void> {
  downloadRoute(app, host);
  stepRoute(app, host);
  // In a scope of its own, because it takes bytes and not JSON.
  await app.register((scope, _options, done) => {
    forwardRoute(scope, host, intake);
    done();
  });
}

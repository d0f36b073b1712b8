import type { AddressInfo } from 'node:net';
import fastifyStatic from '@fastify/static';
import Fastify, { type FastifyInstance } from 'fastify';
import { asStagecoachError, messageOf, StagecoachError } from '../../shared/errors.ts';
import {
  DEFAULT_SETTINGS,
  formatAddress,
  isLoopback,
  type Address,
} from '../../shared/settings.ts';
import type { Host } from '../host.ts';
import { packagePath } from '../programs/installation.ts';
import { checkAccess, preflightRoute, shareWithOrigin, type Audience } from './access.ts';
import { messageRoutes } from './anthropic/routes.ts';
import { BODY_LIMITS, takeJson } from './bodies.ts';
import { rerankRoutes } from './cohere/rerank.ts';
import { taskRoutes } from './huggingface/tasks.ts';
import { Intake, outlastRefusedBodies, takeTurns } from './intake.ts';
import { kserveRoutes } from './kserve/routes.ts';
import { downloadRoute, forwardRoute, stepRoute } from './meshnet/routes.ts';
import { metricsRoute, Traffic } from './metrics.ts';
import { ollamaRoutes } from './ollama/routes.ts';
import { responseRoutes } from './openai-responses/routes.ts';
import { ApiBatches } from './openai/batches.ts';
import { completionRoutes } from './openai/completions.ts';
import { embeddingRoutes } from './openai/embeddings.ts';
import { fileRoutes } from './openai/files.ts';
import { modelRoutes } from './openai/models.ts';
import { speechRoutes } from './openai/speech.ts';
import { transcriptionRoutes } from './openai/transcriptions.ts';
import { OpenApi } from './openapi.ts';
import { ownerRoutes } from './owner.ts';
import { failWith } from './responses.ts';
import { statusRoutes } from './status.ts';
import { tokenRoutes } from './vllm/tokens.ts';

/** Enough for the longest model name, percent-encoded. */
const MAX_NAME_IN_URL = 4096;
/** More than the longest queue that can be set. */
const MAX_CONNECTIONS = 16_384;

export interface HttpServer {
  readonly url: string;
  /** The UI's address, with the owner's token in the fragment, which browsers never send. */
  readonly uiUrl: string;
  close(): Promise<void>;
}

function noSchemas(): never {
  throw new Error('No route may give Fastify a schema');
}

/** Serves a host's API and UI, and notes the address in its home for other commands to find. */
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
    // Routes parse with zod. Left alone, Fastify would load its own compilers all the same.
    schemaController: {
      compilersFactory: { buildValidator: noSchemas, buildSerializer: noSchemas },
    },
    routerOptions: { maxParamLength: MAX_NAME_IN_URL },
  });
  app.server.maxConnections = MAX_CONNECTIONS;
  takeTurns(app);
  outlastRefusedBodies(app);
  takeJson(app);
  app.setErrorHandler((thrown, request, reply) => reply.send(failWith(thrown, request, reply)));
  app.setNotFoundHandler(({ method, url }) => {
    const message = `There is no route ${method} ${url}.`;
    throw new StagecoachError('not_found', message, 'See docs/api.md.');
  });

  const [intake, traffic, openApi] = [new Intake(), new Traffic(host.profiler), new OpenApi()];
  // Each group of routes gets a scope of its own, in which it can choose how bodies are read.
  const serveTo = (audience: Audience, addRoutes: (scope: FastifyInstance) => unknown): unknown =>
    app.register(async (scope) => {
      if (audience === 'client') {
        traffic.watch(scope);
        intake.watch(scope);
      }
      scope.addHook('onRequest', ({ headers }, reply) =>
        Promise.resolve().then(() => {
          shareWithOrigin(rules, audience, headers.origin, reply);
          checkAccess(rules, audience, headers);
        }),
      );
      await addRoutes(scope);
    });
  const serveClients = (tag: string, addRoutes: (scope: FastifyInstance) => void): unknown =>
    serveTo('client', (scope) => {
      openApi.watch(scope, tag);
      addRoutes(scope);
    });
  serveClients('Text', (scope) => completionRoutes(scope, host));
  serveClients('Text', (scope) => embeddingRoutes(scope, host));
  serveClients('Text', (scope) => rerankRoutes(scope, host));
  serveClients('Text', (scope) => tokenRoutes(scope, host));
  serveClients('Responses', (scope) => responseRoutes(scope, host));
  serveClients('Anthropic', (scope) => messageRoutes(scope, host));
  serveClients('Ollama', (scope) => ollamaRoutes(scope, host));
  serveClients('Tasks', (scope) => taskRoutes(scope, host));
  serveClients('Tasks', (scope) => transcriptionRoutes(scope, host, intake));
  const batches = new ApiBatches(app, host, openApi);
  serveClients('Batches', (scope) => fileRoutes(scope, batches.files, () => batches.sweep()));
  serveClients('Batches', (scope) => batches.addRoutes(scope));
  serveClients('Tasks', (scope) => speechRoutes(scope, host));
  serveClients('Server', (scope) => modelRoutes(scope, host));
  serveClients('Server', (scope) => statusRoutes(scope, host, traffic));
  serveClients('Server', (scope) => metricsRoute(scope, host, traffic));
  serveClients('Server', (scope) => openApi.serve(scope));
  serveClients('Tensors', (scope) => kserveRoutes(scope, host, intake));
  serveClients('Meshnet', (scope) => forwardRoute(scope, host, intake));
  serveClients('Meshnet', (scope) => downloadRoute(scope, host));
  serveClients('Meshnet', (scope) => stepRoute(scope, host));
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
    const remedy = 'Choose another --host or --port; port 0 takes a free one.';
    throw new StagecoachError('address_unavailable', message, remedy);
  });
  const { port } = app.server.address() as AddressInfo;
  const isAny = ['0.0.0.0', '::'].includes(address.host);
  const url = `http://${formatAddress({ host: isAny ? '127.0.0.1' : address.host, port })}`;
  host.url = url;
  host.home.announce(url);
  batches.open();
  return {
    url,
    uiUrl: `${url}/#token=${rules.ownerToken}`,
    async close() {
      host.home.announce(undefined);
      await batches.close();
      await app.close();
    },
  };
}

/**
 * Serves at the address in the settings. A stored address may no longer work, as when a laptop has
 * moved to another network. The server then falls back to loopback, so that the owner can reach the
 * page where the address is changed. With `takesAnyPort`, it also falls back to any free port.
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

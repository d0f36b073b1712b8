// The routes for whoever operates a server: its health, what it is doing, and profiling.
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { errorBodySchema } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import type { Host } from '../host.ts';
import { VERSION } from '../programs/installation.ts';
import { BODY_LIMITS, takeBytes } from './bodies.ts';
import type { Traffic } from './metrics.ts';
import { rankedModels } from './openai/models.ts';
import { documented } from './openapi.ts';

const healthSchema = z.object({
  status: z.enum(['ok', 'unavailable']),
  healthy: z.boolean(),
});

const readinessSchema = healthSchema.extend({
  error: errorBodySchema.omit({ proposal: true }).optional().describe("Why workers don't start"),
});

const versionSchema = z.object({ version: z.string() });

const serverInfoSchema = versionSchema.extend({
  server_type: z.literal('stagecoach'),
  active_requests: z.int().describe('POST requests that run or wait'),
  uptime_seconds: z.number(),
  model_path: z.string().nullable().describe("The name of the shard's model, or else of the first"),
  scheduler_info: z.object({
    active_sequences: z.int(),
    waiting_requests: z.int(),
    max_queue: z.int(),
    tokens_per_s: z.number(),
    routes: z.array(
      z.object({
        model: z.string(),
        state: z.enum(['loading', 'ready']),
        stages: z.array(
          z.object({
            name: z.string(),
            layers: z.array(z.int()).readonly().nullable().describe('A half-open range'),
            device: z.string(),
            peer: z.string().nullable(),
          }),
        ),
      }),
    ),
  }),
  shard: z
    .object({
      model: z.string(),
      shard_start: z.int(),
      shard_end: z.int(),
      hidden_size: z.int(),
      context: z.int(),
      sessions: z.int(),
      max_sessions: z.int(),
    })
    .nullable(),
});
type ServerInfo = z.infer<typeof serverInfoSchema>;

const okSchema = z.object({ status: z.literal('ok') });
const traceSchema = okSchema.extend({
  trace_path: z.string().describe("A Chrome trace, on the server's disk"),
});

function schedulerInfoOf(host: Host): ServerInfo['scheduler_info'] {
  const routes = host.routes.status();
  return {
    // A sequence has a slot in every stage of its route, and the first is always on this host.
    active_sequences: sum(routes.map(({ stages }) => stages[0]?.active_sequences ?? 0)),
    waiting_requests: host.engine.waiting,
    max_queue: host.settings.current.max_queue,
    tokens_per_s: host.generator.tokens.perSecond,
    routes: routes.map(({ model, state, stages }) => ({
      model,
      state,
      stages: stages.map(({ name, layers, device, peer }) => ({
        ...{ name, layers, device },
        peer: peer?.name ?? null,
      })),
    })),
  };
}

function shardInfoOf({ shard: { loaded } }: Host): ServerInfo['shard'] {
  if (!loaded) return null;
  return {
    model: loaded.model.name,
    shard_start: loaded.name.first,
    shard_end: loaded.name.last,
    hidden_size: loaded.model.manifest.hidden_size,
    context: loaded.context,
    sessions: loaded.sessionCount,
    max_sessions: loaded.slots,
  };
}

export function statusRoutes(app: FastifyInstance, host: Host, traffic: Traffic): void {
  const startMs = performance.now();
  const health = (healthy: boolean): z.infer<typeof healthSchema> => ({
    status: healthy ? 'ok' : 'unavailable',
    healthy,
  });
  const up = documented('Whether the server is up', { reply: healthSchema });
  app.get('/health', up, () => health(true));
  const schemas = { reply: healthSchema, failure: readinessSchema };
  const readiness = documented('503 until a model can be served', schemas);
  app.get('/readiness', readiness, async (_request, reply) => {
    const { stages, shard } = host;
    // If a stage is running, the host can serve, even if new workers would fail to start.
    const fault = stages.list().length > 0 ? undefined : await stages.health.check();
    if (fault) return reply.code(503).send({ ...health(false), error: fault.toBody() });
    const isReady =
      shard.loaded !== undefined || (await rankedModels(host)).some(({ canServe }) => canServe);
    return reply.code(isReady ? 200 : 503).send(health(isReady));
  });
  const version = documented("The server's version", { reply: versionSchema });
  app.get('/version', version, (): z.infer<typeof versionSchema> => ({ version: VERSION }));
  const info = documented('What the server is doing', { reply: serverInfoSchema });
  app.get('/server_info', info, async (): Promise<ServerInfo> => {
    const model = host.shard.loaded?.model ?? (await rankedModels(host))[0]?.model;
    return {
      version: VERSION,
      server_type: 'stagecoach',
      active_requests: traffic.active,
      uptime_seconds: (performance.now() - startMs) / 1000,
      model_path: model?.name ?? null,
      scheduler_info: schedulerInfoOf(host),
      shard: shardInfoOf(host),
    };
  });

  // Benchmark tools send a whole generation request to the next two routes, or no body at all.
  takeBytes(app, BODY_LIMITS.json);
  const start = documented('Starts to record every run and transfer', { reply: okSchema });
  app.post('/start_profile', start, (): z.infer<typeof okSchema> => {
    host.profiler.start();
    return { status: 'ok' };
  });
  const stop = documented('Writes what was recorded as a Chrome trace', { reply: traceSchema });
  app.post('/stop_profile', stop, async (): Promise<z.infer<typeof traceSchema>> => {
    return { status: 'ok', trace_path: await host.profiler.stop() };
  });
}

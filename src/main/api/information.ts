import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { errorBodySchema } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import type { Host } from '../host.ts';
import type { Model } from '../models/manifest.ts';
import { VERSION } from '../programs/installation.ts';
import type { Traffic } from './traffic.ts';

export const healthSchema = z.object({
  status: z.enum(['ok', 'unavailable']),
  healthy: z.boolean(),
});

export const readinessSchema = healthSchema.extend({
  error: errorBodySchema.omit({ proposal: true }).optional().describe("Why workers don't start"),
});

export const versionSchema = z.object({ version: z.string() });

export const modelSchema = z.object({
  id: z.string(),
  object: z.literal('model'),
  created: z.int(),
  owned_by: z.string(),
  kind: z.enum(['graph', 'stage_graph', 'language']),
});
type ModelEntry = z.infer<typeof modelSchema>;

export const modelListSchema = z.object({ object: z.literal('list'), data: z.array(modelSchema) });

export const serverInfoSchema = versionSchema.extend({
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

async function survey({ library, routes }: Host): Promise<{ model: Model; canServe: boolean }[]> {
  const surveyed = await Promise.all(
    (await library.models()).map(async (model) => ({
      model,
      canServe: await routes.canServe(model),
    })),
  );
  // Clients take the first entry when none is named.
  const rank = ({ model, canServe }: (typeof surveyed)[number]): number =>
    (model.manifest.kind === 'language' ? 0 : 2) + (canServe ? 0 : 1);
  return surveyed.sort((a, b) => rank(a) - rank(b));
}

function entryOf({ store }: Host, { name, manifest }: Model): ModelEntry {
  const addedAt = store.entries().find((entry) => entry.name === name)?.added_at;
  return {
    id: name,
    object: 'model',
    created: addedAt === undefined ? 0 : Math.floor(Date.parse(addedAt) / 1000),
    owned_by: 'stagecoach',
    kind: manifest.kind,
  };
}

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

/** The routes that say what the host is and what it can serve. */
export function informationRoutes(app: FastifyInstance, host: Host, traffic: Traffic): void {
  const startMs = performance.now();
  const health = (healthy: boolean): z.infer<typeof healthSchema> => ({
    status: healthy ? 'ok' : 'unavailable',
    healthy,
  });
  const listModels = async (): Promise<z.infer<typeof modelListSchema>> => ({
    object: 'list',
    data: (await survey(host)).map(({ model }) => entryOf(host, model)),
  });

  app.get('/health', () => health(true));
  app.get('/readiness', async (_request, reply) => {
    const { stages, shard } = host;
    // A stage that runs already can serve, whatever becomes of new workers.
    const fault = stages.list().length > 0 ? undefined : await stages.health.check();
    if (fault) return reply.code(503).send({ ...health(false), error: fault.toBody() });
    const isReady =
      shard.loaded !== undefined || (await survey(host)).some(({ canServe }) => canServe);
    return reply.code(isReady ? 200 : 503).send(health(isReady));
  });
  app.get('/version', (): z.infer<typeof versionSchema> => ({ version: VERSION }));
  app.get('/server_info', async (): Promise<ServerInfo> => {
    const model = host.shard.loaded?.model ?? (await survey(host))[0]?.model;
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
  app.get('/v1/models', listModels);
  app.get('/models', listModels);
  // A wildcard, because a name may have slashes, and not every client encodes them.
  app.get<{ Params: { '*': string } }>('/v1/models/*', async ({ params: { '*': name } }) => {
    if (name === '') return listModels();
    const listed = (await host.library.models()).find((model) => model.name === name);
    return entryOf(host, listed ?? (await host.store.model(name)));
  });
}

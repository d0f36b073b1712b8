import type { FastifyInstance } from 'fastify';
import type { Host } from '../host.ts';
import type { Model } from '../models/manifest.ts';
import { VERSION } from '../programs/installation.ts';

/** The routes that say what the host is and what it can serve. */
export function informationRoutes(app: FastifyInstance, host: Host): void {
  const survey = async (): Promise<{ model: Model; canServe: boolean }[]> =>
    Promise.all(
      (await host.library.models()).map(async (model) => ({
        model,
        canServe: await host.routes.canServe(model),
      })),
    );

  const listModels = async (): Promise<object> => {
    const addedAt = new Map(
      host.store.entries().map(({ name, added_at }) => [name, Date.parse(added_at)]),
    );
    // Clients take the first entry when none is named.
    const rank = ({ model, canServe }: { model: Model; canServe: boolean }): number =>
      (model.manifest.kind === 'language' ? 0 : 2) + (canServe ? 0 : 1);
    const data = (await survey())
      .sort((a, b) => rank(a) - rank(b))
      .map(({ model }) => ({
        id: model.name,
        object: 'model',
        created: Math.floor((addedAt.get(model.name) ?? 0) / 1000),
        owned_by: 'stagecoach',
        kind: model.manifest.kind,
      }));
    return { object: 'list', data };
  };

  app.get('/health', () => ({ status: 'ok', healthy: true }));
  app.get('/version', () => ({ version: VERSION }));
  app.get('/v1/models', listModels);
  app.get('/models', listModels);
  app.get('/readiness', async (_request, reply) => {
    const healthy = (await survey()).some(({ canServe }) => canServe);
    return reply
      .code(healthy ? 200 : 503)
      .send({ status: healthy ? 'ok' : 'unavailable', healthy });
  });
}

import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import type { Host } from '../../host.ts';
import { baseOf } from '../../host/adapters.ts';
import { baseIdOf } from '../../models/adapter.ts';
import { isAdapter, type Model } from '../../models/manifest.ts';
import { tasksOf } from '../../tasks/tasks.ts';
import { documented } from '../openapi.ts';

const modelSchema = z.object({
  id: z.string(),
  object: z.literal('model'),
  created: z.int(),
  owned_by: z.string(),
  kind: z.enum(['graph', 'stage_graph', 'language', 'adapter']),
  parent: z.string().optional().describe("Of an adapter: its base's name, or else its id"),
  tasks: z.array(z.string()).describe("By Hugging Face's names, such as text-generation"),
});
const listSchema = z.object({ object: z.literal('list'), data: z.array(modelSchema) });

/**
 * Every model, with whether it can be served now. Many clients simply take the first of the list,
 * so the models that generate text come first, and among those the ones that can be served. Adapters
 * follow their like.
 */
export async function rankedModels(host: Host): Promise<{ model: Model; canServe: boolean }[]> {
  const models = await host.library.models();
  const entries = await Promise.all(
    models.map(async (model) => {
      const baseId = baseIdOf(model.manifest);
      const placed = baseId === undefined ? model : models.find(({ id }) => id === baseId);
      return { model, canServe: placed !== undefined && (await host.routes.canServe(placed)) };
    }),
  );
  const rank = ({ model, canServe }: (typeof entries)[number]): number =>
    (tasksOf(model.manifest).includes('text-generation') ? 0 : 4) +
    (canServe ? 0 : 2) +
    (isAdapter(model.manifest) ? 1 : 0);
  return entries.sort((a, b) => rank(a) - rank(b));
}

function entryOf(host: Host, { name, manifest }: Model): z.infer<typeof modelSchema> {
  const base = baseOf(host, manifest);
  const addedAt = host.store.entries().find((entry) => entry.name === name)?.added_at;
  return {
    id: name,
    object: 'model',
    created: addedAt === undefined ? 0 : Math.floor(Date.parse(addedAt) / 1000),
    owned_by: 'stagecoach',
    kind: manifest.kind,
    parent: base && (base.name ?? base.id),
    tasks: tasksOf(manifest),
  };
}

export function modelRoutes(app: FastifyInstance, host: Host): void {
  const list = async (): Promise<z.infer<typeof listSchema>> => ({
    object: 'list',
    data: (await rankedModels(host)).map(({ model }) => entryOf(host, model)),
  });
  const summary = 'The models; language models that can be served come first';
  for (const path of ['/v1/models', '/models'])
    app.get(path, documented(summary, { reply: listSchema }), list);
  // A wildcard, because a name may have slashes, and not every client encodes them.
  const options = documented('One model', { path: '/v1/models/:name', reply: modelSchema });
  app.get<{ Params: { '*': string } }>('/v1/models/*', options, async ({ params }) => {
    const name = params['*'];
    if (name === '') return list();
    const listed = (await host.library.models()).find((model) => model.name === name);
    return entryOf(host, listed ?? (await host.store.model(name)));
  });
}

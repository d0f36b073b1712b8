// Ollama's routes about models, and its way to name them.
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { Host } from '../../host.ts';
import { baseIdOf } from '../../models/adapter.ts';
import {
  blobsOf,
  isTextDecoder,
  layerCount,
  totalBytes,
  type Model,
} from '../../models/manifest.ts';
import { contextOf } from '../../placement/demand.ts';
import { VERSION } from '../../programs/installation.ts';
import { tasksOf } from '../../tasks/tasks.ts';
import { rankedModels } from '../openai/models.ts';
import { documented } from '../openapi.ts';
import { clientGone } from '../responses.ts';
import { readRequest } from '../translated-requests.ts';
import { failureSchema as failure } from './writer.ts';

/** Clients turn tools and thoughts on by Ollama's version. This one has all that is served here, and no more. */
const OLLAMA_VERSION = '0.12.11';
const LATEST = ':latest';
/** A manifest doesn't say which family its model is of. Clients use this word only to find keys in `model_info`. */
const ARCHITECTURE = 'stagecoach';
/** Stands for "never", since a model's `expires_at` must be a time. */
const FAR_FUTURE_MS = Date.UTC(2318, 0);

const CAPABILITIES: Readonly<Record<string, readonly string[]>> = {
  'text-generation': ['completion', 'tools'],
  'image-text-to-text': ['vision'],
  'feature-extraction': ['embedding'],
};

const detailsSchema = z.object({
  parent_model: z.string(),
  format: z.string(),
  family: z.string(),
  families: z.array(z.string()),
  parameter_size: z.string(),
  quantization_level: z.string(),
});
const entrySchema = z.object({
  name: z.string(),
  model: z.string(),
  modified_at: z.string(),
  size: z.number(),
  digest: z.string(),
  details: detailsSchema,
});
const runningSchema = entrySchema.extend({
  size_vram: z.number(),
  expires_at: z.string(),
  context_length: z.int(),
});
const shownSchema = entrySchema.pick({ modified_at: true, details: true }).extend({
  capabilities: z.array(z.string()),
  model_info: z.record(z.string(), z.unknown()),
  parameters: z.string(),
  template: z.string(),
  modelfile: z.string(),
});
const namedSchema = z.object({ model: z.string().nullish(), name: z.string().nullish() });

/** Our name of the model that a client means. In Ollama, `NAME` and `NAME:latest` are the same. */
export async function nameOf({ store, library }: Host, given: string): Promise<string> {
  const bare = given.endsWith(LATEST) ? given.slice(0, -LATEST.length) : given;
  const names = [given, bare, bare + LATEST];
  const stored = names.find((name) => store.has(name));
  if (stored !== undefined) return stored;
  const shared = (await library.models()).map(({ name }) => name);
  return names.find((name) => shared.includes(name)) ?? bare;
}

/** The model whose layers run for this one. */
function runnerOf(model: Model, models: readonly Model[]): Model {
  return models.find(({ id }) => id === baseIdOf(model.manifest)) ?? model;
}

function capabilitiesOf({ manifest }: Model): string[] {
  return tasksOf(manifest).flatMap((task) => CAPABILITIES[task] ?? []);
}

function entryOf({ store }: Host, { name, id, manifest }: Model): z.infer<typeof entrySchema> {
  const tagged = name.includes(':') ? name : name + LATEST;
  return {
    ...{ name: tagged, model: tagged, digest: id, size: totalBytes(blobsOf(manifest)) },
    modified_at: store.has(name) ? store.entry(name).added_at : new Date(0).toISOString(),
    details: {
      ...{ parent_model: '', format: 'onnx', family: ARCHITECTURE, families: [ARCHITECTURE] },
      ...{ parameter_size: '', quantization_level: '' },
    },
  };
}

async function running(host: Host): Promise<z.infer<typeof runningSchema>[]> {
  const settings = host.settings.current;
  const models = await host.store.models();
  return host.routes.status().flatMap(({ model: name, stages }) => {
    const model = models.find((one) => one.name === name);
    if (!model || capabilitiesOf(model).length === 0) return [];
    const here = stages.filter(({ peer }) => peer === null);
    const bytesOf = (some: typeof here): number =>
      sum(some.map((stage) => Math.max(stage.rss_bytes, stage.device_memory_bytes ?? 0)));
    const expiresAtMs = Math.min(Date.now() + host.routes.msUntilUnloaded(name), FAR_FUTURE_MS);
    return {
      ...entryOf(host, model),
      size: bytesOf(here),
      size_vram: bytesOf(here.filter(({ device }) => device !== 'cpu')),
      expires_at: new Date(expiresAtMs).toISOString(),
      context_length: contextOf(model, settings),
    };
  });
}

async function show(
  host: Host,
  name: string,
  signal: AbortSignal,
): Promise<z.infer<typeof shownSchema>> {
  const { store, library, generator, settings } = host;
  const models = await library.models();
  const model = models.find((one) => one.name === name) ?? (await library.model(name, signal));
  const runner = runnerOf(model, models);
  const { manifest } = runner;
  const { modified_at, details } = entryOf(host, model);
  const shown = {
    ...{ modified_at, details, template: '', modelfile: '', parameters: '' },
    capabilities: capabilitiesOf(runner),
    model_info: { 'general.architecture': ARCHITECTURE, 'general.basename': model.name },
  };
  if (!isTextDecoder(manifest)) return shown;
  // Clients ask about every model of the list. That must not fetch the files of those that were never used here.
  const reasoning = store.has(name) && (await generator.reasoningOf(name, signal).catch(ignore));
  const context = contextOf(runner, settings.current);
  return {
    ...shown,
    capabilities: [
      ...shown.capabilities,
      ...(reasoning && reasoning.efforts[0] ? ['thinking'] : []),
    ],
    parameters: `num_ctx ${context}`,
    model_info: {
      ...shown.model_info,
      [`${ARCHITECTURE}.context_length`]: context,
      [`${ARCHITECTURE}.embedding_length`]: manifest.hidden_size,
      [`${ARCHITECTURE}.block_count`]: layerCount(manifest.blocks),
    },
  };
}

/** Ollama's routes that change the store, and what the owner does instead. */
const OWNERS_ACTS = [
  ['POST', '/api/pull', 'add a model', 'stagecoach add SOURCE'],
  ['POST', '/api/create', 'add a model', 'stagecoach add SOURCE --name NAME'],
  ['POST', '/api/blobs/:digest', 'add a file', 'stagecoach add FILE'],
  ['POST', '/api/copy', 'name a model', 'stagecoach rename NAME NEW'],
  ['POST', '/api/push', 'share a model', 'stagecoach share MODEL'],
  ['DELETE', '/api/delete', 'remove a model', 'stagecoach remove MODEL'],
] as const;

function onlyOwnerCan([, , act, command]: (typeof OWNERS_ACTS)[number]): StagecoachError {
  return new StagecoachError('forbidden', `Only the owner can ${act}.`, `Use "${command}".`);
}

export function ollamaModelRoutes(app: FastifyInstance, host: Host): void {
  const namedIn = (body: unknown): Promise<string> => {
    const { model, name } = readRequest(namedSchema, body);
    return nameOf(host, model ?? name ?? '');
  };
  const versionSchema = z.object({ version: z.string(), stagecoach_version: z.string() });
  const version = documented('The version of the API', { reply: versionSchema, failure });
  app.get('/api/version', version, () => ({
    version: OLLAMA_VERSION,
    stagecoach_version: VERSION,
  }));

  const listSchema = z.object({ models: z.array(entrySchema) });
  const tags = documented('The models that chat or embed', { reply: listSchema, failure });
  app.get('/api/tags', tags, async () => {
    const models = (await rankedModels(host)).map(({ model }) => model);
    const usable = models.filter((model) => capabilitiesOf(model).length > 0);
    return { models: usable.map((model) => entryOf(host, model)) };
  });

  const loadedSchema = z.object({ models: z.array(runningSchema) });
  const ps = documented('Those that are loaded', { reply: loadedSchema, failure });
  app.get('/api/ps', ps, async () => ({ models: await running(host) }));

  const showing = documented('One model', { body: namedSchema, reply: shownSchema, failure });
  app.post('/api/show', showing, async ({ body }, reply) => {
    const name = await namedIn(body);
    return host.track(clientGone(reply), (signal) => show(host, name, signal));
  });

  const [pull, ...others] = OWNERS_ACTS;
  // Many programs pull their model at every start.
  const pulling = documented('Succeeds if the model is here already', { failure });
  app.post('/api/pull', pulling, async ({ body }, reply) => {
    const name = await namedIn(body);
    if (!host.store.has(name)) throw onlyOwnerCan(pull);
    return reply.type('application/json').send('{"status":"success"}\n');
  });
  for (const act of others) {
    const [method, url] = act;
    const refuse = (): Promise<never> => Promise.reject(onlyOwnerCan(act));
    // Refused before the body is read, which may be a whole model.
    const options = { ...documented('Is refused', { failure }), onRequest: refuse };
    app.route({ method, url, ...options, handler: refuse });
  }
}

import type { Parameters, Result } from '../../shared/bridge.ts';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import type { ModelSummary } from '../../shared/status.ts';
import type { Host } from '../host.ts';
import { describePart } from '../models/part.ts';
import type { Entry } from '../models/store.ts';
import { summarize } from '../models/summary.ts';
import { Upload } from '../models/upload.ts';
import type { Call } from './commands.ts';
import { entryForShard } from './shard/entry.ts';

const MAX_NAME_LENGTH = 200;

export async function listModels({ store, stages }: Host): Promise<ModelSummary[]> {
  const entries = store.entries();
  const models = await store.models();
  return entries.flatMap((entry) => {
    const model = models.find(({ id }) => id === entry.id);
    return model ? summarize(entry, model.manifest, stages.findings.refusalsOf(entry.id)) : [];
  });
}

async function summaryOf({ store, stages }: Host, entry: Entry): Promise<ModelSummary> {
  return summarize(entry, await store.manifest(entry.id), stages.findings.refusalsOf(entry.id));
}

function checkName(name: string): string {
  if (name.trim() !== '' && name.length <= MAX_NAME_LENGTH && !/\p{Cc}/u.test(name)) return name;
  const remedy = `Give --name 1 to ${MAX_NAME_LENGTH} characters, without control characters.`;
  throw new StagecoachError(
    'invalid_request',
    `${JSON.stringify(name.slice(0, 300))} can't be a model's name.`,
    remedy,
    'name',
  );
}

export async function addModel(
  { host, signal, onProgress }: Call,
  parameters: Parameters<'add'>,
): Promise<Result<'add'>> {
  const { store, routes, importer, home } = host;
  if (parameters.name !== undefined) checkName(parameters.name);
  const upload = Upload.namedBy(home, parameters.source);
  const { quantize, only, manifest } = parameters;
  const wanted = { source: upload?.source() ?? parameters.source, quantize, only, manifest };
  const imported = await importer
    .import(wanted, signal, onProgress)
    .catch(async (error: unknown) => {
      // The answer to a proposal names the same upload again, and so does its correction.
      if (codeOf(error) !== 'manifest_needed' && manifest === undefined) await upload?.delete();
      throw error;
    });
  await upload?.delete();
  try {
    const name = checkName(parameters.name ?? imported.name);
    const old = store.entries().find((entry) => entry.name === name);
    const whole = {
      name,
      id: imported.id,
      // Replacing a private model must not share it by an oversight.
      private: parameters.private ?? old?.private ?? false,
      kept: old?.kept ?? false,
      added_at: new Date().toISOString(),
      pins: old?.id === imported.id ? old.pins : undefined,
    };
    const { shard } = imported;
    const entry = shard ? entryForShard(store, whole, shard.held) : whole;
    store.put(entry);
    await routes.unload(name);
    void host.loadKeptModels();
    const summary = await summaryOf(host, entry);
    const notes = shard ? [`The tar holds one shard of it: --shard ${name}:${shard.layers}`] : [];
    return {
      ...summary,
      notes: [...summary.notes, ...notes],
      replaced: old !== undefined && old.id !== entry.id,
    };
  } finally {
    imported.unpin();
    await host.sweep();
  }
}

/** Ends the stages of a model that this host runs for peers, unless it still shares that model. */
async function withdraw({ store, lending }: Host, id: string): Promise<void> {
  if (!store.sharedEntries().some((entry) => entry.id === id))
    await lending.lender.withdraw((lent) => lent === id);
}

export async function removeModel(
  { host }: Call,
  { model }: Parameters<'remove'>,
): Promise<Result<'remove'>> {
  const { name, id, borrowed } = host.store.entry(model);
  host.store.delete(name);
  if (!borrowed) await withdraw(host, id);
  await host.routes.unload(name);
  await host.sweep();
  return { removed: name };
}

export async function loadModel(
  call: Call,
  { model: name, keep }: Parameters<'load'>,
): Promise<Result<'load'>> {
  const { store, library, routes } = call.host;
  const model = await library.model(name, call.signal);
  return routes.use(model, call, async (route) => {
    await route.load(true);
    if (keep !== undefined) store.put({ ...store.entry(model.name), kept: keep });
    void routes.tendSpares();
    return { model: model.name, stages: await route.freshStatus() };
  });
}

export async function unloadModel(
  { host }: Call,
  { model }: Parameters<'unload'>,
): Promise<Result<'unload'>> {
  const entry = host.store.entry(model);
  if (entry.kept) host.store.put({ ...entry, kept: false });
  await host.routes.unload(entry.name);
  return { unloaded: entry.name };
}

/** Changes an entry, and unloads its model so that the next route follows the change. */
async function replan(host: Host, entry: Entry): Promise<ModelSummary> {
  host.store.put(entry);
  await host.routes.unload(entry.name, 'drained');
  void host.loadKeptModels();
  return summaryOf(host, entry);
}

export async function shareModel(
  { host }: Call,
  { model, private: isPrivate }: Parameters<'share'>,
): Promise<ModelSummary> {
  const entry = host.store.entry(model);
  if (entry.borrowed && isPrivate) {
    const message = `"${entry.name}" is a peer's model, so it can't be private here.`;
    throw new StagecoachError('invalid_request', message, 'Add your own copy of it.', 'private');
  }
  const summary = await replan(host, { ...entry, private: isPrivate });
  if (isPrivate) await withdraw(host, entry.id);
  return summary;
}

export async function pinStage(
  { host }: Call,
  { model, stage, ...pin }: Parameters<'pin'>,
): Promise<ModelSummary> {
  const entry = host.store.entry(model);
  const manifest = await host.store.manifest(entry.id);
  const rules = manifest.kind === 'stage_graph' ? manifest.stages : undefined;
  const loaded = host.routes.status().find((route) => route.model === entry.name)?.stages ?? [];
  const names = new Set([
    ...(rules?.map(({ name }) => name) ?? [
      describePart(manifest, { start: 0, end: manifest.blocks.length }),
    ]),
    ...loaded.map(({ name }) => name),
    ...host.stages.findings.refusalsOf(entry.id).map((refusal) => refusal.stage),
    ...Object.keys(entry.pins ?? {}),
  ]);
  // A range of layers is named with a dash that few keyboards have.
  const name =
    [...names].find((known) => [stage, stage.replaceAll('-', '–')].includes(known)) ??
    (stage === '' && names.size === 1 ? [...names][0] : undefined);
  if (name === undefined) {
    const remedy = `Its stages are: ${[...names].map((known) => `"${known}"`).join(', ')}.`;
    throw new StagecoachError(
      'invalid_request',
      `"${entry.name}" has no stage "${stage}".`,
      remedy,
      'stage',
    );
  }
  const allowed = rules?.find((rule) => rule.name === name)?.devices;
  if (pin.device && allowed && !allowed.includes(pin.device)) {
    const message = `The manifest of "${entry.name}" does not allow the ${pin.device} for "${name}".`;
    throw new StagecoachError(
      'no_runnable_device',
      message,
      `Use one of: ${allowed.join(', ')}.`,
      'device',
    );
  }
  const others = Object.entries(entry.pins ?? {}).filter(([pinned]) => pinned !== name);
  const isEmpty = pin.device === undefined && pin.min_fraction_on_target === undefined;
  return replan(host, {
    ...entry,
    pins: Object.fromEntries(isEmpty ? others : [...others, [name, pin]]),
  });
}

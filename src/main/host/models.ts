import type { Parameters, Result } from '../../shared/bridge.ts';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import type { ModelSummary } from '../../shared/status.ts';
import type { Host } from '../host.ts';
import type { ImportResult } from '../models/import/job.ts';
import { checkName, freeName } from '../models/names.ts';
import { describePart } from '../models/part.ts';
import type { Entry } from '../models/store.ts';
import { summarize } from '../models/summary.ts';
import { Upload } from '../models/upload.ts';
import { offersOf } from '../network/library.ts';
import type { Call } from './commands.ts';
import { entryForShard } from './shard/entry.ts';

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

/** Ends what runs for peers of a model, unless this host still shares it. */
async function withdraw({ store, lending }: Host, id: string): Promise<void> {
  if (!store.sharedEntries().some((entry) => entry.id === id))
    await lending.lender.withdraw((lent) => lent === id);
}

/** Has the routes and loans of a model follow its sharing, under all its names. */
async function applySharing(host: Host, id: string): Promise<void> {
  const names = host.store.entries().filter((entry) => entry.id === id);
  await Promise.all([
    withdraw(host, id),
    ...names.map(({ name }) => host.routes.unload(name, 'drained')),
  ]);
  void host.loadKeptModels();
}

interface Entered {
  readonly entry: Entry;
  /** What had its name before. */
  readonly old: Entry | undefined;
  readonly notes: readonly string[];
}

/** Gives an import its entry. Nothing here waits, so two imports can't take one name. */
function enter(
  { store, network }: Host,
  wishes: Parameters<'add'>,
  imported: ImportResult,
): Entered {
  const { id, shard, download } = imported;
  const inUse = [...store.entries(), ...offersOf(network.online())];
  const stored = store.entries().filter((entry) => entry.id === id);
  const own = stored.find(({ borrowed }) => !borrowed);
  const known = stored.find((entry) => entry.name === imported.name) ?? own ?? stored[0];
  const name = wishes.name ?? known?.name ?? freeName(imported, inUse, wishes.quantize);
  const old = store.entries().find((entry) => entry.name === name);
  const same = old?.id === id ? old : undefined;
  // A shard's tar is only ever made of a shared model.
  const isOpen = shard !== undefined || download?.isPublic === true;
  const whole = {
    name,
    id,
    // Neither adding a model again nor replacing a private one may share it by an oversight.
    private: wishes.private ?? own?.private ?? (old?.private === true || !isOpen),
    kept: old?.kept ?? false,
    added_at: same?.added_at ?? new Date().toISOString(),
    pins: same?.pins,
  };
  const entry = shard ? entryForShard(store, whole, shard.held) : whole;
  if (own && own.private !== entry.private) store.setPrivate(id, entry.private);
  store.put(entry);
  const notes = [...(imported.notes ?? [])];
  if (same && own) notes.push(`It was here already, as "${name}".`);
  if (
    wishes.name === undefined &&
    !known &&
    inUse.some((other) => other.name === imported.name && other.id !== id)
  )
    notes.push(`Another model is called "${imported.name}", so this one is "${name}".`);
  if (shard) notes.push(`The tar holds one shard of it: --shard ${name}:${shard.layers}`);
  return { entry, old, notes };
}

export async function addModel(call: Call, wishes: Parameters<'add'>): Promise<Result<'add'>> {
  const { host } = call;
  if (wishes.name !== undefined) checkName(wishes.name);
  const upload = Upload.namedBy(host.home, wishes.source);
  const { quantize, only, manifest } = wishes;
  const wanted = { source: upload?.source() ?? wishes.source, quantize, only, manifest };
  try {
    const { entry, old, notes } = await host.importer.add(wanted, call, (imported) =>
      enter(host, wishes, imported),
    );
    await upload?.delete();
    const replaced = old !== undefined && old.id !== entry.id;
    if (replaced) await host.routes.unload(old.name);
    if (replaced && !old.borrowed) await withdraw(host, old.id);
    // Also when its sharing stays: a loaded stage may hold a file that the import has mended.
    if (!entry.borrowed) await applySharing(host, entry.id);
    else await host.routes.unload(entry.name, 'drained');
    void host.loadKeptModels();
    const summary = await summaryOf(host, entry);
    return { ...summary, notes: [...summary.notes, ...notes], replaced };
  } catch (error) {
    // The answer to a proposal names the same upload again, and so does its correction.
    if (codeOf(error) !== 'manifest_needed' && manifest === undefined) await upload?.delete();
    throw error;
  } finally {
    await host.sweep();
  }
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

export async function shareModel(
  { host }: Call,
  { model, private: isPrivate }: Parameters<'share'>,
): Promise<ModelSummary> {
  const entry = host.store.entry(model);
  if (entry.borrowed && isPrivate) {
    const message = `"${entry.name}" is a peer's model, so it can't be private here.`;
    throw new StagecoachError('invalid_request', message, 'Add your own copy of it.', 'private');
  }
  if (entry.private !== isPrivate) {
    host.store.setPrivate(entry.id, isPrivate);
    await applySharing(host, entry.id);
  }
  return summaryOf(host, { ...entry, private: isPrivate });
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
  const pins = Object.fromEntries(isEmpty ? others : [...others, [name, pin]]);
  // Looked up again, since it may have been renamed or made private meanwhile.
  const pinned = { ...host.store.entry(entry.name), pins };
  host.store.put(pinned);
  await host.routes.unload(entry.name, 'drained');
  void host.loadKeptModels();
  return summaryOf(host, pinned);
}

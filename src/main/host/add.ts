import type { Parameters } from '../../shared/bridge.ts';
import { asStagecoachError, codeOf, StagecoachError } from '../../shared/errors.ts';
import { describeTarget } from '../../shared/precompiled.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { baseIdOf } from '../models/adapter.ts';
import { isOnHub } from '../models/importer.ts';
import { pipelineOf } from '../models/manifest.ts';
import { checkName, freeName } from '../models/names.ts';
import type { ImportResult, StoredModel } from '../models/sources/job.ts';
import { Upload } from '../models/sources/upload.ts';
import type { Entry, Store } from '../models/store.ts';
import { offersOf } from '../network/peers.ts';
import { defaultPreference } from '../stages/device-preference.ts';
import { basesFor } from './adapters.ts';
import { applySharing, NO_PEER_RUNS, summaryOf, withdraw } from './models.ts';
import type { Handler, Services } from './services.ts';

/** The same model seldom lies in more places than the three stores. */
const KEPT_FINGERPRINTS = 8;

interface Entered {
  readonly entry: Entry;
  /** The entry that had its name before. */
  readonly old: Entry | undefined;
  readonly wasPrivate: boolean;
  readonly isBase?: boolean;
  readonly notes: readonly string[];
}

/** Gives an import its entry in the store. It is synchronous, so two imports can't take one name. */
function enter(
  { store, network }: Services,
  asked: Parameters<'add'>,
  imported: ImportResult,
): Entered {
  const { id, shard, download } = imported;
  const inUse = [...store.entries(), ...offersOf(network.online())];
  const stored = store.entries().filter((entry) => entry.id === id);
  const wasPrivate = store.isPrivate(id);
  const own = stored.find(({ borrowed }) => !borrowed);
  const known = stored.find((entry) => entry.name === imported.name) ?? own ?? stored[0];
  const name = asked.name ?? known?.name ?? freeName(imported, inUse, asked.quantize);
  const old = store.entries().find((entry) => entry.name === name);
  const same = old?.id === id ? old : undefined;
  if (old && !same) store.checkUnadapted(old, 'replaced');
  const base = baseIdOf(store.knownManifest(id));
  if (base !== undefined && !store.entries().some((entry) => entry.id === base && entry !== old)) {
    const message = store.has(base)
      ? `"${name}" is the adapter's base, so the adapter can't take that name.`
      : "The adapter's base was removed meanwhile.";
    throw new StagecoachError('invalid_request', message, 'Nothing was added.', 'name');
  }
  // A shard's tar is only ever made of a shared model. An adapter goes with its base's privacy.
  const isOpen =
    shard !== undefined || (download?.isPublic === true && !store.isPrivate(base ?? ''));
  const manifest = store.knownManifest(id);
  const staysHere = manifest !== undefined && pipelineOf(manifest) !== undefined;
  const whole = {
    name,
    id,
    // Neither adding a model again nor replacing a private one may share it by an oversight.
    private: staysHere || (asked.private ?? own?.private ?? (old?.private === true || !isOpen)),
    kept: old?.kept ?? false,
    added_at: same?.added_at ?? new Date().toISOString(),
    pins: same?.pins,
    task_settings: asked.task && { ...asked.task, labels: undefined },
    first_name: same?.first_name,
    source_name: imported.name === name ? undefined : imported.name,
    fingerprints: [...new Set([imported.fingerprint ?? [], same?.fingerprints ?? []].flat())].slice(
      0,
      KEPT_FINGERPRINTS,
    ),
  };
  const entry = shard ? entryForShard(store, whole, shard.held) : whole;
  if (own && own.private !== entry.private) store.setPrivate(id, entry.private);
  store.put(entry);
  const notes = [...(imported.notes ?? [])];
  if (
    asked.name === undefined &&
    !known &&
    inUse.some((other) => other.name === imported.name && other.id !== id)
  )
    notes.push(`Another model is called "${imported.name}", so this one is "${name}".`);
  if (staysHere && asked.private === false) notes.push(`It stays private. ${NO_PEER_RUNS}`);
  if (shard) notes.push(`The tar holds one shard of it: --shard ${name}:${shard.layers}`);
  return { entry, old, wasPrivate, notes, isBase: imported.isBase };
}

/** A peer's model is left out: its graphs are trusted only as long as they are known to be a peer's. */
export function ownModelsOf(store: Store): StoredModel[] {
  return store
    .entries()
    .filter(({ borrowed }) => !borrowed)
    .map(({ id, name, fingerprints = [] }) => ({ id, name, aliases: fingerprints }));
}

/** This PC's providers, whatever the settings allow. */
async function providersOf({
  stages: { hardware },
  settings,
}: Services): Promise<string[] | undefined> {
  const now = settings.current;
  if (now.worker !== null) return undefined;
  await hardware.prepareFor(defaultPreference({ ...now, device: 'auto', adapter: null }));
  return hardware.devices.map(({ provider }) => provider);
}

/** Says at once what the first load would say, if a model is bound to a device that it can't have. */
async function warningsOf(
  host: Services,
  { name, compiled_for: targets }: ModelSummary,
): Promise<string[]> {
  if (!targets) return [];
  try {
    await host.stages.prepareFor(await host.store.model(name));
    return [
      `It is compiled for ${targets.map(describeTarget).join(' and ')}, and runs only there.`,
    ];
  } catch (error) {
    const { message, remedy } = asStagecoachError(error);
    return [`It can't run here now. ${message} ${remedy}`];
  }
}

export const addModel: Handler<'add'> = async (call, asked) => {
  const { host } = call;
  if (asked.name !== undefined) checkName(asked.name);
  const upload = Upload.namedBy(host.home, asked.source);
  const { quantize, only, pick, manifest, task } = asked;
  const wanted = { source: upload?.source() ?? asked.source, quantize, only, pick, manifest, task };
  try {
    const bases = await basesFor(host, asked.base, call.signal);
    const providers = isOnHub(wanted.source) ? await providersOf(host) : undefined;
    const { entry, old, wasPrivate, notes, isBase } = await host.importer.add(
      { ...wanted, ...bases, providers, graphs: ownModelsOf(host.store) },
      call,
      // The name and the privacy that were asked for are meant for the adapter.
      (imported) => enter(host, imported.isBase ? { source: asked.source } : asked, imported),
    );
    if (isBase) {
      try {
        const adapter = await addModel(call, { ...asked, quantize: undefined, base: entry.name });
        return { ...adapter, notes: [...adapter.notes, `Its base is here as "${entry.name}".`] };
      } catch (error) {
        // The base came only for the adapter's sake.
        if (old) host.store.put(old);
        else if (host.store.dependentsOf(entry).length === 0) host.store.delete(entry.name);
        throw error;
      }
    }
    if (!asked.keep_upload) await upload?.delete();
    const replaced = old !== undefined && old.id !== entry.id;
    if (replaced) await host.routes.unload(old.name);
    if (replaced && !old.borrowed) await withdraw(host, old.id);
    if (wasPrivate !== entry.private) await applySharing(host, entry.id);
    // A loaded stage may hold a file that the import has mended.
    else await host.routes.reload(entry.name);
    void host.loadKeptModels();
    const summary = await summaryOf(host, entry);
    return {
      ...summary,
      notes: [...(await warningsOf(host, summary)), ...summary.notes, ...notes],
      replaced,
      existed: old?.id === entry.id && !old.borrowed,
    };
  } catch (error) {
    // The upload stays if the owner is asked a question about it, or may correct an answer to one.
    const isQuestion = codeOf(error) === 'manifest_needed' || codeOf(error) === 'choice_needed';
    if (!isQuestion && manifest === undefined && (pick ?? asked.base ?? task) === undefined)
      await upload?.delete();
    throw error;
  } finally {
    await host.sweep();
  }
};

/**
 * The entry for a shard's tar. It counts as a peer's model, which may have only some of its files.
 * So further shards add to it, and its graphs are checked before they run.
 */
function entryForShard(store: Store, entry: Entry, held: readonly string[]): Entry {
  // If the whole model is here, the tar adds nothing, and must not make a private model's files public.
  if (store.entries().some(({ id, borrowed }) => id === entry.id && !borrowed)) return entry;
  if (entry.private) {
    throw new StagecoachError(
      'invalid_request',
      `A shard is a part of a shared model, so "${entry.name}" can't be private.`,
      'Add it with --no-private or another --name, or add your own copy of the whole model.',
      'private',
    );
  }
  store.noteFetched(held);
  return { ...entry, borrowed: true, from_shard: true };
}

// What the owner's commands do about adapters, beyond what they do for any model.
import { StagecoachError } from '../../shared/errors.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { adapterRemoved, baseIdOf } from '../models/adapter.ts';
import { isTextDecoder, type Manifest } from '../models/manifest.ts';
import type { ImportRequest, StoredModel } from '../models/sources/job.ts';
import type { Entry, Store } from '../models/store.ts';
import { offersOf } from '../network/peers.ts';
import type { Engine } from '../engine/engine.ts';
import type { Library } from '../network/library.ts';
import type { Network } from '../network/network.ts';
import type { Routes } from '../placement/routes.ts';

interface Parts {
  readonly store: Store;
  readonly library: Library;
  readonly network: Network;
  readonly engine: Engine;
  readonly routes: Routes;
}

export function baseOf({ store, network }: Parts, manifest: Manifest): ModelSummary['base'] {
  const id = baseIdOf(manifest);
  if (id === undefined) return undefined;
  const known =
    store.entries().find((entry) => entry.id === id) ??
    offersOf(network.online()).find((offer) => offer.id === id);
  return { id, name: known?.name ?? null, private: store.isPrivate(id) };
}

function asStored({ id, name, first_name: first, source_name: source }: Entry): StoredModel {
  return { id, name, aliases: [first, source].filter((alias) => alias !== undefined) };
}

/** What an import must know in case its source is an adapter. A named base's graphs are fetched or mended first. */
export async function basesFor(
  { store, library }: Parts,
  named: string | undefined,
  signal: AbortSignal,
): Promise<Pick<ImportRequest, 'base' | 'models'>> {
  if (named === undefined) {
    const isLanguage = ({ id }: Entry): boolean => {
      const manifest = store.knownManifest(id);
      return manifest !== undefined && isTextDecoder(manifest);
    };
    return { models: store.entries().filter(isLanguage).map(asStored) };
  }
  const model = await library.model(named, signal);
  const { manifest } = model;
  if (isTextDecoder(manifest)) {
    const files = [...manifest.blocks.map(({ graph }) => graph), manifest.matrices ?? []].flat();
    await library.supply[model.isBorrowed ? 'provide' : 'mend'](model, files, { signal });
  }
  return { base: asStored(store.entry(model.name)) };
}

/** Ends the requests for adapters that are no longer stored, and unloads those. */
export async function dropRemovedAdapters({ store, engine, routes }: Parts): Promise<void> {
  const isGone = (id: string): boolean => !store.has(id);
  engine.endAdapters(isGone, adapterRemoved());
  await routes.dropAdapters(isGone);
}

/** Ends an adapter's requests, or only those that use peers, and takes it off its base's stages. */
export async function unloadAdapter(
  { engine, routes }: Parts,
  { id, name }: Entry,
  why: 'unloaded' | 'made private',
): Promise<void> {
  const reason = new StagecoachError('stage_closed', `"${name}" was ${why}.`, 'Try again.');
  engine.endAdapters((other) => other === id, reason, why === 'made private');
  await routes.dropAdapters((other) => other === id);
}

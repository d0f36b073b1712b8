import fs from 'node:fs';
import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { deviceSchema } from '../../shared/protocol/providers.ts';
import { taskSettingsSchema } from '../../shared/task-settings.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { syncFolder } from '../home/text-files.ts';
import { baseIdOf } from './adapter.ts';
import { partialName } from './blobs.ts';
import { CheckedBlobs, modelDamaged } from './checked-blobs.ts';
import {
  blobsOf,
  blobsOfBlocks,
  hashSchema,
  parseManifest,
  type BlobRef,
  type Manifest,
  type Model,
} from './manifest.ts';
import { UNPACKED_SUFFIX } from './weights/unpacked.ts';

const FILE = 'models.json';
const HUB_SITE = /^https?:\/\/[^/]+\//;

const pinSchema = z.object({
  device: deviceSchema.optional(),
  min_fraction_on_target: z.number().min(0).max(1).optional(),
});

const entrySchema = z.object({
  name: z.string(),
  /** The name that it was added under, once it has been renamed. */
  first_name: z.string().optional(),
  /** The name that its source suggested, if it got another. An adapter's config may call it that. */
  source_name: z.string().optional(),
  id: hashSchema,
  private: z.boolean(),
  kept: z.boolean(),
  added_at: z.string(),
  /** A peer's model, of which only what runs here is stored. */
  borrowed: z.boolean().optional(),
  /** A borrowed model whose files the owner added from a shard's tar. It outlasts a network. */
  from_shard: z.boolean().optional(),
  /** Of the sources from which it was last added, which `discover` and the catalogue then mark. */
  fingerprints: z.array(z.string()).optional(),
  /** What the owner said of a graph's task. Its manifest has the outcome. */
  task_settings: taskSettingsSchema.optional().catch(undefined),
  /** The owner's choices, by the name of the stage. */
  pins: z.record(z.string(), pinSchema).optional(),
});
export type Entry = z.infer<typeof entrySchema>;

const indexSchema = z.object({
  models: z.array(entrySchema),
  /** The ids of peers' models of which this host has run a part, the least recently used first. */
  lent: z.array(hashSchema),
  /** The blobs that came from peers. A peer's manifest may list others, which it has no claim to. */
  fetched: z.array(hashSchema).default([]),
});
type Index = z.infer<typeof indexSchema>;

/**
 * Peers ask for content and not for names, so a model that is private under one name is private
 * under all. Every entry records that, or removing one name could give the model away.
 */
function withOnePrivacy(models: readonly Entry[]): Entry[] {
  const privateIds = new Set(models.filter((entry) => entry.private).map(({ id }) => id));
  return models.map((entry) =>
    entry.borrowed ? entry : { ...entry, private: privateIds.has(entry.id) },
  );
}

/** The models of a home: their names, their manifests, and the blobs that they share. */
export class Store {
  readonly blobs: CheckedBlobs;
  /** Rises whenever models or fetched files change, or a file is found damaged. */
  revision = 0;
  private index: Index;
  private readonly fetched: Set<string>;
  private shared: { revision: number; hashes: Set<string> } | undefined;
  private readonly manifests = new Map<string, { manifest: Manifest; files: BlobRef[] }>();
  /** Blobs that have no name yet, or no longer, but are in use. */
  private readonly retained = new Set<ReadonlySet<string>>();
  private readonly sweeps = new SerialQueue();

  constructor(
    private readonly home: Home,
    private readonly log: (line: string) => void = ignore,
  ) {
    this.blobs = new CheckedBlobs(home, (hash, isSound) => {
      this.revision += 1;
      log(`The stored file ${hash} is ${isSound ? 'mended' : 'damaged or missing'}.`);
    });
    const stored = home.read(FILE, indexSchema);
    if (!stored && fs.readdirSync(this.blobs.folder).length > 0) {
      throw new StagecoachError(
        'config_unreadable',
        `${home.path(FILE)} is missing, and without it every stored model would be deleted as unused.`,
        `Put it back, or delete ${this.blobs.folder} and add the models again.`,
      );
    }
    this.index = { lent: [], fetched: [], ...stored, models: withOnePrivacy(stored?.models ?? []) };
    this.fetched = new Set(this.index.fetched);
    if (!stored) this.save({});
  }

  entries(): readonly Entry[] {
    return this.index.models;
  }

  has(name: string): boolean {
    return this.find(name) !== undefined;
  }

  /** Whether a model has an entry, or is pinned. */
  keeps(id: string): boolean {
    return this.entriesOf(id).length > 0 || [...this.retained].some((hashes) => hashes.has(id));
  }

  /** The entries of a model; or of an encoder, those of the models that have it. */
  entriesOf(id: string): Entry[] {
    return this.index.models.filter((entry) => this.withEncoder(entry.id).includes(id));
  }

  /** A model's id, and that of its encoder if it has one. */
  withEncoder(id: string): string[] {
    const manifest = this.knownManifest(id);
    return manifest?.kind === 'language' && manifest.encoder
      ? [id, manifest.encoder.file.hash]
      : [id];
  }

  /** Of several models from one repository, its id stands for the one that was added last. */
  private find(name: string): Entry | undefined {
    const { models } = this.index;
    const isFromHub = ({ fingerprints = [] }: Entry): boolean =>
      name.includes('/') && fingerprints.some((source) => source.replace(HUB_SITE, '') === name);
    return (
      models.find((model) => model.name === name) ??
      models.find(({ id }) => id === name) ??
      models.filter(isFromHub).sort((a, b) => b.added_at.localeCompare(a.added_at))[0]
    );
  }

  /** The entry with this name, this id, or this id on the hub. */
  entry(name: string): Entry {
    const entry = this.find(name);
    if (entry) return entry;
    const known = this.index.models.map((model) => `"${model.name}"`).join(', ');
    throw new StagecoachError(
      'model_not_found',
      `There is no model "${name}".`,
      known ? `The models are: ${known}.` : 'Add one with "stagecoach add".',
      'model',
    );
  }

  async model(name: string): Promise<Model> {
    const { id, name: storedName, borrowed: isBorrowed } = this.entry(name);
    const manifest = await this.manifest(id).catch((error: unknown) => {
      throw this.blobs.isDamaged(id) ? modelDamaged(storedName, id) : error;
    });
    return { id, name: storedName, manifest, isPrivate: this.isPrivate(id), isBorrowed };
  }

  /** Several models can have one encoder, which is private only if they all are. */
  isPrivate(id: string): boolean {
    const entries = this.entriesOf(id);
    const isOwn = entries.some((entry) => entry.id === id);
    return entries.some((entry) => entry.private) && (isOwn || entries.every((one) => one.private));
  }

  /** The entries of a model's adapters. The sweep at a host's start has read their manifests. */
  adaptersOf(id: string): Entry[] {
    return this.index.models.filter((entry) => baseIdOf(this.knownManifest(entry.id)) === id);
  }

  /** Whether a model is to stay loaded, for its own sake or for that of an adapter. */
  isKept(name: string): boolean {
    const entry = this.index.models.find((model) => model.name === name);
    if (!entry) return false;
    // An adapter runs on the first of its base's names.
    return (
      entry.kept ||
      (this.entry(entry.id) === entry && this.adaptersOf(entry.id).some(({ kept }) => kept))
    );
  }

  /** The adapters that would have no base without this entry. */
  dependentsOf({ name, id }: Entry): Entry[] {
    const hasOtherName = this.index.models.some((other) => other.id === id && other.name !== name);
    return hasOtherName ? [] : this.adaptersOf(id);
  }

  /** Throws if adapters that the owner has added need this entry. */
  checkUnadapted(entry: Entry, fate: 'removed' | 'replaced'): void {
    const names = this.dependentsOf(entry).flatMap(({ name, borrowed }) =>
      borrowed ? [] : `"${name}"`,
    );
    if (names.length === 0) return;
    throw new StagecoachError(
      'invalid_request',
      `"${entry.name}" can't be ${fate}, because it is the base of ${names.join(', ')}.`,
      fate === 'removed'
        ? 'Remove them first, or all at once with --with-adapters.'
        : 'Rename it first, which keeps its adapters working, or remove them.',
      'model',
    );
  }

  /** The entries that the owner added, and offers to peers. */
  sharedEntries(): Entry[] {
    return this.index.models.filter(({ id, borrowed }) => !borrowed && !this.isPrivate(id));
  }

  /** Whether a blob is here and may serve peers: it belongs to a shared model, or came from a peer. */
  isShareable(hash: string): boolean {
    if (this.blobs.isDamaged(hash)) return false;
    if (this.shared?.revision !== this.revision) {
      const files = this.sharedEntries().flatMap(({ id }) => this.filesOf(id));
      this.shared = { revision: this.revision, hashes: new Set(files.map((file) => file.hash)) };
    }
    return this.shared.hashes.has(hash) || this.fetched.has(hash);
  }

  noteFetched(hashes: readonly string[]): void {
    if (hashes.length === 0) return;
    for (const hash of hashes) this.fetched.add(hash);
    this.save({});
  }

  /** Every model that can be read. A damaged model is left out, and reports its damage when it is used. */
  async models(): Promise<Model[]> {
    const models = await Promise.all(
      this.entries().map(({ name }) => this.model(name).catch(ignore)),
    );
    return models.filter((model) => model !== undefined);
  }

  async manifest(id: string): Promise<Manifest> {
    const known = this.knownManifest(id);
    if (known) return known;
    const bytes = await this.blobs.read(id);
    const manifest = parseManifest(id, bytes);
    const files = [{ hash: id, bytes: bytes.length }, ...blobsOf(manifest)];
    this.manifests.set(id, { manifest, files });
    this.revision += 1;
    // Adverts list only what has been read, and a lender fetches an encoder from those that list it.
    const encoder = manifest.kind === 'language' ? manifest.encoder?.file : undefined;
    if (encoder && this.blobs.has(encoder)) await this.manifest(encoder.hash).catch(ignore);
    return manifest;
  }

  /** Adds an entry, or replaces the one of its name. */
  put(entry: Entry): void {
    this.saveEntries([...this.index.models.filter(({ name }) => name !== entry.name), entry]);
  }

  /** Shares a model that was added here, or makes it private, under all its names. */
  setPrivate(id: string, isPrivate: boolean): void {
    this.saveEntries(
      this.index.models.map((entry) =>
        entry.id === id && !entry.borrowed ? { ...entry, private: isPrivate } : entry,
      ),
    );
  }

  rename(name: string, newName: string): void {
    this.saveEntries(
      this.index.models.map((entry) =>
        entry.name === name
          ? { ...entry, name: newName, first_name: entry.first_name ?? name }
          : entry,
      ),
    );
  }

  delete(name: string): void {
    this.save({ models: this.index.models.filter((entry) => entry.name !== name) });
  }

  /** Undefined until it has been read. */
  knownManifest(id: string): Manifest | undefined {
    return this.manifests.get(id)?.manifest;
  }

  /** A manifest and then the blobs that it lists, stored or not. Empty until it has been read. */
  filesOf(id: string): readonly BlobRef[] {
    return this.manifests.get(id)?.files ?? [];
  }

  lentIds(): readonly string[] {
    return this.index.lent;
  }

  rememberLent(id: string): Promise<void> {
    return this.sweeps.run(() => {
      const { lent } = this.index;
      if (lent.at(-1) !== id) this.save({ lent: [...lent.filter((other) => other !== id), id] });
    });
  }

  /** Lets a sweep delete these models' blocks, even of a borrowed model, unless they are in use. */
  forgetLent(ids = this.lentIds()): void {
    const lent = this.index.lent.filter((id) => !ids.includes(id));
    const kept = new Set([
      ...lent.flatMap((id) => this.filesOf(id)).map(({ hash }) => hash),
      ...[...this.retained].flatMap((set) => [...set]),
    ]);
    for (const { hash } of blobsOfBlocks(ids.flatMap((id) => this.knownManifest(id)?.blocks ?? [])))
      if (!kept.has(hash)) this.fetched.delete(hash);
    this.save({ lent });
  }

  /** Keeps blobs from being swept until the returned function is called. */
  async pin(hashes: Iterable<string>): Promise<() => void> {
    const set = new Set(hashes);
    // This waits for any sweep that is under way, which could still delete the blobs.
    await this.sweeps.run(() => this.retained.add(set));
    return () => this.retained.delete(set);
  }

  /** Deletes the blobs that no model uses. At start, also what a killed host left half-written. */
  sweep({ atStart = false } = {}): Promise<void> {
    return this.sweeps.run(async () => {
      const ids = [...this.index.models.map(({ id }) => id), ...this.index.lent];
      const retained = new Set([...this.retained].flatMap((set) => [...set]));
      const used = new Set([...ids, ...retained]);
      for (const id of ids) {
        const manifest = await this.manifest(id).catch(ignore);
        const entries = this.index.models.filter((entry) => entry.id === id);
        const isOwn = entries.some((entry) => !entry.borrowed);
        // Without a model's manifest, any file may be its weights. A peer's model can be fetched again.
        if (!manifest && (isOwn || entries.some((entry) => entry.from_shard))) {
          const name = entries[0]?.name ?? id;
          this.log(`No stored file is deleted until "${name}" is added again, or removed.`);
          return;
        }
        for (const { hash } of this.filesOf(id)) {
          if (isOwn || this.fetched.has(hash)) used.add(hash);
          else used.add(partialName(hash));
        }
      }
      const unused = [...this.fetched].filter((hash) => !used.has(hash));
      for (const hash of unused) this.fetched.delete(hash);
      for (const name of await fs.promises.readdir(this.blobs.folder)) {
        const hash = name.slice(0, 64);
        const isOurs = hashSchema.safeParse(hash).success;
        if (used.has(name) || retained.has(hash) || !(atStart || isOurs)) continue;
        if (!atStart && name.endsWith(UNPACKED_SUFFIX) && used.has(hash)) continue;
        this.manifests.delete(name);
        // Windows refuses while a worker has the file mapped; a later sweep gets it.
        await this.blobs.delete(name).catch(ignore);
      }
      // The list is written after the deletions, because the disk may have been full.
      if (unused.length > 0) this.save({});
      this.blobs.keepOnly(used);
    });
  }

  private saveEntries(entries: readonly Entry[]): void {
    this.save({ models: withOnePrivacy(entries).sort((a, b) => a.name.localeCompare(b.name)) });
  }

  private save(change: Partial<Index>): void {
    const index = { ...this.index, ...change, fetched: [...this.fetched] };
    // The list must not name a file that a power cut can still take away.
    syncFolder(this.blobs.folder);
    this.home.write(FILE, index);
    this.blobs.save();
    this.index = index;
    this.revision += 1;
  }
}

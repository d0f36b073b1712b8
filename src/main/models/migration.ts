// Brings what earlier releases stored up to date: homes of the formats 1 and 2, and their manifests of
// version 1. No other file knows those formats.
import fs from 'node:fs';
import { z } from 'zod';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import { tensorInfoSchema } from '../../shared/tensor.ts';
import { ignore } from '../../shared/waiting.ts';
import { FORMAT_VERSION, type Home } from '../home/home.ts';
import { renameSync } from '../home/rename.ts';
import { checkJsonLimits, syncFolder } from '../home/text-files.ts';
import { Blobs, isDamage, sha256 } from './blobs.ts';
import { Flow } from './cut/flow.ts';
import {
  encodeManifest,
  hashSchema,
  isDecoder,
  parseManifest,
  totalBytes,
  type LanguageManifest,
  type Manifest,
} from './manifest.ts';
import { activationsAt } from './part.ts';
import { graphOf } from './ports.ts';
import { decodeModel } from './serialization.ts';

// These schemas name only the fields that are read here. All other fields are carried over.
const oldBlockSchema = z.looseObject({
  weights: z.array(z.object({ hash: hashSchema, bytes: z.int() })),
  inputs: z.array(tensorInfoSchema),
  outputs: z.array(tensorInfoSchema),
  caches: z.array(z.looseObject({ present: z.string() })).default([]),
  footprint: z.looseObject({ mapped: z.array(z.int()) }).optional(),
});
type OldBlock = z.infer<typeof oldBlockSchema>;

const oldManifestSchema = z.looseObject({
  version: z.literal(1),
  blocks: z.array(oldBlockSchema),
  whole: oldBlockSchema.optional(),
  embedding: z.looseObject({ pooling: z.unknown() }).optional(),
  hidden_size: z.int().optional(),
});

/** `hiddenSize` is given for a block of a language model that has later blocks. */
function upgradeBlock({ caches, ...block }: OldBlock, hiddenSize?: number): object {
  // The weights that are read in place are the tables in which a token only looks up a row.
  const tables = new Set(block.footprint?.mapped);
  // Unfused exports also pass on the sizes that they have measured, which are whole numbers.
  const crossing = block.outputs.filter(
    ({ name, dtype }) =>
      dtype?.includes('float') && !caches.some(({ present }) => present === name),
  );
  const activations = crossing.map(({ name, dtype, shape }) => {
    const sizes = shape?.slice(2) ?? [];
    const isFixed = sizes.length > 0 && sizes.every((size) => typeof size === 'number' && size > 0);
    return { name, dtype, shape: isFixed ? sizes : [hiddenSize] };
  });
  return {
    ...block,
    read_bytes: totalBytes(block.weights.filter((_, index) => !tables.has(index))),
    layers: caches.length / 2,
    state: caches.map((cache) => ({ kind: 'kv', ...cache })),
    activations: hiddenSize === undefined ? [] : activations,
  };
}

/** Undefined unless the bytes are a manifest of version 1. */
function convert(bytes: Uint8Array): Manifest | undefined {
  try {
    const text = new TextDecoder().decode(bytes);
    checkJsonLimits('The manifest', text);
    const old = oldManifestSchema.parse(JSON.parse(text));
    const { blocks, whole, embedding, hidden_size: hiddenSize } = old;
    const upgraded = {
      ...old,
      version: 2,
      blocks: blocks.map((block, index) =>
        upgradeBlock(block, index < blocks.length - 1 ? hiddenSize : undefined),
      ),
      whole: whole && upgradeBlock(whole),
      embedding: embedding && {
        ...{ prompts: [], pools_prompt: true, steps: [] },
        ...embedding,
        pooling: [embedding.pooling].flat(),
      },
    };
    return parseManifest(sha256(bytes), Buffer.from(JSON.stringify(upgraded)));
  } catch {
    return undefined;
  }
}

/** Version 1 allowed batches for some graphs that give a batch's shorter rows wrong results. */
async function forbidsBatches(manifest: LanguageManifest, blobs: Blobs): Promise<boolean> {
  // Loaded only now, since a host otherwise cuts no graphs.
  const { takesUnequalRows } = await import('./cut/decoder.ts');
  for (const [index, block] of manifest.blocks.entries()) {
    const graph = await blobs.read(block.graph.hash).catch(ignoreDamage);
    // A graph that can't be decoded can't run either.
    const model = graph && (await decodeModel(graph).catch(ignore));
    const tokenInput = activationsAt(manifest, index)[0] ?? manifest.token_input;
    const ports = { tokenInput, feeds: manifest.feeds };
    if (model && !takesUnequalRows(new Flow(graphOf(model)), ports)) return true;
  }
  return false;
}

/** Any other failure may pass, so it ends this start, and the next one tries again. */
function ignoreDamage(error: unknown): undefined {
  if (!isDamage(error)) throw error;
}

/**
 * Today's form of a manifest of version 1, or undefined if the bytes are anything else.
 *
 * The result's hash is the model's new id, and every member of a network must arrive at the same id,
 * though some hold only a few of the model's files. So attention windows, which only the graphs show,
 * are not declared, and such a model keeps its whole cache as before. The graphs are read only to rule
 * out wrong results. A member without the faulty layers then gets another id, and can't fetch them.
 */
export async function upgradeManifest(
  bytes: Uint8Array,
  blobs: Blobs,
): Promise<Buffer | undefined> {
  const manifest = convert(bytes);
  if (manifest && isDecoder(manifest) && manifest.batches)
    manifest.batches = !(await forbidsBatches(manifest, blobs));
  return manifest && encodeManifest(manifest);
}

const identitySchema = z.looseObject({
  version: z.int(),
  /** The home's earlier format, for as long as its migration is unfinished. */
  migrating_from: z.int().optional(),
});

const indexSchema = z.looseObject({
  models: z.array(
    z.looseObject({
      name: z.string(),
      id: hashSchema,
      private: z.boolean(),
      borrowed: z.boolean().optional(),
    }),
  ),
  lent: z.array(hashSchema),
  fetched: z.array(hashSchema).default([]),
});
type Index = z.infer<typeof indexSchema>;

/** The settings that can name a model by its id. */
const settingsSchema = z.looseObject({
  shard: z.string().nullish(),
  approved_model: z.array(z.string()).optional(),
});

/**
 * Migrates a home, unless it is up to date. The caller holds the home's lock.
 *
 * The format's number rises first, which keeps earlier releases out of a half-migrated home. Then the
 * models follow one by one, so that a full disk needs space for only one more manifest at a time.
 * Each write is atomic, and after a kill the next start goes on with the models that are left.
 * Findings and compiled graphs stay under the old ids, and the host's first sweep deletes them.
 */
export async function migrateHome(home: Home): Promise<void> {
  const stored = home.read('home.json', identitySchema);
  if (!stored) return;
  const { migrating_from: format = stored.version, ...identity } = stored;
  if (format === FORMAT_VERSION) return;
  let index = home.read('models.json', indexSchema) ?? { models: [], lent: [], fetched: [] };
  const blobs = new Blobs(home.path('blobs'));
  try {
    home.write('home.json', { ...identity, version: FORMAT_VERSION, migrating_from: format });
    for (const id of new Set([...index.models.map((entry) => entry.id), ...index.lent])) {
      const bytes = await blobs.read(id).catch(ignoreDamage);
      const manifest = bytes && (await upgradeManifest(bytes, blobs));
      if (!manifest) continue;
      index = replaceManifest(home, blobs, index, id, manifest);
      // This makes space for the next manifest. If it fails, a sweep deletes the file later.
      await fs.promises.rm(blobs.pathOf(id)).catch(ignore);
    }
    const damaged = new Set<string>();
    for (const { id } of index.models) {
      const reading = blobs.read(id).then((bytes) => parseManifest(id, bytes));
      await reading.catch(() => damaged.add(id));
    }
    for (const notice of noticesFor(home, index, damaged, format)) home.notices.add(notice);
    home.write('home.json', { ...identity, version: FORMAT_VERSION });
  } catch (error) {
    if (codeOf(error) !== 'ENOSPC') throw error;
    throw new StagecoachError(
      'disk_full',
      `The disk is too full to bring ${home.folder} up to date for this version. Nothing is lost.`,
      'Free a few megabytes, and start Stagecoach again.',
    );
  }
}

/** Stores a model's new manifest, and has the settings and then the list of models use its id. */
function replaceManifest(
  home: Home,
  blobs: Blobs,
  index: Index,
  oldId: string,
  manifest: Buffer,
): Index {
  const newId = sha256(manifest);
  const renewed = (text: string): string => text.replace(oldId, newId);
  const temporary = blobs.pathOf(`${newId}.tmp`);
  home.reserve.spendOn(() => {
    try {
      fs.writeFileSync(temporary, manifest, { flush: true });
      renameSync(temporary, blobs.pathOf(newId));
    } finally {
      fs.rmSync(temporary, { force: true });
    }
  });
  syncFolder(blobs.folder);

  const settings = home.read('settings.json', settingsSchema) ?? {};
  const { shard, approved_model: approved } = settings;
  // A borrowed model can have its id as its name, and a name never changes.
  const isName = index.models.some(({ name }) => name === oldId);
  if (shard?.includes(oldId) || approved?.includes(oldId)) {
    home.write('settings.json', {
      ...settings,
      shard: shard && !isName ? renewed(shard) : shard,
      approved_model: approved?.map(renewed),
    });
  }
  const changed = {
    ...index,
    models: index.models.map((entry) => ({ ...entry, id: renewed(entry.id) })),
    lent: [...new Set(index.lent.map(renewed))],
    fetched: index.fetched.map(renewed),
  };
  home.write('models.json', changed);
  return changed;
}

/** What the owner has to know or do after the migration. */
function* noticesFor(
  home: Home,
  { models, lent }: Index,
  damaged: ReadonlySet<string>,
  format: number,
): Generator<string> {
  for (const { name, borrowed } of models.filter(({ id }) => damaged.has(id))) {
    const remedy = borrowed
      ? `Remove it with "stagecoach remove '${name}'", and then fetch or add it again.`
      : `Its weights are kept. Add it again under that name ("stagecoach add SOURCE --name '${name}'"), or remove it.`;
    yield `The manifest of "${name}" is damaged or missing, so the model could not be brought up to date. ${remedy}`;
  }
  const known = new Set([...models.map(({ id }) => id), ...lent]);
  const approved = home.read('settings.json', settingsSchema)?.approved_model ?? [];
  if (approved.some((id) => !known.has(id) || damaged.has(id))) {
    yield (
      'Models have new ids in this version. Approvals of models that this PC does not store could not be ' +
      'carried over: approve those again under Network, or with "stagecoach network approve".'
    );
  }
  // Format 1 doesn't record where a model came from, so all that are shared are named.
  const privateIds = new Set(models.filter((entry) => entry.private).map(({ id }) => id));
  const shared = models.filter(({ id, borrowed }) => !borrowed && !privateIds.has(id));
  if (format === 1 && shared.length > 0) {
    const names = shared.map(({ name }) => `"${name}"`).join(', ');
    yield (
      'Models from your disk or from a gated repository now start private. Those that you added earlier ' +
      `keep their sharing, so members of your network can still fetch these: ${names}. ` +
      'Make one private on its page, or with "stagecoach share MODEL --private".'
    );
  }
}

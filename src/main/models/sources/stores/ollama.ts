// Ollama has a manifest for each name, in manifests/HOST/NAMESPACE/MODEL/TAG. It lists layers, which
// are files in blobs/ that are named by their hashes. The manifest is written after the last blob.
import fs from 'node:fs';
import path from 'node:path';
import { z } from 'zod';
import { messageOf, StagecoachError } from '../../../../shared/errors.ts';
import { KIB } from '../../../../shared/sizes.ts';
import { FolderFiles } from '../model-files.ts';
import {
  attempt,
  entriesOf,
  filesBelow,
  folderNamed,
  heldOf,
  homeOf,
  smallText,
  type OtherStore,
} from './store.ts';

const MANIFEST = /^(.*)[\\/]manifests((?:[\\/][^\\/]+){4})$/;
const DEFAULT_HOST = 'registry.ollama.ai';
const DEFAULT_NAMESPACE = 'library';
/** The home of the user that Ollama's installer for Linux makes for its service. */
const SERVICE_MODELS = 'usr/share/ollama/.ollama/models';
const SERVICE_UNITS = ['etc/systemd/system', 'usr/lib/systemd/system'];
const LOG_START_BYTES = 64 * KIB;

/** What a manifest's layers of these kinds mean for the owner, since an import leaves them out. */
const LEFT_OUT = {
  system: 'The system message of its Modelfile is left out. Send it with your requests.',
  messages: 'The example messages of its Modelfile are left out.',
};

const manifestSchema = z.object({
  layers: z
    .array(
      z.object({
        mediaType: z
          .string()
          .transform((type) => type.replace('application/vnd.ollama.image.', '')),
        digest: z.string().regex(/^sha256[:-][0-9a-f]{64}$/i),
      }),
    )
    // A model in Ollama's cloud has none.
    .nullable(),
});

interface Layer {
  readonly kind: string;
  /** The path of its file. */
  readonly blob: string;
}

interface OllamaModel {
  /** As `ollama list` shows it. */
  readonly name: string;
  readonly layers: readonly Layer[];
}

export function isOllamaManifest(source: string): boolean {
  const store = MANIFEST.exec(source)?.[1];
  return store !== undefined && fs.existsSync(path.join(store, 'blobs'));
}

function readManifest(file: string): OllamaModel {
  const [, store = '', place = ''] = MANIFEST.exec(file) ?? [];
  const [host, namespace, model, tag] = place.slice(1).split(/[\\/]/);
  const prefix =
    host !== DEFAULT_HOST ? [host, namespace] : namespace !== DEFAULT_NAMESPACE ? [namespace] : [];
  const name = `${[...prefix, model].join('/')}:${tag}`;
  try {
    const { layers } = manifestSchema.parse(JSON.parse(smallText(file)));
    const blobOf = (digest: string): string => path.join(store, 'blobs', digest.replace(':', '-'));
    return {
      name,
      layers: layers?.map((one) => ({ kind: one.mediaType, blob: blobOf(one.digest) })) ?? [],
    };
  } catch (error) {
    const reason = error instanceof z.ZodError ? 'it is no list of layers' : messageOf(error);
    const message = `Ollama's manifest of ${name} can't be read: ${reason}.`;
    throw new StagecoachError('file_damaged', message, `Run "ollama pull ${name}".`);
  }
}

/** Blobs under names that say what they are. */
class BlobFiles extends FolderFiles {
  constructor(
    folder: string,
    private readonly blobs: ReadonlyMap<string, string>,
  ) {
    super(folder);
  }

  override list(): string[] {
    return [...this.blobs.keys()];
  }

  override namesIn(): string[] {
    return this.list();
  }

  override unlisted(): string[] {
    return [];
  }

  override has(name: string): boolean {
    return this.blobs.has(name);
  }

  override sizeOf(name: string): number {
    return this.has(name) ? fs.statSync(this.blobs.get(name) ?? '').size : 0;
  }

  protected override fetch(name: string): Promise<string> {
    return fs.promises.realpath(this.blobs.get(name) ?? '');
  }
}

export interface OllamaSource {
  readonly files: FolderFiles;
  readonly picked: string;
  readonly name: string;
  readonly notes: readonly string[];
  readonly isBase: boolean;
}

/**
 * The GGUF file that a manifest stands for. If it has an adapter too, that takes the model's name, and is
 * opened once its base has been added.
 */
export function openOllamaModel(manifest: string, hasBase: boolean): OllamaSource {
  const { name, layers } = readManifest(manifest);
  const ofKind = (wanted: string): Layer[] => layers.filter(({ kind }) => kind === wanted);
  const refuse = (what: string, remedy: string): StagecoachError =>
    new StagecoachError('weight_format_unsupported', `Ollama's ${name} ${what}.`, remedy);
  const [model, ...further] = ofKind('model');
  if (!model || further.length > 0) {
    const what =
      layers.length === 0 ? 'has no weights on this PC' : 'is not stored as one GGUF file';
    throw refuse(what, 'Add a GGUF file of it from Hugging Face.');
  }
  const [adapter, ...others] = ofKind('adapter');
  if (others.length > 0)
    throw refuse('has several adapters, and a request runs only one', 'Merge them into one.');
  for (const { blob } of adapter ? [model, adapter] : [model]) {
    if (attempt(() => fs.statSync(blob).isFile())) continue;
    const message = `Ollama's ${name} lacks its weights, the file ${blob}.`;
    throw new StagecoachError('file_unreadable', message, `Run "ollama pull ${name}".`);
  }
  const isBase = adapter !== undefined && !hasBase;
  const picked = `${name.replaceAll('/', '_')}.gguf`;
  const blobs = new Map([[picked, (isBase ? model : (adapter ?? model)).blob]]);
  const projector = ofKind('projector').find(({ blob }) => fs.existsSync(blob));
  if (projector) blobs.set('mmproj.gguf', projector.blob);
  return {
    files: new BlobFiles(path.dirname(model.blob), blobs),
    picked,
    name: isBase ? `${name}-base` : name,
    notes: Object.entries(LEFT_OUT).flatMap(([kind, note]) =>
      ofKind(kind).length > 0 ? note : [],
    ),
    isBase,
  };
}

/** Where the system's service keeps its models, unless its unit files name another folder. */
export function serviceFolders(root = '/'): string[] {
  const units = SERVICE_UNITS.map((folder) => path.join(root, folder, 'ollama.service'));
  const overrides = units.flatMap((unit) => entriesOf(`${unit}.d`).map(({ file }) => file));
  const named = [...units, ...overrides].flatMap((file) => {
    const text = attempt(() => smallText(file)) ?? '';
    const setting = /^\s*Environment=.*?(?:"OLLAMA_MODELS=([^"]+)"|OLLAMA_MODELS=("[^"]+"|\S+))/gm;
    return [...text.matchAll(setting)].flatMap(
      (match) => folderNamed(match[1] ?? match[2], {}) ?? [],
    );
  });
  return [...named, path.join(root, SERVICE_MODELS)];
}

/**
 * The "Model location" of Ollama's app. That setting is in a database that can't be read without
 * writing beside it, but the server also logs its variables when it starts.
 */
function folderInLog(log: string): string | undefined {
  if (!fs.statSync(log).isFile()) return undefined;
  const start = Buffer.alloc(LOG_START_BYTES);
  const descriptor = fs.openSync(log, 'r');
  try {
    fs.readSync(descriptor, start);
  } finally {
    fs.closeSync(descriptor);
  }
  return / OLLAMA_MODELS:(.+?) OLLAMA_[A-Z_]+:/
    .exec(start.toString())?.[1]
    ?.replaceAll('\\\\', '\\');
}

export const ollama: OtherStore = {
  folders(environment) {
    const own = path.join(homeOf(environment), '.ollama');
    const { LOCALAPPDATA: appData, OLLAMA_MODELS: chosen } = environment;
    const logs = appData ? path.join(appData, 'Ollama') : path.join(own, 'logs');
    const logged = attempt(() => folderInLog(path.join(logs, 'server.log')));
    const usual = [
      path.join(own, 'models'),
      ...(process.platform === 'linux' ? serviceFolders() : []),
    ];
    return [
      folderNamed(logged, environment) ?? [],
      folderNamed(chosen, environment) ?? usual,
    ].flat();
  },

  list: (store) =>
    filesBelow(path.join(store, 'manifests'), 3).flatMap((manifest) => {
      const model = MANIFEST.test(manifest.file) && attempt(() => readManifest(manifest.file));
      if (!model) return [];
      const weights = model.layers
        .filter(({ kind }) => ['model', 'adapter', 'tensor'].includes(kind))
        .flatMap(({ blob }) => attempt(() => ({ file: blob, stats: fs.statSync(blob) })) ?? []);
      if (weights.length === 0) return [];
      const held = heldOf(manifest.file, model.name, weights);
      return { ...held, stamp: `${held.stamp},${manifest.stats.mtimeMs}` };
    }),
};

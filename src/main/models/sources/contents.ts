// What a folder holds: which of its files belong to one model, and which are adapters.
import path from 'node:path';
import { MIB } from '../../../shared/sizes.ts';
import { ignore } from '../../../shared/waiting.ts';
import { isCheckpointFile } from './checkpoint-weights.ts';
import type { ModelFiles } from './model-files.ts';
import { isVariantFolder } from './variants.ts';

interface ManifestFile {
  readonly kind: 'stage_graph' | 'artifact';
  readonly file: string;
}

/** One model: a manifest, or the graphs and checkpoints that share a folder's configs. */
export interface Found {
  readonly folder: string;
  readonly manifest?: ManifestFile;
  /** The shallowest first. */
  readonly weights: string[];
  /** Whether a manifest or a config says that this folder is one model. */
  readonly isDescribed: boolean;
}

const MAX_MANIFEST_BYTES = MIB;
const DESCRIPTIONS = ['config.json', 'genai_config.json', 'modules.json', 'tokenizer.json'];
/** A snapshot in Hugging Face's cache: its repository's folder and name, and its revision. */
export const SNAPSHOT = /^(?:((?:.*\/)?models--([^/]+))\/)?(?:snapshots\/)?([0-9a-f]{40})$/;

const baseName = (name: string): string => path.posix.basename(name).toLowerCase();
const depthOf = (name: string): number => name.split('/').length;
export const folderOf = (name: string): string => path.posix.dirname(name).replace(/^\.$/, '');
export const isOnnx = (name: string): boolean => /\.onnx$/i.test(name);
export const isInside = (folder: string, name: string): boolean =>
  folder === '' || name.startsWith(`${folder}/`);

/** As PEFT, MLX and ONNX Runtime name them. */
export function isAdapterFile(name: string): boolean {
  return /^(adapter_config\.json|adapter_model\.\w+|(\d+_)?adapters\.safetensors|.*\.onnx_adapter)$/.test(
    baseName(name),
  );
}

/** What kind of manifest a file is, if it is one. */
export async function asManifest(
  files: ModelFiles,
  file: string,
): Promise<ManifestFile | undefined> {
  if (baseName(file) === 'stagecoach.json') return { kind: 'stage_graph', file };
  const isOtherJson = /config|token|vocab|index|modules|template/.test(baseName(file));
  if (!/\.json$/i.test(file) || isOtherJson || files.sizeOf(file) > MAX_MANIFEST_BYTES)
    return undefined;
  const json = await files.json(file).catch(ignore);
  if (!(json instanceof Object)) return undefined;
  if ('schema_version' in json && 'files' in json) return { kind: 'artifact', file };
  return 'stages' in json && 'edges' in json ? { kind: 'stage_graph', file } : undefined;
}

async function manifestsAmong(
  files: ModelFiles,
  names: readonly string[],
): Promise<ManifestFile[]> {
  const ours = names.filter((name) => baseName(name) === 'stagecoach.json');
  const isBesideOurs = (name: string): boolean =>
    ours.some((file) => folderOf(file) === folderOf(name));
  // Manifests with other names are sought only at the top: deeper, there can be thousands of files.
  const top = names.filter((name) => depthOf(name) === depthOf(names[0] ?? ''));
  const manifests: ManifestFile[] = [];
  for (const file of [...ours, ...top.filter((name) => !isBesideOurs(name))]) {
    const manifest = await asManifest(files, file);
    if (manifest) manifests.push(manifest);
  }
  return manifests;
}

/** The models among `listed`, which are files at or below `root`. */
export async function modelsAmong(
  files: ModelFiles,
  root: string,
  listed: readonly string[],
): Promise<Found[]> {
  const names = listed.toSorted((a, b) => depthOf(a) - depthOf(b));
  const manifests = await manifestsAmong(files, names);
  const has = (folder: string, name: string): boolean => files.has(path.posix.join(folder, name));
  const isModule = (folder: string): boolean =>
    /^\d+_[A-Z]/.test(path.posix.basename(folder)) && has(folderOf(folder), 'modules.json');
  const isDescribed = (folder: string): boolean =>
    SNAPSHOT.test(folder) ||
    [...DESCRIPTIONS, 'model_index.json'].some((name) => has(folder, name));
  const homeOf = (folder: string): string => {
    if (folder === root || folder === '') return root;
    // The parts of a diffusers pipeline have configs of their own, as do variants and modules.
    const isPart =
      isVariantFolder(path.posix.basename(folder)) ||
      isModule(folder) ||
      has(folderOf(folder), 'model_index.json');
    return !isPart && isDescribed(folder) ? folder : homeOf(folderOf(folder));
  };
  const isOfLaterModule = (name: string): boolean =>
    isModule(folderOf(name)) && !path.posix.basename(folderOf(name)).startsWith('0_');

  const byFolder = new Map<string, Found>();
  for (const name of names) {
    const isWeights =
      isOnnx(name) || (isCheckpointFile(name) && !isAdapterFile(name) && !isOfLaterModule(name));
    if (!isWeights || manifests.some(({ file }) => isInside(folderOf(file), name))) continue;
    const folder = homeOf(folderOf(name));
    const found = byFolder.get(folder) ?? { folder, weights: [], isDescribed: isDescribed(folder) };
    found.weights.push(name);
    byFolder.set(folder, found);
  }
  return [
    ...manifests.map((manifest) => {
      return { folder: folderOf(manifest.file), manifest, weights: [], isDescribed: true };
    }),
    ...byFolder.values(),
  ];
}

import { z } from 'zod';
import { isCompanion, isGguf, isProjector, withoutPart } from './gguf-names.ts';
import { uniqueBy } from './lists.ts';

/** The `proposal` of a `choice_needed` error. The answer is the same `add` with one choice's `pick` and `base`. */
export const choicesSchema = z.object({
  choices: z
    .array(
      z.object({
        label: z.string(),
        pick: z.string().optional(),
        base: z.string().optional(),
        /** An adapter's base, which is to be added first: another source, or a pick of the same one. */
        first: z.object({ source: z.string().optional(), pick: z.string().optional() }).optional(),
      }),
    )
    .min(1),
});
export type ImportChoice = z.infer<typeof choicesSchema>['choices'][number];

/** What to `add` first for a choice that has a `first`. */
export function firstSourceOf(
  { first }: ImportChoice,
  { source, only }: { source: string; only?: string[] },
): { source: string; only?: string[]; pick?: string; keep_upload?: boolean } | undefined {
  if (!first) return undefined;
  return first.source === undefined
    ? { source, only, pick: first.pick, keep_upload: true }
    : { source: first.source };
}

/** One model's share of what was dropped, chosen or typed together. */
export interface ModelSource {
  /** The file or folder to import. */
  readonly path: string;
  /** Of that folder, or beside that file, the files that were named. The import chooses among them. */
  readonly only?: string[];
  /** All the paths that it may need, which a browser has to send. */
  readonly members: readonly string[];
}

/** Files that hold a whole model, and never go with another. */
const WHOLE = /\.(zip|tar)$/i;
const WEIGHTS = /\.(onnx|safetensors)$/i;
/** What lies beside a model's weights. Any other JSON file may be a manifest. */
const SETTINGS = /(config|token|vocab|index|modules|template).*\.json$/i;
/** The folders that exporters and sentence-transformers put inside a model's own. */
const PART = /^(onnx|openvino|\d+_\w+|\..*)$/i;

const isFolder = (path: string): boolean => /[\\/]$/.test(path);
const parentOf = (path: string): string => path.replace(/[^\\/]*[\\/]?$/, '');
const bare = (path: string): string => path.replace(/(?<=[^\\/:])[\\/]$/, '');

/** The last part of a path. */
export function baseNameOf(path: string): string {
  return bare(path).slice(parentOf(path).length) || path;
}

/**
 * Sorts paths into models. A folder's path must end in a separator. Each folder, archive and
 * GGUF file is a model, and the loose files that lie side by side are one more.
 */
export function modelsAmong(paths: readonly string[]): ModelSource[] {
  const distinct = [...new Set(paths)];
  return [...new Set(distinct.map(parentOf))].flatMap((parent) => {
    const beside = distinct.filter((path) => parentOf(path) === parent);
    const others = beside.filter((path) => !isGguf(path));
    return [...ggufModelsIn(beside.filter(isGguf)), ...modelsIn(parent, others)];
  });
}

/** The parts of a split file are one model. Each gets the vision projectors, of which the import takes the one that fits. */
function ggufModelsIn(paths: readonly string[]): ModelSource[] {
  const weights = paths.filter((path) => !isCompanion(path));
  const companions = weights.length > 0 ? paths.filter(isCompanion) : [];
  return uniqueBy(weights.length > 0 ? weights.toSorted() : paths, withoutPart).map((path) => ({
    path,
    only: companions.length > 0 ? [path, ...companions].map(baseNameOf) : undefined,
    members: paths.filter(
      (other) =>
        withoutPart(other) === withoutPart(path) ||
        (companions.includes(other) && isProjector(other)),
    ),
  }));
}

function modelsIn(parent: string, paths: readonly string[]): ModelSource[] {
  const alone = (path: string): ModelSource => ({ path: bare(path), members: [path] });
  const named = (pattern: RegExp) => (path: string) => pattern.test(baseNameOf(path));
  const loose = paths.filter((path) => !isFolder(path) && !WHOLE.test(path));
  const folders = paths.filter(isFolder);
  const settings = loose.filter(named(SETTINGS));
  const manifests = loose.filter((path) => /\.json$/i.test(path) && !settings.includes(path));
  // The import finds a checkpoint's further files from any one of them.
  const weights = new Map(
    loose
      .filter(named(WEIGHTS))
      .map((path) => [path.replace(/-\d+-of-\d+\.safetensors$/i, ''), path]),
  );
  const leads = [...manifests, ...weights.values()];
  const parts = settings.length > 0 ? folders.filter(named(PART)) : [];
  const lead = leads[0] ?? parts.find(named(/^onnx$/i)) ?? settings[0];
  if (lead === undefined) return paths.map(alone);
  // A manifest can name files in any folder beside it.
  const members = [...loose, ...(manifests.length > 0 ? folders : parts)];
  const together =
    leads.length > 1
      ? { path: bare(parent), only: loose.map(baseNameOf), members }
      : { path: bare(lead), members };
  const others = paths.filter((path) => !loose.includes(path) && !parts.includes(path));
  return [together, ...others.map(alone)];
}

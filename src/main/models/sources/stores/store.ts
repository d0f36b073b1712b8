// What the other programs' stores have in common. They are only ever read, and anything in them may
// be damaged, or be deleted while it is looked at.
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import type { StoreEnvironment } from '../../../../shared/discover.ts';
import { isCompanion, isGguf, withoutPart } from '../../../../shared/gguf-names.ts';
import { sum } from '../../../../shared/lists.ts';
import { MIB } from '../../../../shared/sizes.ts';
import { readText } from '../../../home/text-files.ts';
import { MAX_FILES } from '../model-files.ts';

export interface OtherStore {
  /** Where it may keep models. They need not exist. */
  folders(environment: StoreEnvironment): string[];
  list(folder: string): Held[];
}

/** A model in another program's store. */
export interface Held {
  readonly source: string;
  readonly name: string;
  readonly bytes: number;
  /** Changes when one of its files does. */
  readonly stamp: string;
}

export interface Listed {
  /** The full path. */
  readonly file: string;
  /** That of the target, for a link. */
  readonly stats: fs.Stats;
}

const MAX_SETTINGS_BYTES = MIB;
const WEIGHTS = /\.(safetensors|onnx)$|^pytorch_model.*\.bin$/i;

/** Undefined if it fails. */
export function attempt<Result>(work: () => Result): Result | undefined {
  try {
    return work();
  } catch {
    return undefined;
  }
}

export function homeOf({ HOME, USERPROFILE }: StoreEnvironment): string {
  return (process.platform === 'win32' ? USERPROFILE : HOME) ?? os.homedir();
}

/** The folder that a variable or a setting names. Windows' `set` keeps the quotes around a value. */
export function folderNamed(
  value: string | undefined,
  environment: StoreEnvironment,
): string | undefined {
  const bare = value?.trim().replace(/^["']|["']$/g, '');
  if (!bare) return undefined;
  const expanded = bare.replace(/^(~|\$HOME|%USERPROFILE%)(?=[\\/]|$)/i, () => homeOf(environment));
  return path.resolve(environment.PWD ?? '', expanded);
}

/** A small file's text. Reading a pipe or a device in its place would never end. */
export function smallText(file: string): string {
  const stats = fs.statSync(file);
  if (stats.isFile() && stats.size <= MAX_SETTINGS_BYTES) return readText(file);
  throw new Error(`it is no file of up to ${MAX_SETTINGS_BYTES} bytes`);
}

/** What a folder holds, without hidden entries and broken links. */
export function entriesOf(folder: string): Listed[] {
  const names = attempt(() => fs.readdirSync(folder)) ?? [];
  return names.sort().flatMap((name) => {
    const file = path.join(folder, name);
    const stats = name.startsWith('.') ? undefined : attempt(() => fs.statSync(file));
    return stats ? { file, stats } : [];
  });
}

/** The files in a folder and in `depth` levels below it. Links are followed, to each folder once. */
export function filesBelow(root: string, depth: number): Listed[] {
  const files: Listed[] = [];
  const seen = new Set<string | undefined>();
  const folders = [{ folder: root, level: 0 }];
  for (const { folder, level } of folders) {
    const real = attempt(() => fs.realpathSync(folder));
    if (seen.has(real)) continue;
    if (files.length + seen.add(real).size > MAX_FILES) break;
    for (const entry of entriesOf(folder)) {
      if (entry.stats.isFile()) files.push(entry);
      else if (entry.stats.isDirectory() && level < depth)
        folders.push({ folder: entry.file, level: level + 1 });
    }
  }
  return files;
}

export function heldOf(source: string, name: string, files: readonly Listed[]): Held {
  return {
    source,
    name,
    bytes: sum(files.map(({ stats }) => stats.size)),
    stamp: files.map(({ stats }) => `${stats.size}@${stats.mtimeMs}`).join(),
  };
}

/** A model for each GGUF file, or for each set of files that one was split into. */
export function ggufModelsAmong(files: readonly Listed[]): Held[] {
  const sets = new Map<string, [Listed, ...Listed[]]>();
  for (const entry of files.filter(({ file }) => isGguf(file) && !isCompanion(file))) {
    const whole = withoutPart(entry.file);
    sets.set(whole, [...(sets.get(whole) ?? []), entry] as [Listed, ...Listed[]]);
  }
  return [...sets].map(([whole, set]) => heldOf(set[0].file, path.parse(whole).name, set));
}

/** A folder as one model, if any of its files hold weights in another form than GGUF. */
export function folderModel(folder: string, name: string, files: readonly Listed[]): Held[] {
  const own = files.filter(({ file }) => !isGguf(file));
  const hasWeights = own.some(({ file }) => WEIGHTS.test(path.basename(file)));
  return hasWeights ? [heldOf(folder, name, own)] : [];
}

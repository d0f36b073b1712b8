// Which of a folder's safetensors files are a checkpoint's weights. Saving twice into one folder
// leaves old shards and indexes behind, so we prefer the files that transformers would load.
import path from 'node:path';
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { at, uniqueBy } from '../../../shared/lists.ts';
import { ignore } from '../../../shared/waiting.ts';
import { besideFile, type ModelFiles } from './model-files.ts';

const MAX_FILES = 4096;
/** A variant's name stands before or after the numbers, as in model.fp16-00001-of-00002.safetensors. */
const SHARD = /^(.*)-(\d+)-of-(\d+)((?:\.[^./]+)?\.safetensors)$/i;

const isIndex = (name: string): boolean => /\.safetensors\.index(\.[^./]+)?\.json$/i.test(name);
export const isCheckpointFile = (name: string): boolean =>
  /\.safetensors$/i.test(name) || isIndex(name);

/** The file that holds each tensor. */
async function readIndex(files: ModelFiles, index: string): Promise<Map<string, string>> {
  const { weight_map: fileOfTensor } = parseOrThrow(
    z.object({ weight_map: z.record(z.string(), z.string()) }),
    await files.json(index),
    { code: 'config_unreadable', subject: index, remedy: 'Download it again.' },
  );
  return new Map(
    Object.entries(fileOfTensor).map(([tensor, name]) => [tensor, besideFile(index, name)]),
  );
}

/** What the usual index says of a checkpoint's tensors. Undefined if there is none for these files. */
export async function fileOfEachTensor(
  files: ModelFiles,
  names: readonly string[],
): Promise<Map<string, string> | undefined> {
  const index = besideFile(at(names, 0), 'model.safetensors.index.json');
  const found = files.has(index) ? await readIndex(files, index).catch(ignore) : undefined;
  const listed = new Set(found?.values());
  return found && names.every((name) => listed.has(name)) ? found : undefined;
}

async function filesOfIndex(files: ModelFiles, index: string): Promise<string[]> {
  const names = [...new Set((await readIndex(files, index)).values())];
  if (names.length > 0 && names.length <= MAX_FILES) return names.sort();
  const message = `"${index}" names ${names.length} files, and needs 1 to ${MAX_FILES}.`;
  throw new StagecoachError('config_unreadable', message, 'Download it again.');
}

/** All the files of the checkpoint that `file` stands for: an index, one shard, or the whole. */
export async function weightFilesOf(files: ModelFiles, file: string): Promise<string[]> {
  if (isIndex(file)) return filesOfIndex(files, file);
  const index = besideFile(file, 'model.safetensors.index.json');
  if (path.posix.basename(file) !== 'model.safetensors' && files.has(index)) {
    // If the index can't be read or doesn't list this shard, the shard's name tells what the others are.
    const listed = await filesOfIndex(files, index).catch(ignore);
    if (listed?.includes(file)) return listed;
  }
  const [, stem, number = '', total = '', ending = ''] = SHARD.exec(file) ?? [];
  if (stem === undefined || Number(total) > MAX_FILES) return [file];
  const shard = (place: number): string =>
    `${stem}-${String(place).padStart(number.length, '0')}-of-${total}${ending}`;
  // Shards are usually numbered from 1, and sometimes from 0.
  const first = files.has(shard(0)) ? 0 : 1;
  const names = Array.from({ length: Number(total) }, (_, place) => shard(first + place));
  return names.includes(file) ? names : [file];
}

/**
 * One file for each checkpoint among `names`. Where a folder has one that transformers would load,
 * the folder's other checkpoints are ignored, and so are those in its subfolders.
 */
export async function checkpointsAmong(
  files: ModelFiles,
  names: readonly string[],
): Promise<string[]> {
  const depthOf = (name: string): number => name.split('/').length;
  const top = names.filter((name) => depthOf(name) === depthOf(names[0] ?? ''));
  const found: string[] = [];
  for (const sample of uniqueBy(top, (name) => path.posix.dirname(name))) {
    const config = await files.json(besideFile(sample, 'config.json')).catch(ignore);
    const named = z.object({ transformers_weights: z.string() }).safeParse(config).data;
    const usual = ['model.safetensors', 'model.safetensors.index.json']
      .map((name) => besideFile(sample, name))
      .find((name) => top.includes(name));
    const loaded = named ? besideFile(sample, named.transformers_weights) : usual;
    const beside = top.filter((name) => path.posix.dirname(name) === path.posix.dirname(sample));
    const wholes = beside.filter((name) => !isIndex(name));
    found.push(
      ...(loaded === undefined
        ? uniqueBy(wholes.length > 0 ? wholes : beside, (name) => name.replace(SHARD, '$1/$3$4'))
        : [loaded]),
    );
  }
  return found;
}

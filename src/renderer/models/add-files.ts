import { isCompanion } from '../../shared/gguf-names.ts';
import { baseNameOf, modelsAmong, type ModelSource } from '../../shared/model-sources.ts';
import { desktop } from '../host/bridge.ts';
import {
  filesOf,
  pickedByChooser,
  randomId,
  refuseOffDisk,
  upload,
  type Picked,
  type PickedEntry,
} from '../host/picked.ts';
import { startImport } from './imports.ts';

const MODEL_FILE = /\.(onnx|gguf|safetensors|zip|tar)$|^(stagecoach|config)\.json$/i;
/** A model's folder has few files, and a folder of photos must not be read to its end. */
const MOST_FILES_LOOKED_AT = 200;

function titleOf({ path, only }: ModelSource): string {
  const [first = baseNameOf(path), ...others] = only?.filter((name) => !isCompanion(name)) ?? [];
  return others.length > 0 ? `${first} and ${others.length} more` : first;
}

/** Tells a model from a model's input, by the names of its files. */
export async function holdsModel({ entries }: Picked): Promise<boolean> {
  for (const entry of entries) {
    let seen = 0;
    for await (const { file } of entry.files()) {
      if (MODEL_FILE.test(file.name)) return true;
      if (++seen === MOST_FILES_LOOKED_AT) break;
    }
  }
  return false;
}

/** Adds each model among paths on the host's disk. A folder's path ends in a separator. */
export function addPaths(paths: readonly string[]): void {
  if (paths.includes('')) startImport('', 'The dropped file', refuseOffDisk);
  for (const model of modelsAmong(paths.filter((path) => path !== ''))) {
    const { path: source, only } = model;
    startImport([source, ...(only ?? [])].join('\n'), titleOf(model), () => ({ source, only }));
  }
}

/** A browser tells only names, which two different models may share: so each gets a key of its own. */
function addByUpload(entries: readonly PickedEntry[]): void {
  for (const model of modelsAmong(entries.map(({ name }) => name))) {
    startImport(randomId(), titleOf(model), async (options) => {
      const members = entries.filter(({ name }) => model.members.includes(name));
      const sent = await upload(await filesOf(members), options);
      return { source: `${sent}/${model.path}`, only: model.only };
    });
  }
}

export function addPicked({ entries }: Picked): void {
  if (desktop) {
    addPaths(entries.map(({ path }) => path));
    return;
  }
  // Things of one name can be dropped from a search's results, and not every browser renames them.
  const groups: PickedEntry[][] = [];
  for (const entry of entries) {
    const group = groups.find((others) => others.every(({ name }) => name !== entry.name));
    if (group) group.push(entry);
    else groups.push([entry]);
  }
  groups.forEach(addByUpload);
}

export function addChosen(chosen: readonly File[]): void {
  addPicked(pickedByChooser(chosen));
}

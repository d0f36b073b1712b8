import { UPLOAD_PREFIX } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import { baseNameOf, modelsAmong, type ModelSource } from '../../shared/model-sources.ts';
import { desktop, sendFile } from '../host/bridge.ts';
import type { TaskOptions } from '../host/task.ts';
import { randomId } from '../parts/random-id.ts';
import { startImport } from './imports.ts';
import { chosenFile, filesUnder, topPathOf, type PickedFile } from './picked-files.ts';

/** The files of each picked file or folder, by its name. */
type Listings = ReadonlyMap<string, () => Promise<readonly PickedFile[]>>;

function titleOf({ path, only }: ModelSource): string {
  const [first = baseNameOf(path), ...others] = only ?? [];
  return others.length > 0 ? `${first} and ${others.length} more` : first;
}

function refuseOffDisk(): never {
  throw new StagecoachError(
    'file_unreadable',
    'It is not a file on this PC’s disk.',
    'Save or unpack it first, then drop it again.',
  );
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
function addByUpload(listings: Listings): void {
  for (const model of modelsAmong([...listings.keys()])) {
    startImport(randomId(), titleOf(model), async (options) => {
      const lists = model.members.flatMap((name) => listings.get(name)?.() ?? []);
      const sent = await upload((await Promise.all(lists)).flat(), options);
      return { source: `${sent}/${model.path}`, only: model.only };
    });
  }
}

export function addChosen(chosen: readonly File[]): void {
  const files = chosen.map(chosenFile);
  const topOf = ({ file, relativePath }: PickedFile): string =>
    topPathOf(desktop?.pathOf(file) ?? relativePath, relativePath);
  const tops = [...new Set(files.map(topOf))];
  const listOf = (top: string) => () =>
    Promise.resolve(files.filter((file) => topOf(file) === top));
  if (desktop) addPaths(tops);
  else addByUpload(new Map(tops.map((top) => [top, listOf(top)])));
}

/** Must be called during the drop event: the browser empties `transfer` after it. */
export function addDropped(transfer: DataTransfer): void {
  const items = [...transfer.items].filter(({ kind }) => kind === 'file');
  const endOf = (entry: FileSystemEntry | null): string => (entry?.isDirectory ? '/' : '');
  if (desktop) {
    const api = desktop;
    addPaths(
      items.map((item) => {
        const file = item.getAsFile();
        const path = file ? api.pathOf(file) : '';
        return path && path + endOf(item.webkitGetAsEntry());
      }),
    );
    return;
  }
  // Things of one name can be dropped from a search's results, and not every browser renames them.
  const batches: Map<string, () => Promise<PickedFile[]>>[] = [];
  for (const entry of items.flatMap((item) => item.webkitGetAsEntry() ?? [])) {
    const name = entry.name + endOf(entry);
    const list = (): Promise<PickedFile[]> => filesUnder(entry);
    const batch = batches.find((listings) => !listings.has(name));
    if (batch) batch.set(name, list);
    else batches.push(new Map([[name, list]]));
  }
  batches.forEach(addByUpload);
}

/** Sends files to the host, and gives the source under which `add` finds them. */
async function upload(
  files: readonly PickedFile[],
  { signal, onEvent }: TaskOptions,
): Promise<string> {
  if (files.length === 0) {
    const remedy = 'Drop a model’s file, folder or zip.';
    throw new StagecoachError('file_unreadable', 'That folder holds no files.', remedy);
  }
  const id = randomId();
  const totalBytes = sum(files.map(({ file }) => file.size));
  let doneBytes = 0;
  for (const { file, relativePath } of files) {
    const onSent = (sentBytes: number): void =>
      onEvent({
        type: 'progress',
        progress: { text: 'Sending', done_bytes: doneBytes + sentBytes, total_bytes: totalBytes },
      });
    await sendFile(id, relativePath, file, { signal, onSent });
    doneBytes += file.size;
  }
  return UPLOAD_PREFIX + id;
}

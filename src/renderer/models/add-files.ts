import { UPLOAD_PREFIX } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { isCompanion } from '../../shared/gguf-names.ts';
import { sum } from '../../shared/lists.ts';
import { baseNameOf, modelsAmong, type ModelSource } from '../../shared/model-sources.ts';
import { desktop, sendFile } from '../host/bridge.ts';
import type { TaskOptions } from '../host/task.ts';
import { startImport } from './imports.ts';

/** A file that the owner dropped or chose, with its path from the top of what they picked. */
interface PickedFile {
  readonly file: File;
  readonly relativePath: string;
}

/** The files of each picked file or folder, by its name. */
type Listings = ReadonlyMap<string, () => Promise<readonly PickedFile[]>>;

function titleOf({ path, only }: ModelSource): string {
  const [first = baseNameOf(path), ...others] = only?.filter((name) => !isCompanion(name)) ?? [];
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

function chosenFile(file: File): PickedFile {
  return { file, relativePath: file.webkitRelativePath || file.name };
}

/** Every file of a dropped file or folder. */
async function filesUnder(entry: FileSystemEntry): Promise<PickedFile[]> {
  if (entry.isFile) {
    const file = await new Promise<File>((resolve, reject) =>
      (entry as FileSystemFileEntry).file(resolve, reject),
    );
    return [{ file, relativePath: entry.fullPath.slice(1) }];
  }
  // A clone's .git holds all its weights a second time.
  if (entry.name === '.git') return [];
  const reader = (entry as FileSystemDirectoryEntry).createReader();
  const files: PickedFile[] = [];
  for (;;) {
    const batch = await new Promise<FileSystemEntry[]>((resolve, reject) =>
      reader.readEntries(resolve, reject),
    );
    if (batch.length === 0) return files;
    for (const inner of batch) files.push(...(await filesUnder(inner)));
  }
}

/**
 * The path of the picked file or folder that holds a file, from the file's own path. A folder's ends
 * in its separator.
 */
function topPathOf(path: string, relativePath: string): string {
  return path.slice(0, path.length - relativePath.replace(/^[^/]*\/?/, '').length);
}
/** 32 hex digits. crypto.randomUUID is missing where the page comes over plain HTTP from another PC. */
function randomId(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, '0')).join('');
}

// What the owner drops or chooses, and how it reaches the host: by its path in the app, and by upload in a browser.
import { UPLOAD_PREFIX } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import { ignore } from '../../shared/waiting.ts';
import { call, desktop, sendFile } from './bridge.ts';
import type { TaskOptions } from './task.ts';

/** A file, with its path from the top of what was picked. */
export interface PickedFile {
  readonly file: File;
  readonly relativePath: string;
}

/** One file or folder. */
export interface PickedEntry {
  /** A folder's ends in a slash. */
  readonly name: string;
  /** Empty in a browser, and for a file that is not on a disk. A folder's ends in a separator. */
  readonly path: string;
  readonly files: () => AsyncIterable<PickedFile> | Iterable<PickedFile>;
}

export interface Picked {
  readonly entries: readonly PickedEntry[];
  /** Those of the entries that are files. */
  readonly loose: readonly File[];
}

/** Must be called during the drop event: the browser empties `transfer` after it. */
export function pickedByDrop(transfer: DataTransfer): Picked {
  const entries: PickedEntry[] = [];
  const loose: File[] = [];
  for (const item of transfer.items) {
    const [file, entry] = [item.getAsFile(), item.webkitGetAsEntry()];
    if (!file) continue;
    const path = desktop?.pathOf(file) ?? '';
    if (entry?.isDirectory) {
      const files = (): AsyncIterable<PickedFile> => filesUnder(entry);
      entries.push({ name: `${entry.name}/`, path: path && `${path}/`, files });
    } else {
      entries.push({ name: file.name, path, files: () => [{ file, relativePath: file.name }] });
      loose.push(file);
    }
  }
  return { entries, loose };
}

/** A chooser gives a folder as a list of its files. */
export function pickedByChooser(chosen: readonly File[]): Picked {
  const tops = new Map<string, { name: string; path: string; files: PickedFile[] }>();
  for (const file of chosen) {
    const relativePath = file.webkitRelativePath || file.name;
    const inner = relativePath.replace(/^[^/]*\/?/, '');
    const topOf = (path: string): string => path.slice(0, path.length - inner.length);
    const [name, path] = [topOf(relativePath), topOf(desktop?.pathOf(file) ?? '')];
    const top = tops.get(path || name) ?? { name, path, files: [] };
    top.files.push({ file, relativePath });
    tops.set(path || name, top);
  }
  return {
    entries: [...tops.values()].map((top) => ({ ...top, files: () => top.files })),
    loose: chosen.filter((file) => !file.webkitRelativePath),
  };
}

async function* filesUnder(entry: FileSystemEntry): AsyncGenerator<PickedFile> {
  if (entry.isFile) {
    const file = await new Promise<File>((resolve, reject) =>
      (entry as FileSystemFileEntry).file(resolve, reject),
    );
    yield { file, relativePath: entry.fullPath.slice(1) };
    return;
  }
  // A clone's .git holds all its weights a second time.
  if (entry.name === '.git') return;
  const reader = (entry as FileSystemDirectoryEntry).createReader();
  for (;;) {
    const listed = await new Promise<FileSystemEntry[]>((resolve, reject) =>
      reader.readEntries(resolve, reject),
    );
    if (listed.length === 0) return;
    // A folder's own files come first, since they say most about what it is.
    for (const inner of listed.toSorted((a, b) => Number(b.isFile) - Number(a.isFile)))
      yield* filesUnder(inner);
  }
}

export async function filesOf(entries: readonly PickedEntry[]): Promise<PickedFile[]> {
  const files: PickedFile[] = [];
  for (const entry of entries) for await (const file of entry.files()) files.push(file);
  return files;
}

export function refuseOffDisk(): never {
  throw new StagecoachError(
    'file_unreadable',
    'It is not a file on this PC’s disk.',
    'Save or unpack it first, then drop it again.',
  );
}

/** Sends files to the host, and gives the source under which a command finds them. */
export async function upload(
  files: readonly PickedFile[],
  { signal, onEvent }: TaskOptions,
): Promise<string> {
  if (files.length === 0)
    throw new StagecoachError('file_unreadable', 'That folder holds no files.', 'Drop another.');
  const id = randomId();
  const totalBytes = sum(files.map(({ file }) => file.size));
  let doneBytes = 0;
  for (const { file, relativePath } of files) {
    const onSent = (sentBytes: number): void =>
      onEvent({
        type: 'progress',
        progress: { text: 'Sending', done_bytes: doneBytes + sentBytes, total_bytes: totalBytes },
      });
    await sendFile(id, relativePath, file, { signal, onSent }).catch((error: unknown) => {
      discardUpload(UPLOAD_PREFIX + id);
      throw error;
    });
    doneBytes += file.size;
  }
  onEvent({ type: 'progress', progress: { text: 'Reading' } });
  return UPLOAD_PREFIX + id;
}

/** Frees the host's disk of files that no command will take. If that fails, the host does so within a day. */
export function discardUpload(source: string): void {
  if (source.startsWith(UPLOAD_PREFIX)) call('upload_discard', { source }).catch(ignore);
}

/** 32 hex digits. crypto.randomUUID is missing where the page comes over plain HTTP from another PC. */
export function randomId(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, '0')).join('');
}

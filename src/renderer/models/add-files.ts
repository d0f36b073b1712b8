import type { DesktopApi } from '../../shared/desktop-api.ts';
import { desktop } from '../host/bridge.ts';
import { addSource, importSource, setImportState } from './imports.ts';
import {
  chosenFile,
  filesUnder,
  graphsTogether,
  modelPaths,
  topPathOf,
  type PickedFile,
} from './picked-files.ts';
import { upload } from './upload.ts';

const NOT_ON_DISK = {
  code: 'file_unreadable',
  message: 'It is not a file on this PC’s disk.',
  remedy: 'Save or unpack it first, then drop it again.',
};

/** Adds files or folders on the host's disk that were picked together. */
export function addPaths(paths: readonly string[]): void {
  const models = modelPaths([...new Set(paths)]);
  const together = graphsTogether(models);
  if (together) {
    importSource(together.only.join(', '), () => together);
    return;
  }
  for (const path of models) {
    if (path !== '') addSource(path);
    else setImportState('The dropped file', { phase: 'failed', error: NOT_ON_DISK });
  }
}

function addByPath(api: DesktopApi<File>, files: readonly PickedFile[]): void {
  addPaths(files.map(({ file, relativePath }) => topPathOf(api.pathOf(file), relativePath)));
}

function addByUpload(names: readonly string[], list: () => Promise<readonly PickedFile[]>): void {
  const [first, ...others] = new Set(names);
  if (first === undefined) return;
  const subject = others.length > 0 ? `${first} and ${others.length} more` : first;
  importSource(subject, async (options) => ({ source: await upload(await list(), options) }));
}

export function addChosen(chosen: readonly File[]): void {
  const files = chosen.map(chosenFile);
  if (desktop) {
    addByPath(desktop, files);
    return;
  }
  const names = files.map(({ relativePath }) => topPathOf(relativePath, relativePath));
  addByUpload(names, () => Promise.resolve(files));
}

/** Must be called during the drop event: the browser empties `transfer` after it. */
export function addDropped(transfer: DataTransfer): void {
  if (desktop) {
    addByPath(desktop, [...transfer.files].map(chosenFile));
    return;
  }
  const entries = [...transfer.items].flatMap((item) => item.webkitGetAsEntry() ?? []);
  addByUpload(
    entries.map(({ name }) => name),
    async () => (await Promise.all(entries.map(filesUnder))).flat(),
  );
}

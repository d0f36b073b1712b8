/** A file that the owner dropped or chose, with its path from the top of what they picked. */
export interface PickedFile {
  readonly file: File;
  readonly relativePath: string;
}

export function chosenFile(file: File): PickedFile {
  return { file, relativePath: file.webkitRelativePath || file.name };
}

/** Every file of a dropped file or folder. */
export async function filesUnder(entry: FileSystemEntry): Promise<PickedFile[]> {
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
export function topPathOf(path: string, relativePath: string): string {
  return path.slice(0, path.length - relativePath.replace(/^[^/]*\/?/, '').length);
}

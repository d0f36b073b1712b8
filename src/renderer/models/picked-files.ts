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

/** The path of the picked file or folder that holds a file, from the file's own path. */
export function topPathOf(path: string, relativePath: string): string {
  return path.slice(0, path.length - relativePath.replace(/^[^/]*/, '').length);
}

/**
 * Of paths picked together, those that each stand for a model. The host finds a model's other
 * files beside the one that it is given.
 */
export function modelPaths(paths: readonly string[]): readonly string[] {
  const matching = (pattern: RegExp): string[] => paths.filter((path) => pattern.test(path));
  const candidates = [
    matching(/[\\/](stagecoach|genai_config)\.json$/i),
    matching(/\.(onnx|zip)$/i),
    matching(/\.safetensors$/i).slice(0, 1),
  ];
  return candidates.find(({ length }) => length > 0) ?? paths;
}

/** Several graphs from one folder, which may be the stages of one model. */
export function graphsTogether(
  paths: readonly string[],
): { source: string; only: string[] } | undefined {
  const only = paths.map((path) => path.replace(/^.*[\\/]/, ''));
  const [source, ...others] = new Set(paths.map((path) => path.replace(/[^\\/]*$/, '')));
  const areGraphs = only.length > 1 && only.every((name) => /\.onnx$/i.test(name));
  return areGraphs && source && others.length === 0 ? { source, only } : undefined;
}

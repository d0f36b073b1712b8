import fs from 'node:fs';
import path from 'node:path';
import { StagecoachError } from '../shared/errors.ts';

/** Refuses a graph that is not, or that reads weights from files that are not, among `files`. */
export async function checkArtifactFiles(graphPath: string, files: string[]): Promise<void> {
  // Only other hosts send this list, so our own workers never pay for the ONNX schema.
  const { readModelFile } = await import('../shared/onnx/model-file.ts');
  const { externalDataOf, tensorsIn } = await import('../shared/onnx/walk.ts');
  const allowed = new Set(files.map(realPath));
  const locations = tensorsIn(readModelFile(graphPath)).flatMap(
    (tensor) => externalDataOf(tensor)?.location ?? [],
  );
  for (const location of [path.basename(graphPath), ...locations]) {
    if (allowed.has(realPath(path.resolve(path.dirname(graphPath), location)))) continue;
    throw new StagecoachError(
      'path_escapes_model',
      `"${location}" is not among the artifact's files.`,
      'List it in artifact_files.',
    );
  }
}

function realPath(file: string): string {
  return fs.existsSync(file) ? fs.realpathSync(file) : path.resolve(file);
}

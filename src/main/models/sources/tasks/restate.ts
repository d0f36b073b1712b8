// Gives a stored graph another task. Its blocks stay, so the result is a new manifest and little else.
import fs from 'node:fs';
import path from 'node:path';
import { StagecoachError } from '../../../../shared/errors.ts';
import { Blobs } from '../../blobs.ts';
import { encodeManifest, isGraph, parseManifest, type GraphManifest } from '../../manifest.ts';
import type { ImportRequest, ImportResult, Report } from '../job.ts';
import { FolderFiles } from '../model-files.ts';
import { openSource, type Source } from '../source.ts';
import { withTask } from './find-task.ts';

/** The notes that import writes about a graph's task. */
const ABOUT_TASK =
  /^(It can't do|It gives no embeddings|It has the prompts|No modules\.json|Its embeddings)/;

export function notGraph(): StagecoachError {
  const message = 'Only a graph can be told its task, and this is a language model or an adapter.';
  return new StagecoachError('wrong_model_kind', message, 'Leave the task out.', 'task');
}

async function filesFor(request: ImportRequest, report: Report): Promise<Source> {
  if (request.source !== '') return openSource(request, report);
  const empty = await fs.promises.mkdtemp(path.join(request.stagingFolder, 'none-'));
  return { files: new FolderFiles(empty), picked: '', parts: [] };
}

/** The request's `source` has the task's files, such as a tokenizer, or is empty. */
export async function restateTask(
  request: ImportRequest,
  id: string,
  report: Report,
): Promise<ImportResult> {
  const stored = parseManifest(id, await new Blobs(request.storeFolder).read(id));
  if (!isGraph(stored)) throw notGraph();
  const { files, picked, downloaded } = await filesFor(request, report);
  const blobs = new Blobs(path.join(request.stagingFolder, 'blobs'));
  const graph = { ...stored, notes: stored.notes.filter((note) => !ABOUT_TASK.test(note)) };
  // A task's files are looked for beside a model's main file.
  const file = files.has(picked) ? picked : path.posix.join(picked, 'config.json');
  const manifest: GraphManifest = request.task
    ? await withTask({ files, blobs, report }, graph, file, request.task, request.withdrawn)
    : { ...graph, task: undefined, embedding: undefined };
  const { hash } = await blobs.write([encodeManifest(manifest)]);
  return { id: hash, name: '', download: downloaded?.() };
}

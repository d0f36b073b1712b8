import { UPLOAD_PREFIX } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import { sendFile } from '../host/bridge.ts';
import type { TaskOptions } from '../host/task.ts';
import { randomId } from '../parts/random-id.ts';
import type { PickedFile } from './picked-files.ts';

/** Sends files to the host, and gives the source under which `add` finds them. */
export async function upload(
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

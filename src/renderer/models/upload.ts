import { UPLOAD_PREFIX } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import { onAbort } from '../../shared/waiting.ts';
import { ownerToken } from '../host/bridge.ts';
import type { TaskOptions } from '../host/task.ts';
import { randomId } from '../parts/random-id.ts';
import type { PickedFile } from './picked-files.ts';

/** With XMLHttpRequest, because `fetch` does not tell how much it has sent. */
function put(
  url: string,
  file: File,
  signal: AbortSignal,
  onSent: (bytes: number) => void,
): Promise<void> {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open('PUT', url);
    request.responseType = 'json';
    request.setRequestHeader('authorization', `Bearer ${ownerToken}`);
    request.setRequestHeader('content-type', 'application/octet-stream');
    request.upload.onprogress = ({ loaded }) => onSent(loaded);
    request.onloadend = () => {
      stopListening();
      const refusal = (request.response as { error?: unknown } | null)?.error;
      const remedy = 'Check that the file is still there and that the host is running.';
      if (request.status === 200) resolve();
      else if (refusal) reject(StagecoachError.fromBody(refusal));
      else
        reject(new StagecoachError('file_unreadable', `"${file.name}" could not be sent.`, remedy));
    };
    request.send(file);
    const stopListening = onAbort(signal, () => request.abort());
  });
}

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
    signal.throwIfAborted();
    const path = relativePath.split('/').map(encodeURIComponent).join('/');
    await put(`/api/uploads/${id}/${path}`, file, signal, (sentBytes) =>
      onEvent({
        type: 'progress',
        progress: { text: 'Sending', done_bytes: doneBytes + sentBytes, total_bytes: totalBytes },
      }),
    );
    doneBytes += file.size;
  }
  return UPLOAD_PREFIX + id;
}

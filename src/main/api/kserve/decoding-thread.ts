// A thread that decodes one large request. On the host's own thread, parsing millions of numbers
// would stall every stream for seconds.
import { parentPort, workerData } from 'node:worker_threads';
import { asStagecoachError } from '../../../shared/errors.ts';
import { decodeInferRequest } from './tensors.ts';

export type ThreadData = Readonly<{ body: Uint8Array; headerBytes: number }>;

const { body, headerBytes } = workerData as ThreadData;
try {
  const bytes = Buffer.from(body.buffer, body.byteOffset, body.length);
  parentPort?.postMessage(decodeInferRequest(bytes, headerBytes));
} catch (thrown) {
  const error = asStagecoachError(thrown);
  parentPort?.postMessage({ error: error.toBody(), param: error.param });
}

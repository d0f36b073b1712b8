// The worker's side of state that passes through the memory that its host shares with it.
import { stateRangeSchema } from '../shared/decoder/hand-over.ts';
import type { Frame } from '../shared/protocol/frame.ts';
import { parseBody } from '../shared/protocol/messages.ts';
import type { Reply } from '../shared/protocol/responder.ts';
import {
  BUFFER_BYTES,
  BUFFERS,
  BufferSpace,
  listedTensors,
  ListReader,
  listTensors,
  sharedRequestSchema,
} from '../shared/protocol/shared-tensors.ts';
import { answerCall } from '../shared/protocol/stage-calls.ts';
import { mapSharedMemory } from '../shared/shared-memory.ts';
import type { LoadedCalls } from './calls.ts';

const lists = new ListReader();
let memory: Uint8Array | undefined;

/** Answers `read_state` and `write_state`. */
export async function answerStateCall(
  stage: LoadedCalls,
  request: Frame,
  signal: AbortSignal,
): Promise<Reply> {
  const { shared, shared_tensors: given } = parseBody(sharedRequestSchema, request);
  if (!shared) return answerCall(stage, request, signal);
  memory ??= mapSharedMemory(shared.handle, BUFFERS * BUFFER_BYTES);
  const buffer = memory.subarray(shared.buffer * BUFFER_BYTES, (shared.buffer + 1) * BUFFER_BYTES);
  const range = parseBody(stateRangeSchema, request);
  if (request.op === 'write_state') {
    await stage.writeState(range, [
      ...listedTensors(lists.read(given), buffer),
      ...request.tensors,
    ]);
    return {};
  }
  const space = new BufferSpace();
  const tensors = await stage.readStateInto(range, (bytes) => {
    const start = space.take(bytes);
    return start === undefined
      ? new Uint8Array(bytes)
      : buffer.subarray(start, start + bytes).fill(0);
  });
  const { listed, rest } = listTensors(tensors, (data) => {
    if (data.buffer === buffer.buffer) return data.byteOffset - buffer.byteOffset;
    const start = space.take(data.length);
    if (start !== undefined) buffer.set(data, start);
    return start;
  });
  return { body: { shared_tensors: listed }, tensors: rest };
}

// The host's side of state in shared memory, with a worker that answers when the test says so.
import { expect, onTestFinished, test } from 'vitest';
import { SharedState } from '../src/main/stages/shared-state.ts';
import { BUFFER_BYTES, BUFFERS } from '../src/shared/protocol/shared-tensors.ts';
import { createSharedMemory } from '../src/shared/shared-memory.ts';

const tick = () => new Promise(setImmediate);
const bytes = (name: string, length: number, value: number) => ({
  name,
  dtype: 'uint8' as const,
  shape: [length],
  data: new Uint8Array(length).fill(value),
});

function start(context) {
  const memory = createSharedMemory(BUFFERS * BUFFER_BYTES)!;
  if (!memory) context.skip();
  const sent = [];
  const shared = new SharedState(
    memory,
    process.pid,
    (request) =>
      new Promise((resolve) => {
        const reply = (body = {}) => resolve({ version: 2, op: 'ok', body, tensors: [] });
        sent.push({ ...request, reply });
      }),
  );
  onTestFinished(() => shared.close());
  return { memory, shared, sent, ops: () => sent.map(({ op }) => op) };
}

test('no call overtakes one that waits for a buffer, and a cancelled read keeps its buffer until its reply', async (context) => {
  const { shared, sent, ops } = start(context);
  const cancelling = new AbortController();
  const cancelled = shared.call({ op: 'read_state' }, cancelling.signal);
  for (const op of ['read_state', 'write_state', 'run']) void shared.call({ op });
  await tick();
  cancelling.abort(new Error('gone'));
  await expect(cancelled).rejects.toThrow('gone');
  await tick();
  expect(ops()).toEqual(['read_state', 'read_state']);
  sent[0].reply();
  await tick();
  expect(ops()).toEqual(['read_state', 'read_state', 'write_state', 'run']);
  expect(sent.slice(0, 3).map(({ body }) => body.shared.buffer)).toEqual([0, 1, 0]);
});

test('a tensor that its buffer has no room for goes in the frame', async (context) => {
  const { memory, shared, sent } = start(context);
  const tensors = [bytes('a', 3, 1), bytes('large', BUFFER_BYTES, 2), bytes('b', 2, 3)];
  void shared.call({ op: 'write_state', tensors });
  await tick();
  expect(sent[0].tensors.map(({ name }) => name)).toEqual(['large']);
  const [, { name, start: place }] = JSON.parse(sent[0].body.shared_tensors);
  const found = new Uint8Array(2);
  memory.read(place, found);
  expect([name, ...found]).toEqual(['b', 3, 3]);
});

test('a reply that lists a tensor beyond its buffer is refused, and the buffer is free again', async (context) => {
  const { shared, sent } = start(context);
  const reading = shared.call({ op: 'read_state' });
  await tick();
  const listed = { name: 'a', dtype: 'float32', shape: [2], start: BUFFER_BYTES - 4 };
  sent[0].reply({ shared_tensors: JSON.stringify([listed]) });
  await expect(reading).rejects.toThrow(/ends after its buffer/);
  void shared.call({ op: 'read_state' });
  await tick();
  expect(sent[1].body.shared.buffer).toBe(0);
});

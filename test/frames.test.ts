import { Duplex } from 'node:stream';
import fc from 'fast-check';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Caller } from '../src/shared/protocol/caller.ts';
import { FrameDecoder, FrameStream } from '../src/shared/protocol/frame-stream.ts';
import { encodeFrame, MAX_TENSOR_BYTES, type Frame } from '../src/shared/protocol/frame.ts';
import { numbersOf } from '../src/shared/tensor-values.ts';
import { byteCount, DTYPES, type Dtype } from '../src/shared/tensor.ts';
import { frame, rawFrame } from './support/wire.js';

function decode(...chunks: Uint8Array[]) {
  const frames: Frame[] = [];
  const decoder = new FrameDecoder(MAX_TENSOR_BYTES, (decoded) => frames.push(decoded));
  for (const chunk of chunks) decoder.push(chunk);
  return frames;
}

const anyTensor = fc
  .record({
    name: fc.string(),
    dtype: fc.constantFrom(...(Object.keys(DTYPES) as Dtype[])),
    shape: fc.array(fc.nat(4), { maxLength: 3 }),
  })
  .map(({ name, dtype, shape }) => ({
    name,
    dtype,
    shape,
    data: Uint8Array.from({ length: byteCount(dtype, shape) }, (_, index) => index),
  }));

const anyFrame = fc
  .tuple(
    fc.constantFrom(1 as const, 2 as const),
    fc.uniqueArray(anyTensor, { selector: ({ name }) => name }),
    fc.string(),
  )
  .map(([version, tensors, text]) => ({ version, op: 'run', body: { text }, tensors }));

test('frames of both versions arrive whole, however the stream is cut', () => {
  fc.assert(
    fc.property(
      fc.array(anyFrame, { maxLength: 4 }),
      fc.integer({ min: 1, max: 300 }),
      (frames, size) => {
        const bytes = Buffer.concat(frames.flatMap(encodeFrame));
        const chunks = Array.from({ length: Math.ceil(bytes.length / size) }, (_, index) =>
          bytes.subarray(index * size, (index + 1) * size),
        );
        expect(decode(...chunks)).toEqual(frames);
      },
    ),
    { seed: 1 },
  );
});

test('a header needs only its op, and other keys are ignored', () => {
  expect(
    decode(
      rawFrame(
        '{"op": "stats", "id": "theirs", "required_features": ["request-epochs"], "more": 1}',
      ),
    ),
  ).toEqual([{ version: 1, op: 'stats', body: {}, tensors: [] }]);
});

test("Python's bare NaN and Infinity are read, and left alone inside strings", () => {
  const [{ body }] = decode(
    rawFrame('{"op": "ok", "body": {"a": NaN, "b": -Infinity, "c": "a \\" NaN"}}'),
  );
  expect(body).toEqual({ a: null, b: null, c: 'a " NaN' });
});

test('big-endian tensors are turned round', () => {
  const tensors = [{ name: 'x', dtype: '>i2', shape: [2], data: Uint8Array.of(1, 2, 255, 254) }];
  expect(numbersOf(decode(frame({ op: 'run', tensors }))[0].tensors[0])).toEqual([258, -2]);
  const long = { name: 'x', dtype: '>i8', shape: [1], data: Uint8Array.of(0, 0, 1, 2, 3, 4, 5, 6) };
  const [{ tensors: read }] = decode(frame({ op: 'run', tensors: [long] }));
  expect(numbersOf(read[0])).toEqual([0x010203040506]);
});

const tensor = { name: 'x', dtype: '<f4', shape: [2], nbytes: 8 };
test.each([
  [{ version: 3 }, /versions 1 and 2/],
  [{ version: 2 }, /other version's encoding/],
  [{ op: undefined }, /"op"/],
  [{ required_features: ['zero-copy'] }, /unknown feature "zero-copy"/],
  [{ tensors: [{ ...tensor, nbytes: 7 }] }, /declares 7 bytes; its shape has 8/],
  [{ tensors: [{ ...tensor, dtype: '|O' }] }, /unknown dtype/],
  [{ tensors: [{ ...tensor, shape: [-2] }] }, /shape/],
  [{ tensors: [{ ...tensor, shape: Array(33).fill(1), nbytes: 4 }] }, /shape/],
  [{ tensors: [tensor, tensor] }, /same name/],
  [{ tensors: [{ ...tensor, shape: [2 ** 30], nbytes: 2 ** 32 }] }, /over the limit of 2147483648/],
  [{ op: 'hello', tensors: [tensor] }, /hello carries tensors/],
])('the header %j is refused before any payload', (fields, reason) => {
  expect(() => decode(rawFrame(JSON.stringify({ op: 'run', ...fields })))).toThrow(reason);
});

test('an oversized header is refused from its length alone', () => {
  expect(() => decode(Uint8Array.of(0, 0x10, 0, 1))).toThrow(
    /1048577 bytes.*over the limit of 1048576/,
  );
});

test("a call's time runs from its turn, not from its sending", async () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const stream = new Duplex({ read() {}, write: (_chunk, _encoding, done) => done() });
  const caller = new Caller(new FrameStream(stream), 2, 1000);
  const calls = [1, 2, 3].map(() => caller.call({ op: 'run' }).then(({ id }) => id, String));
  for (const id of [1, 2]) {
    await vi.advanceTimersByTimeAsync(900);
    stream.emit('data', frame({ version: 2, op: 'ok', id }));
  }
  await vi.advanceTimersByTimeAsync(1100);
  expect(await Promise.all(calls)).toEqual([
    1,
    2,
    expect.stringMatching(/No reply to "run" came within 1 s/),
  ]);
});

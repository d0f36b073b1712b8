// One worker computes a text and another goes on from its state, for every form in which a worker keeps state.
import { afterAll, describe, expect, test } from 'vitest';
import { composeFor, composeForKernels } from '../../src/main/models/lower/for-device.ts';
import { instructionSet } from '../../src/shared/kernel-library.ts';
import { halfFromFloat, halvesFromFloats } from '../../src/shared/tensor-values.ts';
import { loadInto, play, startWorker, type Script } from '../support/device-stage.ts';
import { allCheckpoints } from '../support/family-checks.ts';
import { folderWith } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { HYBRIDS, tinyCheckpoint, WINDOWED } from '../support/tiny-checkpoint.ts';
import { unfusedDecoder } from '../support/tiny-decoders.ts';

const { host, call, close } = await startHost();
const { blobs } = host.store;
const workers = await Promise.all([startWorker(), startWorker()]);
afterAll(() => Promise.all([close(), ...workers.map((worker) => worker.retire())]));

/** The devices' graphs run on the CPU. */
const FORMS = {
  runtime: { ep: 'cpu', type: 'cpu' },
  kernels: undefined,
  webgpu: { ep: 'webgpu', type: 'gpu' },
  directml: { ep: 'dml', type: 'gpu' },
  npu: { ep: 'other', type: 'npu' },
  float16: { ep: 'qnn', type: 'npu' },
} as const;
type Form = keyof typeof FORMS;

/** It passes pages' ends, and is long enough for a window to move. */
const PROMPT: Script = [
  ['a', 0, 70],
  ['a', 70, 250],
  ['a', 320, 130],
];
const REST: Script = [
  ['a', 450, 2],
  ['a', 452, 1],
];

async function modelOf(source: string, quantize: string) {
  const { name } = await call('add', { source, quantize });
  const { manifest } = await host.store.model(name);
  const part = { start: 0, end: manifest.blocks.length, context: 500, slots: 2 };
  const load = async (worker: number, form: Form) => {
    const device = FORMS[form];
    const composed = await (device
      ? composeFor(blobs, manifest, part, device)
      : composeForKernels(blobs, manifest, part));
    const kernels = device ? undefined : instructionSet();
    return loadInto(workers[worker], blobs, composed, { kernels, intra_op_num_threads: 1 });
  };
  /** How far the logits are off that `to` computes from the state of `from`. */
  async function errorOf(from: Form, to: Form) {
    const [giver, taker] = [await load(0, from), await load(1, to)];
    // The sequence gets the second slot, which holds another text.
    await play([taker], manifest, [
      ['other', 0, 3],
      ['a', 0, 9],
    ]);
    for (const [index, [sequence, position, length]] of PROMPT.entries()) {
      await play([giver], manifest, [PROMPT[index]]);
      const pieces = [
        { sequence, position, length: 33 },
        { sequence, position: position + 33, length: length - 33, recurrent: true },
      ];
      for (const piece of pieces) await taker.writeState(piece, await giver.readState(piece));
    }
    return difference(await play([taker], manifest, REST), await play([giver], manifest, REST));
  }
  return { manifest, load, errorOf };
}

const sharing = (await allCheckpoints()).find(({ title }) => title.includes('for each layer'))!;
const CHECKPOINTS = {
  llama: {},
  'windows in some layers, and heads of 8':
    WINDOWED['a window in the upper layers, with heads of 8'],
  'the delta rule': { config: { ...HYBRIDS.qwen3_5.config, linear_value_head_dim: 48 } },
  convolutions: HYBRIDS.lfm2,
  'shared keys and values': sharing,
};

describe.each(Object.entries(CHECKPOINTS))('with %s', (_, checkpoint) => {
  const config = { ...checkpoint.config, max_position_embeddings: 512 };
  const source = () => folderWith(tinyCheckpoint({ ...checkpoint, config }));

  test('a worker of the same kind goes on with the same numbers', async () => {
    const { errorOf } = await modelOf(source(), 'int8');
    expect(await errorOf('kernels', 'kernels')).toBe(0);
    // The runtime's sums depend on where a window lies in its buffer.
    expect(await errorOf('runtime', 'runtime')).toBeLessThan(1e-5);
  });

  test("our kernels and the runtime's go on from each other's state", async () => {
    const { errorOf } = await modelOf(source(), 'int8');
    // They round activations differently.
    expect(await errorOf('runtime', 'kernels')).toBeLessThan(0.1);
    expect(await errorOf('kernels', 'runtime')).toBeLessThan(0.1);
  });
});

test.each([
  ['llama', ['webgpu', 'directml', 'npu', 'float16']],
  ['the delta rule', ['webgpu', 'directml', 'npu']],
] as const)(
  "with %s, each device and the CPU go on from each other's state",
  async (name, forms) => {
    const config = { ...CHECKPOINTS[name].config, max_position_embeddings: 512 };
    const { errorOf } = await modelOf(folderWith(tinyCheckpoint({ config })), 'none');
    for (const form of forms) {
      const most = form === 'float16' ? 0.01 : 1e-4;
      expect(await errorOf(form, 'runtime'), `from ${form}`).toBeLessThan(most);
      expect(await errorOf('runtime', form), `to ${form}`).toBeLessThan(most);
    }
  },
);

test('attention that is not fused goes on from a state too', async () => {
  const { errorOf } = await modelOf(unfusedDecoder(), 'none');
  expect(await errorOf('runtime', 'runtime')).toBe(0);
});

test('state that a sequence lacks is not read, and state that does not fit it is not written', async () => {
  const { manifest, load } = await modelOf(folderWith(tinyCheckpoint(HYBRIDS.lfm2)), 'int8');
  const stage = await load(0, 'kernels');
  await play([stage], manifest, [['a', 0, 9]]);
  const range = { sequence: 'a', position: 0, length: 9, recurrent: true };
  const state = await stage.readState(range);
  for (const [attempt, message] of [
    [() => stage.readState({ ...range, sequence: 'b' }), /has no slot/],
    [() => stage.readState({ ...range, length: 10 }), /ends at 9/],
    [() => stage.readState({ ...range, length: 8 }), /No recurrent state is kept/],
    [() => stage.writeState({ ...range, position: 10 }, state), /ends at 9/],
    [() => stage.writeState({ ...range, length: 8 }, state), /of 8 tokens is/],
    [() => stage.writeState(range, state.slice(1)), /is missing/],
  ] as const)
    await expect(attempt()).rejects.toThrow(message);
  expect(await stage.claim('a')).toBe(0);
});

test('many floats are halved as each one is', () => {
  const bits = Uint32Array.from(
    { length: 2 ** 21 },
    (_, index) => (index << 11) + ((index % 3) & 1),
  );
  const floats = new Float32Array(bits.buffer);
  const halves = halvesFromFloats(floats);
  expect(floats.findIndex((value, index) => halves[index] !== halfFromFloat(value))).toBe(-1);
});

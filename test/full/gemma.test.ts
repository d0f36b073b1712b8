// What only Gemma asks of the rest: several tensors at a cut, shared caches, and values beyond float16.
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { afterAll, afterEach, describe, expect, test, vi } from 'vitest';
import {
  composeAsStored,
  composeFor,
  composeForKernels,
} from '../../src/main/models/lower/for-device.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { activationsAt, layoutOf } from '../../src/main/models/part.ts';
import { graphOf } from '../../src/main/models/ports.ts';
import { narrow, widen } from '../../src/main/network/loans/activations.ts';
import { instructionSet } from '../../src/shared/kernel-library.ts';
import { numbersOf } from '../../src/shared/tensor-values.ts';
import { loadInto, play, startWorker, type Script } from '../support/device-stage.ts';
import { draftFrom } from '../support/drafts.ts';
import { allCheckpoints, expectTokens } from '../support/family-checks.ts';
import { folderWith } from '../support/folders.ts';
import { openHost, openLender, startHost, type TestHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { blamesAt, eventually, killWorker, meddle } from '../support/network.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';

/** It passes the window and a page's end, and goes back as after a rejected draft. */
const SCRIPT: Script = [
  ['a', 0, 70],
  ['b', 0, 3],
  ['a', 70, 5],
  ['a', 72, 1],
  ['b', 3, 1],
];

const gemmas = (await allCheckpoints()).filter(({ title }) => title.startsWith('Gemma'));
const having = (words: string) => gemmas.find(({ title }) => title.includes(words))!;
const host = await startHost();
const { blobs } = host.host.store;
const workers = await Promise.all([startWorker(), startWorker()]);
afterAll(() => Promise.all([host.close(), ...workers.map((worker) => worker.retire())]));
afterEach(() => void vi.restoreAllMocks());

async function add({ call, host: { store } }: TestHost, checkpoint, quantize = 'none') {
  const source = folderWith(tinyCheckpoint(checkpoint));
  await call('add', { source, name: 'tiny', quantize, private: false });
  return (await store.model('tiny')).manifest as LanguageManifest;
}

const partOf = (start: number, end: number) => ({ start, end, context: 100, slots: 2 });

/** The model in one worker, or in two with a cut before this block. */
function stagesOf(manifest: LanguageManifest, hasKernels: boolean, cut?: number) {
  const { length } = manifest.blocks;
  const parts = cut ? [partOf(0, cut), partOf(cut, length)] : [partOf(0, length)];
  return Promise.all(
    parts.map(async (part, index) => {
      const lowered = hasKernels ? await composeForKernels(blobs, manifest, part) : undefined;
      const fields = { kernels: lowered && instructionSet(), intra_op_num_threads: 1 };
      const composed = lowered ?? (await composeAsStored(blobs, manifest, part));
      return loadInto(workers[index], blobs, composed, fields);
    }),
  );
}

describe.each(gemmas.map((one) => [one.title, one] as const))('%s', (_, checkpoint) => {
  test.for(['none', 'int4'])('is the same at every cut, with weights of %s', async (quantize) => {
    const manifest = await add(host, checkpoint, quantize);
    const hasKernels = quantize !== 'none';
    const whole = await play(await stagesOf(manifest, hasKernels), manifest, SCRIPT);
    for (let cut = 1; cut < manifest.blocks.length; cut++) {
      const split = await play(await stagesOf(manifest, hasKernels, cut), manifest, SCRIPT);
      expect(difference(split, whole)).toBeLessThanOrEqual(hasKernels ? 0 : 1e-5);
    }
  });

  test("gives transformers' tokens over lenders, of which one is lost", async () => {
    const a = await openHost({ max_layers: 1, speculation: false });
    await add(a, checkpoint);
    const lenders = [
      await openLender(a, { name: 'x', max_layers: 3 }),
      await openLender(a, { name: 'y', max_layers: 3 }),
    ];
    const { stages } = await a.call('load', { model: 'tiny' });
    const lost = lenders.find(({ host }) => host.name === stages.findLast((s) => s.peer).peer.name);
    await openLender(a, { name: 'z', max_layers: 3 });
    const blames = blamesAt(a);
    meddle(lost, (_, count) => count === 6 && killWorker(lost));
    await expectTokens(a, 'tiny', checkpoint.recorded);
    expect(blames()).toEqual([[lost.host.name, expect.stringMatching(/worker died/)]]);
  });
});

describe('a model with inputs for each layer, and shared keys and values', () => {
  const checkpoint = having('inputs for each layer');

  test('keeps the tokens in its embedding, and sends a stage only what its own layers read', async () => {
    const manifest = await add(host, checkpoint, 'int8');
    const widthsAt = (cut: number) => activationsAt(manifest, cut).map(({ shape }) => shape[0]);
    const sorted = (widths: number[]) => widths.toSorted((a, b) => a - b);
    expect(sorted(widthsAt(1))).toEqual([32, 32, 32, 32, 32, 32, 32, 64]);
    // The last layer's input, the stream, and the full layers' keys and values.
    expect(sorted(widthsAt(7))).toEqual([32, 64, 128, 128]);
    expect(widthsAt(8)).toEqual([64]);
    expect(layoutOf(manifest, partOf(1, 8))!.inputs).not.toContain(manifest.token_input.name);
    expect(layoutOf(manifest, partOf(1, 3))!.inputs).toHaveLength(3);
    expect(manifest.notes.join()).toMatch(/left out its audio tower and its vision tower/);
  });

  test('has one cache in a stage for all the layers that share it, and its gates fused', async () => {
    const manifest = await add(host, checkpoint, 'int8');
    const whole = (await composeForKernels(blobs, manifest, partOf(0, 9)))!;
    expect(whole.layout!.paged).toHaveLength(3);
    expect((await composeForKernels(blobs, manifest, partOf(4, 8)))!.layout!.paged).toHaveLength(2);
    const { node } = graphOf(fromBinary(ModelProtoSchema, whole.graphs[0]));
    // What is left gates each layer's own input.
    expect(node.filter(({ opType }) => opType === 'FastGelu')).toHaveLength(7);
  });

  test('is drafted, and goes on from its prefix cache, over three stages', async () => {
    const own = await openHost({ stages: 3 });
    await add(own, checkpoint);
    const { prompt_ids, output_ids } = checkpoint.recorded.answers[2];
    const ask = (known: number) =>
      own.post('/v1/completions', {
        ...{ model: 'tiny', temperature: 0, ignore_eos: true, max_tokens: 4 },
        input_ids: [...prompt_ids, ...output_ids.slice(0, known)],
      });
    await (await ask(0)).json();
    const { choices, usage } = await (await ask(8)).json();
    expect(choices[0].output_ids).toEqual(output_ids.slice(8));
    expect(usage.prompt_tokens_details.cached_tokens).toBeGreaterThan(prompt_ids.length);

    draftFrom(output_ids.with(2, output_ids[2] ^ 1));
    const body = { input_ids: prompt_ids, max_tokens: 12, temperature: 0, ignore_eos: true };
    const drafted = await own.call('chat', body);
    expect(drafted.output_ids).toEqual(output_ids);
    expect(drafted.accepted_tokens).toBeGreaterThan(0);
    expect(drafted.guessed_tokens).toBeGreaterThan(drafted.accepted_tokens);
  });

  test('passes a spot check with an honest lender', async () => {
    const a = await openHost({ max_layers: 0, spot_check: 100 });
    await add(a, checkpoint, 'int8');
    await openLender(a, { name: 'x', max_layers: 4 });
    await openLender(a, { name: 'y', max_layers: 4 });
    const passed = vi.spyOn(a.host.network.standing, 'notePassedCheck');
    await a.greedy('tiny', checkpoint.recorded.answers[1].prompt_ids, 4);
    await eventually(() => passed.mock.calls.length).toBe(2);
  });
});

describe('a stream beyond float16', () => {
  test('crosses a slow link unchanged', async () => {
    const manifest = await add(host, having('beyond float16'), 'int8');
    const [first] = await stagesOf(manifest, true, 4);
    const crossing = await play([first], manifest, SCRIPT);
    expect(crossing.flatMap(numbersOf).some((value) => value > 65_504)).toBe(true);
    expect(difference(widen(narrow(crossing)), crossing)).toBe(0);
  });

  test.each([
    { ep: 'qnn', type: 'npu' },
    { ep: 'openvino', type: 'npu' },
    { ep: 'openvino', type: 'gpu' },
  ] as const)('is declined by %o, even for the head alone', async (device) => {
    const manifest = await add(host, having('beyond float16'));
    await expect(composeFor(blobs, manifest, partOf(7, 8), device)).rejects.toMatchObject({
      code: 'architecture_unsupported',
      message: expect.stringMatching(/too large/),
    });
  });
});

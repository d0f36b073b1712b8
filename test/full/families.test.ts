// What every family must pass, for each tiny checkpoint in support/families/.
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { afterAll, describe, expect, test } from 'vitest';
import { architectureOf } from '../../src/main/models/families/architecture.ts';
import {
  composeFor,
  composeForKernels,
  composeReference,
} from '../../src/main/models/lower/for-device.ts';
import { exactActivations } from '../../src/main/models/lower/operators.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { encodeModel } from '../../src/main/models/serialization.ts';
import { inFloat32, loadInto, play, startWorker, type Script } from '../support/device-stage.ts';
import { allCheckpoints, expectTokens, meanError } from '../support/family-checks.ts';
import { folderWith } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';

/** Two unrelated models of these sizes are about 1.5 apart. */
const TOLERANCE = { int8: 0.04, int4: 0.35, float16: 0.02 };
const CONTEXT = 100;
/** A whole chunk and a padded one, a second sequence, and single tokens. */
const SCRIPT: Script = [
  ['a', 0, 70],
  ['b', 0, 1],
  ['a', 70, 9],
  ['a', 79, 1],
  ['b', 1, 30],
];

const checkpoints = await allCheckpoints();
const host = await startHost();
const { call } = host;
const { store } = host.host;
const worker = await startWorker();
afterAll(() => Promise.all([host.close(), worker.retire()]));

describe.each(checkpoints.map((one) => [one.title, one] as const))('%s', (_, checkpoint) => {
  const { recorded } = checkpoint;
  const tolerance = { ...TOLERANCE, ...checkpoint.tolerance };
  async function add(quantize: 'none' | 'int8' | 'int4', stages = 1) {
    await call('config_set', { key: 'stages', value: stages });
    await call('add', { source: folderWith(tinyCheckpoint(checkpoint)), name: 'tiny', quantize });
    const manifest = (await store.model('tiny')).manifest as LanguageManifest;
    const whole = { start: 0, end: manifest.blocks.length, context: CONTEXT, slots: 2 };
    return [store.blobs, manifest, whole] as const;
  }

  test("gives transformers' tokens, on one stage and on three", async () => {
    await add('none');
    await expectTokens(host, 'tiny', recorded);
    expect(await meanError(host, 'tiny', recorded)).toBeLessThan(1e-4);
    await call('config_set', { key: 'stages', value: 3 });
    await expectTokens(host, 'tiny', recorded);
    expect((await host.status()).stages).toHaveLength(3);
  });

  test.for(['int8', 'int4'] as const)('stays close at %s, on our kernels', async (quantize) => {
    const stage = await add(quantize, quantize === 'int8' ? 1 : 2);
    // All its state is in pages and pools, and several sequences' tokens run as one text.
    expect((await composeForKernels(...stage))!.layout).toMatchObject({ state: [], packs: true });
    expect(await meanError(host, 'tiny', recorded)).toBeLessThan(tolerance[quantize]);
    const { stages } = await host.status();
    expect(stages.map(({ kernels }) => kernels)).not.toContain('runtime');
  });

  test('is the same when it is rewritten for an accelerator, or is declined', async () => {
    const stage = await add('int8');
    const [blobs, manifest] = stage;
    const logitsOf = async (composed) => {
      const fields = { ep: 'cpu', intra_op_num_threads: 1 };
      return play([await loadInto(worker, blobs, composed, fields)], manifest, SCRIPT);
    };
    const expected = await logitsOf(await composeReference(...stage));
    const errorOn = async (ep: string, type: 'gpu' | 'npu') =>
      difference(await logitsOf(await composeFor(...stage, { ep, type })), expected);
    const { shapes } = architectureOf(tinyCheckpoint(checkpoint)['config.json']);
    if ([...shapes.keys()].some((name) => name.includes('.experts.'))) {
      for (const ep of ['dml', 'qnn'])
        await expect(errorOn(ep, 'gpu')).rejects.toThrow('experts run only on the CPU');
      return;
    }
    expect(await errorOn('webgpu', 'gpu')).toBeLessThan(1e-4);
    // The embedding stays on the CPU, which rounds a product's input to 8 bits. Gemma 4's has a product.
    const plain = await inFloat32(() => composeFor(...stage, { ep: 'dml', type: 'gpu' }));
    const embedding = exactActivations(fromBinary(ModelProtoSchema, plain.graphs[0]));
    const graphs = plain.graphs.with(0, await encodeModel(embedding));
    expect(difference(await logitsOf({ ...plain, graphs }), expected)).toBeLessThan(1e-4);
    expect(await errorOn('dml', 'gpu')).toBeLessThan(tolerance.float16);
    if (checkpoint.exceedsFloat16) await expect(errorOn('qnn', 'npu')).rejects.toThrow(/float16/);
    else expect(await errorOn('qnn', 'npu')).toBeLessThan(tolerance.float16);
  });
});

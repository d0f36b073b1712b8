// The layer of experts, on the runtime's operators and on our kernel, against plain loops.
import { afterAll, expect, test } from 'vitest';
import { Blobs } from '../src/main/models/blobs.ts';
import { encodeModel } from '../src/main/models/serialization.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { seededTensor } from '../src/shared/seeded.ts';
import { numbersOf, tensorOf } from '../src/shared/tensor-values.ts';
import { loadInto, startWorker } from './support/device-stage.ts';
import { expertLayer, FORMS, WIDTH } from './support/expert-layer.ts';
import { newFolder } from './support/folders.ts';
import { difference } from './support/in-stages.ts';

const blobs = new Blobs(newFolder());
const worker = await startWorker();
afterAll(() => worker.retire());

const X = seededTensor('x', 'float32', [2, 20, WIDTH], -1, 1);
const load = async (model) =>
  loadInto(worker, blobs, { graphs: [await encodeModel(model)] } as never, {
    kernels: instructionSet(),
    intra_op_num_threads: 2,
  });

async function errorOf(model, plain: (row: number[]) => number[]) {
  const all = numbersOf(X);
  const rows = Array.from({ length: 40 }, (_, row) => all.slice(row * WIDTH, (row + 1) * WIDTH));
  const expected = tensorOf('experts', 'float32', X.shape, rows.flatMap(plain));
  return difference(await (await load(model)).run([X]), [expected]);
}

test.each(Object.keys(FORMS))('the stored graph computes experts: %s', async (form) => {
  for (const [quantization, most] of Object.entries({ none: 1e-5, int8: 0.03, int4: 0.25 })) {
    const { model, plain } = await expertLayer(blobs, FORMS[form], quantization);
    expect(await errorOf(model, plain), quantization).toBeLessThan(most);
  }
});

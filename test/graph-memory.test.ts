import { expect, test } from 'vitest';
import { Home } from '../src/main/home/home.ts';
import { estimateBytes } from '../src/main/machine/estimate.ts';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { runGraph } from '../src/main/engine/run-graph.ts';
import { MIB } from '../src/shared/sizes.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { addEncoder, expectedLines } from './support/batches.ts';
import { folderWith, newFolder } from './support/folders.ts';
import { makeNode, onnx, randomTensor } from './support/graphs.ts';
import { openHost, openLender, startHost, type TestHost } from './support/host.ts';

/** Makes 1 MiB of each pixel. A picture is taken to have 224 × 224 of them, so the guess is far too large. */
const ENLARGER = onnx(
  { x: ['float32', [1, 1, 'height', 'width']] },
  { y: ['float32', null] },
  [
    makeNode('ConvTranspose', ['x', 'w'], ['large'], { strides: [64n, 64n] }),
    makeNode('Tile', ['large', 'repeats'], ['larger']),
    makeNode('ReduceMax', ['larger'], ['y']),
  ],
  [
    inlineTensor(randomTensor('w', [1, 1, 64, 64])),
    inlineTensor(tensorOf('repeats', 'int64', [4], [1, 64, 1, 1])),
  ],
);
const WHOLE = { start: 0, end: 1, context: 0, slots: 0 };

const add = ({ call }: TestHost) =>
  call('add', { source: folderWith({ 'm.onnx': ENLARGER }), name: 'm', private: false });

async function run({ host }: TestHost, mib: number) {
  const model = await host.store.model('m');
  const { signal } = new AbortController();
  const inputs = [randomTensor('x', [1, 1, 1, mib])];
  return host.routes.use(model, { signal }, (route) =>
    runGraph(route, model.manifest as never, inputs, signal),
  );
}

/** Checks the reservation against the worker's peak, and gives it. */
async function expectTrueReservation({ host }: TestHost) {
  const [stage] = host.stages.list();
  await stage.refresh();
  const peakBytes = stage.figures().peak_rss_bytes;
  expect(host.ledger.reservedBytes).toBeGreaterThanOrEqual(peakBytes);
  expect(host.ledger.reservedBytes).toBeLessThanOrEqual(1.3 * peakBytes + 64 * MIB);
  return host.ledger.reservedBytes;
}

test("a graph's reservation is fitted to its first run, is remembered, and grows with its inputs", async () => {
  const home = new Home(newFolder());
  const first = await startHost({ device: 'cpu' }, { home });
  await add(first);
  const estimatedBytes = estimateBytes((await first.host.store.model('m')).manifest, WHOLE);
  expect(estimatedBytes).toBeLessThan(512 * MIB);
  await run(first, 1);
  const fittedBytes = await expectTrueReservation(first).finally(first.close);
  expect(fittedBytes).toBeLessThan(estimatedBytes / 2);

  // The estimate would not fit under this limit.
  const second = await openHost({ device: 'cpu', memory: '350MiB' }, { home });
  await second.call('load', { model: 'm' });
  expect(second.host.ledger.reservedBytes).toBeLessThan(1.05 * fittedBytes);
  await run(second, 100);
  expect(await expectTrueReservation(second)).toBeGreaterThan(fittedBytes + 80 * MIB);
  await expect(run(second, 400)).rejects.toMatchObject({
    code: 'budget_exceeds_device',
    message: expect.stringMatching(/outgrew its reservation.* needs .* of memory/),
  });
  await run(second, 1);
  expect(await expectTrueReservation(second)).toBeLessThan(1.1 * fittedBytes);
});

test('an unused model makes way for a graph whose inputs have grown', async () => {
  const a = await openHost({ device: 'cpu' });
  await add(a);
  await run(a, 1);
  await addEncoder(a);
  await expectedLines(a, ['x']);
  const bothBytes = a.host.ledger.reservedBytes;
  await a.call('config_set', { key: 'memory', value: `${Math.ceil(bothBytes / MIB) + 20}MiB` });
  expect(a.host.stages.list()).toHaveLength(2);
  await run(a, 130);
  expect(a.host.stages.list().map(({ model }) => model.name)).toEqual(['m']);
});

test('a lender fits it too, lets a larger input pass its limit, and tells plans what it needs', async () => {
  const a = await openHost({ memory: '64MiB' });
  await add(a);
  const lender = await openLender(a, { device: 'cpu', memory: '1GiB' });
  await run(a, 1);
  const fittedBytes = await expectTrueReservation(lender);
  const { pid } = lender.host.stages.list()[0].figures();
  await run(a, 200);
  expect(await expectTrueReservation(lender)).toBeGreaterThan(fittedBytes + 150 * MIB);
  expect(lender.host.stages.list()[0].figures().pid).toBe(pid);

  const unload = async () => {
    await a.call('unload', { model: 'm' });
    for (const { id } of lender.host.ledger.reservations)
      await lender.call('release', { reservation: id });
    await expect.poll(() => lender.host.ledger.reservedBytes).toBe(0);
  };
  await unload();
  await run(a, 1);
  await unload();
  // Too little for the estimate.
  await lender.call('config_set', { key: 'memory', value: '250MiB' });
  await expect.poll(async () => (await a.lenders())[0].advert.free_bytes).toBe(250 * MIB);
  await run(a, 1);
  await expectTrueReservation(lender);
});

// What a lent stage, the gate and a spot check make of the facts that a model's blocks declare.
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { layoutOf } from '../src/main/models/part.ts';
import { Connection } from '../src/main/network/links/connection.ts';
import { RemoteStage } from '../src/main/network/loans/remote-stage.ts';
import { DeviceLoader, type Measures } from '../src/main/stages/device-loader.ts';
import { WorkerReservation } from '../src/main/stages/reservation.ts';
import { sampleRunFor } from '../src/main/stages/sample-run.ts';
import { seededTensor } from '../src/shared/seeded.ts';
import { folderWith } from './support/folders.ts';
import { longs, nodes, scalar, weight } from './support/graph-text.ts';
import { onnx } from './support/graphs.ts';
import { openHost, openLender, type TestHost } from './support/host.ts';
import { answer, eventually, killWorker, meddle, requester } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { HYBRIDS, tinyCheckpoint, WINDOWED } from './support/tiny-checkpoint.ts';

/** Three unfused layers. Each makes its mask from the shapes of the tokens and of the first layer's keys. */
function passingSizes() {
  const layers = [0, 1, 2];
  const cache = (side: string, length: string) =>
    layers.flatMap((n) =>
      ['key', 'value'].map((kind) => [`${side}.${n}.${kind}`, ['float32', ['b', 1, length, 64]]]),
    );
  const layer = (n: number) =>
    nodes(
      `rows${n} = Unsqueeze h${n} one_axis
       key${n} = MatMul rows${n} to_key${n}
       value${n} = MatMul rows${n} to_value${n}
       present.${n}.key = Concat past_key_values.${n}.key key${n}
       present.${n}.value = Concat past_key_values.${n}.value value${n}
       columns${n} = Transpose present.${n}.key
       products${n} = MatMul rows${n} columns${n}
       masked${n} = Add products${n} bias
       shares${n} = Softmax masked${n}
       mixed${n} = MatMul shares${n} present.${n}.value
       attended${n} = Squeeze mixed${n} one_axis
       h${n + 1} = Add h${n} attended${n}`,
      {
        [`present.${n}.key`]: { axis: 2n },
        [`present.${n}.value`]: { axis: 2n },
        [`columns${n}`]: { perm: [0n, 1n, 3n, 2n] },
      },
    );
  const model = onnx(
    {
      input_ids: ['int64', ['b', 'tokens']],
      ...Object.fromEntries(cache('past_key_values', 'past')),
    },
    { logits: ['float32', ['b', 'tokens', 260]], ...Object.fromEntries(cache('present', 'total')) },
    [
      ...nodes(
        `h0 = Gather embedding input_ids
         token_shape = Shape input_ids
         length = Gather token_shape one
         past_shape = Shape past_key_values.0.key
         start = Gather past_shape two
         end = Add start length
         places = Range start end one
         all = Range zero end one
         column = Unsqueeze places one_axis
         is_seen = GreaterOrEqual column all
         bias = Where is_seen nothing lowest`,
      ),
      ...layers.flatMap(layer),
      ...nodes('logits = MatMul h3 head'),
    ],
    [
      weight('embedding', 260, 64),
      weight('head', 64, 260),
      ...layers.flatMap((n) => [weight(`to_key${n}`, 64, 64), weight(`to_value${n}`, 64, 64)]),
      ...Object.entries({ zero: 0, one: 1, two: 2, one_axis: [1] }).map(([k, v]) => longs(k, v)),
      scalar('nothing', 0),
      scalar('lowest', -3.4e38),
    ],
  );
  const files = tinyCheckpoint({ config: { num_hidden_layers: 3 } });
  delete files['model.safetensors'];
  return { ...files, 'model.onnx': model };
}

async function hostWith(files: Parameters<typeof folderWith>[0], flags = {}) {
  const host = await openHost({ speculation: false, ...flags });
  const quantize = 'model.onnx' in files ? undefined : 'none';
  await host.call('add', { source: folderWith(files, 'tiny'), quantize, private: false });
  return host;
}

async function lease(host: TestHost, context: number, report = vi.fn()) {
  const part = { start: 1, end: 2, context, slots: 1 };
  const [[lender], model] = [await host.lenders(), await host.host.store.model('tiny')];
  return new RemoteStage(lender, model, part, { report, isKept: () => false }).open();
}

test.each([
  ['Qwen3.5', () => tinyCheckpoint(HYBRIDS.qwen3_5), 1],
  ['LFM2', () => tinyCheckpoint(HYBRIDS.lfm2), 1],
  ['an export that passes sizes on', passingSizes, 3],
])(
  'the gate runs middle layers of %s, and a spot check tells right from wrong',
  async (_, files, inputCount) => {
    const a = await hostWith(files(), { spot_check: 100 });
    const model = await a.host.store.model('tiny');
    const part = { start: 2, end: model.manifest.blocks.length - 1, context: 64, slots: 1 };
    expect(layoutOf(model.manifest, part)!.inputs).toHaveLength(inputCount);
    const spec = a.host.stages.specFor(model, part);
    const reservation = WorkerReservation.of(spec, spec.devices);
    const sample = await sampleRunFor(a.host.store.blobs, model.manifest, part, undefined);
    const measures: Measures = { wantsError: true };
    await new DeviceLoader(spec, reservation, sample)
      .load(spec.devices[0], measures)
      .finally(() => reservation.close());
    expect(measures.error).toBeLessThan(1e-4);

    const alone = await answer(a);
    await a.call('unload', { model: 'tiny' });
    Object.assign(a.host.settings.current, { max_layers: 1 });
    const b = await openLender(a);
    await a.call('load', { model: 'tiny' });
    meddle(b, (_, count) => count === 5 && killWorker(b));
    expect(await answer(a)).toEqual(alone);
    // An answer that has moved is not checked.
    expect(await a.greedy('tiny', [9, 8, 7, 6], 8)).toHaveLength(8);
    await eventually(() => a.host.network.peers()).toMatchObject([{ checks_passed: 1 }]);
    meddle(b, ([{ tensors }], count) => {
      const { dtype, shape, data } = tensors.find(({ dtype }) => dtype === 'float32')!;
      data.set(seededTensor(String(count), dtype, shape, -1, 1).data);
    });
    await a.greedy('tiny', [1, 2, 3, 4], 8);
    await eventually(() => a.host.network.peers()).toMatchObject([{ ban: { dropped: true } }]);
  },
);

describe('a lent stage', () => {
  test('with a window refuses odd steps, and goes on as if they had not come', async () => {
    const a = await hostWith(tinyCheckpoint(WINDOWED['a window in every layer']));
    const b = await openLender(a);
    const keeper = await lease(a, 1024);
    const [name] = keeper.layout!.inputs;
    const step = async (stage: RemoteStage, position: number, length: number, width = 64) => {
      const tensors = [seededTensor(name, 'float32', [1, length, width], -1, 1)];
      return (await stage.step([{ sequence: 's', position, length, tensors }], 0))[0].tensors;
    };
    const fill = async (stage: RemoteStage) => {
      await stage.claim('s');
      await step(stage, 0, 256);
      return step(stage, 256, 256);
    };
    const right = await fill(keeper);
    await keeper.release('s');
    const { pid } = keeper.figures();
    // Longer than a chunk, twice; back before the window; past the end; too narrow.
    for (const odd of [
      [512, 257],
      [0, 270],
      [100, 1],
      [513, 1],
      [512, 1, 32],
    ] as const) {
      const stage = await lease(a, 1024);
      await fill(stage);
      await expect(step(stage, ...odd)).rejects.toMatchObject({ code: 'invalid_request' });
      await stage.close();
    }
    expect(await fill(keeper)).toEqual(right);
    expect(b.host.stages.list()[0].figures().pid).toBe(pid);
  });

  test('loads and hands out its slot without polling, in order, past those who have left', async () => {
    const a = await requester();
    await openLender(a);
    const requests = vi.spyOn(Connection.prototype, 'request');
    onTestFinished(() => requests.mockRestore());
    const asked = (method: string) => requests.mock.calls.filter(([{ name }]) => name === method);
    const report = vi.fn();
    const one = await lease(a, 64, report);
    expect(report).toHaveBeenLastCalledWith({ text: 'Loading on lender' });
    expect(asked('renew').some(([, body]) => 'seen_bytes' in (body as object))).toBe(true);
    const [two, three] = [await lease(a, 64), await lease(a, 64)];

    await one.claim('holder');
    const served: string[] = [];
    const { signal } = new AbortController();
    const queue = [
      [two, 'gives up'],
      [three, 'goes away'],
      [two, 'first'],
      [one, 'second'],
    ] as const;
    for (const [stage, name] of queue)
      await expect(stage.claim(name)).rejects.toMatchObject({ code: 'no_free_slot' });
    const waits = queue.slice(2).map(async ([stage, name]) => {
      await stage.waitForSlot(name, signal);
      await stage.claim(name);
      served.push(name);
      await stage.release(name);
    });
    await two.release('gives up');
    await three.close();
    expect(served).toEqual([]);
    await one.release('holder');
    await Promise.all(waits);
    expect(served).toEqual(['first', 'second']);
    expect(asked('wait_for_slot')).toHaveLength(2);
  });
});

test('a repair tries a lender again whose refusal passes without any news', async () => {
  const a = await requester();
  const b = await openLender(a);
  await a.call('load', { model: 'tiny' });
  a.host.network.onNews = a.host.stages.onMemoryFreed = () => {};
  const reserve = vi.spyOn(b.host.stages, 'reserve').mockImplementationOnce(() => {
    throw new Error('not now');
  });
  meddle(b, (_, count) => void (count === 5 && b.host.lending.lender.endAll('in_use')));
  expect(await answer(a)).toEqual(SHORT.output_ids);
  expect(reserve).toHaveBeenCalledTimes(2);
});

test('a changed advert is news for a repair that waits, and the same advert again is not', async () => {
  const a = await requester();
  const b = await openLender(a);
  await eventually(() => a.lenders()).toHaveLength(1);
  const onNews = vi.spyOn(a.host.network, 'onNews');
  await b.call('pause', { minutes: 5 });
  await eventually(() => onNews.mock.calls.length).toBeGreaterThan(0);
  await eventually(() => a.lenders()).toEqual([]);
  onNews.mockClear();
  for (let count = 0; count < 10; count++) await a.host.network.survey();
  expect(onNews.mock.calls.length).toBeLessThan(5);
});

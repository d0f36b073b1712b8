import fs from 'node:fs';
import { describe, expect, test, vi } from 'vitest';
import { blobsOf, blobsOfBlocks } from '../../src/main/models/manifest.ts';
import { RemoteStage } from '../../src/main/network/loans/remote-stage.ts';
import { FETCH } from '../../src/main/network/methods.ts';
import { json, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder, SAMPLE } from '../support/folders.ts';
import { dense, slowGraph, slowInputs, X } from '../support/graphs.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { addressOf, answer, blamesAt, eventually, meddle, requester } from '../support/network.ts';
import { SHORT } from '../support/reference.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

const storedAt = ({ home }: TestHost) => new Set(fs.readdirSync(home.path('blobs')));
const getJson = async (host: TestHost, route: string) => (await fetch(host.url + route)).json();

/** Notes the files that a host reads. */
function servedBy({ host }: TestHost) {
  const hashes: string[] = [];
  const pathOf = host.store.blobs.pathOf.bind(host.store.blobs);
  host.store.blobs.pathOf = (hash) => (hashes.push(hash), pathOf(hash));
  return hashes;
}

describe("a member's model", () => {
  test('is used by its name on a host that stores only the ends, for as long as it can be served', async () => {
    const sharer = await requester({ name: 'sharer', contribute: 'always', max_layers: null });
    const user = await openLender(sharer, { name: 'user', contribute: 'never', max_layers: 0 });
    await eventually(() => user.call('network_models', {})).toMatchObject([
      { name: 'tiny', kind: 'language', dtype: 'float32', quantization: 'none', hosts: ['sharer'] },
    ]);
    expect(await getJson(user, '/v1/models')).toMatchObject({ data: [{ id: 'tiny' }] });
    expect(await getJson(user, '/readiness')).toMatchObject({ healthy: true });
    expect(storedAt(user).size).toBe(0);
    await expect(user.greedy('other', [1], 1)).rejects.toMatchObject({
      remedy: 'The models are: "tiny".',
    });

    expect(await answer(user)).toEqual(SHORT.output_ids);
    const { id, manifest } = await sharer.host.store.model('tiny');
    const layers = blobsOfBlocks(manifest.blocks.slice(1, -1)).map(({ hash }) => hash);
    const ends = blobsOf(manifest)
      .map(({ hash }) => hash)
      .filter((hash) => !layers.includes(hash));
    expect(storedAt(user)).toEqual(new Set([id, ...ends]));
    expect(await user.call('models', {})).toMatchObject([{ name: 'tiny', borrowed: true }]);

    await sharer.close();
    await eventually(() => getJson(user, '/readiness')).toMatchObject({ healthy: false });
    await expect(answer(user)).rejects.toThrow(/6 of the 8 blocks .* no PC that is online/);
    await user.call('network_leave', {});
    expect([await user.call('models', {}), storedAt(user).size]).toEqual([[], 0]);
  });

  test('can be a stage graph, run by a command on a host that has never started', async () => {
    const sharer = await openHost({ contribute: 'always' });
    await sharer.call('add', { source: SAMPLE, private: false });
    const { invite } = await sharer.call('network_create', {});
    const [home, there, here] = [newFolder(), newFolder(), newFolder()];
    await json(home, 'network', 'join', invite);
    await json(home, 'config', 'set', 'discovery', 'off');
    await json(home, 'config', 'set', 'peer', addressOf(sharer));
    expect((await stagecoach(home, ['network', 'models'])).stdout).toMatch(
      /find-edges +stage graph/,
    );
    const run = ['--input', `${SAMPLE}/picture.npy`, '--output'];
    const { stages, outputs } = await json(
      home,
      'run',
      'find-edges',
      '--memory',
      '1m',
      ...run,
      there,
    );
    expect(stages.map(({ peer }: { peer: unknown }) => peer !== null)).toEqual([
      true,
      true,
      true,
      true,
    ]);
    const own = await json(newFolder(), 'run', SAMPLE, ...run, here);
    expect(fs.readFileSync(outputs[0].file).equals(fs.readFileSync(own.outputs[0].file))).toBe(
      true,
    );
  });

  test("that is oddly cut is left out of the list, and doesn't keep the others from it", async () => {
    const sharer = await requester();
    const user = await openLender(sharer);
    const { store } = sharer.host;
    const { manifest } = await store.model('tiny');
    const blocks = manifest.blocks.map((block) => ({ ...block, layers: 0 }));
    const { hash: id } = await store.blobs.write([
      Buffer.from(JSON.stringify({ ...manifest, blocks })),
    ]);
    store.put({ ...store.entry('tiny'), name: 'odd', id });
    await eventually(() => user.call('network_models', {})).toHaveLength(2);
    await eventually(() => getJson(user, '/v1/models')).toMatchObject({ data: [{ id: 'tiny' }] });
    await expect(user.call('load', { model: 'odd' })).rejects.toMatchObject({
      code: 'graph_refused',
    });
  });

  test('is no way round the disk limit of a host that has used it', async () => {
    const a = await requester({ max_layers: 0 });
    const b = await openLender(a);
    await b.host.library.model('tiny', AbortSignal.timeout(60_000));
    const before = storedAt(b);
    await answer(a);
    await a.call('unload', { model: 'tiny' });
    await b.call('config_set', { key: 'lend_disk', value: '1KiB' });
    expect(storedAt(b)).toEqual(before);
    await expect(answer(a)).rejects.toThrow(/its limit is 1.0 KiB/);
  });
});

describe('blocks', () => {
  async function withTwoSources() {
    const a = await requester({ name: 'a' });
    const b = await openLender(a, { name: 'b', contribute: 'never' });
    await b.call('add', { source: tinyLlama(), quantize: 'none', private: false });
    const user = await openLender(a, { name: 'user', contribute: 'never' });
    await eventually(() => user.call('network_models', {})).toMatchObject([
      { hosts: { length: 2 } },
    ]);
    const weights = blobsOfBlocks((await a.host.store.model('tiny')).manifest.blocks);
    return { a, b, user, weights };
  }

  test('come from all who have them, and a damaged copy is passed over', async () => {
    const { a, b, user, weights } = await withTwoSources();
    const served = [servedBy(a), servedBy(b)];
    await user.call('load', { model: 'tiny' });
    for (const hashes of served)
      expect(weights.filter(({ hash }) => hashes.includes(hash)).length).toBeGreaterThan(5);

    await user.call('remove', { model: 'tiny' });
    const blames = blamesAt(user);
    // As after a fault of its disk, which it has not noticed yet.
    a.host.store.blobs.findDamaged = async () => [];
    for (const { hash, bytes } of weights)
      fs.writeFileSync(a.home.path('blobs', hash), Buffer.alloc(bytes, 7));
    expect(await answer(user)).toEqual(SHORT.output_ids);
    expect(blames()).toContainEqual(['a', expect.stringMatching(/other content/)]);
    expect(blames().map(([name]) => name)).not.toContain('b');
  });

  test('resume from where they stopped, also after a restart, unless what had arrived is wrong', async () => {
    const { a, user, weights } = await withTwoSources();
    const model = await user.host.library.model('tiny', AbortSignal.timeout(60_000));
    const [sound, wrong] = weights.toSorted((one, two) => two.bytes - one.bytes);
    const start = fs.readFileSync(a.home.path('blobs', sound.hash)).subarray(0, 1000);
    await user.close();
    fs.writeFileSync(user.home.path('blobs', `${sound.hash}.part`), start);
    fs.writeFileSync(user.home.path('blobs', `${wrong.hash}.part`), Buffer.alloc(1000, 7));

    const again = await openHost({ peer: [addressOf(a)] }, { home: user.home });
    const fetchedBytes = async (file: typeof sound) => {
      let count = 0;
      await again.host.library.supply.provide(model, [file], {
        signal: AbortSignal.timeout(60_000),
        onBytes: (bytes) => (count += bytes),
      });
      return count;
    };
    expect(await fetchedBytes(sound)).toBe(sound.bytes - 1000);
    expect(await fetchedBytes(wrong)).toBe(2 * wrong.bytes - 1000);
    expect(await answer(again)).toEqual(SHORT.output_ids);
  });

  test('are recorded as they arrive, so that a crash loses few', async () => {
    const { user, weights } = await withTwoSources();
    const model = await user.host.library.model('tiny', AbortSignal.timeout(60_000));
    const recorded = () =>
      JSON.parse(fs.readFileSync(user.home.path('models.json'), 'utf8')).fetched.length;
    const [before, seen] = [recorded(), [] as number[]];
    await user.host.library.supply.provide(model, weights, {
      signal: AbortSignal.timeout(60_000),
      onBytes: () => seen.push(recorded()),
    });
    expect(seen.at(-1)).toBeGreaterThan(before);
  });

  test("of a lender's private model can't be used or fetched by naming their hashes", async () => {
    const a = await openHost({ memory: '1m' });
    const b = await openLender(a);
    const source = folderWith({ 'm.onnx': dense() });
    await b.call('add', { source, name: 'secret', private: true });
    // Another model with the same weight, from a peer that has only its hash.
    const folder = folderWith({
      'm.onnx': dense(),
      'stagecoach.json': {
        version: 1,
        name: 'm',
        stages: { one: { graph: 'm.onnx' } },
        edges: [
          { from: 'input.x', to: 'one.x' },
          { from: 'one.y', to: 'output.y' },
        ],
      },
    });
    const { id } = await a.call('add', { source: folder, name: 'm', private: false });
    const [weight] = (await a.host.store.model('m')).manifest.blocks[0].weights;
    expect(storedAt(b)).toContain(weight.hash);
    fs.rmSync(a.home.path('blobs', weight.hash));
    a.host.store.blobs.findDamaged = async () => [];

    await expect(a.call('run', { model: 'm', inputs: [X] })).rejects.toMatchObject({
      code: 'download_failed',
    });
    const { bulk } = await (await a.lenders())[0].link();
    await expect(
      bulk.request(FETCH, { model: id, hash: weight.hash, offset: 0, length: 1024 }),
    ).rejects.toMatchObject({ code: 'model_not_found' });
    await b.call('remove', { model: 'secret' });
    expect(storedAt(b)).not.toContain(weight.hash);
  });
});

describe('a lender', () => {
  test('runs only approved models if its owner says so, whatever the requester believes', async () => {
    const a = await requester();
    const b = await openLender(a, { lend_models: 'approved' });
    await expect(answer(a)).rejects.toMatchObject({ code: 'no_route' });
    const model = await a.host.store.model('tiny');
    const stage = new RemoteStage(
      (await a.lenders())[0],
      model,
      { start: 1, end: 2, context: 64, slots: 1 },
      { report() {}, isKept: () => false },
    );
    await expect(stage.request()).rejects.toThrow(/has not approved/);
    await stage.close();

    expect(await b.call('network_approve', { model: 'tiny', approved: true })).toEqual({
      id: model.id,
      approved: true,
    });
    expect(await answer(a)).toEqual(SHORT.output_ids);
    await b.call('network_approve', { model: model.id.slice(0, 12), approved: false });
    expect(await b.status()).toMatchObject({
      stages: [],
      network: { models: [{ approved: false }] },
    });
  });

  test("ends a peer's run at its deadline, and is not blamed for it", async () => {
    const a = await openHost({ memory: '1m' });
    const b = await openLender(a, { lend_run_seconds: 2 });
    await a.call('add', {
      source: folderWith({ 'm.onnx': slowGraph() }),
      name: 'slow',
      private: false,
    });
    await expect(
      a.call('run', { model: 'slow', inputs: slowInputs(2 ** 50) }),
    ).rejects.toMatchObject({ code: 'run_too_long' });
    await eventually(() => b.host.ledger.reservedBytes).toBe(0);
    expect(a.host.network.peers()).toMatchObject([{ ban: null }]);
  });

  test("gives its one slot to requesters in turn, and none reaches another's sequence", async () => {
    const lender = await openHost({ contribute: 'always' });
    const hosts: TestHost[] = [];
    for (const name of ['greedy', 'modest']) {
      hosts.push(
        await openLender(lender, { name, contribute: 'never', max_layers: 2, parallel: 1 }),
      );
      await hosts.at(-1)!.call('add', { source: tinyLlama(), quantize: 'none', private: false });
      await hosts.at(-1)!.call('load', { model: 'tiny' });
    }
    const [greedy, modest] = hosts;
    const order: string[] = [];
    const asked = Array.from({ length: 10 }, () => answer(greedy).then(() => order.push('greedy')));
    await asked[0];
    await Promise.all([...asked, answer(modest).then(() => order.push('modest'))]);
    expect(order.indexOf('modest')).toBeLessThan(5);

    const model = await greedy.host.store.model('tiny');
    const [{ part }] = (await greedy.lenders())[0].advert.loaded;
    const [one, two] = await Promise.all(
      hosts.map(async (host) =>
        new RemoteStage((await host.lenders())[0], model, part, {
          report() {},
          isKept: () => false,
        }).open(),
      ),
    );
    await one.claim('name');
    const step = vi.spyOn(lender.host.stages.list()[0], 'step');
    await expect(
      two.step([{ sequence: 'name', position: 0, length: 1, tensors: [] }], 0),
    ).rejects.toMatchObject({ code: 'invalid_request' });
    await expect(step.mock.results[0].value).rejects.toThrow(/has no slot/);
    await greedy.close();
    await eventually(() => lender.status()).toMatchObject({ stages: [{ active_sequences: 0 }] });
  });
});

test("a kept model's lent layers get a second copy, which takes over without loading", async () => {
  const a = await requester();
  const first = await openLender(a, { name: 'first' });
  await a.call('load', { model: 'tiny' });
  const spare = await openLender(a, { name: 'spare' });
  await a.host.routes.tendSpares();
  expect(spare.host.ledger.reservedBytes).toBe(0);
  await a.call('load', { model: 'tiny', keep: true });
  await eventually(() => spare.status()).toMatchObject({ stages: [{ layers: [2, 6], runs: 0 }] });
  const [{ pid }] = (await spare.status()).stages;

  meddle(first, (_, count) => count === 5 && first.call('pause', { minutes: 5 }));
  expect(await answer(a)).toEqual(SHORT.output_ids);
  expect((await a.status()).routes[0].stages[1]).toMatchObject({ pid, peer: { name: 'spare' } });
  await first.call('pause', { minutes: 0 });
  await a.host.routes.tendSpares();
  await eventually(() => first.status()).toMatchObject({ stages: [{ layers: [2, 6] }] });
  await a.call('unload', { model: 'tiny' });
  expect([first, spare].map(({ host }) => host.ledger.reservedBytes)).toEqual([0, 0]);
});

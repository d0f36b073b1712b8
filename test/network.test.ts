import fs from 'node:fs';
import net from 'node:net';
import { describe, expect, test } from 'vitest';
import { blobsOf } from '../src/main/models/manifest.ts';
import { decodeInvite, encodeInvite } from '../src/main/network/members/invite.ts';
import { FETCH, LEASE } from '../src/main/network/methods.ts';
import { folderWith } from './support/folders.ts';
import { dense, makeNode, onnx, plain, stockOutputs, X } from './support/graphs.ts';
import { openHost, openLender } from './support/host.ts';
import { answer, eventually, requester } from './support/network.ts';
import { LONG, REFERENCE, SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

describe('a route across hosts', () => {
  test("gives transformers' tokens, and the lender fetches its own layers and nothing else", async () => {
    const a = await requester();
    const b = await openLender(a, { max_layers: 4 });
    const cases = REFERENCE.tiny.llama;
    expect(
      await Promise.all(cases.map(({ prompt_ids }) => a.greedy('tiny', prompt_ids, 24))),
    ).toEqual(cases.map(({ output_ids }) => output_ids));

    expect((await a.status()).routes[0].stages).toMatchObject([
      { layers: [0, 2], peer: null },
      { layers: [2, 6], peer: { name: 'lender' } },
      { layers: null, name: 'head', peer: null },
    ]);
    const lent = await b.status();
    expect(lent).toMatchObject({
      contributing: true,
      models: [],
      peers: [{ name: 'requester', state: 'online' }],
    });
    expect(lent.stages).toMatchObject([{ model: 'tiny', layers: [2, 6], active_sequences: 0 }]);
    expect(lent.stages[0].runs).toBeGreaterThan(24);

    await a.lenders();
    const { network, peers } = await a.status();
    expect(peers[0].devices).toContainEqual({ type: 'cpu', name: expect.any(String) });
    const spans = [
      { peer: null, layers: [0, 2] },
      { peer: { id: b.host.network.id, name: 'lender' }, layers: [2, 6] },
    ];
    expect(network!.layer_maps).toEqual([{ model: 'tiny', layers: 6, spans }]);
    await b.lenders();
    expect((await b.status()).network!.layer_maps[0].spans).toMatchObject([
      { peer: { name: 'requester' }, layers: [0, 2] },
      { peer: null, layers: [2, 6] },
    ]);

    const { id, manifest } = await a.host.store.model('tiny');
    const needed = manifest.blocks.slice(3, 7).flatMap(({ graph, weights }) => [graph, ...weights]);
    expect(new Set(fs.readdirSync(b.home.path('blobs')))).toEqual(
      new Set([id, ...needed.map(({ hash }) => hash)]),
    );

    await a.call('unload', { model: 'tiny' });
    expect(await b.status()).toMatchObject({ stages: [], memory: { reserved_bytes: 0 } });
    await b.call('network_leave', {});
    expect(fs.readdirSync(b.home.path('blobs'))).toEqual([]);
  });

  test('can put every layer on two lenders, and says how many have no place without them', async () => {
    const a = await requester({ max_layers: 0 });
    await openLender(a, { max_layers: 4 });
    await expect(answer(a)).rejects.toMatchObject({
      code: 'no_route',
      message: expect.stringMatching(/^2 of the 6 layers/),
    });
    await openLender(a, { max_layers: 3 });
    expect(await a.greedy('tiny', LONG.prompt_ids, 24)).toEqual(LONG.output_ids);
    expect((await a.status()).routes[0].stages.map(({ layers }) => layers)).toEqual([
      null,
      [0, 4],
      [4, 6],
      null,
    ]);
  });

  test("is refused with the bytes when this host's own share does not fit", async () => {
    const a = await requester({ memory: '100m' });
    await openLender(a);
    await expect(answer(a)).rejects.toMatchObject({
      code: 'budget_exceeds_device',
      message: expect.stringMatching(/\(\d+ bytes\).*\(104857600 bytes\) is free/),
    });
  });

  test('is this host alone when that fits', async () => {
    const a = await requester({ max_layers: null });
    const b = await openLender(a);
    await answer(a);
    expect((await b.status()).stages).toEqual([]);
  });

  test('shares a loaded stage, and its one slot, between two requesters', async () => {
    const lender = await openHost({ contribute: 'always' });
    const hosts = [];
    for (const name of ['one', 'two']) {
      hosts.push(
        await openLender(lender, { name, contribute: 'never', max_layers: 2, parallel: 1 }),
      );
      await hosts.at(-1)!.call('add', { source: tinyLlama(), quantize: 'none', private: false });
    }
    expect(await Promise.all([...hosts, ...hosts].map(answer))).toEqual(
      Array(4).fill(SHORT.output_ids),
    );
    expect((await lender.status()).stages).toHaveLength(1);
    await hosts[0].close();
    expect(await answer(hosts[1])).toEqual(SHORT.output_ids);
  });

  test('runs a graph that does not fit here on a peer', async () => {
    const a = await openHost({ memory: '1m' });
    await openLender(a);
    await a.call('add', { source: folderWith({ 'dense.onnx': dense() }, 'dense'), private: false });
    // Large enough to be cut into many messages, and to fill the socket.
    const big = {
      ...X,
      shape: [40_000, 64],
      data: new Uint8Array(40_000 * 256).map((_, index) => X.data[index % X.data.length]),
    };
    const { outputs, stages } = await a.call('run', { model: 'dense', inputs: [big] });
    expect(stages).toMatchObject([{ peer: { name: 'lender' } }]);
    expect(Buffer.compare(outputs[0].data, (await stockOutputs(dense(), [big]))[0].data)).toBe(0);
    const oversized = { ...X, shape: [2 ** 20 + 1, 64], data: new Uint8Array(2 ** 28 + 256) };
    await expect(a.call('run', { model: 'dense', inputs: [oversized] })).rejects.toThrow(
      /over the limit of 268435456/,
    );
    await Promise.all(Array.from({ length: 300 }, () => a.lenders()));
    expect((await a.status()).routes).toMatchObject([{ stages: [{ pid: stages[0].pid }] }]);
    expect(plain((await a.call('run', { model: 'dense', inputs: [X] })).outputs)).toEqual(
      plain(await stockOutputs(dense(), [X])),
    );
  });
});

describe('the owner', () => {
  test('is asked by the lender itself, whatever the requester believes', async () => {
    const a = await requester();
    const b = await openLender(a, { max_layers: 3 });
    const link = await (await a.lenders())[0].link();
    const { id } = await a.host.store.model('tiny');
    const lease = (part: object) =>
      link.control.request(LEASE, {
        lease: 'l',
        model: id,
        name: 'tiny',
        part: { start: 1, end: 3, context: 64, slots: 1, ...part },
      });
    await expect(lease({ end: 6 })).rejects.toThrow(
      /would hold 5 layers of the model; its limit is 3/,
    );
    await expect(lease({ end: 99 })).rejects.toThrow(/no stage of that model/);
    await expect(lease({ context: 2 ** 40 })).rejects.toMatchObject({
      code: 'budget_exceeds_device',
    });
    await b.call('config_set', { key: 'contribute', value: 'never' });
    await expect(lease({})).rejects.toThrow(/not lending/);
  });

  test('can keep a model private: it is neither run on peers nor given to them', async () => {
    const a = await requester({ contribute: 'always' });
    const b = await openLender(a);
    const link = await (await b.lenders())[0].link();
    const { id, manifest } = await a.host.store.model('tiny');
    const fetchBlob = (model: string, hash: string) =>
      link.bulk.request(FETCH, { model, hash, offset: 0, length: 1024 });
    const [{ hash, bytes }] = blobsOf(manifest);
    expect((await fetchBlob(id, hash)).total_bytes).toBe(bytes);

    await a.call('add', { source: tinyLlama(), quantize: 'none', private: true });
    const shared = await a.call('add', {
      source: folderWith({ 'dense.onnx': dense() }),
      private: false,
    });
    await expect(fetchBlob(id, hash)).rejects.toMatchObject({ code: 'model_not_found' });
    await expect(fetchBlob(shared.id, hash)).rejects.toMatchObject({ code: 'model_not_found' });
    await expect(answer(a)).rejects.toMatchObject({ code: 'no_route' });
  });
});

describe("the lender's checks", () => {
  test('an operator that is not listed is refused', async () => {
    const a = await openHost({ memory: '1m' });
    const b = await openLender(a);
    const graph = onnx({ x: ['float32', [2, 2]] }, { y: ['float32', [2, 2]] }, [
      makeNode('com.microsoft:Inverse', ['x'], ['y']),
    ]);
    await a.call('add', { source: folderWith({ 'm.onnx': graph }), name: 'm', private: false });
    await expect(a.call('load', { model: 'm' })).rejects.toMatchObject({
      code: 'graph_refused',
      message: expect.stringMatching(/com.microsoft:Inverse/),
    });
    await eventually(() => b.status()).toMatchObject({ stages: [], memory: { reserved_bytes: 0 } });
  });

  test('a weight that does not match its hash is not stored', async () => {
    const a = await requester();
    const b = await openLender(a);
    const { hash, bytes } = (await a.host.store.model('tiny')).manifest.blocks[5].weights.at(-1)!;
    fs.writeFileSync(a.home.path('blobs', hash), Buffer.alloc(bytes));
    // As after a fault of its disk, which it has not noticed yet.
    a.host.store.blobs.findDamaged = async () => [];
    await expect(answer(a)).rejects.toThrow(/could not get the model/);
    expect(fs.existsSync(b.home.path('blobs', hash))).toBe(false);
  });
});

describe('invites', () => {
  test('one that is mistyped or cut short is refused, and one that a mail program wrapped is not', async () => {
    const a = await openHost();
    const { invite } = await a.call('network_create', {});
    const b = await openHost();
    for (const wrong of [
      'hello',
      invite.slice(0, -5),
      invite.replace(/(?<=join\/.{20})./, (letter) => (letter === 'A' ? 'B' : 'A')),
    ]) {
      await expect(b.call('network_join', { invite: wrong })).rejects.toMatchObject({
        code: 'invite_invalid',
      });
    }
    expect(decodeInvite(` "${invite.slice(0, 60)}\r\n${invite.slice(60)}" `)).toEqual(
      decodeInvite(invite),
    );
  });

  test("with discovery lan, the invite's own address is enough", async () => {
    const a = await openHost({ discovery: 'lan' });
    const { invite } = await a.call('network_create', {});
    expect(decodeInvite(invite).addresses).toEqual([expect.stringMatching(/^127\.0\.0\.1:/)]);
    expect(
      await (await openHost({ discovery: null })).call('network_join', { invite }),
    ).toMatchObject({ peers_online: 1 });
    expect(
      await (await openHost({ discovery: 'off' })).call('network_join', { invite }),
    ).toMatchObject({ peers_online: 0 });
  });

  test('a wrong secret and plain noise are turned away, and the host keeps serving', async () => {
    const a = await requester();
    const { invite } = await a.call('network_create', {});
    const address = a.host.network.status()!.address!;
    const stranger = await openHost({ peer: [address] });
    const forged = encodeInvite({ ...decodeInvite(invite), secret: 'ab'.repeat(32) });
    await expect(stranger.call('network_join', { invite: forged })).rejects.toMatchObject({
      code: 'invite_refused',
    });
    expect((await stranger.status()).network).toBeNull();

    const noise = net
      .connect(Number(address.split(':')[1]), '127.0.0.1')
      .end('GET / HTTP/1.1\r\n\r\n');
    await new Promise((resolve) => noise.on('close', resolve).on('error', resolve).resume());
    expect((await a.status()).peers).toEqual([]);
    await openLender(a);
    expect(await answer(a)).toEqual(SHORT.output_ids);
  });
});

import fs from 'node:fs';
import path from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Blobs } from '../src/main/models/blobs.ts';
import { openHost, openLender, type TestHost } from './support/host.ts';
import { addressOf, answer, blamesAt, eventually, requester } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const addTiny = (host: TestHost, more = {}) =>
  host.call('add', { source: tinyLlama(), quantize: 'none', private: false, ...more });
const unload = (host: TestHost) => host.call('unload', { model: 'tiny' });
const DAMAGED = {
  code: 'file_damaged',
  message: expect.stringMatching(/^"tiny" has a damaged or missing file/),
  remedy: expect.stringMatching(/Add the model again/),
};

/** Paths in a host's store: of the manifest, the tokenizer, and each layer's graph and largest weight. */
async function filesAt({ host, home }: TestHost) {
  const { id, manifest } = await host.store.model('tiny');
  if (manifest.kind !== 'language') throw new Error('No language model');
  const layers = manifest.blocks.slice(1, -1);
  const pathOf = ({ hash }: { hash: string }) => home.path('blobs', hash);
  return {
    manifest: pathOf({ hash: id }),
    tokenizer: pathOf(manifest.tokenizer),
    graphs: layers.map(({ graph }) => pathOf(graph)),
    weights: layers.map(({ weights }) => pathOf(weights.toSorted((a, b) => b.bytes - a.bytes)[0])),
  };
}

/** Changes one bit, and keeps the file's size and its time of change. */
function flipBit(file: string) {
  const [bytes, { atime, mtime }] = [fs.readFileSync(file), fs.statSync(file)];
  bytes[bytes.length >> 1] ^= 1;
  fs.writeFileSync(file, bytes);
  fs.utimesSync(file, atime, mtime);
}

/** Damages files, each in another way. Returns a check that they are as before. */
function damage(...files: string[]) {
  const before = files.map((file) => fs.readFileSync(file));
  const ways = [flipBit, (file: string) => fs.truncateSync(file, 10), fs.rmSync];
  files.forEach((file, index) => ways[index % ways.length](file));
  return () =>
    files.forEach((file, index) => expect(fs.readFileSync(file).equals(before[index])).toBe(true));
}

test('without a peer, each kind of damaged file is named, and adding the model again mends it', async () => {
  let host = await openHost();
  await addTiny(host);
  const { manifest, tokenizer, graphs, weights } = await filesAt(host);
  for (const file of [weights[0], graphs[0], tokenizer, manifest]) {
    await host.close();
    flipBit(file);
    host = await openHost({}, { home: host.home });
    const error = await answer(host).catch((thrown) => thrown);
    expect(error).toMatchObject(DAMAGED);
    expect(error.message).toContain(path.basename(file));
    await addTiny(host);
  }
  expect(await answer(host)).toEqual(SHORT.output_ids);
});

test('a load hashes only the files that have changed, or were last hashed a month ago', async () => {
  const first = await openHost();
  await addTiny(first);
  await first.close();
  const host = await openHost({}, { home: first.home });
  const hashing = vi.spyOn(Blobs.prototype, 'isSound');
  onTestFinished(() => void vi.restoreAllMocks());
  const hashedByLoad = async () => {
    hashing.mockClear();
    await host.call('load', { model: 'tiny' });
    await unload(host);
    return hashing.mock.calls.map(([hash]) => host.home.path('blobs', hash)).sort();
  };
  expect(await hashedByLoad()).toEqual([]);
  const [touched] = (await filesAt(host)).weights;
  fs.utimesSync(touched, 1, 1);
  expect(await hashedByLoad()).toEqual([touched]);
  expect(await hashedByLoad()).toEqual([]);

  vi.spyOn(Date, 'now').mockReturnValue(Date.now() + 31 * 24 * 3600 * 1000);
  const all = fs.readdirSync(host.home.path('blobs')).map((name) => host.home.path('blobs', name));
  expect(await hashedByLoad()).toEqual(all.sort());
});

test("the owner's damaged files, and a member's copies of them, are fetched again", async () => {
  const a = await requester({ name: 'a', max_layers: null, contribute: 'never' });
  const b = await openLender(a, { name: 'b', contribute: 'never' });
  await eventually(() => b.call('network_models', {})).toHaveLength(1);
  expect(await answer(b)).toEqual(SHORT.output_ids);

  // First the host that borrowed the model, from its owner; and then the other way round.
  let source = a;
  for (const host of [b, a]) {
    const { manifest, tokenizer, graphs, weights } = await filesAt(host);
    await host.close();
    const expectMended = damage(...weights.slice(0, 3), graphs[4], tokenizer, manifest);
    source = await openHost(
      { peer: [addressOf(source)], contribute: 'never' },
      { home: host.home },
    );
    expect(await answer(source)).toEqual(SHORT.output_ids);
    expectMended();
  }
});

test("a lender's damaged layer is fetched again from the requester", async () => {
  const a = await requester({ max_layers: 0 });
  const b = await openLender(a);
  expect(await answer(a)).toEqual(SHORT.output_ids);
  await unload(a);
  await b.host.lending.lender.reclaim('The test says so.');
  const { weights } = await filesAt(a);
  const expectMended = damage(...weights.map((file) => file.replace(a.home.folder, b.home.folder)));
  expect(await answer(a)).toEqual(SHORT.output_ids);
  expectMended();
});

test('a damaged file is not sent to peers, and no longer advertised', async () => {
  const a = await requester({ name: 'a', contribute: 'never' });
  const b = await openLender(a, { contribute: 'never' });
  await eventually(() => b.call('network_models', {})).toHaveLength(1);
  const blames = blamesAt(b);
  flipBit((await filesAt(a)).weights[2]);
  await expect(answer(b)).rejects.toThrow(/sound copy/);
  expect(blames()).toEqual([]);
  const [{ advert }] = await b.host.network.survey();
  expect(advert.models[0].blocks).toEqual([
    [0, 3],
    [4, 8],
  ]);
});

test("no peer is asked for a private model's file", async () => {
  const a = await requester({ contribute: 'never' });
  const b = await openLender(a, { contribute: 'never' });
  await addTiny(b, { private: true });
  await eventually(() => b.call('network_models', {})).toHaveLength(1);
  flipBit((await filesAt(b)).weights[0]);
  await expect(answer(b)).rejects.toMatchObject(DAMAGED);
});

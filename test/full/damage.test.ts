import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test, vi } from 'vitest';
import { Home } from '../../src/main/home/home.ts';
import { sha256 } from '../../src/main/models/blobs.ts';
import { CheckedBlobs } from '../../src/main/models/checked-blobs.ts';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { failure, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { makeNode, onnx, randomTensor } from '../support/graphs.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { addressOf, answer, blamesAt, eventually, requester } from '../support/network.ts';
import { SHORT } from '../support/reference.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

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

/**
 * Has a minute pass for a closed host's files, in which the disk zeroes 4 KiB of one. No program can
 * keep a file's ctime as a failing disk does, so the new one is put on record.
 */
function rot({ home }: TestHost, file?: string) {
  const verdicts = JSON.parse(fs.readFileSync(home.path('checked.json'), 'utf8'));
  for (const hash in verdicts) verdicts[hash].at_ms -= 60_000;
  if (file !== undefined) {
    fs.writeFileSync(file, fs.readFileSync(file).fill(0, 0, 4096));
    const { size, mtimeNs, ctimeNs } = fs.statSync(file, { bigint: true });
    verdicts[path.basename(file)].stamp = [size, mtimeNs, ctimeNs].join(' ');
  }
  fs.writeFileSync(home.path('checked.json'), JSON.stringify(verdicts));
}

async function reopenLater(host: TestHost, flags = {}, rotten?: string) {
  await host.close();
  rot(host, rotten);
  return openHost(flags, { home: host.home });
}

const noticesAt = ({ home }: TestHost) => home.notices.list().map(({ text }) => text);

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

test('a load hashes only changed files, and the others after it unless that was just done', async () => {
  const host = await openHost();
  await addTiny(host);
  const all = fs.readdirSync(host.home.path('blobs')).sort();
  const hashed: { hash: string; isLoading: boolean }[] = [];
  const { blobs } = host.host.store;
  const isSound = blobs.isSound.bind(blobs);
  vi.spyOn(blobs, 'isSound').mockImplementation((hash) => {
    const isLoading = host.host.routes.status().some(({ state }) => state === 'loading');
    hashed.push({ hash, isLoading });
    return isSound(hash);
  });
  const [touched] = (await filesAt(host)).weights;
  fs.utimesSync(touched, 1, 1);
  await host.call('load', { model: 'tiny' });
  expect(hashed.splice(0)).toEqual([{ hash: path.basename(touched), isLoading: true }]);
  await host.close();

  const later = await reopenLater(host);
  const recheck = vi.spyOn(later.host.store.blobs, 'recheck');
  await answer(later);
  await eventually(() => recheck.mock.calls.map(([hash]) => hash).sort()).toEqual(all);
  await answer(later);
  await sleep(1500);
  expect(recheck).toHaveBeenCalledTimes(all.length);
});

test('large files are checked side by side and in pieces, until the store closes', async () => {
  const blobs = new CheckedBlobs(new Home(newFolder()), () => {});
  const [sound, rotten] = await Promise.all(
    [1, 2].map((fill) => blobs.write([Buffer.alloc(2_500_000, fill)])),
  );
  fs.writeFileSync(blobs.pathOf(rotten.hash), Buffer.alloc(2_500_000, 2).fill(0, 2_499_999));
  const pause = vi.fn(() => sleep(1));
  await blobs.recheck(sound.hash, pause);
  expect(pause).toHaveBeenCalledTimes(3);
  await Promise.all([sound, rotten].map(({ hash }) => blobs.recheck(hash, pause)));
  expect([sound, rotten].map(({ hash }) => blobs.isDamaged(hash))).toEqual([false, true]);
  await expect(blobs.recheck(sound.hash, async () => blobs.close())).rejects.toThrow(/aborted/);
  expect(blobs.isDamaged(sound.hash)).toBe(false);
});

test('damage that leaves the times alone stops a loaded route and a shard, and is reported', async () => {
  const first = await openHost();
  await addTiny(first);
  const compiled = first.home.path('compiled', first.host.store.entry('tiny').id.slice(0, 16));
  fs.mkdirSync(compiled, { recursive: true });
  const host = await reopenLater(first, { shard: 'tiny:1-2' }, (await filesAt(first)).weights[1]);
  await answer(host).catch((error) => expect(error.code).toBe('file_damaged'));
  await eventually(() => noticesAt(host)).toEqual([
    expect.stringMatching(/"tiny" was found damaged.*Add the model again/),
  ]);
  expect([host.host.stages.list(), fs.existsSync(compiled)]).toEqual([[], false]);
  await expect(answer(host)).rejects.toMatchObject(DAMAGED);
  await expect(host.host.shard.load()).rejects.toMatchObject(DAMAGED);
  await addTiny(host);
  expect(await answer(host)).toEqual(SHORT.output_ids);
});

test('a command that has its own host finishes the check, also of a large file', async () => {
  const host = await openHost();
  const weight = randomTensor('w', [64, 8192]);
  const graph = onnx(
    { x: ['float32', ['rows', 64]] },
    { y: ['float32', ['rows', 8192]] },
    [makeNode('MatMul', ['x', 'w'], ['y'])],
    [inlineTensor(weight)],
  );
  await host.call('add', { source: folderWith({ 'model.onnx': graph }, 'wide') });
  await host.close();
  rot(host, host.home.path('blobs', sha256(weight.data)));
  await stagecoach(host.home.folder, ['load', 'wide']);
  expect(await failure(host.home.folder, 'load', 'wide')).toMatchObject({ code: 'file_damaged' });
});

test('such damage is mended from a member, at a lender and at the owner', async () => {
  const a = await requester({ max_layers: 0 });
  const first = await openLender(a);
  expect(await answer(a)).toEqual(SHORT.output_ids);
  await unload(a);
  const weight = (await filesAt(a)).weights[1];
  const [sound, copy] = [fs.readFileSync(weight), weight.replace(a.home.folder, first.home.folder)];
  const b = await reopenLater(first, { contribute: 'always', peer: [addressOf(a)] }, copy);
  await eventually(() => a.lenders()).toHaveLength(1);
  await a.call('load', { model: 'tiny', keep: true });
  await eventually(() => fs.readFileSync(copy).equals(sound)).toBe(true);
  expect(await answer(a)).toEqual(SHORT.output_ids);

  const owner = await reopenLater(a, { contribute: 'never', peer: [addressOf(b)] }, weight);
  await eventually(() => noticesAt(owner).at(-1)).toMatch(/has been mended/);
  expect(await answer(owner)).toEqual(SHORT.output_ids);
});

test('a file that changes under a loaded route stops it', async () => {
  const host = await openHost();
  await addTiny(host);
  await answer(host);
  flipBit((await filesAt(host)).weights[0]);
  host.host.damage.tend();
  await eventually(() => noticesAt(host)).toHaveLength(1);
  await expect(answer(host)).rejects.toMatchObject(DAMAGED);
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
  await b.host.lending.lender.endAll('in_use');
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

import fs from 'node:fs';
import http from 'node:http';
import path from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { parseHubAddress } from '../../src/main/models/sources/hub-requests.ts';
import { stagecoach } from '../support/cli.ts';
import { CHECKPOINTS } from '../support/families/qwen-moe.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { dense, externalTensor, WEIGHT } from '../support/graphs.ts';
import { homeWithTiny, openHost } from '../support/host.ts';
import { listen, startHub, startProxy, type Interceptor } from '../support/hub-server.ts';
import { importHere } from '../support/import-here.ts';
import { tinyAdapter } from '../support/tiny-adapter.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { denseEncoder } from '../support/tiny-encoder.ts';
import {
  floatTensor,
  ggufFile,
  splitGguf,
  tinyGgufContents,
  withUnreadType,
} from '../support/tiny-gguf.ts';
import { ggufWithProjector } from '../support/vision-models.ts';

const NET = {
  'config.json': { architectures: ['BertModel'] },
  'onnx/model.onnx': dense(externalTensor(WEIGHT, 'model.onnx_data')),
  'onnx/model.onnx_data': WEIGHT.data,
  'onnx/model_q4.onnx': dense(),
  'pytorch_model.bin': Uint8Array.of(1),
};
const isWeights = (name: string) => name.endsWith('_data');

test.each([
  ['owner/net', { repository: 'owner/net', revision: 'main', inside: '' }],
  ['https://huggingface.co/owner/net/', { repository: 'owner/net', revision: 'main', inside: '' }],
  [
    'hf.co/owner/net/resolve/v2/onnx/a%20b.onnx?download=true',
    { repository: 'owner/net', revision: 'v2', inside: 'onnx/a b.onnx' },
  ],
  [
    'hf.co/owner/net/blob/refs%2Fpr%2F1/50%.onnx',
    { repository: 'owner/net', revision: 'refs/pr/1', inside: '50%.onnx' },
  ],
  [
    'hf.co/owner/net:Q4_K_M',
    { repository: 'owner/net', revision: 'main', inside: '', quant: 'Q4_K_M' },
  ],
  [
    'owner/net/Q8_0/a b.gguf',
    { repository: 'owner/net', revision: 'main', inside: 'Q8_0/a b.gguf' },
  ],
  ['models/net.gguf', undefined],
  ['models/net.onnx', undefined],
  ['https://example.com/owner/net', undefined],
])('%s is read as a hub address', (text, address) => {
  expect(parseHubAddress(text)).toEqual(address);
});

test('only the chosen variant is fetched, at a pinned revision, with the token', async () => {
  const hub = await startHub(NET);
  expect(await hub.add('owner/net', { HF_TOKEN: 'hf_secret' })).toMatchObject({
    name: 'net',
    kind: 'graph',
  });
  expect(hub.downloads).toEqual(['config.json', 'onnx/model.onnx', 'onnx/model.onnx_data']);
  expect([...hub.tokens]).toEqual(['Bearer hf_secret']);
  expect(fs.readdirSync(path.join(hub.home, 'downloads'))).toEqual([]);
});

test("an encoder's modules are fetched with it, and its checkpoint is not", async () => {
  const hub = await startHub({ ...denseEncoder(), 'model.safetensors': Uint8Array.of(1) });
  expect(await hub.add()).toMatchObject({ embeds: true });
  expect(hub.downloads.toSorted()).toEqual(Object.keys(denseEncoder()).sort());
});

/** A host in this process, whose imports ask `hub`. */
function openHostFor(hub: { url: string }, options = {}) {
  vi.stubEnv('HF_ENDPOINT', hub.url);
  vi.stubEnv('HF_HOME', newFolder());
  onTestFinished(() => void vi.unstubAllEnvs());
  return openHost({}, options);
}

test("an adapter's earlier saves are not fetched, and it starts as private as its base", async () => {
  const earlier = Object.entries(tinyAdapter({ seed: 9 })).map(([name, one]) => [
    `checkpoint-5/${name}`,
    one,
  ]);
  const hub = await startHub({ ...tinyAdapter(), ...Object.fromEntries(earlier) });
  hub.info = { private: false, gated: false };
  const { call } = await openHostFor(hub, { home: await homeWithTiny() });
  expect(await call('add', { source: 'owner/net' })).toMatchObject({
    base: { name: 'tiny' },
    private: false,
  });
  expect(hub.downloads.toSorted()).toEqual(Object.keys(tinyAdapter()));
  await call('remove', { model: 'net' });
  await call('share', { model: 'tiny', private: true });
  expect(await call('add', { source: 'owner/net' })).toMatchObject({ private: true });
});

test('only the model of a public repository starts shared', async () => {
  const hub = await startHub(NET);
  const { call } = await openHostFor(hub);
  const open = { private: false, gated: false };
  for (const [info, token, isPrivate] of [
    [open, 'hf_secret', false],
    [{ ...open, gated: 'auto' }, 'hf_secret', true],
    [{ ...open, private: true }, 'hf_secret', true],
    // A mirror that doesn't say.
    [{}, 'hf_secret', true],
    [{}, '', false],
  ] as const) {
    hub.info = info;
    vi.stubEnv('HF_TOKEN', token);
    expect([info, (await call('add', { source: 'owner/net' })).private]).toEqual([info, isPrivate]);
    await call('remove', { model: 'net' });
  }
  await call('add', { source: 'owner/net', private: true });
  expect(await call('add', { source: 'owner/net' })).toMatchObject({ private: true });
});

test.each([
  ['a graph', NET],
  ['a checkpoint', tinyCheckpoint({ shards: 2 })],
])('%s is not fetched again by a host that was killed just before storing it', async (_, files) => {
  const hub = await startHub(files);
  const { call, host, home } = await openHostFor(hub);
  const put = host.store.put.bind(host.store);
  vi.spyOn(host.store, 'put').mockImplementation((entry) => {
    // What a kill at this moment would leave.
    const filter = (file: string) => !/(running\.json|host\.lock)$/.test(file);
    fs.cpSync(home.folder, hub.home, { recursive: true, filter });
    put(entry);
  });
  const { id } = await call('add', { source: 'owner/net' });
  hub.downloads.length = 0;
  expect(await hub.add()).toMatchObject({ id, existed: false });
  expect(hub.downloads).toEqual([]);
  expect(fs.readdirSync(path.join(hub.home, 'downloads'))).toEqual([]);
});

test("a file's URL fetches that file, and the config that may tell its task", async () => {
  const hub = await startHub(NET);
  await hub.add('https://huggingface.co/owner/net/blob/main/onnx/model_q4.onnx');
  expect(hub.downloads).toEqual(['onnx/model_q4.onnx', 'config.json']);
});

const SMALL = tinyGgufContents({ config: { num_hidden_layers: 1 }, isQuantized: true });
/** A vision tower makes a file far larger than its header. */
const TOWER = { 'v.patch_embd.weight': floatTensor([2 ** 18], new Float32Array(2 ** 18)) };
const GGUFS = {
  'Net-IQ2_M.gguf': ggufFile(SMALL, {}, { ...withUnreadType(SMALL), ...TOWER }),
  'Net-Q4_K_M.gguf': ggufFile(SMALL, {}, TOWER),
  ...splitGguf(SMALL, 'Q8_0/Net-Q8_0', 2),
  'mmproj-F16.gguf': Uint8Array.of(1),
};

test('of a GGUF repository, one variant is fetched: the named one, or the usual one', async () => {
  const hub = await startHub(GGUFS);
  const { call, home } = await openHostFor(hub);
  const fetched = () => [...new Set(hub.downloads.splice(0).map((line) => line.split(' ')[0]))];
  expect(await call('add', { source: 'owner/net:q8_0' })).toMatchObject({
    name: 'Net-Q8_0',
    private: false,
  });
  expect(fetched()).toEqual(Object.keys(GGUFS).slice(2, 4));
  const { name, notes } = await call('add', { source: 'owner/net' });
  expect([name, fetched()]).toEqual(['Net-Q4_K_M', ['Net-Q4_K_M.gguf']]);
  expect(notes.join(' ')).toMatch(/as owner\/net:VARIANT: Q8_0, IQ2_M\. .*mmproj-F16/);
  await expect(call('add', { source: 'owner/net:Q5_0' })).rejects.toMatchObject({
    remedy: 'Name one of its variants: Q4_K_M, Q8_0, IQ2_M.',
  });
  expect(fs.readdirSync(home.path('downloads'))).toEqual([]);
});

test('a GGUF model that can see comes with one of its mmproj files', async () => {
  const { model, projector } = await ggufWithProjector('qwen3.5');
  const projectors = { 'mmproj-F32.gguf': projector, 'mmproj-F16.gguf': projector };
  const hub = await startHub({ 'F32/Net-F32.gguf': model, ...projectors });
  const { call, home } = await openHostFor(hub);
  expect((await call('add', { source: 'owner/net:F32' })).tasks).toContain('image-text-to-text');
  const fetched = new Set(hub.downloads.map((line) => line.split(' ')[0]));
  expect([...fetched].sort()).toEqual(['F32/Net-F32.gguf', 'mmproj-F16.gguf']);
  expect(fs.readdirSync(home.path('downloads'))).toEqual([]);
});

test('a GGUF file is judged by its header, from which its download then resumes', async () => {
  const hub = await startHub(GGUFS);
  const { call, home } = await openHostFor(hub);
  // A download that wanted more than this would never end.
  hub.intercept = (_, response, bytes) => (response.write(bytes.subarray(0, 2 ** 18)), true);
  await expect(call('add', { source: 'owner/net/Net-IQ2_M.gguf' })).rejects.toMatchObject({
    code: 'weight_format_unsupported',
    remedy: 'The variant Q4_K_M works: add owner/net/Net-Q4_K_M.gguf.',
  });
  expect(fs.readdirSync(home.path('downloads'))).toEqual([]);
  const headerOnly = hub.intercept;
  hub.intercept = (...parameters) => hub.downloads.length === 1 && headerOnly(...parameters);
  hub.downloads.length = 0;
  await call('add', { source: 'owner/net/Net-Q4_K_M.gguf' });
  expect(hub.downloads).toEqual(['Net-Q4_K_M.gguf', `Net-Q4_K_M.gguf bytes=${2 ** 18}-`]);
});

test('naming a variant that works keeps what was downloaded of it', async () => {
  const two = Object.entries(GGUFS).filter(([name]) => name.startsWith('Net-'));
  const hub = await startHub(Object.fromEntries(two), { 'Net-Q4_K_M.gguf': 2 ** 50 });
  const { call, home } = await openHostFor(hub);
  const add = (variant: string) => call('add', { source: `owner/net/Net-${variant}.gguf` });
  await expect(add('Q4_K_M')).rejects.toMatchObject({ code: 'disk_full' });
  const begun = fs.readdirSync(home.path('downloads'));
  expect(begun).toHaveLength(1);
  await expect(add('IQ2_M')).rejects.toMatchObject({
    remedy: expect.stringMatching('Q4_K_M works'),
  });
  expect(fs.readdirSync(home.path('downloads'))).toEqual(begun);
});

test('free disk is checked before the weights of a GGUF file are fetched', async () => {
  const hub = await startHub(GGUFS, { 'Net-Q4_K_M.gguf': 2 ** 50 });
  expect((await hub.add()).error.code).toBe('disk_full');
  expect(hub.downloads).toEqual(['Net-Q4_K_M.gguf']);
});

test('a download resumes after a stall, and after a restart', async () => {
  const hub = await startHub(NET);
  const answers: Interceptor[] = [
    (_, response, bytes) => (response.write(bytes.subarray(0, 1000)), true),
    (_, response) => response.writeHead(403).end(),
  ];
  hub.intercept = (name, ...rest) => isWeights(name) && answers.shift()?.(name, ...rest);
  expect((await hub.add()).error).toMatchObject({
    code: 'download_failed',
    remedy: expect.stringMatching(/HF_TOKEN/),
  });
  hub.downloads.length = 0;
  expect(await hub.add()).toMatchObject({ name: 'net' });
  expect(hub.downloads).toEqual(['onnx/model.onnx_data bytes=1000-']);
});

test('a file with the wrong hash is refused, and fetched afresh next time', async () => {
  const hub = await startHub(NET);
  hub.intercept = (name, response, bytes) =>
    isWeights(name) && response.end(Buffer.alloc(bytes.length));
  expect((await hub.add()).error.message).toMatch(
    /"onnx\/model.onnx_data" arrived .* with another hash/,
  );
  hub.intercept = () => false;
  expect(await hub.add()).toMatchObject({ name: 'net' });
});

test('free disk is checked before a download starts', async () => {
  const hub = await startHub(NET, { 'onnx/model.onnx_data': 2 ** 50 });
  expect((await hub.add()).error.code).toBe('disk_full');
  expect(hub.downloads.filter(isWeights)).toEqual([]);
});

test('a listing without end is given up', async () => {
  const hub = await startHub(NET);
  const page = JSON.stringify(Array(1000).fill({ type: 'directory', path: 'again' }));
  hub.front = ({ url }, reply) =>
    url!.includes('/tree/') &&
    reply.writeHead(200, { link: `<${hub.url}${url}>; rel="next"` }).end(page);
  expect((await hub.add()).error.message).toMatch(/more than 20000 files/);
});

test('an unknown repository is named', async () => {
  const hub = await startHub(NET);
  expect((await hub.add('owner/other')).error.message).toMatch(/"owner\/other" \(HTTP 404\)/);
});

test('a rate limit is waited out, on listings as on files', async () => {
  const hub = await startHub(NET);
  const windowEnds = new Map<string, number>();
  const refused: string[] = [];
  hub.front = ({ url }, response) => {
    const kind = /tree|_data/.exec(url!)?.[0];
    if (!kind) return false;
    if (!windowEnds.has(kind)) windowEnds.set(kind, performance.now() + 1000);
    if (performance.now() >= windowEnds.get(kind)!) return false;
    refused.push(kind);
    return response.writeHead(429, { ratelimit: '"api";r=0;t=1' }).end();
  };
  const { code, stderr } = await stagecoach(hub.home, ['add', 'owner/net'], {
    env: { HF_ENDPOINT: hub.url },
  });
  expect([code, refused]).toEqual([0, ['tree', '_data']]);
  expect(stderr).toContain('Waiting 1 s');
});

test('a passing fault is tried again, whatever time the rate limit has left', async () => {
  const hub = await startHub(NET);
  const statuses = [503, 408];
  hub.front = (_, response) =>
    statuses.length > 0 &&
    response.writeHead(statuses.shift()!, { ratelimit: '"api";r=499;t=9999' }).end();
  expect(await hub.add()).toMatchObject({ name: 'net' });
});

test.for([
  [429, { 'retry-after': '3600' }, /too many requests.* again in 3600 s.*HF_TOKEN/, 1],
  [403, { 'x-error-code': 'GatedRepo' }, /is gated.* Ask for access/, 1],
  [404, { 'x-error-code': 'RevisionNotFound' }, /no such revision/, 1],
  [401, { 'x-error-message': 'Invalid credentials in Authorization header' }, /Renew HF_TOKEN/, 1],
  [500, {}, /HTTP 500.* again later/, 4],
] as const)('HTTP %i with %j gets its own remedy', async ([status, headers, words, tries]) => {
  const hub = await startHub(NET);
  let requests = 0;
  hub.front = (_, response) => (requests++, response.writeHead(status, headers).end());
  const { error } = await hub.add('owner/net', { HF_TOKEN: '' });
  expect(`${error.message} ${error.remedy}`).toMatch(words);
  expect(requests).toBe(tries);
});

test('the token follows a redirect within the hub, and only the range one that leaves it', async () => {
  const hub = await startHub(NET);
  const bytes = Buffer.from(NET['onnx/model.onnx_data']);
  const seen: unknown[] = [];
  const store = await listen(
    http.createServer(({ headers: { authorization, range } }, response) => {
      seen.push({ authorization, range });
      if (range) response.writeHead(206).end(bytes.subarray(1000));
      else response.end(bytes.subarray(0, 1000));
    }),
  );
  hub.front = ({ url }, response) =>
    url!.includes('/old/') &&
    response.writeHead(307, { location: url!.replace('/old/', '/owner/') }).end();
  hub.intercept = (name, response) =>
    isWeights(name) && response.writeHead(302, { location: store }).end();
  expect(await hub.add('old/net', { HF_TOKEN: 'hf_secret' })).toMatchObject({ name: 'net' });
  expect([...hub.tokens]).toEqual(['Bearer hf_secret']);
  expect(seen).toEqual([{}, { range: 'bytes=1000-' }]);
});

test('a shard is quantised and deleted before the next arrives', async () => {
  const files = tinyCheckpoint({ shards: 3 });
  const hub = await startHub(files);
  const heldBytes: number[] = [];
  hub.intercept = (name) => {
    const folder = path.join(hub.home, 'downloads');
    const sizes = fs.readdirSync(folder).map((file) => fs.statSync(path.join(folder, file)).size);
    if (name.endsWith('.safetensors')) heldBytes.push(Math.max(...sizes));
  };
  expect(await hub.add()).toMatchObject({ kind: 'language' });
  expect(heldBytes).toHaveLength(3);
  expect(Math.max(...heldBytes)).toBeLessThan(
    (files['model-00001-of-00003.safetensors'] as Uint8Array).length / 10,
  );
});

test('shards that were quantised are not fetched again after a failure', async () => {
  const hub = await startHub(tinyCheckpoint({ shards: 3 }));
  // In int4 some tensors also wait for a later shard.
  const add = () => hub.add('owner/net', {}, ['--quantize', 'int4']);
  hub.intercept = (name, response) => name.includes('00003-of') && response.writeHead(403).end();
  expect((await add()).error.code).toBe('download_failed');
  hub.intercept = () => false;
  hub.downloads.length = 0;
  const { id } = await add();
  expect(hub.downloads.filter((name) => name.endsWith('.safetensors'))).toEqual([
    'model-00003-of-00003.safetensors',
  ]);
  expect(fs.readdirSync(path.join(hub.home, 'downloads'))).toEqual([]);
  expect((await add()).id).toBe(id);
});

test('experts that lie in several shards are joined by the index, also after a failure', async () => {
  const moe = CHECKPOINTS['Qwen3-MoE as published, its experts one by one in three files'];
  const files = tinyCheckpoint({ ...moe, shards: 1 });
  // As in a published checkpoint, each shard ends among some layer's experts.
  const hub = await startHub(tinyCheckpoint({ ...moe, shards: 4, isInOrder: true }));
  hub.intercept = (name, response) => name.includes('00004-of') && response.writeHead(403).end();
  expect((await hub.add()).error.code).toBe('download_failed');
  hub.intercept = () => false;
  hub.downloads.length = 0;
  const { id } = await hub.add();
  expect(hub.downloads.filter((name) => name.endsWith('.safetensors'))).toEqual([
    'model-00004-of-00004.safetensors',
  ]);
  expect(id).toBe((await importHere(folderWith(files))).id);
});

test('HTTP_PROXY is honoured', async () => {
  const hub = await startHub(NET);
  const { url: proxyUrl, targets } = await startProxy();
  expect(
    await hub.add('owner/net', { http_proxy: proxyUrl, no_proxy: '', NO_PROXY: '' }),
  ).toMatchObject({ name: 'net' });
  expect([...targets]).toEqual([new URL(hub.url).host]);
});

import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { create } from 'tar';
import { afterAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { packZstd, unpackZstd } from '../src/main/api/meshnet/compression.ts';
import { SESSION_LIFETIME_MS } from '../src/main/host/shard/shard.ts';
import type { Settings } from '../src/shared/settings.ts';
import { floatFromHalf, halfFromFloat } from '../src/shared/tensor-values.ts';
import { bytesOf } from '../src/shared/tensor.ts';
import { failure, json, serve } from './support/cli.ts';
import { folderWith, newFolder, SAMPLE } from './support/folders.ts';
import { openHost, openLender, startHost } from './support/host.ts';
import { deviation, floatsIn, meshnetClient, type Fields } from './support/meshnet.ts';
import { postFrom } from './support/other-address.ts';
import { LONG, SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const WIDTH = 64;
const source = tinyLlama();

async function shardHost(shard: string, flags: Partial<Settings> = {}, open = openHost) {
  const host = await open(flags);
  await host.call('add', { source, quantize: 'none', private: false });
  await host.call('config_set', { key: 'shard', value: shard });
  await host.host.shard.load();
  return { ...host, ...meshnetClient(host.url, WIDTH) };
}

const hosts = await Promise.all(
  ['tiny:0-5', 'tiny:0-2', 'tiny:3-5'].map((shard) => shardHost(shard, {}, startHost)),
);
afterAll(() => Promise.all(hosts.map(({ close }) => close())));
const [whole, front, back] = hosts;

/** A weight, straight from the checkpoint. */
function weight(name: string) {
  const file = fs.readFileSync(path.join(source, 'model.safetensors'));
  const start = 8 + file.readUInt32LE(0);
  const { dtype, data_offsets: offsets } = JSON.parse(file.toString('utf8', 8, start))[name];
  const bytes = file.subarray(start + offsets[0], start + offsets[1]);
  return dtype === 'F32'
    ? floatsIn(bytes)
    : HALVES[dtype === 'F16' ? 'float16' : 'bfloat16'].read(bytes);
}
const halvesIn = (bytes: Uint8Array) => new Uint16Array(new Uint8Array(bytes).buffer);
const HALVES = {
  float16: {
    write: (values: Float32Array) => bytesOf(Uint16Array.from(values, halfFromFloat)),
    read: (bytes: Uint8Array) => Float32Array.from(halvesIn(bytes), floatFromHalf),
    rounding: 2 ** -11,
  },
  bfloat16: {
    write: (values: Float32Array) => bytesOf(halvesIn(bytesOf(values)).filter((_, at) => at % 2)),
    read: (bytes: Uint8Array) =>
      floatsIn(bytesOf(Uint16Array.from([...halvesIn(bytes)].flatMap((half) => [0, half])))),
    rounding: 2 ** -8,
  },
};
const [table, norm, head] = ['model.embed_tokens', 'model.norm', 'lm_head'].map((name) =>
  weight(`${name}.weight`),
);
const rows = (values: Float32Array, from: number, to: number) =>
  values.slice(from * WIDTH, to * WIDTH);
const embed = (ids: number[]) =>
  Float32Array.from(ids.flatMap((id) => [...rows(table, id, id + 1)]));
/** The final norm's divisor is the same for every token, so it does not change the best. */
function bestToken(hidden: Float32Array) {
  const last = hidden.slice(-WIDTH);
  const logits = Array.from({ length: head.length / WIDTH }, (_, id) =>
    rows(head, id, id + 1).reduce((total, value, at) => total + value * norm[at] * last[at], 0),
  );
  return logits.indexOf(Math.max(...logits));
}
const prompt = embed(SHORT.prompt_ids);
const SHAPE = `1,${SHORT.prompt_ids.length},${WIDTH}`;
const token = embed([7]);
const decodeStatus = async (host: typeof whole, Session: string) =>
  (await host.send(bytesOf(token), { Shape: `1,1,${WIDTH}`, Cache: 'decode', Session })).status;
const messages = [{ role: 'user', content: 'Héllo' }];

describe('/forward', () => {
  test("two chained shards give the hidden states of one, and so transformers' tokens", async () => {
    const tokens: number[] = [];
    for (
      let ids = LONG.prompt_ids;
      tokens.length < LONG.output_ids.length;
      ids = tokens.slice(-1)
    ) {
      const fields = { Cache: tokens.length > 0 ? 'decode' : 'prefill' };
      const chained = await back.forward(await front.forward(embed(ids), fields), fields);
      expect(deviation(chained, await whole.forward(embed(ids), fields))).toBeLessThan(1e-5);
      tokens.push(bestToken(chained));
    }
    expect(tokens).toEqual(LONG.output_ids);
  });

  test('chunks extend their own session, and chunk 0 starts it anew', async () => {
    const hidden = embed(LONG.prompt_ids.slice(0, 30));
    const expected = await whole.forward(hidden, { Session: 'a' });
    const got = [];
    for (const index of [0, 1, 2]) {
      const chunk = { 'Chunk-Index': index, 'Chunk-Total': 3 };
      got.push(
        ...(await whole.forward(rows(hidden, 10 * index, 10 * index + 10), {
          ...chunk,
          Session: 'a',
        })),
      );
      await whole.forward(prompt, { ...chunk, Session: 'b' });
    }
    expect(deviation(got, expected)).toBeLessThan(1e-5);
  });

  test.each(['float16', 'bfloat16'] as const)(
    '%s is the float32 result, rounded to the nearest',
    async (Dtype) => {
      const { read, write, rounding } = HALVES[Dtype];
      const expected = await whole.forward(read(write(prompt)));
      const got = read(await whole.bytes(write(prompt), { Shape: SHAPE, Dtype }));
      const isNear = (value: number, at: number) =>
        Math.abs(value - expected[at]) <= Math.abs(expected[at]) * rounding + 2 ** -25;
      expect([got.length, got.every(isNear)]).toEqual([expected.length, true]);
    },
  );

  test('the five headers come back', async () => {
    const { headers } = await whole.send(bytesOf(prompt), {
      Shape: SHAPE,
      'Chunk-Total': 2,
      'Hop-Index': 3,
    });
    expect(
      Object.fromEntries([...headers].filter(([name]) => name.startsWith('x-meshnet'))),
    ).toEqual({
      'x-meshnet-shape': SHAPE,
      'x-meshnet-dtype': 'float32',
      'x-meshnet-session': 's',
      'x-meshnet-chunk-index': '0',
      'x-meshnet-chunk-total': '2',
      'x-meshnet-wire': '2',
    });
  });

  test('zstd is read always, and written for a large prefill on a slow route', async () => {
    const plain = HALVES.bfloat16.write(embed(Array.from({ length: 200 }, (_, id) => id)));
    const fields = { Shape: `1,200,${WIDTH}`, Dtype: 'bfloat16' };
    const expected = await whole.bytes(plain, fields);
    const packed = await packZstd(plain);
    expect(await whole.bytes(packed, { ...fields, Encoding: 'zstd' })).toEqual(expected);
    const slow = { ...fields, 'Compression-Route': 'relay' };
    const response = await whole.send(plain, slow);
    expect(response.headers.get('x-meshnet-encoding')).toBe('zstd');
    expect(await unpackZstd(Buffer.from(await response.arrayBuffer()), plain.length)).toEqual(
      expected,
    );
    const decoded = await whole.send(plain, { ...slow, Cache: 'decode' });
    expect([decoded.status, decoded.headers.get('x-meshnet-encoding')]).toEqual([200, null]);
  });

  /** A frame as a streaming compressor writes it, with no size: blocks that each repeat a zero. */
  const zerosFrame = (blocks: number, blockBytes: number) =>
    Buffer.from([
      ...[0x28, 0xb5, 0x2f, 0xfd, 0x00, 0x58],
      ...Array.from({ length: blocks }, (_, index) => {
        const header = (blockBytes << 3) | 2 | Number(index === blocks - 1);
        return [header & 255, (header >> 8) & 255, header >> 16, 0];
      }).flat(),
    ]);

  test('zstd is bounded by the shape, whether or not it states its size', async () => {
    const fields = { Shape: `1,2,${WIDTH}`, Encoding: 'zstd' };
    expect(await whole.bytes(zerosFrame(2, 256), fields)).toHaveLength(512);
    for (const [frame, words] of [
      [zerosFrame(100_000, 128 * 1024), 'holds more'],
      [await packZstd(new Uint8Array(10_000_000)), 'holds 10000000 bytes'],
      [zerosFrame(1, 256), 'has 256 bytes'],
      [zerosFrame(2, 256).subarray(0, 11), 'damaged'],
      [new Uint8Array(512), 'no zstd frame'],
    ] as const) {
      const response = await whole.send(frame, fields);
      expect([response.status, (await response.json()).error.message]).toEqual([
        400,
        expect.stringContaining(words),
      ]);
    }
  });

  test.each<[Fields, string]>([
    [{ Shape: null }, 'X-Meshnet-Shape'],
    [{ Shape: '1,0,64' }, 'above 0'],
    [{ Shape: '1,x,64' }, 'X-Meshnet-Shape'],
    [{ Shape: '2,1,32' }, '[1, tokens, 64]'],
    [{ Shape: '1,2,64' }, 'needs 512'],
    [{ Shape: '1,1025,64' }, '1025 tokens; the context holds 1024'],
    [{ Dtype: 'int8' }, 'X-Meshnet-Dtype'],
    [{ Session: null }, 'X-Meshnet-Session'],
    [{ 'Chunk-Index': 1 }, 'no chunk 1 of 1'],
    [{ 'Chunk-Index': -1 }, 'X-Meshnet-Chunk-Index'],
    [{ 'Chunk-Total': null }, 'X-Meshnet-Chunk-Total'],
    [{ Encoding: 'gzip' }, 'X-Meshnet-Encoding'],
  ])('%j gets a 400 that says why', async (fields, words) => {
    const response = await whole.send(bytesOf(token), { Shape: '1,1,64', ...fields });
    expect([response.status, response.headers.get('x-meshnet-wire')]).toEqual([400, '2']);
    expect((await response.json()).error.message).toContain(words);
  });

  test('a refused call leaves its session as it was', async () => {
    await whole.forward(prompt);
    const expected = await whole.forward(token, { Cache: 'decode' });
    await whole.forward(prompt);
    await expect(whole.forward(token.map(() => NaN))).rejects.toThrow(/400.*NaN/);
    await expect(
      whole.forward(new Float32Array(1024 * WIDTH), { Cache: 'decode' }),
    ).rejects.toThrow('context_exceeded');
    expect(await whole.forward(token, { Cache: 'decode' })).toEqual(expected);
  });

  test('a session that never started, made way or expired gets 409', async () => {
    const host = await shardHost('tiny:1-2', { parallel: 2 });
    await expect(host.forward(token, { 'Chunk-Index': 1, 'Chunk-Total': 2 })).rejects.toThrow(
      /409.*unknown_sequence/,
    );
    for (const Session of ['a', 'b']) await host.forward(prompt, { Session });
    expect([await decodeStatus(host, 'new'), await decodeStatus(host, 'a')]).toEqual([409, 200]);
    await host.forward(prompt, { Session: 'c' });
    expect([await decodeStatus(host, 'b'), await decodeStatus(host, 'a')]).toEqual([409, 200]);
    expect((await host.status()).stages).toMatchObject([{ layers: [1, 3], active_sequences: 2 }]);

    const now = performance.now.bind(performance);
    const clock = vi
      .spyOn(performance, 'now')
      .mockImplementation(() => now() + SESSION_LIFETIME_MS);
    onTestFinished(() => clock.mockRestore());
    await host.host.loadKeptModels();
    expect((await host.status()).stages).toMatchObject([{ active_sequences: 0 }]);
    expect(await decodeStatus(host, 'a')).toBe(409);
  });

  test("a client can neither use nor push out another's session", async () => {
    const host = await shardHost('tiny:1-2', { parallel: 2 });
    const other = async (Session: string, Cache: string) => {
      const fields = {
        Shape: `1,1,${WIDTH}`,
        Dtype: 'float32',
        'Chunk-Index': 0,
        'Chunk-Total': 1,
        Session,
        Cache,
      };
      const headers = Object.entries(fields).map(([name, value]) => [`X-Meshnet-${name}`, value]);
      const url = `${host.url}/forward`;
      return (
        await postFrom('127.0.0.2', url, bytesOf(token), Object.fromEntries(headers))
      ).resume().statusCode;
    };
    await host.forward(prompt);
    const expected = await host.forward(token, { Cache: 'decode' });
    await host.forward(prompt);
    expect(await other('s', 'decode')).toBe(409);
    for (const name of ['s', 't', 'u']) expect(await other(name, 'prefill')).toBe(200);
    expect(await host.forward(token, { Cache: 'decode' })).toEqual(expected);
  });

  test('calls beyond the queue are refused, and take no slot', async () => {
    const host = await shardHost('tiny:1-4', { parallel: 1, max_queue: 0 });
    const { shard } = await host.host.shard.load();
    const signal = new AbortController().signal;
    const first = shard.forward(
      { client: '', name: 'a', starts: true },
      prompt,
      (result) => result,
      signal,
    );
    await expect(
      shard.forward({ client: '', name: 'b', starts: true }, prompt, (result) => result, signal),
    ).rejects.toMatchObject({
      code: 'too_many_requests',
    });
    expect(await first).toHaveLength(prompt.length);
    expect((await host.status()).stages).toMatchObject([{ active_sequences: 1 }]);
  });
});

describe('/v1/infer', () => {
  test('two shards give the token that chat gives, and pass the context along', async () => {
    const {
      output_ids: [expected],
      text,
    } = await whole.call('chat', { messages, max_tokens: 1, temperature: 0 });
    const { activations } = await front.infer({ messages, context: { round: 4 } });
    expect(activations).toMatchObject({
      shape: [1, 25, WIDTH],
      dtype: 'float32',
      context: { round: 4 },
    });
    expect(await back.infer({ activations })).toEqual({ text, token_id: expected });
    expect(await whole.infer({ messages })).toEqual({ text, token_id: expected });

    const [third, rest] = [await shardHost('tiny:3-3'), await shardHost('tiny:4-5')];
    const passed = await third.infer({ activations });
    expect(passed.activations.context).toEqual({ round: 4 });
    expect((await rest.infer(passed)).token_id).toBe(expected);
    expect((await rest.status()).stages.map((stage) => stage.active_sequences)).toEqual([0, 0]);
  });

  test('each shard names what it takes', async () => {
    const activations = { shape: [1, 1, WIDTH], dtype: 'float32', data: '!' };
    expect((await front.infer({ activations })).error.param).toBe('messages');
    expect((await front.infer({ messages, temperature: 1 })).error.param).toBe('temperature');
    expect((await front.infer({ messages, guided_regex: 'a' })).error.param).toBe('guided_regex');
    expect((await back.infer({ messages })).error.param).toBe('activations');
    expect((await back.infer({ activations })).error.param).toBe('activations.data');
  });
});

describe("a shard's tar", () => {
  async function save(response: Response, change = (bytes: Buffer) => bytes) {
    const file = path.join(newFolder(), 'download');
    fs.writeFileSync(file, change(Buffer.from(await response.arrayBuffer())));
    return file;
  }
  const frontTar = () => front.download('model=tiny&shard_start=0&shard_end=2');
  const backTar = () => back.download('model=tiny&shard_start=3&shard_end=5');

  test('has its checksum, and serves the same layers from an empty home', async () => {
    const response = await backTar();
    const file = await save(response);
    expect(response.headers.get('x-meshnet-shard-checksum')).toBe(
      createHash('sha256').update(fs.readFileSync(file)).digest('hex'),
    );
    const home = newFolder();
    const added = await json(home, 'add', file);
    expect(added).toMatchObject({ name: 'tiny', id: back.host.store.entry('tiny').id });
    expect(added.notes.at(-1)).toContain('--shard tiny:3-5');
    expect(fs.statSync(file).size).toBeLessThan(0.7 * added.bytes);
    expect((await failure(home, 'serve', '--port', '0', '--shard', 'tiny:2-5')).code).toBe(
      'download_failed',
    );
    const copy = meshnetClient((await serve(home, '--shard', 'tiny:3-5')).url, WIDTH);
    expect(await copy.forward(prompt)).toEqual(await back.forward(prompt));
    const step = await front.infer({ messages });
    expect(await copy.infer(step)).toEqual(await back.infer(step));
  });

  test('and the other add up to the model, which outlasts a network', async () => {
    const { call, greedy } = await openHost();
    await call('add', { source: await save(await frontTar()) });
    await expect(greedy('tiny', [1], 1)).rejects.toThrow('4 of the 8 blocks');
    await call('add', { source: await save(await backTar()) });
    await call('network_create', {});
    await call('network_leave', {});
    expect(await greedy('tiny', SHORT.prompt_ids, SHORT.output_ids.length)).toEqual(
      SHORT.output_ids,
    );
  });

  test('takes nothing from the whole model, nor its privacy', async () => {
    const { call, host } = await openHost();
    const { id } = await call('add', { source, quantize: 'none', private: true });
    const tar = await save(await backTar());
    expect(await call('add', { source: tar })).toMatchObject({
      id,
      private: true,
      borrowed: false,
    });
    await call('add', { source: tar, name: 'other' });
    expect(host.store.filesOf(id).filter(({ hash }) => host.store.isShareable(hash))).toEqual([]);
  });

  test('that is damaged, cut or no shard adds nothing', async () => {
    const { call, home } = await openHost();
    const flip = (bytes: Buffer) => bytes.fill(0x55, bytes.length >> 1, (bytes.length >> 1) + 2048);
    for (const change of [flip, (bytes: Buffer) => bytes.subarray(0, bytes.length >> 1)]) {
      const tar = await save(await backTar(), change);
      await expect(call('add', { source: tar })).rejects.toMatchObject({ code: 'file_damaged' });
    }
    const file = path.join(newFolder(), 'other.tar');
    await create({ file, cwd: folderWith({ 'model.onnx': 'x' }) }, ['model.onnx']);
    await expect(call('add', { source: file })).rejects.toThrow('no shard');
    await expect(
      call('add', { source: await save(await backTar()), private: true }),
    ).rejects.toThrow("can't be private");
    expect([await call('models', {}), fs.readdirSync(home.path('blobs'))]).toEqual([[], []]);
  });

  test('is given for no other bounds or model, and never of a private model', async () => {
    const host = await shardHost('tiny:1-2');
    const statusOf = async (query: string) => {
      const response = await host.download(query);
      await response.arrayBuffer();
      return response.status;
    };
    const own = 'model=tiny&shard_start=1&shard_end=2';
    const others = [
      own.replace('=1', '=1.5'),
      'model=tiny',
      own.replace('=2', '=3'),
      own.replace('tiny', 'x'),
    ];
    expect(await Promise.all([own, ...others].map(statusOf))).toEqual([200, 400, 400, 404, 404]);
    await host.call('share', { model: 'tiny', private: true });
    expect(await statusOf(own)).toBe(403);
  });
});

describe('--shard', () => {
  test('is needed for the routes, and must name layers that a language model has', async () => {
    const { post, call, home, close } = await openHost();
    const response = await post('/forward', {});
    expect([response.status, (await response.json()).error.message]).toEqual([
      404,
      expect.stringContaining('--shard'),
    ]);
    await call('add', { source, quantize: 'none', private: false });
    await call('add', { source: SAMPLE });
    await close();
    for (const [shard, words] of [
      ['tiny', 'MODEL:START-END'],
      ['tiny:3-2', 'START at most END'],
      ['tiny:0-6', 'layers 0 to 5'],
      ['other:0-1', 'no model "other"'],
      ['find-edges:0-1', 'not a language model'],
    ])
      expect(
        (await failure(home.folder, 'serve', '--port', '0', '--shard', shard)).message,
      ).toContain(words);
  });

  test('comes back after a crash, and gives its memory back with its model', async () => {
    const host = await shardHost('tiny:1-2');
    const expected = await host.forward(prompt);
    process.kill((await host.status()).stages[0].pid, 'SIGKILL');
    await expect.poll(() => host.host.shard.loaded, { timeout: 30_000 }).toBeUndefined();
    expect(await decodeStatus(host, 's')).toBe(409);
    expect(await host.forward(prompt)).toEqual(expected);
    await host.call('remove', { model: 'tiny' });
    expect(await host.status()).toMatchObject({ stages: [], memory: { reserved_bytes: 0 } });
  });

  test('follows a changed context, and is not released while the setting names it', async () => {
    const { host, call, status } = await shardHost('tiny:1-2');
    await call('config_set', { key: 'context', value: 77 });
    expect((await host.shard.load()).shard.context).toBe(77);
    const [{ id }] = (await status()).memory.reservations;
    await expect(call('release', { reservation: id })).rejects.toThrow(/shard/);
  });

  test('takes its memory back from a loan', async () => {
    const founder = await openHost({ max_layers: 0 });
    await founder.call('add', { source, quantize: 'none', private: false });
    const lender = await openLender(founder, { parallel: 1 });
    await expect.poll(founder.lenders, { timeout: 30_000 }).toHaveLength(1);
    await founder.call('load', { model: 'tiny' });
    const value = Math.ceil(1.2 * (await lender.status()).memory.reserved_bytes);
    await lender.call('config_set', { key: 'memory', value });
    expect((await lender.status()).stages).toMatchObject([{ lent: true }]);
    await lender.call('config_set', { key: 'shard', value: 'tiny:1-2' });
    await lender.host.shard.load();
    expect((await lender.status()).stages).toMatchObject([{ lent: false, layers: [1, 3] }]);
  });

  test("fetches its layers of a peer's model", async () => {
    const founder = await openHost();
    await founder.call('add', { source, quantize: 'none', private: false });
    const { url } = await openLender(founder, { shard: 'tiny:3-5' });
    expect(await meshnetClient(url, WIDTH).forward(prompt)).toEqual(await back.forward(prompt));
  });
});

import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { Duplex } from 'node:stream';
import encodings from 'compact-encoding';
import fc from 'fast-check';
import { afterAll, describe, expect, test, vi } from 'vitest';
import { MOST_REQUESTS_PER_SECOND, type Connection } from '../src/main/network/links/connection.ts';
import { Inbox } from '../src/main/network/loans/forwarding.ts';
import { signValue } from '../src/main/network/members/signing.ts';
import {
  ADVERT,
  END_LEASE,
  FETCH,
  figuresSchema,
  GOSSIP,
  LEASE,
  RENEW,
} from '../src/main/network/methods.ts';
import { fromPeer } from '../src/main/network/peer-errors.ts';
import type { StagecoachError } from '../src/shared/errors.ts';
import { pack, unpack } from '../src/shared/packing.ts';
import { FrameDecoder, FrameStream } from '../src/shared/protocol/frame-stream.ts';
import type { Frame } from '../src/shared/protocol/frame.ts';
import { Responder } from '../src/shared/protocol/responder.ts';
import { MIB } from '../src/shared/sizes.ts';
import { cappedHost } from './support/capped-host.ts';
import { startHost } from './support/host.ts';
import { FIRST_CHANNEL, memberOf, unchecked, writeRaw } from './support/member.ts';
import { damagedBytes, mutated, runs } from './support/mutations.ts';
import { addressOf, answer, eventually } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';
import { frame, rawFrame } from './support/wire.js';

function expectClear({ code, message, remedy }: Record<string, unknown> | StagecoachError) {
  expect({ code, message, remedy }).toEqual({
    code: expect.not.stringMatching(/internal_error/),
    message: expect.stringMatching(/\w/),
    remedy: expect.stringMatching(/\w/),
  });
}
const closed = async ({ ended }: Connection) => ended.aborted || once(ended, 'abort');
const nested = (depth: number): unknown => (depth === 0 ? 0 : [nested(depth - 1)]);

describe('MessagePack', () => {
  test('that we write is read back, and any that is cut short is refused', () => {
    const value = fc.oneof(
      fc.jsonValue().map((json) => JSON.parse(JSON.stringify(json).replaceAll('__proto__', 'p'))),
      fc
        .constantFrom(255, 256, 65535, 65536)
        .chain((length) =>
          fc.constantFrom<unknown>(
            'x'.repeat(length),
            Buffer.alloc(length),
            Array(length).fill(-length),
            Object.fromEntries(Array.from({ length }, (_, key) => [`k${key}`, key])),
          ),
        ),
      fc.constant([undefined, new Date(1e12), new Date(-1), 2 ** 40]),
    );
    fc.assert(
      fc.property(value, fc.nat(), (written, place) => {
        const bytes = pack(written);
        expect(Buffer.from(pack(unpack(bytes))).equals(bytes)).toBe(true);
        expect(() => unpack(bytes.subarray(0, place % bytes.length))).toThrow('cut short');
      }),
      runs(40),
    );
  });

  test('is read up to its limits, and without extensions', () => {
    expect(unpack(pack(nested(128)), 129)).toEqual(nested(128));
    expect(() => unpack(pack(nested(128)), 128)).toThrow('more than 128 values');
    expect(() => unpack(pack(nested(129)))).toThrow('more than 128 deep');
    expect(() => unpack(Buffer.from('d4724091a16101', 'hex'))).toThrow('extension 114');
    expect(() => unpack(Uint8Array.of(1, 1))).toThrow('bytes follow');
  });
});

describe('frames', () => {
  test.each([1, 2])('of version %d that are changed are read, or refused as bad', (version) => {
    const tensors = [{ name: 'x', dtype: '>f4', shape: [1, 2], nbytes: 8 }];
    const header = { version, op: 'run', id: 1, required_features: ['host-copy'], tensors };
    const encode = (value: unknown) =>
      rawFrame(version === 2 ? pack(value) : (JSON.stringify(value) ?? ''), Buffer.alloc(8));
    fc.assert(
      fc.property(fc.oneof(mutated(header).map(encode), damagedBytes(encode(header))), (bytes) => {
        try {
          new FrameDecoder(MIB, () => {}).push(bytes);
        } catch (error) {
          expect(error).toMatchObject({ code: 'bad_frame' });
        }
      }),
      runs(2000),
    );
  });

  /** A responder whose work never ends, and whose caller may not read. */
  function stuck(isRead: boolean) {
    const replies: Frame[] = [];
    const decoder = new FrameDecoder(0, (reply) => replies.push(reply));
    const stream = new Duplex({
      read() {},
      write: (chunk, _encoding, done) => isRead && (decoder.push(chunk), done()),
    });
    const frames = new FrameStream(stream);
    new Responder(frames, ({ op }) => new Promise((resolve) => op === 'stats' && resolve({})));
    return { frames, replies, send: (bytes: Uint8Array) => stream.emit('data', bytes) };
  }

  test.each([
    [pack({ version: 2, op: 'x', required_features: ['\0'.repeat(MIB / 2)] }), /unknown feature/],
    [JSON.stringify({ op: 'run', body: { a: nested(128) } }), /128 deep/],
    [pack({ version: 2, id: 1, op: 'run', body: { a: nested(128) } }), /128 deep/],
  ])('that are bad get a last word, however long their fault is to tell (%#)', (header, reason) => {
    const { replies, send } = stuck(true);
    send(rawFrame(header));
    expect(replies).toMatchObject([
      { op: 'err', body: { message: expect.stringMatching(reason) } },
    ]);
  });

  test('that wait count with their headers', async () => {
    const { replies, send } = stuck(true);
    for (let id = 1; id <= 20; id++)
      send(frame({ version: 2, op: 'run', id, body: { padding: 'x'.repeat(MIB / 2) } }));
    await eventually(() => replies.map(({ id, body }) => [id, body.code])).toEqual(
      [17, 18, 19, 20].map((id) => [id, 'too_many_requests']),
    );
  });

  test('end a caller that leaves their replies unread', () => {
    const { frames, send } = stuck(false);
    for (let id = 0; id < 4096; id++) send(frame({ version: 2, op: 'stats', id }));
    expect(frames.ended.aborted).toBe(false);
    send(frame({ version: 2, op: 'stats', id: 0 }));
    expect(frames.ended.reason.message).toMatch(/4096 replies were unread/);
  });
});

test("a lender's words about its stage are short, and can't steer a terminal", () => {
  const refusal = { code: 'device_lost', message: '\x1b[2J', remedy: '\x07', device: 'npu' };
  const { refusals, provider } = figuresSchema.shape;
  expect(refusals.parse([refusal])).toMatchObject([fromPeer({ code: 'device_lost' }).toBody()]);
  expect(provider.parse('\x1b[2J'.padEnd(5000))).toBe(' [2J'.padEnd(200));
  expect(provider.safeParse('x'.repeat(10_001)).success).toBe(false);
});

test('forwarded activations count with the whole message that they keep in memory', () => {
  const inbox = new Inbox('sender');
  const data = new Uint8Array(MIB).subarray(0, 1);
  inbox.put(1, { tensors: [{ name: 'x', dtype: 'uint8', shape: [1], data }] }, undefined);
  expect(inbox.bytes).toBe(MIB);
});

describe('a host', async () => {
  const host = await startHost({ contribute: 'always' });
  afterAll(host.close);
  await host.call('add', { source: tinyLlama(), quantize: 'none', private: false });
  const { invite } = await host.call('network_create', {});
  const [{ id: model }] = host.host.store.entries();
  const part = { start: 1, end: 2, context: 16, slots: 2 };
  const newMember = () => memberOf(addressOf(host), invite);

  async function borrower() {
    const member = newMember();
    const link = await member.link();
    const { bytes } = host.host.store.filesOf(model)[0];
    link.bulk.handle(FETCH, () => ({
      data: new Uint8Array(),
      total_bytes: bytes,
      piece_bytes: MIB,
    }));
    const lease = randomUUID();
    await link.control.request(LEASE, { lease, model, name: 'tiny', part });
    const state = async () => (await link.control.request(RENEW, { lease, kept: false })).state;
    await eventually(state).toBe('ready');
    return { ...member, ...link, lease, state };
  }

  test("outlasts a stranger's garbled messages", async () => {
    const body = { version: 2, link: 'l', purpose: 'control', proof: Buffer.alloc(32) };
    const roster = { body: Buffer.alloc(9), signature: Buffer.alloc(64) };
    const hello = { id: 1000, method: 'hello', body: { ...body, roster } };
    const message = (value: unknown) => Buffer.concat([FIRST_CHANNEL, pack(value)]);
    const opening = Buffer.from('\0\x01\x02\x10stagecoach/stage\x01l');
    const { connect } = newMember();
    await fc.assert(
      fc.asyncProperty(
        fc.oneof(mutated(hello).map(message), damagedBytes(message(hello)), damagedBytes(opening)),
        async (bytes) => {
          const stranger = await connect();
          writeRaw(stranger, bytes);
          await expect(stranger.request(ADVERT, {})).rejects.toThrow(/could not use|was lost/);
          stranger.close();
        },
      ),
      runs(120),
    );
    expect(host.host.network.peers()).toEqual([]);
    expect(await answer(host)).toEqual(SHORT.output_ids);
  });

  test("answers each of a member's changed requests, or says what is wrong with it", async () => {
    const { id, keyPair, control, bulk, lease } = await borrower();
    const advert = await control.request(ADVERT, {});
    const signed = signValue(keyPair, 'advert', { id, sequence: 1, lifetime_ms: 9000, advert });
    const tensors = [{ name: 'x', dtype: 'float32', shape: [1], data: Buffer.alloc(4) }];
    const valid = {
      members: { epoch: 0, digest: 'd', roster: signed },
      gossip: { epoch: 0, adverts: [{ ...signed, age_ms: 0 }], digest: Buffer.alloc(12) },
      lease: { lease: 'other', model, name: 'tiny', part },
      renew: { lease, kept: false },
      chain_from: { lease, peer: id },
      chain_to: { lease, peer: host.host.network.id, next_lease: lease },
      forward: { requester: id, lease, number: 1, tensors, narrowed: true },
      fetch: { model, hash: model, offset: 0, length: 1024 },
    };
    const requests = Object.entries(valid).map(([name, body]) =>
      fc.tuple(fc.constant(name), mutated(body)),
    );
    await fc.assert(
      fc.asyncProperty(fc.oneof(...requests), async ([name, body]) => {
        await (name === 'fetch' ? bulk : control).request(unchecked(name), body).catch(expectClear);
        if (name === 'lease') await control.request(unchecked('end_lease'), { lease: 'other' });
        expect(control.ended.aborted).toBe(false);
      }),
      runs(500),
    );
    expect(await answer(host)).toEqual(SHORT.output_ids);
  });

  test("answers each of a lease's changed frames, and keeps its stage", async () => {
    const { control, lease, state } = await borrower();
    const frames = new FrameStream(control.openLeaseStream(lease));
    const call = (op: string, body: unknown, tensors: Frame['tensors']) =>
      new Promise<Frame>((resolve) => {
        frames.onFrame = (reply) => {
          void frames.send({ ...reply, op: 'ack', body: {}, tensors: [] });
          resolve(reply);
        };
        void frames.send({ version: 2, id: 1, op, body: body as never, tensors });
      });
    const [{ name }] = (await host.host.store.manifest(model)).blocks[0].outputs;
    const states = [
      {
        name: `0/${name}`,
        dtype: 'float32',
        shape: [1, 2, 64],
        data: new Uint8Array(512),
      } as const,
    ];
    const step = { sequence: 's', position: 0, length: 2, logits: false, hidden_state: false };
    const settings = { temperature: 1, top_k: 0, top_p: 1, min_p: 0, repetition_penalty: 1 };
    const sampling = { ...settings, seen: [1], bias: [[1, 1]], draw: 0 };
    const extras = [
      { sampling, guesses: [{ token: 1, penalty: 0, draw: 0 }] },
      { sampling, onward: { draws: [0], ends: [1], ms: 5 } },
      { scoring: { targets: [1], top: 1, named: [1] } },
    ];
    const bodies = [{}, ...extras].map((extra) =>
      mutated({ steps: [{ ...step, ...extra }], narrow: true, narrowed: true }).filter(
        (body) => body?.constructor === Object,
      ),
    );
    await call('claim', { sequence: 's' }, []);
    const before = await call('run', { steps: [step] }, states);
    expect(before.op).toBe('ok');
    await fc.assert(
      fc.asyncProperty(fc.oneof(...bodies), async (body) => {
        const reply = await call('run', body, states);
        if (reply.op !== 'ok') expectClear(fromPeer(reply.body));
      }),
      runs(400),
    );
    expect((await call('run', { steps: [step] }, states)).tensors).toEqual(before.tensors);
    expect(await state()).toBe('ready');
  });

  test("fetches one manifest at a time for a member's leases", async () => {
    const { control, bulk } = await newMember().link();
    const fetches = { open: 0, most: 0 };
    bulk.handle(FETCH, async () => {
      fetches.most = Math.max(fetches.most, ++fetches.open);
      await control.request(ADVERT, {});
      fetches.open -= 1;
      return { data: new Uint8Array(), total_bytes: 9 * MIB, piece_bytes: MIB };
    });
    const ask = (lease: string) =>
      expect(control.request(LEASE, { lease, model, name: '', part })).rejects.toMatchObject({
        code: 'peer_failed',
      });
    await Promise.all([...'abcdefgh'].map(ask));
    expect(fetches.most).toBe(1);
  });

  test('reports and plans whatever an advert says', async () => {
    await host.call('config_set', { key: 'max_layers', value: 2 });
    const { control } = await newMember().link();
    const own = await control.request(ADVERT, {});
    const loaded = { model, part, device: own.devices[0].id, is_ready: true };
    const valid = {
      ...own,
      max_layers: 6,
      loaded: [{ ...loaded, active_sequences: 0 }],
      own: [{ model, layers: [0, 1] }],
      pings: [[host.host.network.id.slice(0, 12), 1]],
    };
    await host.call('unload', { model: 'tiny' });
    const tiny = await host.host.store.model('tiny');
    const canServeWith = async (advert: unknown) => {
      control.handle(unchecked('advert'), () => advert);
      await host.host.network.survey();
      await host.status();
      return host.host.routes.canServe(tiny);
    };
    await fc.assert(
      fc.asyncProperty(mutated(valid), async (advert) => {
        expect(await canServeWith(advert)).toBeTypeOf('boolean');
      }),
      runs(200),
    );
    await eventually(() => canServeWith(valid)).toBe(true);
    await eventually(() => canServeWith({ ...valid, contributing: false })).toBe(false);
  });

  test("limits a member's gossip and connections, and still admits another", async () => {
    const member = newMember();
    const { control } = await member.link();
    const gossip = (digest?: Buffer) => control.request(GOSSIP, { epoch: 0, adverts: [], digest });
    await expect(gossip(Buffer.alloc(65537))).rejects.toMatchObject({ code: 'peer_failed' });
    await expect(Promise.all(Array.from({ length: 200 }, () => gossip()))).rejects.toMatchObject({
      code: 'too_many_requests',
    });
    await expect(
      Promise.all(Array.from({ length: 250 }, () => control.request(ADVERT, {}))),
    ).rejects.toMatchObject({ code: 'too_many_requests' });
    for (let count = 2; count < 32; count++) await member.greet('control');
    await expect(member.greet('control')).rejects.toThrow(/32 connections/);
    expect(await (await newMember().link()).control.request(ADVERT, {})).toHaveProperty('state');
  });

  test('does what a request without a reply asks, and answers none, not even a bad one', async () => {
    const { control, lease, state } = await borrower();
    const received = vi.spyOn(control as unknown as { receive(message: object): void }, 'receive');
    control.notify(unchecked('end_lease'), { lease: 5 });
    control.notify(END_LEASE, { lease });
    await expect(state()).rejects.toThrow();
    await control.request(ADVERT, {});
    const replies = received.mock.calls.flat().filter((message) => !('method' in message));
    expect(replies).toHaveLength(2);
  });

  test('makes any other request wait when too many come, and refuses none', async () => {
    const { control } = await newMember().link();
    const count = 2 * MOST_REQUESTS_PER_SECOND;
    const startMs = performance.now();
    for (let sent = 0; sent < count; sent += 200)
      await Promise.all(
        Array.from({ length: 200 }, () => control.request(END_LEASE, { lease: 'none' })),
      );
    expect(performance.now() - startMs).toBeGreaterThan(950);
  });

  test('refuses the streams of unknown leases one by one, and limits the rate of leases', async () => {
    const { control } = await newMember().link();
    for (let count = 0; count < 300; count++)
      await new Promise((done) => control.openLeaseStream(`l${count}`).on('close', done).resume());
    const lease = () => control.request(LEASE, unchecked({})).catch(({ code }) => code);
    const codes = await Promise.all(Array.from({ length: 256 }, lease));
    expect(codes).toContain('too_many_requests');
    expect(await control.request(ADVERT, {})).toHaveProperty('state');
  });

  test('drops a member that asks for files and does not read them', async () => {
    const { control, bulk } = await newMember().link();
    const [{ hash }] = host.host.store.filesOf(model).toSorted((a, b) => b.bytes - a.bytes);
    bulk.stream.rawStream.removeAllListeners('data').pause();
    bulk.stream.rawStream.resume = () => bulk.stream.rawStream;
    const request = pack({ id: 1, method: 'fetch', body: { model, hash, offset: 1, length: MIB } });
    for (let round = 0; round < 500 && !control.ended.aborted; round++) {
      for (let count = 0; count < 32; count++) writeRaw(bulk, FIRST_CHANNEL, request);
      for (let turn = 0; turn < 4; turn++) await control.request(ADVERT, {}).catch(() => {});
    }
    expect(control.ended.aborted).toBe(true);
  });
});

test('a host with a small heap closes connections that bring too much, and serves on', async () => {
  const host = await cappedHost();
  const { address, invite } = await host.found();
  const member = memberOf(address, invite);
  const count = 15 * MIB;
  const emptyMaps = Buffer.alloc(5 + count, 0x80);
  emptyMaps.writeUInt32BE(count, emptyMaps.writeUInt8(0xdd));
  let batches = Buffer.of(9);
  for (let depth = 0; depth < 20_000; depth++)
    batches = Buffer.concat([Buffer.of(0, 0), encodings.encode(encodings.buffer, batches)]);
  const openings = Array.from({ length: 300_000 }, (_, index) => {
    const id = encodings.encode(encodings.uint, index + 2);
    const name = Buffer.from('\x10stagecoach/stage\x01l');
    return encodings.encode(encodings.buffer, Buffer.concat([Buffer.of(1), id, name]));
  });
  const cases = [
    [() => member.greet('control'), Buffer.of(0, 0, 0), Buffer.concat(openings)],
    [member.connect, FIRST_CHANNEL, Buffer.of(0xcb)],
    [member.connect, FIRST_CHANNEL, Buffer.alloc(100_000, 0x91)],
    [member.connect, Buffer.of(0), batches],
    [() => member.greet('control'), FIRST_CHANNEL, emptyMaps],
  ] as const;
  for (const [connect, ...pieces] of cases) {
    const connection = await connect();
    writeRaw(connection, ...pieces);
    await closed(connection);
    expect(await host.isHealthy()).toBe(true);
  }
  expect(await (await member.link()).control.request(ADVERT, {})).toHaveProperty('state');
});

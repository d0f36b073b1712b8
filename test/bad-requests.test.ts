import { once } from 'node:events';
import http from 'node:http';
import net from 'node:net';
import { gzipSync } from 'node:zlib';
import fc from 'fast-check';
import { afterAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { Intake } from '../src/main/api/intake.ts';
import { packZstd } from '../src/main/api/meshnet/compression.ts';
import { jsonExcess } from '../src/shared/json-limits.ts';
import { BRIDGE_CONTENT_TYPE } from '../src/shared/owner-channel.ts';
import { MIB } from '../src/shared/sizes.ts';
import { cappedHost } from './support/capped-host.ts';
import { SAMPLE } from './support/folders.ts';
import { startHost } from './support/host.ts';
import { meshnetClient } from './support/meshnet.ts';
import { damagedBytes, mutated, runs } from './support/mutations.ts';
import { answer, eventually } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const INFER = '/v2/models/find-edges.grey/infer';
const picture = { name: 'picture', datatype: 'UINT8', shape: [1, 1, 3] };
const inputs = [{ ...picture, data: [[[255, 0, 0]]] }];
const nested = (depth: number) => '['.repeat(depth) + ']'.repeat(depth);
const listOf = (item: string, count: number) => `[${`${item},`.repeat(count - 1)}${item}]`;

/** An answer, or a refusal that blames the request and says why. */
async function expectClear(response: Response) {
  const text = await response.text();
  expect(response.status, text).toBeLessThan(500);
  expect(text).not.toContain('server_error');
  if (response.ok) return;
  const { error } = JSON.parse(text);
  expect(error.message ?? error).toMatch(/\w+ \w+/);
}

test("a JSON text's strings, arrays and objects are counted exactly", () => {
  const structuresOf = (value: unknown): number =>
    value instanceof Object
      ? (Array.isArray(value) ? value : Object.entries(value).flat()).reduce(
          (total: number, inner) => total + structuresOf(inner),
          1,
        )
      : Number(typeof value === 'string');
  const tricky = fc.string({ unit: fc.constantFrom(...'"\\[]{},é') });
  fc.assert(
    fc.property(fc.tuple(tricky, fc.jsonValue(), tricky), (value) => {
      const excess = (structures: number) =>
        jsonExcess(Buffer.from(JSON.stringify(value)), { values: Infinity, structures });
      expect(excess(structuresOf(value))).toBeUndefined();
      expect(excess(structuresOf(value) - 1)).toMatch(/arrays, objects and strings/);
    }),
    runs(300),
  );
});

describe('a host', async () => {
  // Tests find a body's deadline by its 300 s, which a worker's calls would have too.
  const host = await startHost({ context: 128 }, { waits: { callMs: 200_000 } });
  afterAll(host.close);
  await host.call('add', { source: tinyLlama(), quantize: 'none' });
  await host.call('add', { source: SAMPLE });
  await host.call('config_set', { key: 'shard', value: 'tiny:3-5' });
  const send = (route: string, body: string | Buffer, headers = {}) =>
    host.post(route, null, { body: body as string, headers });

  const common = {
    model: 'tiny',
    max_tokens: 2,
    temperature: 1,
    seed: 1,
    stream: false,
    user: 'u',
  };
  const call = { id: 'c', function: { name: 'f', arguments: '{}' } };
  const schema = { type: 'object', properties: { a: { enum: [1] } }, required: ['a'] };
  const data = Buffer.alloc(4 * 64).toString('base64');
  test.each<[string, number, object]>([
    [
      '/v1/completions',
      200,
      {
        ...common,
        ...{ prompt: ['Hi', [1, 2]], n: 1, echo: true, logprobs: 2, min_tokens: 1, stop: ['x'] },
        ...{ top_k: 5, top_p: 0.9, min_p: 0.1, repetition_penalty: 1.1, presence_penalty: 1 },
        ...{ logit_bias: { 5: 1 }, stop_token_ids: [3], token_ids_logprob: [4] },
      },
    ],
    [
      '/v1/chat/completions',
      120,
      {
        ...common,
        stream: true,
        stream_options: { include_usage: true },
        chat_template_kwargs: { enable_thinking: false },
        messages: [
          { role: 'assistant', content: null, tool_calls: [call] },
          { role: 'user', content: [{ type: 'text', text: 'Hi' }], tool_call_id: 'c' },
        ],
        tools: [{ type: 'function', function: { name: 'f', parameters: {} } }],
        tool_choice: 'none',
      },
    ],
    [
      '/v1/responses',
      50,
      {
        ...{ model: 'tiny', max_output_tokens: 2, tool_choice: 'none', metadata: { a: 'b' } },
        tools: [{ type: 'namespace', name: 'n', tools: [{ type: 'function', name: 'f' }] }],
        input: [
          { type: 'reasoning', summary: [{ text: 'Hm' }] },
          { role: 'user', content: [{ type: 'input_text', text: 'Hi' }] },
          { type: 'function_call_output', call_id: 'c', output: 'x' },
        ],
      },
    ],
    [
      '/v1/messages',
      50,
      {
        ...{ ...common, thinking: { type: 'adaptive' }, tool_choice: { type: 'none' } },
        tools: [{ name: 'f', input_schema: {} }],
        messages: [
          { role: 'user', content: [{ type: 'tool_result', tool_use_id: 'c', content: 'x' }] },
          { role: 'assistant', content: 'So' },
        ],
      },
    ],
    [
      '/api/chat',
      50,
      {
        ...{ model: 'tiny', think: false, options: { num_predict: 2, stop: ['x'], top_k: 5 } },
        messages: [
          { role: 'assistant', tool_calls: [{ function: { name: 'f', arguments: {} } }] },
          { role: 'user', content: 'Hi', images: [] },
        ],
      },
    ],
    ['/generate', 15, { model: 'tiny', text: 'Hi', max_tokens: 2, json_schema: schema }],
    ['/v1/infer', 80, { activations: { shape: [1, 1, 64], dtype: 'float32', data, context: {} } }],
    [
      INFER,
      200,
      { id: 'i', inputs, outputs: [{ name: 'grey', parameters: { binary_data: true } }] },
    ],
  ])('answers a changed body at %s, or says what is wrong with it', async (route, count, valid) => {
    const text = JSON.stringify(valid);
    const bodies = fc.oneof(
      { arbitrary: mutated(valid).map((body) => JSON.stringify(body) ?? ''), weight: 5 },
      damagedBytes(Buffer.from(text)),
    );
    await fc.assert(
      fc.asyncProperty(bodies, async (body) => expectClear(await send(route, body))),
      runs(count),
    );
    const response = await send(route, text);
    expect(response.status, await response.text()).toBe(200);
  });

  test('does the same for compressed and binary tensors, and their headers', async () => {
    const header = JSON.stringify({
      inputs: [{ ...picture, parameters: { binary_data_size: 3 } }],
    });
    const zipped = gzipSync(`${header}abc`);
    const infer = (body: Buffer, length: unknown) =>
      send(INFER, body, { 'content-encoding': 'gzip', 'inference-header-content-length': length });
    const packed = Buffer.from(await packZstd(Buffer.alloc(512, 'hidden states')));
    const fields = { Shape: '1,2,64', Encoding: 'zstd' };
    const forward = meshnetClient(host.url, 64).send;
    const word = fc.constantFrom('', '-1', '0', '1e9', 'NaN', '1,0,64', '1,999999999,64', 'decode');
    const name = fc.constantFrom('Shape', 'Dtype', 'Session', 'Chunk-Index', 'Cache', 'Encoding');
    await fc.assert(
      fc.asyncProperty(
        damagedBytes(zipped),
        damagedBytes(packed),
        name,
        word,
        async (a, b, field, value) => {
          await expectClear(await infer(a, header.length));
          await expectClear(await infer(zipped, value));
          await expectClear(await forward(b, fields));
          await expectClear(await forward(packed, { ...fields, [field]: value }));
        },
      ),
      runs(60),
    );
    expect((await infer(zipped, header.length)).status).toBe(200);
    expect((await forward(packed, fields)).status).toBe(200);
  });

  test.each([
    ['/generate', `{"text":"a","other":${nested(128)}}`, /128 deep/],
    ['/generate', JSON.stringify({ text: 'a', json_schema: `{"a":${nested(128)}}` }), /128 deep/],
    ['/generate', JSON.stringify({ text: 'a', stop: 'x'.repeat(1025) }), /1024 characters/],
    [INFER, JSON.stringify({ inputs, outputs: [{ name: 'grey' }, { name: 'grey' }] }), /twice/],
  ])('names the limit that a body is over (%#)', async (route, body, reason) => {
    const response = await send(route, body);
    expect([response.status, await response.text()]).toEqual([400, expect.stringMatching(reason)]);
  });

  test("refuses an owner's command that is no MessagePack", async () => {
    const authorization = `Bearer ${host.home.identity().owner_token}`;
    const headers = { authorization, 'content-type': BRIDGE_CONTENT_TYPE };
    const response = await send('/owner/status', Buffer.of(0xcb), headers);
    expect(await response.text()).toMatch(/invalid_request.*cut short/s);
  });

  test('refuses a body while the open ones hold too much, and takes it afterwards', async () => {
    const { mock } = vi.spyOn(Intake.prototype, 'hold');
    onTestFinished(() => void vi.restoreAllMocks());
    const unfinished = http.request(host.url + INFER, { method: 'POST' }).on('error', () => {});
    unfinished.write('{');
    await eventually(() => mock.calls.length).toBe(2);
    // In place of sending that much.
    (mock.contexts[0] as Intake).hold(mock.calls[0][0], 1023 * MIB);
    const body = JSON.stringify({ inputs }).padEnd(2 * MIB);
    const statuses = async () => [
      (await send(INFER, body)).status,
      (await send(INFER, gzipSync(body), { 'content-encoding': 'gzip' })).status,
      (await send(INFER, body.trim())).status,
    ];
    expect(await statuses()).toEqual([429, 429, 200]);
    unfinished.destroy();
    await eventually(statuses).toEqual([200, 200, 200]);
  });

  test('gives up on a body that is not there after five minutes', async () => {
    const { mock } = vi.spyOn(globalThis, 'setTimeout');
    onTestFinished(() => void vi.restoreAllMocks());
    const unfinished = http.request(host.url + INFER, { method: 'POST' });
    const failed = once(unfinished, 'error');
    unfinished.write('{');
    const deadline = () => mock.calls.find(([, delayMs]) => delayMs === 300_000)?.[0];
    await eventually(deadline).toBeDefined();
    deadline()!();
    expect(await failed).toMatchObject([{ code: 'ECONNRESET' }]);
  });

  /** Sends all of a body before it reads, as Python's urllib does. */
  async function sendUnheeding(route: string, framing: string, body: string) {
    const socket = net.connect(Number(new URL(host.url).port), '127.0.0.1').on('error', () => {});
    onTestFinished(() => void socket.destroy());
    const head = `POST ${route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n${framing}\r\n\r\n`;
    expect(await new Promise((resolve) => socket.pause().write(head + body, resolve))).toBeFalsy();
    const [reply] = await once(socket.resume(), 'data');
    return { socket, status: Number(String(reply).split(' ')[1]) };
  }
  const LENGTH = `Content-Length: ${64 * MIB}`;

  test.each([
    [413, '/generate', LENGTH, '', ''],
    [
      413,
      '/generate',
      'Transfer-Encoding: chunked',
      `${(64 * MIB).toString(16)}\r\n`,
      '\r\n0\r\n\r\n',
    ],
    [401, '/owner/status', LENGTH, '', ''],
    [403, INFER, `Origin: http://other.example\r\n${LENGTH}`, '', ''],
  ])(
    'lets a client that is still sending read a %d, and then closes (%#)',
    async (expected, route, framing, head, tail) => {
      const { socket, status } = await sendUnheeding(
        route,
        framing,
        head + ' '.repeat(64 * MIB) + tail,
      );
      expect(status).toBe(expected);
      await eventually(() => socket.closed).toBe(true);
    },
  );

  test('refuses a long body before it is there, and does not wait for it for ever', async () => {
    const { mock } = vi.spyOn(globalThis, 'setTimeout');
    onTestFinished(() => void vi.restoreAllMocks());
    const { socket, status } = await sendUnheeding('/generate', LENGTH, '{');
    expect(status).toBe(413);
    mock.calls.findLast(([, delayMs]) => delayMs === 300_000)![0]();
    await eventually(() => socket.closed).toBe(true);
  });

  test('serves pipelined requests in turn, and keeps nothing for a client that has gone', async () => {
    const body = JSON.stringify({ ...common, prompt: 'Hi' });
    const request = `POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: ${body.length}\r\n\r\n${body}`;
    const pipeline = (count: number) => {
      const socket = net.connect(Number(new URL(host.url).port), '127.0.0.1');
      socket.on('error', () => {}).write(request.repeat(count));
      return socket;
    };
    let replies = '';
    const patient = pipeline(3).on('data', (chunk) => (replies += String(chunk)));
    await eventually(() => replies.match(/200 OK/g)?.length).toBe(3);
    patient.destroy();
    await new Promise((resolve) => pipeline(100).resume().on('close', resolve));
    const hasty = pipeline(20);
    await once(hasty, 'data');
    hasty.destroy();
    const info = async () => (await fetch(`${host.url}/server_info`)).json();
    await eventually(info).toMatchObject({ active_requests: 0 });
    expect(await answer(host)).toEqual(SHORT.output_ids);
  });
});

test('a host with a small heap refuses bodies that would fill it, and serves on', async () => {
  const host = await cappedHost();
  await host.addSample();
  const cases = [
    ['/generate', `{"messages":${listOf('{}', 2_500_000)}}`, /262144 arrays, objects and strings/],
    ['/generate', `{"messages":${listOf('1', 2_000_000)}}`, /messages\.0/],
    ['/generate', `{"input_ids":${listOf('-1', 2_000_000)}}`, /input_ids\.0/],
    ['/v1/embeddings', `{"input":${listOf('-1', 2_000_000)}}`, /input/],
    ['/generate', nested(4_000_000), /128 deep/],
    ['/generate', ' '.repeat(8 * MIB + 1), /8(\.0)? MiB/],
    ['/v1/infer', listOf('[]', 10_000_000), /262144 arrays/],
    [INFER, listOf('[]', 10_000_000), /2097152 arrays/],
    [INFER, listOf('0', 17_000_000), /16777216 values/],
  ] as const;
  for (const [route, body, reason] of cases) {
    const response = await fetch(host.url + route, { method: 'POST', body });
    expect(await response.text()).toMatch(reason);
    expect([400, 413]).toContain(response.status);
  }
  const body = JSON.stringify({ inputs });
  expect((await fetch(host.url + INFER, { method: 'POST', body })).status).toBe(200);
});

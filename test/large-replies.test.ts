import { once } from 'node:events';
import http from 'node:http';
import Fastify from 'fastify';
import { afterAll, expect, onTestFinished, test, vi } from 'vitest';
import { Intake } from '../src/main/api/intake.ts';
import { encodeInferReply } from '../src/main/api/kserve/tensors.ts';
import { MIB } from '../src/shared/sizes.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { folderWith } from './support/folders.ts';
import { nodes } from './support/graph-text.ts';
import { onnx } from './support/graphs.ts';
import { startHost } from './support/host.ts';
import { eventually } from './support/network.ts';

const { call, post, url, close } = await startHost();
afterAll(close);
// A few bytes in, and as many out as they ask for.
const graph = onnx(
  { x: ['float32', [1]], size: ['int64', [1]] },
  { y: ['float32', ['n']] },
  nodes('inverse = Reciprocal x\ny = Expand inverse size'),
);
await call('add', { source: folderWith({ 'm.onnx': graph }), name: 'wide' });
const ROUTE = '/v2/models/wide/infer';
const BINARY = { parameters: { binary_data_output: true } };
const bodyOf = (size: number, fields = {}, x = 4) => ({
  ...fields,
  inputs: [
    { name: 'x', datatype: 'FP32', shape: [1], data: [x] },
    { name: 'size', datatype: 'INT64', shape: [1], data: [size] },
  ],
});

test('a reply in JSON of several pieces is whole', async () => {
  const { outputs } = await (await post(ROUTE, bodyOf(300_001))).json();
  expect([outputs[0].data.length, new Set(outputs[0].data)]).toEqual([300_001, new Set([0.25])]);
});

test('JSON that is large enough to be parsed on a thread gets the same answers and errors', async () => {
  const answerTo = async (body: object, padding: number) => {
    const response = await post(ROUTE, {}, { body: JSON.stringify(body) + ' '.repeat(padding) });
    return [response.status, await response.json()];
  };
  const parse = vi.spyOn(JSON, 'parse');
  onTestFinished(() => parse.mockRestore());
  for (const body of [bodyOf(3, { id: 'mine' }), bodyOf(3, { id: 5 })])
    expect(await answerTo(body, 9 * MIB)).toEqual(await answerTo(body, 0));
  expect(parse.mock.calls.some(([text]) => text.length > MIB)).toBe(false);
});

test('a negative zero keeps its sign', () => {
  const { header } = encodeInferReply('m', {}, [tensorOf('y', 'float16', [2], [-0, 0])]);
  expect(JSON.parse([...header].join('')).outputs[0].data).toEqual([-0, 0]);
});

test('a reply that JSON cannot hold is refused, with the advice to use binary tensors', async () => {
  const response = await post(ROUTE, bodyOf(1, {}, 0));
  expect([response.status, (await response.json()).error]).toEqual([
    400,
    expect.stringMatching(/"y" holds a NaN or an infinity.*binary_data_output/),
  ]);
  const bytes = Buffer.from(await (await post(ROUTE, bodyOf(1, BINARY, 0))).arrayBuffer());
  expect(bytes.readFloatLE(bytes.length - 4)).toBe(Infinity);
  const large = { ...tensorOf('y', 'float32', [], [0]), shape: [30 * MIB] };
  expect(() => encodeInferReply('wide', {}, [large])).toThrow(/31457280 values/);
});

test("Triton's sequences and shared memory are refused by name", async () => {
  const errorOf = async (body: object) => (await (await post(ROUTE, body)).json()).error;
  expect(await errorOf(bodyOf(1, { parameters: { sequence_id: 5 } }))).toMatch(/sequence_id/);
  expect(await errorOf(bodyOf(1, { parameters: { sequence_id: 0, priority: 1 } }))).toBeUndefined();
  const inputs = [{ ...bodyOf(1).inputs[0], parameters: { shared_memory_region: 'r' } }];
  expect(await errorOf({ inputs })).toMatch(/shared_memory_region/);
});

test('unread replies count against the limit on open requests, until their client is cut off', async () => {
  const { mock } = vi.spyOn(Intake.prototype, 'hold');
  const timeouts = vi.spyOn(http.ServerResponse.prototype, 'setTimeout');
  onTestFinished(() => void vi.restoreAllMocks());
  const unread = http.request(url + ROUTE, { method: 'POST' }).on('error', () => {});
  const large = bodyOf(8 * MIB, BINARY);
  await once(unread.end(JSON.stringify(large)), 'response');
  const [cutOff] = timeouts.mock.calls.map(([, onSilence]) => onSilence!);
  // In place of thirty more such replies. It leaves room for small requests alone.
  const intake = mock.contexts[0] as Intake;
  const [reply] = mock.calls[0];
  expect(intake.hold(reply, 1000 * MIB)).toBeDefined();
  expect(intake.hold(reply, 991 * MIB + MIB / 2)).toBeUndefined();
  const statusOf = async (route: string, body: object) => {
    const response = await post(route, body);
    await response.arrayBuffer();
    return response.status;
  };
  const statuses = async () => [await statusOf(ROUTE, large), await statusOf(ROUTE, bodyOf(1))];
  expect(await statuses()).toEqual([429, 200]);
  cutOff();
  await eventually(statuses).toEqual([200, 200]);
});

test("every other route's reply counts too", async () => {
  const app = Fastify();
  const intake = new Intake();
  intake.watch(app);
  app.get<{ Params: { bytes: string } }>('/:bytes', ({ params }, reply) => {
    intake.hold(reply, 1023 * MIB);
    return 'x'.repeat(Number(params.bytes));
  });
  expect((await app.inject(`/${2 * MIB}`)).body).toMatch(/too_many_requests/);
  expect((await app.inject(`/${MIB}`)).body).toHaveLength(MIB);
});

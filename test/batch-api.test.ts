import fs from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import OpenAI, { toFile } from 'openai';
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { FILE_LIMITS } from '../src/main/api/openai/file-store.ts';
import {
  addEncoder,
  expectedLines,
  listOf,
  onRuns,
  pair,
  slowUntil,
  runBatch,
  startBatch,
  sentences,
} from './support/batches.ts';
import { homeWithTiny, openHost, startHost, type TestHost } from './support/host.ts';
import { eventually } from './support/network.ts';

const KEY = 'a key for the test';
const clientOf = ({ url }: TestHost, apiKey = KEY) =>
  new OpenAI({ baseURL: `${url}/v1`, apiKey, maxRetries: 0 });

let a: TestHost;
let client: OpenAI;
beforeAll(async () => {
  a = await startHost({ api_key: KEY }, { home: await homeWithTiny() });
  client = clientOf(a);
  await addEncoder(a);
});
afterAll(() => a.close());

const upload = async (lines: unknown[], using = client, more = {}) => {
  const text = lines
    .map((line) => (typeof line === 'string' ? line : JSON.stringify(line)))
    .join('\n');
  return using.files.create({
    file: await toFile(Buffer.from(text), 'in.jsonl'),
    purpose: 'batch',
    ...more,
  });
};
const requests = (url: string, bodies: object[]) =>
  bodies.map((body, index) => ({ custom_id: `r${index}`, method: 'POST', url, body }));
const create = async (endpoint: string, lines: unknown[], using = client) =>
  using.batches.create({
    input_file_id: (await upload(lines, using)).id,
    endpoint: endpoint as '/v1/embeddings',
    completion_window: '24h',
  });
const read = async (id: string | undefined, using = client) =>
  (id ? await (await using.files.content(id)).text() : '')
    .split('\n')
    .slice(0, -1)
    .map((line) => JSON.parse(line));
async function finished({ id }: { id: string }, using = client) {
  await eventually(async () => (await using.batches.retrieve(id)).status).not.toBe('in_progress');
  const batch = await using.batches.retrieve(id);
  return {
    batch,
    output: await read(batch.output_file_id, using),
    errors: await read(batch.error_file_id, using),
  };
}
const embeddings = (texts: string[]) =>
  requests(
    '/v1/embeddings',
    texts.map((input) => ({ model: 'encoder', input })),
  );

test('chats give an output file, and each wrong line goes to the error file', async () => {
  const body = {
    model: 'tiny',
    messages: [{ role: 'user' as const, content: 'Hi' }],
    max_tokens: 4,
    temperature: 0,
  };
  const lines = requests('/v1/chat/completions', [
    body,
    { ...body, model: 'none' },
    { ...body, stream: true },
    body,
  ]);
  const elsewhere = { ...lines[0], custom_id: 'other', url: '/v1/embeddings' };
  const created = await create('/v1/chat/completions', [...lines, '{broken', lines[0], elsewhere]);
  expect(created).toMatchObject({ object: 'batch', request_counts: { total: 7 } });
  const { batch, output, errors } = await finished(created);
  expect(batch).toMatchObject({
    status: 'completed',
    completed_at: expect.any(Number),
    request_counts: { total: 7, completed: 2, failed: 5 },
  });
  const { choices } = await client.chat.completions.create(body);
  expect(output).toMatchObject(
    ['r0', 'r3'].map((id) => ({
      custom_id: id,
      error: null,
      response: { status_code: 200, body: { choices } },
    })),
  );
  expect(errors).toMatchObject([
    {
      custom_id: 'r1',
      error: null,
      response: { status_code: 404, body: { error: { code: 'model_not_found' } } },
    },
    { custom_id: 'r2', response: null, error: { message: expect.stringMatching(/not streamed/) } },
    { custom_id: null, error: { message: expect.stringMatching(/Line 5/) } },
    { custom_id: 'r0', error: { message: expect.stringMatching(/same "custom_id"/) } },
    { custom_id: 'other', error: { message: expect.stringMatching(/endpoint/) } },
  ]);
});

test('any POST route that takes JSON will do, and no other', async () => {
  const [{ result }] = await expectedLines(a, ['x']);
  const { output } = await finished(
    await create('/v1/tasks/encoder', requests('/v1/tasks/encoder', [{ inputs: 'x' }])),
  );
  expect(output[0].response.body).toEqual(result);
  for (const endpoint of [
    '/v1/models',
    '/v1/files',
    '/v1/batches',
    '/owner/status',
    '/v1/tasks/../../owner/status',
    '/stop_profile',
  ])
    await expect(create(endpoint, embeddings(['x']))).rejects.toMatchObject({
      status: 400,
      param: 'endpoint',
    });
});

test('files are listed, read and deleted, expire, and have limits', async () => {
  const file = await upload(['"x"'], client, {
    expires_after: { anchor: 'created_at', seconds: 3600 },
  });
  expect(file).toMatchObject({
    bytes: 3,
    filename: 'in.jsonl',
    expires_at: file.created_at + 3600,
  });
  expect(await client.files.retrieve(file.id)).toEqual(file);
  const other = await upload(['"y"']);
  const listed = [];
  for await (const { id } of client.files.list({ limit: 1, purpose: 'batch' })) listed.push(id);
  expect(listed.slice(0, 2)).toEqual([other.id, file.id]);
  expect(await client.files.delete(other.id)).toMatchObject({ deleted: true });
  await expect(client.files.content(other.id)).rejects.toMatchObject({ status: 404 });
  await expect(client.files.content('../home.json')).rejects.toMatchObject({ status: 404 });

  const now = vi.spyOn(Date, 'now').mockReturnValue(1000 * (file.created_at + 3601));
  await client.files.list().finally(() => now.mockRestore());
  expect(fs.existsSync(a.home.path('files', file.id))).toBe(false);

  const [stored, limits] = [fs.readdirSync(a.home.path('files')), { ...FILE_LIMITS }];
  onTestFinished(() => void Object.assign(FILE_LIMITS, limits));
  await expect(upload(['"x"'], client, { purpose: 'fine-tune' })).rejects.toMatchObject({
    status: 400,
  });
  FILE_LIMITS.bytes = 1000;
  await expect(upload(sentences(50_000))).rejects.toMatchObject({ status: 413 });
  FILE_LIMITS.totalBytes = 10;
  await expect(upload(['"x"'])).rejects.toMatchObject({ status: 507 });
  expect(fs.readdirSync(a.home.path('files'))).toEqual(stored);
});

test("clients need the key, and never see the owner's batches", async () => {
  const stranger = clientOf(a, 'wrong');
  for (const ask of [stranger.files.list(), stranger.batches.list(), upload(['"x"'], stranger)])
    await expect(ask).rejects.toMatchObject({ status: 401 });
  const { id } = await runBatch(a, [listOf('secret')]);
  expect((await client.batches.list()).data.map((batch) => batch.id)).not.toContain(id);
  await expect(client.batches.cancel(id)).rejects.toMatchObject({ status: 404 });
});

test("a client's lists have nothing of another's", async () => {
  const page = client.withOptions({ defaultHeaders: { origin: 'https://page.example' } });
  const { batch: own } = await finished(await create('/v1/embeddings', embeddings(['x'])));
  const { batch } = await finished(await create('/v1/embeddings', embeddings(['y']), page), page);
  const idsOf = ({ data }: { data: { id: string }[] }) => data.map(({ id }) => id);
  expect(idsOf(await page.batches.list())).toEqual([batch.id]);
  expect(idsOf(await page.files.list())).toEqual([batch.output_file_id, batch.input_file_id]);
  expect(idsOf(await client.batches.list())[0]).toBe(own.id);
  expect(idsOf(await client.files.list())[0]).toBe(own.output_file_id);
});

test('a batch stops where its results pass the limit, and deleting them frees the disk', async () => {
  const limits = { ...FILE_LIMITS };
  onTestFinished(() => void Object.assign(FILE_LIMITS, limits));
  const { id } = await upload(embeddings(sentences(200)));
  const { data } = await client.files.list();
  FILE_LIMITS.totalBytes = data.reduce((total, { bytes }) => total + bytes, 20_000);
  const { batch, output } = await finished(
    await client.batches.create({
      input_file_id: id,
      endpoint: '/v1/embeddings',
      completion_window: '24h',
    }),
  );
  expect(batch).toMatchObject({
    status: 'failed',
    errors: { data: [{ code: 'storage_full' }] },
    request_counts: { completed: output.length, failed: 0 },
  });
  expect(output.length).toBeGreaterThan(0);
  await client.files.delete(batch.output_file_id!);
  expect(fs.readdirSync(a.home.path('batches', batch.id))).toEqual(['batch.json']);
});

test('a cancelled batch gives the results so far', async () => {
  onRuns(a, () => sleep(50));
  const { id } = await create('/v1/embeddings', embeddings(sentences(500)));
  await eventually(
    async () => (await client.batches.retrieve(id)).request_counts!.completed,
  ).toBeGreaterThan(4);
  await client.batches.cancel(id);
  const { batch, output, errors } = await finished({ id });
  expect(batch).toMatchObject({
    status: 'cancelled',
    request_counts: { completed: output.length, failed: 0 },
  });
  expect([output.length > 0 && output.length < 500, errors]).toEqual([true, []]);
});

test('the next host goes on with a batch whose file is gone, and the owner is told that it is shared', async () => {
  const first = await startHost();
  await addEncoder(first);
  await first.call('network_create', {});
  onRuns(first, () => sleep(50));
  const lines = embeddings(sentences(100));
  const created = await create('/v1/embeddings', lines, clientOf(first));
  expect(await first.call('notices_take', {})).toEqual([expect.stringMatching(/see the inputs/)]);
  await expect(startBatch(first, [listOf('x')], { share: undefined })).rejects.toMatchObject({
    code: 'consent_needed',
  });
  await clientOf(first).files.delete(created.input_file_id);
  await eventually(async () => (await first.status()).batches[0].done).toBeGreaterThan(4);
  await first.close();

  const { batch, output } = await finished(
    created,
    clientOf(await openHost({}, { home: first.home })),
  );
  expect(batch.request_counts).toEqual({ total: 100, completed: 100, failed: 0 });
  expect(output.map((line) => line.custom_id)).toEqual(lines.map((line) => line.custom_id));
});

test("a batch's requests reach a peer that lends", async () => {
  const { a, b } = await pair();
  const lent = onRuns(b, () => undefined);
  slowUntil(a, () => lent.runs > 1);
  const [own, texts] = [clientOf(a), sentences(120)];
  const { output } = await finished(await create('/v1/embeddings', embeddings(texts), own), own);
  expect(lent.runs).toBeGreaterThan(1);
  expect(output.map(({ custom_id }) => custom_id)).toEqual(texts.map((_, index) => `r${index}`));
});

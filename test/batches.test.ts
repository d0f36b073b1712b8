import fs from 'node:fs';
import path from 'node:path';
import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { Output } from '../src/main/batches/output.ts';
import { Upload } from '../src/main/models/sources/upload.ts';
import { valuesOf } from '../src/shared/tensor-values.ts';
import {
  addEncoder,
  endOf,
  expectedLines,
  linesOf,
  listOf,
  newOutput,
  onRuns,
  pair,
  runBatch,
  sentences,
  slowUntil,
  startBatch,
} from './support/batches.ts';
import { folderWith } from './support/folders.ts';
import { homeWithTiny, openHost, startHost, type TestHost } from './support/host.ts';
import { eventually } from './support/network.ts';

let a: TestHost;
beforeAll(async () => {
  a = await startHost({}, { home: await homeWithTiny() });
  await addEncoder(a);
});
afterAll(() => a.close());

const inputsOf = ({ lines }: { lines: { input: unknown }[] }) => lines.map(({ input }) => input);

describe('a list', () => {
  test('gives a line for each text, in order and in few runs', async () => {
    const texts = sentences(600);
    const expected = await expectedLines(a, texts);
    const counter = onRuns(a, () => {});
    const batch = await runBatch(a, [listOf(texts.join('\n'))]);
    expect(batch).toMatchObject({ state: 'done', total: 600, done: 600, failed: 0, shared: false });
    expect(batch.lines).toEqual(expected);
    expect(batch.shares).toEqual([{ peer: null, device: 'cpu', done: 600, per_s: 0 }]);
    expect(counter.runs).toBeLessThan(60);

    const page = await a.call('batch_items', { id: batch.id, offset: 10, limit: 5 });
    expect(page).toEqual({ items: expected.slice(10, 15), next: 15 });
    const rest = await a.call('batch_items', { id: batch.id, offset: 15 });
    expect(rest).toEqual({ items: expected.slice(15), next: null });
  });

  test.each([
    ['a mark and Windows line ends', Buffer.from('\ufeffeins\r\n\r\nzwö \r\n')],
    ['UTF-16', Buffer.from('\ufeffeins\r\nzwö', 'utf16le')],
    ['old Mac line ends', Buffer.from('eins\rzwö\r')],
  ])('may be saved with %s', async (_, bytes) => {
    expect(inputsOf(await runBatch(a, [listOf(bytes)]))).toEqual(['eins', 'zwö']);
  });

  test('in JSON has texts, objects and payloads, and a bad line fails alone', async () => {
    const lines = [
      '"one"',
      '{"id": 12345678901234567890, "text": "two"}',
      '{broken',
      '{"inputs": 5}',
      '{"title": "none"}',
      '{"inputs": ["one", "two"]}',
      '{"inputs": "one", "parameters": {"dimensions": 9}}',
      '{"input": "two"}',
    ];
    const [one, two] = (await expectedLines(a, ['one', 'two'])).map(({ result }) => result);
    const batch = await runBatch(a, [listOf(lines.join('\n'), 'list.jsonl')]);
    expect(batch).toMatchObject({ state: 'done', done: 8, failed: 4 });
    expect(batch.lines.map(({ result, error }) => result ?? error.message)).toEqual([
      one,
      two,
      expect.stringMatching(/^Line 3 is not valid JSON/),
      expect.stringMatching(/expected a text/),
      expect.stringMatching(/none of the fields/),
      [one, two],
      expect.stringMatching(/9 dimensions/),
      two,
    ]);
    expect(fs.readFileSync(batch.output, 'utf8')).toContain('12345678901234567890');
    const failures = await a.call('batch_items', { id: batch.id, failed_only: true, offset: 1 });
    expect(failures.items).toEqual([3, 4, 6].map((index) => batch.lines[index]));
  });

  test('goes through a language model too', async () => {
    const parameters = { max_tokens: 5, temperature: 0 };
    const messages = [{ role: 'user', content: 'Hi' }];
    const lines = ['Hi', { messages }, { prompt: 'Hi' }, { messages: 1 }];
    const list = listOf(lines.map((line) => JSON.stringify(line)).join('\n'), 'list.jsonl');
    const batch = await runBatch(a, [list], { model: 'tiny', parameters });
    const chat = await a.call('chat', { model: 'tiny', messages, ...parameters });
    const completion = await a.call('complete', { model: 'tiny', prompt: 'Hi', ...parameters });
    expect(batch.lines.map(({ result, error }) => result?.generated_text ?? error.code)).toEqual([
      ...[chat.text, chat.text, completion.text],
      'invalid_request',
    ]);
  });
});

test('a folder is read with its subfolders, without clutter and without the output', async () => {
  const folder = folderWith({
    ...{ 'b.txt': 'two\r\nlines', 'a/c.md': 'deep', 'empty.txt': '' },
    ...{ 'Thumbs.db': 'x', '.DS_Store': 'x', 'a/desktop.ini': 'x', '__MACOSX/b.txt': 'x' },
  });
  fs.symlinkSync(folder, path.join(folder, 'a/loop'), 'junction');
  const output = path.join(folder, 'results.jsonl');
  const [deep, two] = await expectedLines(a, ['deep', 'two\nlines']);
  for (let time = 0; time < 2; time++) {
    expect((await runBatch(a, [folder], { output })).lines).toEqual([
      { input: path.join(folder, 'a', 'c.md'), result: deep.result },
      { input: path.join(folder, 'b.txt'), result: two.result },
      {
        input: path.join(folder, 'empty.txt'),
        error: expect.objectContaining({ code: 'invalid_request' }),
      },
    ]);
  }
});

test('uploaded files keep their names, and their results stay in the home until they are deleted', async () => {
  const upload = new Upload(a.home, 'drop');
  for (const name of ['notes/x.txt', 'notes/y.txt'])
    await upload.receive(name, Readable.from(['hi']), 2);
  const batch = await runBatch(a, ['upload:drop'], { output: undefined });
  expect(inputsOf(batch)).toEqual(['notes/x.txt', 'notes/y.txt']);
  expect((await a.status()).batches[0]).toMatchObject({ id: batch.id, title: 'notes' });
  expect(fs.readdirSync(path.dirname(batch.output)).sort()).toEqual([
    'batch.json',
    'results.jsonl',
  ]);
  await a.call('batch_delete', { id: batch.id });
  expect(fs.existsSync(path.dirname(batch.output))).toBe(false);
});

test.each([
  ['a missing path', () => ({ inputs: [newOutput()] }), /no file or folder/],
  ['an empty list', () => ({ inputs: [listOf('\n\n')] }), /nothing to do/],
  ['a table', () => ({ inputs: [listOf('a,b', 'x.csv')] }), /can't take its items/],
  ['another encoding', () => ({ inputs: [listOf(Buffer.from('zwö', 'latin1'))] }), /neither UTF-8/],
  ['an unknown parameter', () => ({ parameters: { top: 1 } }), /"top"/],
])('%s is refused before anything is written', async (_, request, message) => {
  const [output, { length }] = [newOutput(), await a.call('batches', {})];
  await expect(startBatch(a, [listOf('x')], { output, ...request() })).rejects.toThrow(message);
  expect(fs.existsSync(output)).toBe(false);
  expect(await a.call('batches', {})).toHaveLength(length);
});

describe('run again', () => {
  /** Results that no model gives show which lines were kept. */
  const marked = (texts: string[]) =>
    texts.map((input) => `${JSON.stringify({ input, result: 'kept' })}\n`).join('');
  const again = async (texts: string[], stored: string) => {
    const output = newOutput();
    fs.writeFileSync(output, stored);
    const { lines } = await runBatch(a, [listOf(texts.join('\n'))], { output });
    expect(inputsOf({ lines })).toEqual(texts);
    expect(fs.readdirSync(path.dirname(output))).toEqual(['out.jsonl']);
    return lines.filter(({ result }) => result === 'kept').map(({ input }) => input);
  };

  test.each(['', '{"inp', '{"input":"c","result":[0.', '\0\0\0'])(
    'goes on after a last line %j',
    async (rest) => {
      expect(await again(['a', 'b', 'c', 'a'], marked(['a', 'b']) + rest)).toEqual(['a', 'b']);
    },
  );

  test('puts added items in their places, and tries failed ones again', async () => {
    const failed = '{"input":"c","error":{}}\n{"input":"gone","error":{}}\n';
    const stored = marked(['b']) + failed + marked(['d']).trim();
    expect(await again(['a', 'b', 'c', 'd', 'e'], stored)).toEqual(['b', 'd']);
  });

  test('does a file again that has changed', async () => {
    const [folder, output] = [folderWith({ '1.txt': 'one', '2.txt': 'two' }), newOutput()];
    const before = await runBatch(a, [folder], { output });
    await sleep(30);
    fs.writeFileSync(path.join(folder, '1.txt'), 'other');
    const counter = onRuns(a, () => {});
    const { lines } = await runBatch(a, [folder], { output });
    expect(counter.runs).toBe(1);
    const [{ result }] = await expectedLines(a, ['other']);
    expect(lines).toEqual([{ ...before.lines[0], result }, before.lines[1]]);
  });

  test.each([
    ['a text', 'My diary'],
    ['a list of inputs', '{"input":"a"}'],
    ["another batch's results", marked(['a', 'z'])],
    ['results with more after them', `${marked(['a'])}total: 1\n`],
  ])('never changes %s', async (_, stored) => {
    const output = newOutput();
    fs.writeFileSync(output, stored);
    await expect(startBatch(a, [listOf('a\nb')], { output })).rejects.toMatchObject({
      code: 'output_in_use',
    });
    expect(fs.readFileSync(output, 'utf8')).toBe(stored);
  });

  test('mixes no two models or parameters, and takes no input for the output', async () => {
    const [inputs, output] = [[listOf('"a"', 'x.jsonl')], newOutput()];
    await runBatch(a, inputs, { output });
    await expect(startBatch(a, inputs, { output, model: 'tiny' })).rejects.toThrow(/another model/);
    const parameters = { normalize: true };
    await expect(startBatch(a, inputs, { output, parameters })).rejects.toThrow(/other parameters/);
    await expect(startBatch(a, inputs, { output: inputs[0] })).rejects.toThrow(/is an input/);
  });

  test('joins the run that is under way, and keeps any other out', async () => {
    const texts = sentences(400);
    const [inputs, output] = [[listOf(texts.join('\n'))], newOutput()];
    let isHeld = true;
    onRuns(a, async () => {
      while (isHeld) await sleep(10);
    });
    const [first, second] = await Promise.all([1, 2].map(() => startBatch(a, inputs, { output })));
    expect(second.id).toBe(first.id);
    await expect(startBatch(a, [listOf('x')], { output })).rejects.toThrow(/Another batch/);
    await expect(Output.open(output)).rejects.toThrow(/Another batch/);
    isHeld = false;
    expect(inputsOf(await endOf(a, first))).toEqual(texts);
  });
});

test('a batch can be cancelled and resumed, and lets requests go first', async () => {
  const texts = sentences(2000);
  const counter = onRuns(a, () => sleep(20));
  const { id, output } = await startBatch(a, [listOf(texts.join('\n'))]);
  await eventually(async () => (await a.status()).batches[0].seconds_left).toBeGreaterThan(0);
  const before = counter.runs;
  await a.call('task', { model: 'encoder', inputs: ['now'] });
  expect(counter.runs - before).toBeLessThan(8);
  const stopped = await a.call('batch_cancel', { id });
  expect(stopped).toMatchObject({ state: 'stopped', done: linesOf(output).length });
  expect(stopped.done).toBeLessThan(2000);
  onRuns(a, () => {});
  await a.call('batch_resume', { id });
  expect((await endOf(a, { id })).lines).toEqual(await expectedLines(a, texts));
});

test('an item that ends its worker every time fails alone', async () => {
  const files = Object.fromEntries(
    ['a', 'b', 'poison', 'c'].map((text, index) => [`${index}.txt`, text]),
  );
  onRuns(a, async (_, [ids]) => {
    if (valuesOf(ids).length < 'poison'.length) return;
    const stage = a.host.stages.list().find(({ model }) => model.name === 'encoder')!;
    process.kill(stage.figures().pid, 'SIGKILL');
    throw await stage.failure;
  });
  const { lines, state } = await runBatch(a, [folderWith(files)]);
  expect([state, ...lines.map(({ error }) => error?.code)]).toEqual([
    ...['done', undefined, undefined, 'worker_failed', undefined],
  ]);
});

test('the next host goes on with a batch, and a model that cannot load fails no item', async () => {
  const first = await startHost();
  await addEncoder(first);
  const texts = sentences(1000);
  onRuns(first, () => sleep(20));
  const batch = await startBatch(first, [listOf(texts.join('\n'))]);
  await eventually(() => linesOf(batch.output).length).toBeGreaterThan(0);
  await first.close();
  expect(linesOf(batch.output).length).toBeLessThan(1000);

  first.home.write('settings.json', { memory: '1m' });
  const next = await openHost({}, { home: first.home });
  expect(await endOf(next, batch)).toMatchObject({
    ...{ state: 'failed', failed: 0 },
    error: { code: 'budget_exceeds_device' },
  });
  await next.call('config_set', { key: 'memory', value: '4g' });
  await next.call('batch_resume', { id: batch.id });
  expect((await endOf(next, batch)).lines).toEqual(await expectedLines(next, texts));
});

test('the owner is told before the first shared batch, and one can stay here', async () => {
  const { a, b } = await pair();
  const texts = sentences(2000);
  const list = () => [listOf(texts.join('\n'))];
  const seen = onRuns(b, () => {});
  await expect(startBatch(a, list(), { share: undefined })).rejects.toMatchObject({
    code: 'consent_needed',
    message: expect.stringMatching(/see the inputs/),
  });
  onRuns(a, () => sleep(10));
  expect(await runBatch(a, list(), { share: false })).toMatchObject({ shared: false, done: 2000 });
  await a.call('share', { model: 'encoder', private: true });
  expect(await runBatch(a, list(), { share: undefined })).toMatchObject({
    shared: false,
    done: 2000,
  });
  expect([seen.runs, b.host.store.lentIds()]).toEqual([0, []]);

  await a.call('share', { model: 'encoder', private: false });
  slowUntil(a, () => seen.runs > 5);
  const batch = await runBatch(a, list(), { share: true });
  expect(batch.lines).toEqual(await expectedLines(a, texts));
  expect(batch.shares.map(({ peer }) => peer)).toEqual([null, 'lender']);
  expect(batch.shares[0].done + batch.shares[1].done).toBe(2000);
  expect((await a.status()).routes[0].replicas).toMatchObject([[{ peer: { name: 'lender' } }]]);
  expect(await runBatch(a, [listOf('x')], { share: undefined })).toMatchObject({ shared: true });

  await a.call('share', { model: 'encoder', private: true });
  await eventually(() => b.host.stages.list()).toEqual([]);
});

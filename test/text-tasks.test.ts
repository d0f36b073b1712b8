import fs from 'node:fs';
import path from 'node:path';
import fc from 'fast-check';
import { afterAll, describe, expect, test } from 'vitest';
import { parseLabels } from '../src/shared/labels.ts';
import { scoresIn } from '../src/main/tasks/scores.ts';
import { failure, json, stagecoach } from './support/cli.ts';
import { folderWith } from './support/folders.ts';
import { makeNode, onnx } from './support/graphs.ts';
import { openLender, startHost } from './support/host.ts';
import { damagedBytes, mutated, runs } from './support/mutations.ts';
import { tableEncoder, TABLE } from './support/tiny-encoder.ts';
import { numbersOf, tensorOf } from '../src/shared/tensor-values.ts';
import {
  entityModel,
  EXPORTS,
  moodModel,
  MOODS,
  rankingModel,
  summingGraph,
  TEXT_FILES,
} from './support/tiny-text-models.ts';

const near = (value: number) => expect.closeTo(value, 5);
const sigmoid = (x: number) => 1 / (1 + Math.exp(-x));
/** The softmax of a logit among four zeros. */
const share = (logit: number) => Math.exp(logit) / (Math.exp(logit) + 4);

const host = await startHost();
afterAll(host.close);
const add = (name: string, files: object, more = {}) =>
  host.call('add', { name, source: folderWith({ ...files }), ...more });
await Promise.all([
  add('our/mood', moodModel()),
  add('ranker', rankingModel()),
  add('names', entityModel()),
]);
const ask = async (model: string, inputs: unknown, parameters?: object) =>
  (await host.post(`/v1/tasks/${model}`, { inputs, parameters })).json();
const logitsOf = async (model: string, inputs: unknown[]) => {
  const results = await ask(model, inputs, { function_to_apply: 'none' });
  return results.map((labels) =>
    ['sad', 'glad'].map((name) => labels.find(({ label }) => label === name).score),
  );
};

describe('text classification', () => {
  test('gives every label, best first, in the form that Hugging Face has', async () => {
    const labels = [
      { label: 'glad', score: near(sigmoid(1)) },
      { label: 'sad', score: near(sigmoid(-1)) },
    ];
    expect(await ask('our/mood', 'Good good bad')).toEqual([labels]);
    expect(await ask('our%2Fmood', ['good'], { top_k: 1 })).toEqual([labels.slice(0, 1)]);
    const plain = { body: 'good', headers: { 'content-type': 'text/plain' } };
    const response = await host.post('/v1/tasks/our/mood?top_k=1', null, plain);
    expect(await response.json()).toEqual([labels.slice(0, 1)]);
  });

  test('gives probabilities no second softmax, and logits their first', () => {
    const scores = (name: string) => scoresIn(tensorOf(name, 'float32', [1, 2], [0, 1]), 'softmax');
    expect(scores('shares')).toEqual([0, 1]);
    expect(scores('logits')).toEqual([near(sigmoid(-1)), near(sigmoid(1))]);
  });

  test('scores each label apart where the config says so', async () => {
    await add('multi', moodModel({ problem_type: 'multi_label_classification' }));
    expect((await ask('multi', 'good good bad'))[0]).toMatchObject([
      { score: near(sigmoid(2)) },
      { score: near(sigmoid(1)) },
    ]);
  });

  test('cuts the longer of a pair first, and says so', async () => {
    const pair = (good: number, bad: number) => ({
      text: 'good '.repeat(good),
      text_pair: 'bad '.repeat(bad),
    });
    // Nine tokens fit beside the three special ones.
    expect(await logitsOf('our/mood', [pair(1, 2), pair(2, 30), pair(30, 3), pair(9, 8)])).toEqual([
      [2 * 2, 1],
      [2 * 7, 2],
      [2 * 3, 6],
      [2 * 4, 5],
    ]);
    const response = await host.post('/v1/tasks/our/mood', { inputs: 'good '.repeat(11) });
    expect(response.headers.get('x-stagecoach-notes')).toMatch(/cut to the 12 tokens/);
    expect(await ask('our/mood', pair(9, 8), { truncation: false })).toMatchObject({
      error: { code: 'context_exceeded' },
    });
  });

  test.each(EXPORTS)("a text's result is its own, in an export that is %s", async (kind) => {
    await add(kind, moodModel({}, kind));
    const counts = Array.from({ length: 40 }, (_, index) => [index % 3, 5 + (index % 4)]);
    const texts = counts.map(([bad, good]) => 'bad '.repeat(bad) + 'good '.repeat(good));
    expect(await logitsOf(kind, texts)).toEqual(counts);
    const { runs } = (await host.status()).stages.find(({ model }) => model === kind)!;
    expect(runs < 10).toBe(kind === 'sound');
    await host.call('remove', { model: kind });
  });

  test('counts the padding of a graph that takes one length, and bounds that length', async () => {
    const fixedAt = (length: number) => ({
      ...moodModel({ id2label: { 0: 'sum' } }),
      'model.onnx': onnx(
        { input_ids: ['int64', ['batch', length]] },
        { logits: ['float32', ['batch', 1]] },
        [
          makeNode('Cast', ['input_ids'], ['floats'], { to: 1n }),
          makeNode('Constant', [], ['axis'], { value_ints: [1n] }),
          makeNode('ReduceSum', ['floats', 'axis'], ['logits']),
        ],
      ),
    });
    await add('fixed', fixedAt(512));
    expect(await ask('fixed', Array(20).fill('good'), { function_to_apply: 'none' })).toEqual(
      Array(20).fill([{ label: 'sum', score: 2 + 4 + 3 }]),
    );
    expect((await host.status()).stages.find(({ model }) => model === 'fixed')!.runs).toBe(20);
    await add('fixed', fixedAt(2 ** 30));
    expect((await ask('fixed', 'good')).error.message).toMatch(/1073741824 tokens.*the limit/);
    await host.call('remove', { model: 'fixed' });
  });
});

describe('reranking', () => {
  const documents = ['bad', { text: 'good good' }, 'in', 'good '.repeat(20)];

  test.each(['/v1/rerank', '/v2/rerank', '/rerank'])('%s puts the best first', async (route) => {
    const body = { query: 'in', documents, top_n: 3, return_documents: true };
    const { results, model } = await (await host.post(route, body)).json();
    expect(model).toBe('ranker');
    expect(results).toEqual([
      { index: 3, relevance_score: near(1), document: { text: documents[3] }, truncated: true },
      { index: 1, relevance_score: near(sigmoid(4)), document: documents[1] },
      { index: 2, relevance_score: 0.5, document: { text: 'in' } },
    ]);
  });

  test("scores with the model's own activation", async () => {
    const identity = { activation_fn: 'torch.nn.modules.linear.Identity' };
    await add('raw', rankingModel({ sentence_transformers: identity }));
    const inputs = { query: 'good', documents: ['bad', 'good good good'] };
    expect(await ask('raw', inputs, { max_tokens_per_doc: 2 })).toEqual([
      { index: 1, score: 5 },
      { index: 0, score: -1 },
    ]);
    await host.call('remove', { model: 'raw' });
  });

  test('refuses a long query that would be read with very many documents', async () => {
    const inputs = { query: ' '.repeat(100_000), documents: Array(2000).fill('good') };
    expect((await ask('ranker', inputs)).error.message).toMatch(/over 32000000 characters/);
  });

  test('names the models that can, when another is asked', async () => {
    const response = await host.post('/rerank', { model: 'names', query: 'a', documents: ['b'] });
    expect(response.status).toBe(400);
    expect((await response.json()).error.message).toMatch(/does token-classification.*"ranker"/);
  });
});

describe('token classification', () => {
  const text = '😀 Ada Lovelace in New York.';
  const entity = (entity_group: string, word: string, start: number, end: number) =>
    expect.objectContaining({ entity_group, word, start, end });
  const place = entity('LOC', 'new york', 18, 26);

  test.each([
    [undefined, [entity('PER', 'ada love', 2, 10), entity('LOC', '##lace', 10, 14), place]],
    ['first', [entity('PER', 'ada lovelace', 2, 14), place]],
    ['max', [entity('PER', 'ada', 2, 5), entity('LOC', 'lovelace', 6, 14), place]],
    ['average', [entity('PER', 'ada', 2, 5), entity('LOC', 'lovelace', 6, 14), place]],
  ])('with the strategy %s, counts places in code points', async (strategy, wanted) => {
    const found = await ask('names', text, { aggregation_strategy: strategy });
    expect(found).toEqual(wanted);
    expect(found.at(-1).score).toEqual(near((share(3) + share(2)) / 2));
  });

  test('without a strategy, labels tokens, and shows an unknown one as it was written', async () => {
    const parameters = { aggregation_strategy: 'none', ignore_labels: [] };
    expect(await ask('names', ['😀 Ada', ''], parameters)).toEqual([
      [
        { entity: 'O', score: near(share(5)), index: 1, word: '😀', start: 0, end: 1 },
        { entity: 'B-PER', score: near(share(3)), index: 2, word: 'ada', start: 2, end: 5 },
      ],
      [],
    ]);
  });

  test('reads a long text to its end, and finds each entity once', async () => {
    const starts = Array.from({ length: 50 }, (_, index) => 3 + 12 * index);
    expect(await ask('names', 'in New York '.repeat(50))).toEqual(
      starts.map((start) => entity('LOC', 'new york', start, start + 8)),
    );
  });
});

describe('a bare graph', () => {
  const { folder } = host.home;
  const bare = () => folderWith({ 'model.onnx': summingGraph(MOODS) });

  test('is told its task once, and keeps its name, its privacy and its tokenizer', async () => {
    const added = await host.call('add', { name: 'bare', source: bare() });
    expect((await ask('bare', 'good')).error.message).toMatch(/takes only tensors/);
    const task = { name: 'text-classification' } as const;
    await expect(host.call('set_task', { model: 'bare', task })).rejects.toThrow(/no tokenizer/);

    const files = folderWith({ ...TEXT_FILES, 'labels.txt': Buffer.from('\ufeffsad\r\nglad\r\n') });
    const labels = path.join(files, 'labels.txt');
    const told = await json(
      folder,
      'task',
      'bare',
      task.name,
      '--files',
      files,
      '--labels',
      labels,
    );
    expect(told).toMatchObject({ name: 'bare', private: true, tasks: [task.name] });
    fs.rmSync(files, { recursive: true });
    await host.call('set_task', { model: 'bare', task: { ...task, activation: 'none' } });
    expect((await ask('bare', 'good'))[0][0]).toEqual({ label: 'glad', score: 1 });

    await host.call('set_task', { model: 'bare', task });
    expect((await ask('bare', 'good'))[0][0].score).toEqual(near(sigmoid(1)));

    const wrong = { model: 'bare', task: { ...task, labels: ['a', 'b', 'c'] } };
    await expect(host.call('set_task', wrong)).rejects.toThrow(/2 classes, and there are 3/);
    const cleared = await host.call('set_task', { model: 'bare', task: null });
    expect(cleared).toMatchObject({ id: added.id, tasks: [] });
  });

  test('is told as it is added, here to embed', async () => {
    const files = { ...TEXT_FILES, 'model.onnx': tableEncoder() };
    await add('first', files, { task: { name: 'feature-extraction', pooling: 'first' } });
    const row = numbersOf(TABLE).slice(8, 12);
    expect(await ask('first', 'good', { normalize: false })).toEqual(row.map(near));
    const comparison = { source_sentence: 'good', sentences: ['bad', 'in'] };
    expect(await ask('first', comparison)).toEqual([near(1), near(1)]);
    await host.call('set_task', { model: 'first', task: { name: 'feature-extraction' } });
    expect(await ask('first', 'good', { normalize: false })).not.toEqual(row.map(near));
  });

  test('may be a stage graph, and a member then uses its task by name', async () => {
    const inputs = ['input_ids', 'attention_mask', 'token_type_ids'];
    const edges = [
      ...inputs.map((name) => ({ from: `input.${name}`, to: `sum.${name}` })),
      { from: 'sum.logits', to: 'output.moods' },
    ];
    const files = {
      ...TEXT_FILES,
      'sum.onnx': summingGraph(MOODS),
      'stagecoach.json': { version: 1, stages: { sum: { graph: 'sum.onnx' } }, edges },
    };
    const task = { name: 'text-classification', labels: ['sad', 'glad'] };
    await add('staged', files, { task, private: false });
    const member = await openLender(host);
    const request = { model: 'staged', inputs: ['bad bad'], parameters: { top_k: 1 } };
    await expect
      .poll(async () => (await member.call('task', request)).results)
      .toEqual([[{ label: 'sad', score: near(sigmoid(2)) }]]);
  });

  test('run does the task of a stored model, or of one on the disk', async () => {
    const files = folderWith({ 'a.txt': Buffer.from('good'), 'b.png': Buffer.from([137, 80, 0]) });
    const [text, picture] = ['a.txt', 'b.png'].map((name) => path.join(files, name));
    const ranked = await stagecoach(folder, [
      'run',
      'ranker',
      '--text',
      'in',
      'bad',
      '--input',
      text,
    ]);
    expect(ranked.stdout).toBe(`0.8808  ${text}\n0.1192  bad\n`);
    const source = folderWith(moodModel());
    const { result } = await json(folder, 'run', source, '--text', 'bad', '--parameter', 'top_k=1');
    expect(result).toEqual(await ask('our/mood', 'bad', { top_k: 1 }));
    expect((await failure(folder, 'run', 'names', '--input', picture)).message).toMatch(/text/);
  });
});

test.each([
  ['labels.txt', 'tench\r\nsea snake\r\n\r\n'],
  ['labels.txt', '0 tench\n1 sea snake'],
  ['labels.txt', "{0: 'tench',\n 1: 'sea snake'}"],
  ['labels.csv', '0,tench\n1,"sea snake"\n'],
  ['labels.csv', 'id;name\n"0";"tench";\n"1";"sea snake";\n;;\n'],
  ['synset.txt', 'n01440764 tench\nn01751748 sea snake\n'],
  ['labels.json', '["tench", "sea snake"]'],
  ['labels.json', '{"sea snake": 1, "tench": 0}'],
  ['index.json', '{"0": ["n01440764", "tench"], "1": ["n01751748", "sea snake"]}'],
  ['config.json', '{"model_type": "vit", "id2label": {"1": "sea snake", "0": "tench"}}'],
])('%s gives its labels: %j', (name, content) => {
  expect(parseLabels(content, name)).toEqual(['tench', 'sea snake']);
});

test('labels may start with numbers, and a doubtful list is refused', () => {
  expect(parseLabels('20 km/h\n30 km/h', 'a')).toEqual(['20 km/h', '30 km/h']);
  const stars = ['0 stars', '1 star', '2 stars', '3 stars'];
  expect(parseLabels(stars.join('\n'), 'a')).toEqual(stars);
  expect(() => parseLabels('a\n\nb', 'a')).toThrow(/empty line/);
  expect(() => parseLabels('0 a\n1 b\n1 c', 'a')).toThrow(/two labels/);
  expect(() => parseLabels('0 a\nb\n1 c', 'a')).toThrow(/line 2/);
  expect(() => parseLabels('a,0\nb,1', 'a.csv')).toThrow(/several columns/);
});

test('requests beyond the queue are refused, and the others are answered', async () => {
  await host.call('unload', { model: 'names' });
  const request = () => host.call('task', { model: 'names', inputs: ['Ada'] });
  const ends = await Promise.allSettled(Array.from({ length: 32 + 1024 + 2 }, request));
  const refused = ends.flatMap((end) => (end.status === 'rejected' ? end.reason.code : []));
  expect(refused).toEqual(['too_many_requests', 'too_many_requests']);
});

test.each<[string, object]>([
  [
    '/v1/tasks/our/mood',
    {
      inputs: ['good', { text: 'a', text_pair: 'b' }],
      parameters: { top_k: 1, function_to_apply: 'sigmoid', truncation: true },
    },
  ],
  [
    '/v1/tasks/names',
    {
      inputs: 'in New York '.repeat(5),
      parameters: { aggregation_strategy: 'max', ignore_labels: ['O'], stride: 2 },
    },
  ],
  ['/v1/tasks/ranker', { inputs: { query: 'a', documents: ['b'] }, parameters: { top_k: 1 } }],
  [
    '/v1/rerank',
    {
      model: 'ranker',
      query: 'a',
      documents: ['b', { text: 'c' }],
      top_n: 1,
      max_tokens_per_doc: 3,
    },
  ],
])('a damaged body for %s gets an answer or a clear refusal', async (route, valid) => {
  const bodies = fc.oneof(
    { weight: 4, arbitrary: mutated(valid).map((body) => JSON.stringify(body) ?? '') },
    damagedBytes(Buffer.from(JSON.stringify(valid))),
  );
  await fc.assert(
    fc.asyncProperty(bodies, async (body) => {
      const response = await host.post(route, null, { body: body as string });
      const text = await response.text();
      expect(response.status, text).toBeLessThan(500);
      if (!response.ok) expect(JSON.parse(text).error.message).toMatch(/\w+ \w+/);
    }),
    runs(60),
  );
});

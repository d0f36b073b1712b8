import fs from 'node:fs';
import path from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { json, stagecoach } from './support/cli.ts';
import { folderWith } from './support/folders.ts';
import { makeNode, onnx } from './support/graphs.ts';
import { openLender, startHost } from './support/host.ts';
import { importHere } from './support/import-here.ts';
import { eventually } from './support/network.ts';
import {
  colourClassifier,
  inFolder,
  plainPicture,
  quarterDetector,
  quarters,
} from './support/pictures.ts';
import { entityModel, moodModel, summingGraph } from './support/tiny-text-models.ts';

const owner = await startHost({ device: 'cpu' });
const { call, url, home } = owner;
afterAll(owner.close);

const add = (name: string, files: object, more = {}) =>
  call('add', { source: folderWith(files as never), name, ...more });
const send = (model: string, body: Uint8Array) =>
  fetch(`${url}/v1/tasks/${model}`, { method: 'POST', body });
const resultOf = async (model: string, picture: Uint8Array, parameters = {}) =>
  (await call('task', { model, inputs: [picture], parameters })).results[0];

await add('colours', colourClassifier());
await add('quarters', quarterDetector());
const GREEN = await plainPicture('lime').png().toBuffer();
/** Stored on its side, as phones do. */
const PHOTO = await quarters().rotate(270).withMetadata({ orientation: 6 }).png().toBuffer();

const score = (value: number) => expect.closeTo(value, 5);
const softmax = (logit: number) => score(Math.exp(logit) / (Math.exp(logit) + 2));
const LEFT = { label: 'left', score: softmax(2), box: { xmin: 0, ymin: 0, xmax: 40, ymax: 20 } };
const RIGHT = {
  label: 'right',
  score: softmax(3),
  box: { xmin: 40, ymin: 0, xmax: 100, ymax: 20 },
};
const only = (label: string, logit = 2) => [{ label, score: softmax(logit) }];

test("a picture's bytes get labels, best first, and a bad file fails alone", async () => {
  const [bad, good] = await Promise.all([
    send('colours', GREEN.subarray(0, 60)),
    send('colours', GREEN),
  ]);
  expect([bad.status, (await bad.json()).error]).toMatchObject([400, { code: 'media_unreadable' }]);
  expect((await good.json()).map(({ label }) => label)).toEqual(['green', 'red', 'blue']);
  expect(await resultOf('colours', GREEN, { top_k: 1 })).toEqual(only('green'));
  expect(await resultOf('colours', GREEN, { top_k: 1, function_to_apply: 'none' })).toEqual([
    { label: 'green', score: 2 },
  ]);
});

test('a media program that has died is replaced', async () => {
  await resultOf('colours', GREEN);
  const programs = [...owner.host.media.children];
  for (const { child } of programs) process.kill(child.pid, 'SIGKILL');
  await eventually(() => programs.map(({ isAlive }) => isAlive)).not.toContain(true);
  expect(await resultOf('colours', GREEN, { top_k: 1 })).toEqual(only('green'));
});

test("boxes are in the upright picture's pixels, above the threshold and best first", async () => {
  expect(await (await send('quarters', PHOTO)).json()).toEqual([RIGHT, LEFT]);
  expect(await resultOf('quarters', PHOTO, { threshold: 0.8 })).toEqual([RIGHT]);
  expect(await resultOf('quarters', PHOTO, { threshold: 0.1, top_k: 9 })).toHaveLength(3);
  expect(await resultOf('quarters', PHOTO, { top_k: 1 })).toEqual([RIGHT]);
});

test('a detector that scores with a sigmoid may give a box two labels', async () => {
  await add('sigmoid', quarterDetector('rt_detr'));
  const sigmoid = (logit: number) => score(1 / (1 + Math.exp(-logit)));
  expect(await resultOf('sigmoid', PHOTO)).toEqual([
    { ...RIGHT, score: sigmoid(3) },
    { ...LEFT, score: sigmoid(2) },
    { ...LEFT, label: 'right', score: sigmoid(1) },
  ]);
});

test("a bare detector's way of scoring is not guessed", async () => {
  const source = folderWith({ 'model.onnx': quarterDetector('rt_detr')['model.onnx'] });
  const task = { name: 'object-detection', pixels: '0..1', size: 8 } as const;
  await expect(importHere(source, { task })).rejects.toThrow(/"labels" or its "activation"/);
  const { manifest } = await importHere(source, { task: { ...task, labels: ['a', 'b'] } });
  expect(manifest).toMatchObject({ task: { activation: 'sigmoid' } });
});

test('a model whose preparation is unknown has no task, and says why', async () => {
  const { manifest } = await importHere(folderWith(colourClassifier({ do_align_long_axis: true })));
  expect(manifest).not.toHaveProperty('task');
  expect(manifest.notes).toContainEqual(
    expect.stringMatching(/"do_align_long_axis", which is not/),
  );
});

describe('a bare graph', () => {
  /** As from Keras: the channels come last, and it ends in a softmax. */
  const files = {
    'model.onnx': onnx({ x: ['float32', [1, 4, 6, 3]] }, { y: ['float32', [1, 3]] }, [
      makeNode('Transpose', ['x'], ['first'], { perm: [0, 3, 1, 2] }),
      makeNode('GlobalAveragePool', ['first'], ['means']),
      makeNode('Flatten', ['means'], ['logits']),
      makeNode('Softmax', ['logits'], ['y']),
    ]),
  };
  const task = { name: 'image-classification', labels: ['red', 'green', 'blue'] } as const;

  test('takes its size and layout from its ports, and is not scored twice', async () => {
    await add('bare', files, { task: { ...task, pixels: '0..1' } });
    expect(await resultOf('bare', GREEN, { top_k: 1 })).toEqual(only('green', 1));
  });

  test('loses the settings that are left out when its task is said anew', async () => {
    const said = { ...task, pixels: '0..1' } as const;
    const { id } = await add('plain', files, { task: said });
    const more = { channels: 'bgr', crop_pct: 0.5, resample: 'box', activation: 'sigmoid' };
    await add('wrong', files, { task: { ...said, ...more, mean: 0.5 } });
    await expect(call('set_task', { model: 'wrong', task })).rejects.toThrow(/"pixels" have/);
    expect(await call('set_task', { model: 'wrong', task: said })).toMatchObject({ id });
  });

  test("takes tensors beside another program's config.json", async () => {
    const config = Buffer.from('{ // not for models\n}');
    const { manifest } = await importHere(folderWith({ ...files, 'config.json': config }));
    expect(manifest.notes).toContainEqual(expect.stringMatching(/config.json.*not valid JSON/));
  });

  test.for([
    [{}, /nothing says which values its "pixels" have/],
    [{ pixels: '0..1', size: 224 }, /takes only the "size" 6x4, and its pictures would be 224x224/],
    [{ mean: [124, 116, 104] }, /"mean" is above 1/],
    [{ pixels: '0..1', labels: ['one'] }, /scores 3 classes, and there are 1 labels/],
  ] as const)('is refused with %j', async ([said, message]) => {
    const source = folderWith(files);
    await expect(importHere(source, { task: { ...task, ...said } as never })).rejects.toThrow(
      message,
    );
  });
});

describe('a stage graph that does a whole job', () => {
  const FIND = { graph: 'find/model.onnx' };
  const NAME = { graph: 'name/model.onnx', for_each: 'find', top_k: 1 };
  const filesOf = (stages: object, more = {}) => ({
    ...inFolder('find', quarterDetector()),
    ...inFolder('name', colourClassifier()),
    'stagecoach.json': { version: 1, stages, ...more },
  });
  const NAMED = [
    { ...RIGHT, labels: only('green') },
    { ...LEFT, labels: only('red') },
  ];

  test('classifies each crop of what stored models find, for the API and the command', async () => {
    const stages = {
      find: { model: 'quarters' },
      name: { model: 'colours', for_each: 'find', top_k: 1 },
    };
    const blobsBefore = fs.readdirSync(home.path('blobs')).length;
    expect(await add('job', { 'stagecoach.json': { version: 1, stages } })).toMatchObject({
      tasks: ['object-detection'],
      private: true,
      steps: { before: ['decode', 'resize', 'normalise'], after: ['boxes', 'labels'] },
      stages: [
        { name: 'find' },
        { for_each: 'find', steps: { before: ['crop', 'resize', 'normalise'] } },
      ],
    });
    expect(fs.readdirSync(home.path('blobs'))).toHaveLength(blobsBefore + 1);
    expect(await (await send('job', PHOTO)).json()).toEqual(NAMED);
    expect(await resultOf('job', PHOTO, { threshold: 1 })).toEqual([]);
    const file = path.join(folderWith({ 'photo.png': PHOTO }), 'photo.png');
    const unadded = folderWith({ 'stagecoach.json': { version: 1, stages } });
    expect((await json(home.folder, 'run', unadded, '--input', file)).result).toEqual(NAMED);

    const inputs = [tensorOf('pixel_values', 'float32', [1, 3, 1, 1], [0, 0, 0])];
    const namesOf = async (model: string) =>
      (await call('run', { model, inputs })).outputs.map(({ name }) => name);
    expect([await namesOf('job'), await namesOf('job.name')]).toEqual([
      ['logits', 'pred_boxes'],
      ['logits'],
    ]);
  });

  test("finds things inside things, and gives their boxes in the whole picture's pixels", async () => {
    const inside = { ...FIND, for_each: 'find', only: ['right'], threshold: 0.8 };
    await add(
      'nested',
      filesOf({ name: { ...NAME, for_each: 'inside', as: 'colour' }, inside, find: FIND }),
    );
    const box = { xmin: 60, ymin: 0, xmax: 90, ymax: 10 };
    expect(await resultOf('nested', PHOTO)).toEqual([
      { ...RIGHT, objects: [{ ...RIGHT, box, colour: only('green') }] },
      LEFT,
    ]);
    const file = path.join(folderWith({ 'photo.png': PHOTO }), 'photo.png');
    const { stdout } = await stagecoach(home.folder, ['run', 'nested', '--input', file]);
    expect(stdout).toContain('objects: right (colour: green 0.7870) 0.9094');
  });

  test('classifies each entity of a text', async () => {
    const mood = { ...moodModel(), 'model.onnx': summingGraph({ ada: [0, 3], york: [2, 0] }) };
    await add('moods', {
      ...filesOf({ find: FIND, name: NAME }),
      ...inFolder('find', entityModel()),
      ...inFolder('name', mood),
    });
    const { results } = await call('task', { model: 'moods', inputs: ['😀 Ada in New York'] });
    expect(results[0]).toMatchObject([
      { entity_group: 'PER', labels: [{ label: 'glad' }] },
      { entity_group: 'LOC', labels: [{ label: 'sad' }] },
    ]);
  });

  test('starts and ends stages that edges connect with the steps of its task', async () => {
    const files = {
      'negate.onnx': onnx({ x: ['float32', [1, 3, 4, 4]] }, { y: ['float32', [1, 3, 4, 4]] }, [
        makeNode('Neg', ['x'], ['y']),
      ]),
      'head.onnx': colourClassifier()['model.onnx'],
      'labels.txt': 'no red\r\nno green\r\nno blue\r\n',
      'stagecoach.json': {
        version: 1,
        task: { name: 'image-classification', pixels: '0..1', labels: 'labels.txt' },
        stages: { negate: { graph: 'negate.onnx' }, head: { graph: 'head.onnx' } },
        edges: [
          { from: 'input.picture', to: 'negate.x' },
          { from: 'negate.y', to: 'head.pixel_values' },
          { from: 'head.logits', to: 'output.scores' },
        ],
      },
    };
    await add('chain', files);
    const yellow = await plainPicture('yellow').png().toBuffer();
    expect(await resultOf('chain', yellow, { top_k: 1 })).toEqual(only('no blue', 1));
  });

  test.for([
    [{ find: FIND, name: { ...NAME, for_each: 'name' } }, /"name", and can follow only find/],
    [{ find: { graph: NAME.graph }, name: NAME }, /whose task is not object-detection/],
    [{ find: FIND, name: { ...NAME, only: ['cat'] } }, /"cat", which is no label of "find"/],
    [{ find: FIND, name: { ...NAME, threshold: 0.5 } }, /image-classification does not take/],
    [{ find: FIND, name: { ...NAME, as: 'box' } }, /an item has that field already/],
    [{ find: FIND, name: NAME, again: NAME }, /needs an "as" of its own/],
    [{ find: { ...FIND, top_k: 1 } }, /"top_k", which needs "for_each"/],
    [{ find: { ...FIND, model: 'quarters' } }, /either a "graph" or a "model"/],
    [{ find: { model: 'absent' } }, /needs the model "absent", which has not been added/],
    [{ find: FIND, name: { graph: NAME.graph } }, /no "edges"/],
    [{ name: NAME }, /every stage has "for_each"/],
  ] as const)('is refused with %j', async ([stages, message]) => {
    await expect(importHere(folderWith(filesOf(stages)))).rejects.toThrow(message);
  });

  test('runs its stages on a peer when this PC has no memory for them', async () => {
    await add('lent', filesOf({ find: FIND, name: NAME }), { private: false });
    await openLender(owner, { device: 'cpu' });
    await eventually(() => owner.lenders()).toHaveLength(1);
    await call('config_set', { key: 'memory', value: '1MiB' });
    expect(await resultOf('lent', PHOTO)).toEqual(NAMED);
    const { stages } = await call('load', { model: 'lent' });
    expect(stages.map(({ peer }) => peer?.name)).toEqual(['lender', 'lender']);
  });
});

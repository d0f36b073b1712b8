import fs from 'node:fs';
import path from 'node:path';
import { afterAll, beforeEach, expect, test } from 'vitest';
import { ROOT } from '../support/folders.ts';
import { startHost } from '../support/host.ts';
import { needsHub } from '../support/hub-models.ts';
import { cached, python, referencePython } from '../support/python.ts';

const { call, url, close } = await startHost({ device: 'cpu' });
afterAll(close);

const PHOTOS = path.join(ROOT, '.cache/exports/photos');
const DETR = path.join(ROOT, '.cache/exports/detr');
const script = (name: string) => path.join(ROOT, 'test/support', name);

let answers;
beforeEach(async (context) => {
  await needsHub(context);
  const recipe = script('picture-references.py');
  await cached(PHOTOS, recipe, () => referencePython(recipe, PHOTOS));
  answers = JSON.parse(fs.readFileSync(path.join(PHOTOS, 'answers.json'), 'utf8'));
}, 900_000);

async function throughClient(calls: [model: string, method: string, photo: string, object][]) {
  const withPaths = calls.map(([model, method, photo, more]) => [
    model,
    method,
    path.join(PHOTOS, photo),
    more,
  ]);
  return JSON.parse(
    await referencePython(script('picture-client.py'), url, JSON.stringify(withPaths)),
  );
}

/** Labels with nearly equal scores may change places, so each is looked up. */
function expectLabels(found, expected, tolerance: number, subject: string) {
  expect(found[0].label, subject).toBe(expected[0].label);
  for (const { label, score } of found) {
    const theirs = expected.find((other) => other.label === label)?.score ?? 0;
    expect.soft(Math.abs(score - theirs), `${subject}: ${label}`).toBeLessThan(tolerance);
  }
}

test.for(['google/vit-base-patch16-224', 'microsoft/resnet-50'])(
  "%s gives the labels of transformers' pipeline for photos as people save them",
  async (id) => {
    const { name } = await call('add', { source: id });
    const photos = Object.keys(answers[id]);
    const found = await throughClient(
      photos.map((photo) => [name, 'image_classification', photo, { top_k: 3 }]),
    );
    photos.forEach((photo, index) => expectLabels(found[index], answers[id][photo], 0.01, photo));
    await call('unload', { model: name });
  },
);

test('an export of DETR finds what transformers does, and the example classifies each find', async () => {
  await cached(DETR, script('export-detr.py'), () => python(script('export-detr.py'), DETR));
  await call('add', { source: DETR, name: 'detr-resnet-50' });
  if (!(await call('models', {})).some(({ name }) => name === 'resnet-50'))
    await call('add', { source: 'microsoft/resnet-50' });
  await call('add', { source: path.join(ROOT, 'resources/find-and-classify') });
  const [found] = await throughClient([
    ['find-and-classify', 'object_detection', 'coffee-turned.jpg', {}],
  ]);
  const withinAPixel = (box: object) =>
    Object.fromEntries(Object.entries(box).map(([side, at]) => [side, expect.closeTo(at, -0.4)]));
  expect(answers.found.length).toBeGreaterThan(1);
  expect(found).toMatchObject(
    answers.found.map(({ label, score, box }) => ({
      label,
      score: expect.closeTo(score, 2),
      box: withinAPixel(box),
    })),
  );
  found.forEach(({ label, labels }, index) =>
    expectLabels(labels, answers.found[index].labels, 0.05, label),
  );
}, 900_000);

// Tiny random LFM2 and Qwen3.5 models, as onnxruntime-genai's builder and PyTorch export them.
import fs from 'node:fs';
import path from 'node:path';
import { beforeEach, expect, onTestFinished, test } from 'vitest';
import { composeFor, composeReference } from '../../src/main/models/lower/for-device.ts';
import { orSkip } from '../support/available.ts';
import { loadInto, play, startWorker, type Script } from '../support/device-stage.ts';
import { folderWith, ROOT } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { cached, referencePython } from '../support/python.ts';
import { tinyCheckpoint } from '../support/tiny-checkpoint.ts';

const FOLDER = path.join(ROOT, '.cache/exports/hybrids');
const SUPPORT = path.join(ROOT, 'test/support');
const PACKAGES = path.join(ROOT, '.cache/hybrid-packages');

beforeEach(async (context) => {
  await orSkip(context, () => referencePython('-c', 'pass'));
  const requirements = path.join(SUPPORT, 'hybrid-requirements.txt');
  const install = ['-m', 'pip', 'install', '-q', '--no-compile', '--no-deps', '-t', PACKAGES];
  await cached(PACKAGES, requirements, () => referencePython(...install, '-r', requirements));
  const script = path.join(SUPPORT, 'export-hybrids.py');
  await cached(FOLDER, script, () => {
    const files = Object.entries(tinyCheckpoint()).filter(([name]) => name.startsWith('tokenizer'));
    return referencePython(script, FOLDER, PACKAGES, folderWith(Object.fromEntries(files)));
  });
}, 600_000);

async function added(name: string, flags: object = {}) {
  const host = await openHost({ context: 320, ...flags });
  const { notes } = await host.call('add', { source: path.join(FOLDER, name), name: 'm' });
  const answers = JSON.parse(fs.readFileSync(path.join(FOLDER, 'answers.json'), 'utf8'));
  const { prompt, answer } = answers[name.split('-')[0]];
  const { manifest } = await host.host.store.model('m');
  return {
    ...host,
    notes,
    manifest,
    answer,
    generate: () => host.greedy('m', prompt, answer.length),
  };
}

const EXACT = ['lfm2-genai', 'qwen-genai', 'lfm2-torch', 'qwen-torch'];

test.each(EXACT.flatMap((name) => [1, 3].map((stages) => [name, stages] as const)))(
  "%s gives transformers' tokens on %i stages",
  async (name, stages) => {
    const { generate, answer, manifest, status } = await added(name, { stages });
    expect(manifest.blocks.map(({ layers }) => layers)).toEqual([0, 1, 1, 1, 0]);
    const isFused = name.endsWith('genai');
    expect(manifest).toMatchObject({ in_place: isFused, batches: isFused, context_limit: 512 });
    expect(await generate()).toEqual(answer);
    expect((await status()).stages).toHaveLength(stages);
  },
);

test.each(EXACT)("%s gives transformers' tokens on an outside worker", async (name) => {
  const plan = path.join(folderWith({ 'plan.json': {} }), 'plan.json');
  const { generate, answer } = await added(name, {
    worker: process.execPath,
    worker_arg: [path.join(SUPPORT, 'outside-worker.js'), '--plan', plan],
  });
  expect(await generate()).toEqual(answer);
});

test.each(['lfm2-genai-fp16', 'qwen-genai-fp16', 'lfm2-genai-int4', 'qwen-genai-int4'])(
  '%s gives the same tokens on three stages as on one',
  async (name) => {
    const [one, three] = [await added(name), await added(name, { stages: 3 })];
    expect(await three.generate()).toEqual(await one.generate());
    expect((await three.status()).stages).toHaveLength(3);
  },
);

test.each([
  ['lfm2-genai', 1e-4],
  ['lfm2-torch', 1e-4],
  ['qwen-genai', 1e-4],
  ['qwen-genai-fp16', 0.02],
])("%s is the same in DirectML's fixed shapes", async (name, tolerance) => {
  const { host, manifest } = await added(name);
  const { blobs } = host.store;
  const worker = await startWorker();
  onTestFinished(() => worker.retire());
  const part = { start: 0, end: manifest.blocks.length, context: 160, slots: 1 };
  const script: Script = [
    ['a', 0, 130],
    ['a', 130, 1],
  ];
  const logitsOf = async (composed) =>
    play([await loadInto(worker, blobs, await composed, { ep: 'cpu' })], manifest, script);
  const expected = await logitsOf(composeReference(blobs, manifest, part));
  const fixed = await logitsOf(composeFor(blobs, manifest, part, { ep: 'dml', type: 'gpu' }));
  expect(difference(fixed, expected)).toBeLessThan(tolerance);
});

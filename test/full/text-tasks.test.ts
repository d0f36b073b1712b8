import fs from 'node:fs';
import path from 'node:path';
import { expect, test } from 'vitest';
import { ROOT } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { needsHub } from '../support/hub-models.ts';
import { cached, referencePython } from '../support/python.ts';

const SCRIPT = path.join(ROOT, 'test/support/text-tasks.py');
const MODELS = {
  'sentence-transformers/all-MiniLM-L6-v2': 'feature-extraction',
  'intfloat/e5-small-v2': 'feature-extraction',
  'cross-encoder/ms-marco-MiniLM-L6-v2': 'text-ranking',
  'distilbert/distilbert-base-uncased-finetuned-sst-2-english': 'text-classification',
  'dslim/bert-base-NER': 'token-classification',
};

/** The same, with each number allowed to differ by 5e-5. */
function roughly(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(roughly);
  return typeof value === 'number' ? expect.closeTo(value, 4) : value;
}

test("the popular text models give their libraries' results through the official clients", async (context) => {
  await needsHub(context);
  const folder = path.join(ROOT, '.cache/text-tasks');
  await cached(folder, SCRIPT, () => referencePython(SCRIPT, 'record', folder));
  const wanted = JSON.parse(fs.readFileSync(path.join(folder, 'answers.json'), 'utf8'));

  const { call, url } = await openHost();
  for (const [source, task] of Object.entries(MODELS))
    expect((await call('add', { source })).tasks).toEqual([task]);
  const given = JSON.parse(await referencePython(SCRIPT, 'ask', url));
  // The long text goes on past the first window.
  expect(wanted.long_entities.length).toBeGreaterThanOrEqual(3 * 32);
  for (const [question, answer] of Object.entries(wanted))
    expect.soft(given[question], question).toEqual(roughly(answer));
}, 900_000);

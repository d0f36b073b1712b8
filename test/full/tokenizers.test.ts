import path from 'node:path';
import { expect, test } from 'vitest';
import { Detokenizer } from '../../src/main/tasks/text/detokenizer.ts';
import { encode } from '../../src/main/tasks/text/encodings.ts';
import { orSkip } from '../support/available.ts';
import { newFolder, ROOT } from '../support/folders.ts';
import { needsHub } from '../support/hub-models.ts';
import { referencePython } from '../support/python.ts';
import { storedTokenizer } from '../support/stored-tokenizer.ts';

const MAX_TOKENS = 16;
const GENERATING = ['smollm2', 'gpt2', 'llama'];

test('published tokenizers and their variants encode, cut and decode as in transformers', async (context) => {
  await needsHub(context);
  await orSkip(context, () => referencePython('--version'));
  const root = newFolder();
  const script = path.join(ROOT, 'test/support/tokenizer-reference.py');
  const { texts, cases } = JSON.parse(await referencePython(script, root, String(MAX_TOKENS)));
  expect(Object.keys(cases)).toEqual(expect.arrayContaining(GENERATING));

  for (const name of Object.keys(cases)) {
    const vocabulary = await storedTokenizer(path.join(root, name));
    for (const [index, text] of texts.entries()) {
      const wanted = cases[name][index];
      const label = `${name}: ${JSON.stringify(text.slice(0, 200))}`;
      const ids = await encode(vocabulary, text);
      const cut = await encode(vocabulary, text, MAX_TOKENS);
      expect({ ids, cut, decoded: vocabulary.decode(ids) }, label).toEqual(wanted);
      if (!GENERATING.includes(name)) continue;

      const stream = new Detokenizer(async (lists) => lists.map(vocabulary.decode), []);
      let streamed = '';
      for (const id of ids) streamed += await stream.push(id);
      expect(streamed + stream.flush(), label).toBe(wanted.decoded);
    }
  }
});

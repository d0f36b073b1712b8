// Published encoders beyond those that the tasks' own tests add.
import fs from 'node:fs';
import path from 'node:path';
import { beforeEach, expect, test } from 'vitest';
import { folderWith, ROOT } from '../support/folders.ts';
import { needsHub, publishedFile } from '../support/hub-models.ts';
import { importHere } from '../support/import-here.ts';
import { storedTokenizer } from '../support/stored-tokenizer.ts';

beforeEach(needsHub);

const TEXTS = [
  fs.readFileSync(path.join(ROOT, 'bench/texts/code.txt'), 'utf8'),
  ' Die Straße nach 東京 ist LANG 🙂, naïve\u00a0café\t# #',
  'a <mask> b [MASK] c <pad></s> [SEP]',
];

test.each([
  ['google-bert/bert-base-cased', ['vocab.txt']],
  ['sentence-transformers/all-mpnet-base-v2', ['vocab.txt']],
  ['FacebookAI/roberta-base', ['vocab.json', 'merges.txt']],
])("%s's vocabulary alone gives the tokens of its tokenizer.json", async (repository, names) => {
  const encodingsWith = async (...own: string[]) => {
    const files = {};
    for (const name of [...own, 'config.json', 'tokenizer_config.json'])
      files[name] = fs.readFileSync(await publishedFile(repository, name));
    const { tokenizer } = await storedTokenizer(folderWith(files));
    const encodings = await Promise.all(TEXTS.map((text) => tokenizer.encode(text, TEXTS[1])));
    return encodings.map((one) => ({ ids: one.getIds(), offsets: one.getOffsets() }));
  };
  expect(await encodingsWith(...names)).toEqual(await encodingsWith('tokenizer.json'));
});

test("timm's ResNet is added by its id, as a classifier", async () => {
  const { manifest } = await importHere('timm/resnet18.a1_in1k');
  expect(manifest).toMatchObject({
    outputs: [{ name: 'logits', shape: ['batch_size', 1000] }],
    task: { name: 'image-classification' },
  });
});

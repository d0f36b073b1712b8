import fs from 'node:fs';
import path from 'node:path';
import { beforeEach, expect, test } from 'vitest';
import { ggufBytes } from '../../bench/gguf-bytes.ts';
import { PRE_TOKENIZERS } from '../../src/main/models/sources/gguf/pre-tokenizers.ts';
import { encode } from '../../src/main/tasks/text/encodings.ts';
import { folderWith } from '../support/folders.ts';
import { ggufTokenizer } from '../support/gguf-tokenizer.ts';
import { needsHub, publishedFile, SMOLLM } from '../support/hub-models.ts';
import { askLlamaCpp } from '../support/llama-cpp.ts';
import { storedTokenizer } from '../support/stored-tokenizer.ts';
import { seededRandom } from '../support/tiny-checkpoint.ts';

const LATIN =
  "the The tide's I'LL don't camelCase HTTPServer 7 1234567 3.14 a_b C:\\x a/b ## . , ! ? $5 <|im_end|>".split(
    ' ',
  );
const SCRIPTS =
  '½ ﬁne Straße İstanbul naïve nai\u0308ve ΟΔΟΣ прилив שָׁלוֹם المَدّ ज्वार น้ำขึ้น 潮汐 𠮷 しお 조수 🌊 👩🏽‍🚀 — ▁ Ġ'.split(
    ' ',
  );
const GAPS = ['', ' ', ' ', ' ', '  ', '     ', '\n', '\n\n ', '\r\n', '\t', '/\n'];

function textsOf(words: string[]) {
  const random = seededRandom(5);
  const pick = (list: string[]) => list[Math.floor(random() * list.length)];
  const text = (length: number) => Array.from({ length }, () => pick(GAPS) + pick(words)).join('');
  return Array.from({ length: 400 }, (_, index) => text(index % 12) + pick(GAPS));
}

const fileWith = (metadata: object) => {
  const sizes = { 'llama.context_length': 8, 'llama.embedding_length': 8, 'llama.block_count': 1 };
  const bytes = ggufBytes({ 'general.architecture': 'llama', ...sizes, ...metadata });
  return path.join(folderWith({ 'words.gguf': bytes }), 'words.gguf');
};

async function smolLm() {
  const file = await publishedFile(SMOLLM, 'tokenizer.json');
  const { model, added_tokens: added } = JSON.parse(fs.readFileSync(file, 'utf8'));
  const tokens = Object.keys(model.vocab).sort((a, b) => model.vocab[a] - model.vocab[b]);
  const types = tokens.map((_, id) => (id < added.length ? 3 : 1));
  return { folder: path.dirname(file), tokens, types, merges: model.merges as string[] };
}

const byteLevel = ({ tokens, types, merges }, pre: string) =>
  fileWith({
    'tokenizer.ggml.model': 'gpt2',
    'tokenizer.ggml.pre': pre,
    'tokenizer.ggml.tokens': tokens,
    'tokenizer.ggml.token_type': types,
    'tokenizer.ggml.merges': merges,
    'tokenizer.ggml.bos_token_id': 1,
  });

async function expectIds(file: string, texts: string[], wanted: number[][], label: string) {
  const vocabulary = await ggufTokenizer(file);
  for (const [index, text] of texts.entries())
    expect(await encode(vocabulary, text), `${label}: ${JSON.stringify(text)}`).toEqual(
      wanted[index],
    );
}

beforeEach(needsHub);

test("SmolLM2's gives the ids of its tokenizer.json, in many scripts", async () => {
  const published = await smolLm();
  const original = await storedTokenizer(published.folder);
  const texts = textsOf([...LATIN, ...SCRIPTS, '\xa0', '\ufeff', '\u3000']);
  const wanted = await Promise.all(texts.map((text) => encode(original, text)));
  await expectIds(byteLevel(published, 'smollm'), texts, wanted, 'smollm');
});

test('each rule for splitting words gives the ids that llama.cpp gives', async (context) => {
  // Any two bytes merge, so nearly every place where a text is split shows in its ids.
  const bytes = (await smolLm()).tokens.filter((token) => token.length === 1);
  const pairs = bytes.flatMap((left) => bytes.map((right) => `${left} ${right}`));
  const tokens = [
    '<|endoftext|>',
    '<|im_end|>',
    ...bytes,
    ...pairs.map((pair) => pair.replace(' ', '')),
  ];
  const vocabulary = { tokens, types: tokens.map((_, id) => (id < 2 ? 3 : 1)), merges: pairs };
  const jobs = [...PRE_TOKENIZERS].map(([pre, { composes }]) => {
    // Unlike the originals, llama.cpp doesn't normalise, and knows the case of Latin letters only.
    const others = SCRIPTS.map((word) => (composes ? word.normalize() : word));
    const texts = textsOf(
      ['tekken', 'pixtral', 'gpt-4o'].includes(pre) ? LATIN : [...LATIN, ...others],
    );
    return { pre, texts, file: byteLevel(vocabulary, pre) };
  });
  const results = await askLlamaCpp(context, jobs);
  for (const [index, { pre, file, texts }] of jobs.entries())
    await expectIds(file, texts, results[index].ids, pre);
});

test.for([true, false])(
  'SentencePiece gives the ids that llama.cpp gives, with add_space_prefix %s',
  async (addsSpace, context) => {
    const words = (await smolLm()).tokens.filter(
      (token) => /^Ġ*[!-;=?-~]*$/.test(token) && token.length <= 16,
    );
    const bytes = Array.from(
      { length: 256 },
      (_, byte) => `<0x${Buffer.of(byte).toString('hex').toUpperCase()}>`,
    );
    const tokens = [
      '<unk>',
      '<s>',
      '<|im_end|>',
      '\n\n',
      ...bytes,
      ...words.map((word) => word.replaceAll('Ġ', '▁')),
    ];
    const file = fileWith({
      'tokenizer.ggml.model': 'llama',
      'tokenizer.ggml.tokens': tokens,
      'tokenizer.ggml.token_type': [2, 3, 3, 4, ...bytes.map(() => 6), ...words.map(() => 1)],
      // As in Llama 2, all runs of spaces have the same score, which is the lowest.
      'tokenizer.ggml.scores': tokens.map((token, id) => (/^▁+$/.test(token) ? -1e6 : -id - 0.5)),
      'tokenizer.ggml.add_space_prefix': addsSpace,
    });
    const texts = textsOf([...LATIN, ...SCRIPTS]);
    const [{ ids }] = await askLlamaCpp(context, [{ file, texts }]);
    await expectIds(file, texts, ids, 'SentencePiece');
  },
);

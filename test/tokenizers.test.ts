// The expected ids are those of transformers. test/full/tokenizers.test.ts compares published tokenizers.
import fs from 'node:fs';
import { expect, onTestFinished, test } from 'vitest';
import { Blobs } from '../src/main/models/blobs.ts';
import { render } from '../src/main/tasks/text/chat-template.ts';
import { Detokenizer } from '../src/main/tasks/text/detokenizer.ts';
import { TextProgram } from '../src/main/tasks/text/text-program.ts';
import { encode } from '../src/main/tasks/text/encodings.ts';
import { readVocabulary, vocabularyOf } from '../src/main/tasks/text/vocabulary.ts';
import { folderWith, newFolder } from './support/folders.ts';
import { storedTokenizer } from './support/stored-tokenizer.ts';
import { tinyCheckpoint } from './support/tiny-checkpoint.ts';

const BYTES = tinyCheckpoint()['tokenizer.json'] as {
  model: { vocab: object };
  pre_tokenizer: object;
};
const stored = (files: Record<string, string | object>) =>
  storedTokenizer(folderWith({ 'tokenizer.json': BYTES, ...files }));
const fileOf = (description: object) => Buffer.from(JSON.stringify(description, null, 2));
const numbered = (tokens: string[]) => Object.fromEntries(tokens.map((token, id) => [token, id]));

const WORDS = {
  normalizer: {
    type: 'BertNormalizer',
    clean_text: true,
    handle_chinese_chars: true,
    lowercase: true,
  },
  pre_tokenizer: { type: 'BertPreTokenizer' },
  post_processor: { type: 'BertProcessing', cls: ['[CLS]', 1], sep: ['[SEP]', 2] },
  truncation: { max_length: 3, strategy: 'LongestFirst', stride: 0, direction: 'Right' },
  model: {
    type: 'WordLevel',
    unk_token: '?',
    vocab: numbered(['?', '[CLS]', '[SEP]', 'οδοσ', 'οδος', 'a', 'b', 'A']),
  },
};

test('a capital sigma is lowered alike wherever it stands, unless the config keeps capitals', async () => {
  expect(await encode(vocabularyOf(fileOf(WORDS), {}), 'ΟΔΟΣ A')).toEqual([1, 3, 5, 2]);
  expect(await encode(vocabularyOf(fileOf(WORDS), { do_lower_case: false }), 'A')).toEqual([
    1, 7, 2,
  ]);
});

test('a vocab.txt serves without a tokenizer.json, however its lines end', async () => {
  const words = [
    '[PAD]',
    '[UNK]',
    '[CLS]',
    '[SEP]',
    '[MASK]',
    'cafe',
    '##s',
    '\u2028',
    'Caf',
    '##é',
  ];
  const idsOf = async (vocabulary: string, config = {}) => {
    const files = { 'vocab.txt': vocabulary, 'tokenizer_config.json': config };
    const folder = folderWith({ ...files, 'config.json': { model_type: 'distilbert' } });
    return encode(await storedTokenizer(folder), 'Cafés [MASK]?');
  };
  expect(await idsOf(`${words.join('\n')}\n`)).toEqual([2, 5, 6, 4, 1, 3]);
  expect(await idsOf(`\uFEFF${words.join('\r\n')}`, { do_lower_case: false })).toEqual([
    2, 8, 9, 6, 4, 1, 3,
  ]);
  await expect(idsOf('cafe\n')).rejects.toThrow('"vocab.txt" lacks the token [CLS]');
  // That class splits words by a dictionary first.
  await expect(
    idsOf(words.join('\n'), { tokenizer_class: 'BertJapaneseTokenizer' }),
  ).rejects.toThrow(/no tokenizer.json/);
});

test('a fraction is a digit', async () => {
  const splitters = [{ type: 'Digits', individual_digits: true }, BYTES.pre_tokenizer];
  const description = {
    pre_tokenizer: { type: 'Sequence', pretokenizers: splitters },
    model: { type: 'BPE', vocab: numbered(['Ġ', 'Â', '½', 'ĠÂ']), merges: ['Ġ Â'] },
  };
  expect(await encode(vocabularyOf(fileOf(description), {}), ' ½')).toEqual([0, 1, 2]);
});

test('a long text is cut by tokens, on the side that the config names, and keeps its frame', async () => {
  const text = `a${' '.repeat(20_000)}${'b '.repeat(5000)}a`;
  expect(await encode(vocabularyOf(fileOf(WORDS), {}), text, 4)).toEqual([1, 5, 6, 2]);
  expect(await encode(vocabularyOf(fileOf(WORDS), { truncation_side: 'left' }), text, 4)).toEqual([
    1, 6, 5, 2,
  ]);
});

test.for([
  [
    'added_tokens_decoder',
    {
      'tokenizer_config.json': { added_tokens_decoder: { 258: { content: '<é>', special: true } } },
    },
    true,
  ],
  ['a name in the config', { 'tokenizer_config.json': { pause_token: '<é>' } }, true],
  ['extra_special_tokens', { 'tokenizer_config.json': { extra_special_tokens: ['<é>'] } }, true],
  [
    'special_tokens_map.json',
    {
      'special_tokens_map.json': { pad_token: { content: '<é>' } },
      'tokenizer_config.json': { pad_token: '<|end|>' },
    },
    true,
  ],
  ['added_tokens.json', { 'added_tokens.json': { '<é>': 258 } }, false],
] as const)('a token that only %s lists is one token', async ([, files, isSpecial]) => {
  const vocabulary = await stored(files);
  expect(await encode(vocabulary, 'a<é>b')).toEqual([97, 258, 98]);
  expect([vocabulary.decode([258]), vocabulary.special.has(258)]).toEqual(['<é>', isSpecial]);
});

test('an end token that only the config lists ends an answer', async () => {
  const config = { eos_token: '<stop>', added_tokens_decoder: { 258: { content: '<stop>' } } };
  expect((await stored({ 'tokenizer_config.json': config })).endTokens).toEqual([258]);
});

test('characters that are written as bytes stream whole, one after another', async () => {
  const bytes = Array.from(
    { length: 256 },
    (_, byte) => `<0x${byte.toString(16).padStart(2, '0')}>`,
  );
  const description = {
    decoder: { type: 'Sequence', decoders: [{ type: 'ByteFallback' }, { type: 'Fuse' }] },
    model: { type: 'BPE', vocab: numbered(bytes), merges: [] },
  };
  const { decode } = vocabularyOf(fileOf(description), {});
  const stream = new Detokenizer(async (lists) => lists.map(decode), []);
  const pieces = [];
  for (const byte of Buffer.from('🌊🐎潮')) pieces.push(await stream.push(byte));
  expect(pieces.filter(Boolean)).toEqual(['🌊', '🐎', '潮']);
});

const IN_CONFIG = {
  chat_template: [
    { name: 'default', template: 'config' },
    { name: 'tool_use', template: 'config <tool_call>{{ tools|length }}' },
  ],
};
const FOR_TOOLS = {
  'additional_chat_templates/tool_use.jinja': 'file <tool_call>{{ tools|length }}',
};

test.for([
  [
    { 'tokenizer_config.json': IN_CONFIG, 'chat_template.json': { chat_template: 'old' } },
    'config',
    'config <tool_call>1',
  ],
  [
    {
      'tokenizer_config.json': { chat_template: null },
      'chat_template.json': { chat_template: 'old' },
    },
    'old',
    'old',
  ],
  [{ 'tokenizer_config.json': IN_CONFIG, 'chat_template.jinja': 'file' }, 'file', 'file'],
  [{ 'chat_template.jinja': 'file', ...FOR_TOOLS }, 'file', 'file <tool_call>1'],
  [
    { 'tokenizer_config.json': { chat_template: 'config' }, ...FOR_TOOLS },
    'config',
    'file <tool_call>1',
  ],
] as const)('the templates of %j', async ([files, ...prompts]) => {
  const { config } = await stored(files);
  const chat = { messages: [{ role: 'user', content: 'Hi' }], continueFinal: false, variables: {} };
  const tool = { type: 'function' as const, function: { name: 'f' } };
  expect([[], [tool]].map((tools) => render(config, { ...chat, tools }))).toEqual(prompts);
});

test('a tokenizer file is read alike whatever its layout, its order and its tokens', async () => {
  const tokens = ['?', 'a b', '"', '\\', '},', '"model":', ']\\"'];
  const model = { type: 'WordLevel', unk_token: '?', vocab: numbered(tokens) };
  const added_tokens = [{ id: 7, content: '{ "model": [' }];
  for (const description of [
    { model, added_tokens },
    { added_tokens, model },
  ]) {
    for (const indent of [0, 4, '\r\n\t']) {
      const file = Buffer.from(` ${JSON.stringify(description, null, indent)}\n`);
      const vocabulary = vocabularyOf(file, {});
      expect(tokens.map((_, id) => vocabulary.tokenOf(id))).toEqual(tokens);
      expect(await encode(vocabulary, 'a b{ "model": [')).toEqual([1, 7]);
    }
  }
});

test('a stored tokenizer that has changed is not used', async () => {
  const { files } = await stored({});
  fs.writeFileSync(
    files.tokenizerFile,
    fs.readFileSync(files.tokenizerFile, 'utf8').replace('"a":97', '"a":98'),
  );
  await expect(readVocabulary(files)).rejects.toMatchObject({ code: 'file_damaged' });
});

test.runIf(process.platform === 'linux')(
  'a tokenizer that wants over 3 GiB fails alone',
  async () => {
    const blobs = new Blobs(newFolder());
    const swell = { type: 'Replace', pattern: { String: 'a' }, content: 'a'.repeat(16_000) };
    const normalizer = { type: 'Sequence', normalizers: [swell, swell] };
    const files = {
      tokenizer: await blobs.write([fileOf({ normalizer, model: WORDS.model })]),
      tokenizer_config: await blobs.write([fileOf({})]),
    };
    const program = new TextProgram(blobs);
    onTestFinished(() => program.close());
    const tokenizer = program.tokenizerOf(files, new AbortController().signal);
    await expect(tokenizer.encode('a')).rejects.toMatchObject({
      code: 'text_program_failed',
      message: expect.stringMatching(/memory allocation/),
    });
    expect(await tokenizer.encode('b')).toEqual([6]);
  },
);

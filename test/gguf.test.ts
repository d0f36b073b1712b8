import fs from 'node:fs';
import path from 'node:path';
import { zipSync } from 'fflate';
import { afterAll, describe, expect, test } from 'vitest';
import { ggufBytes } from '../bench/gguf-bytes.ts';
import { encode } from '../src/main/tasks/text/encodings.ts';
import { modelsAmong } from '../src/shared/model-sources.ts';
import { folderWith } from './support/folders.ts';
import { ggufTokenizer } from './support/gguf-tokenizer.ts';
import { startHost } from './support/host.ts';
import { importHere } from './support/import-here.ts';
import { REFERENCE, SHORT } from './support/reference.ts';
import {
  floatTensor,
  ggufFile,
  splitGguf,
  tinyGgufContents,
  withUnreadType,
} from './support/tiny-gguf.ts';

const host = await startHost();
afterAll(host.close);

const TINY = tinyGgufContents();
const small = { num_hidden_layers: 1, max_position_embeddings: 64 };
const FLOATS = tinyGgufContents({ config: small });
const SMALL = tinyGgufContents({ config: small, isQuantized: true });
const FILE = ggufFile(SMALL);
const PROJECTOR = ggufBytes({ 'general.architecture': 'clip', 'general.type': 'mmproj' });

const saved = (bytes: Uint8Array, name = 'small.gguf') =>
  path.join(folderWith({ [name]: bytes }), name);
const add = (metadata = {}, tensors = {}) => importHere(saved(ggufFile(SMALL, metadata, tensors)));
const refusal = (importing: Promise<unknown>) =>
  importing.then(
    () => expect.unreachable(),
    (error) => `${error.code}: ${error.message} ${error.remedy}`,
  );
const { id, manifest } = await add();

describe('a GGUF file', () => {
  test("gives transformers' tokens, chats with its template, and starts private", async () => {
    const added = await host.call('add', { source: saved(ggufFile(TINY), 'Tiny-1M-F32.gguf') });
    expect(added).toMatchObject({ name: 'Tiny-1M-F32', private: true });
    expect(await host.greedy(added.name, SHORT.prompt_ids, SHORT.output_ids.length)).toEqual(
      SHORT.output_ids,
    );
    const body = { model: added.name, messages: [{ role: 'user', content: 'Hi' }], max_tokens: 1 };
    const { usage } = await (await host.post('/v1/chat/completions', body)).json();
    expect(usage.prompt_tokens).toBe('[user\nHi]\n[assistant\n'.length);
  });

  test("with Llama 3's scaling as a tensor gives transformers' tokens", async () => {
    const factors = Array.from({ length: 8 }, (_, pair) => {
      const turns = 64 / (2 * Math.PI * 10_000 ** (pair / 8));
      const kept = Math.min(Math.max((turns - 1) / 3, 0), 1);
      return 1 / (kept + (1 - kept) / 8);
    });
    const source = saved(ggufFile(TINY, {}, { 'rope_freqs.weight': floatTensor([8], factors) }));
    await host.call('add', { source, name: 'scaled' });
    const { prompt_ids, output_ids } = REFERENCE.tiny['llama 3 rotary scaling'][1];
    expect(await host.greedy('scaled', prompt_ids, output_ids.length)).toEqual(output_ids);
  });

  test('with YaRN has the stretched context', async () => {
    const yarn = { type: 'yarn', factor: 4, original_context_length: 64 };
    const keys = Object.entries(yarn).map(([key, value]) => [`llama.rope.scaling.${key}`, value]);
    expect((await add(Object.fromEntries(keys))).manifest).toMatchObject({ context_limit: 256 });
  });

  test('of Qwen3-Coder may give its shared expert a size of 0, and no other', async () => {
    const metadata = Object.fromEntries(
      Object.entries(FLOATS.metadata).map(([key, value]) => [
        key.replace(/^llama/, 'qwen3moe'),
        value,
      ]),
    );
    const ones = (...shape: number[]) =>
      floatTensor(shape, new Float32Array(shape.reduce((a, b) => a * b)).fill(1));
    const tensors = {
      ...Object.fromEntries(
        Object.entries(FLOATS.tensors).filter(([name]) => !/ffn_(gate|up|down)/.test(name)),
      ),
      'blk.0.attn_q_norm.weight': ones(16),
      'blk.0.attn_k_norm.weight': ones(16),
      'blk.0.ffn_gate_inp.weight': ones(2, 64),
      'blk.0.ffn_gate_exps.weight': ones(2, 32, 64),
      'blk.0.ffn_up_exps.weight': ones(2, 32, 64),
      'blk.0.ffn_down_exps.weight': ones(2, 64, 32),
    };
    const withShared = (size: number) => {
      const own = {
        'general.architecture': 'qwen3moe',
        'qwen3moe.expert_count': 2,
        'qwen3moe.expert_used_count': 1,
        'qwen3moe.expert_shared_feed_forward_length': size,
      };
      return importHere(saved(ggufFile({ metadata, tensors }, own)));
    };
    expect((await withShared(0)).manifest.blocks[1].experts).toMatchObject({ count: 2, chosen: 1 });
    expect(await refusal(withShared(32))).toMatch(/expert_shared_feed_forward_length" to 32/);
  });

  test('keeps its type, unless --quantize asks for another', async () => {
    expect(manifest.notes).toEqual(['Built from GGUF, whose weights keep their values (Q8_0).']);
    const layerBytes = async (file: Uint8Array, quantize?) => {
      const { blocks } = (await importHere(saved(file), { quantize })).manifest as never;
      return blocks[1].weights.reduce((total, { bytes }) => total + bytes, 0);
    };
    const floats = await layerBytes(ggufFile(FLOATS));
    expect(await layerBytes(FILE)).toBeLessThan(floats / 3);
    expect(await layerBytes(FILE, 'none')).toBe(floats);
    expect(await layerBytes(ggufFile(FLOATS), 'int4')).toBeLessThan(floats / 4);
    expect(await refusal(layerBytes(FILE, 'int4'))).toMatch(/quantised already \(Q8_0\)/);
  });

  const parts = splitGguf(SMALL, 'small-Q8_0', 3);
  const [query, key, value] = ['q', 'k', 'v'].map((part) => `blk.0.attn_${part}.weight`);
  const joined = {
    ...{ [query]: undefined, [key]: undefined, [value]: undefined },
    'blk.0.attn_qkv.weight': {
      shape: [128, 64],
      type: 8,
      bytes: Buffer.concat([query, key, value].map((name) => SMALL.tensors[name].bytes)),
    },
  };
  test.each([
    ['a middle part', parts, 'small-Q8_0-00002-of-00003.gguf', 'small-Q8_0'],
    ['a folder of parts', parts, '', 'small-Q8_0'],
    ['a zip', { 'all.zip': zipSync({ 'in/small.GGUF': FILE }) }, 'all.zip', 'small'],
    [
      "Ollama's blob",
      { [`sha256-${'a'.repeat(64)}`]: FILE },
      `sha256-${'a'.repeat(64)}`,
      'Tiny Llama',
    ],
    ['a name that says nothing', { 'ggml-model-q8_0.gguf': FILE }, '', 'Tiny Llama-Q8_0'],
    ['joined projections', { 'a.gguf': ggufFile(SMALL, {}, joined) }, '', 'a'],
    [
      "another model's configs beside it",
      { 'a.gguf': FILE, 'config.json': { eos_token_id: 5 }, 'chat_template.jinja': '?' },
      'a.gguf',
      'a',
    ],
  ])('is the same model from %s', async (_, files, picked, name) => {
    expect(await importHere(path.join(folderWith(files), picked))).toMatchObject({
      id,
      name,
      notes: [],
    });
  });

  test('leaves out a vision tower and a prediction head, whatever their types', async () => {
    const odd = { shape: [4], type: 137, bytes: new Uint8Array(4) };
    const metadata = {
      'llama.block_count': 2,
      'llama.nextn_predict_layers': 1,
      'llama.vision.block_count': 9,
    };
    const added = await add(metadata, {
      'v.blk.0.attn_q.weight': odd,
      'blk.1.nextn.eh_proj.weight': odd,
    });
    expect(added.manifest).toEqual({
      ...manifest,
      notes: [
        expect.stringMatching(/left out its multi-token prediction head and its vision tower/),
      ],
    });
  });
});

describe('of several GGUF files', () => {
  const unread = ggufFile(SMALL, {}, withUnreadType(SMALL));
  const VARIANTS = {
    'Small-F32.gguf': ggufFile(FLOATS),
    'Small-UD-Q4_K_XL.gguf': unread,
    ...splitGguf(SMALL, 'Q8_0/Small-Q8_0', 2),
    'mmproj-F16.gguf': PROJECTOR,
  };

  test('the best variant that works is added, and the notes say so', async () => {
    expect(await importHere(folderWith(VARIANTS))).toMatchObject({
      id,
      name: 'Small-Q8_0',
      notes: [
        expect.stringMatching(/^Of 3 variants, Q8_0 .*: UD-Q4_K_XL, F32\.$/),
        expect.stringMatching(/left out: mmproj-F16.gguf/),
      ],
    });
  });

  test('one of another type is refused with the name of one that works', async () => {
    const named = path.join(folderWith(VARIANTS), 'Small-UD-Q4_K_XL.gguf');
    expect(await refusal(importHere(named))).toMatch(
      /^weight_format_unsupported: "blk.0.ffn_gate.weight" .* is NVFP4.* The variant Q8_0 works: add Q8_0\/Small-Q8_0-00001/,
    );
    expect(await refusal(importHere(saved(unread)))).toMatch(/is NVFP4.* such as Q4_K_M/);
  });

  test('the owner chooses between different models', async () => {
    const folder = folderWith({ ...VARIANTS, 'Other.Q8_0.gguf': FILE });
    expect(await refusal(importHere(folder))).toMatch(/^choice_needed: .* 2 models/);
    expect(await importHere(folder, { pick: 'Other.Q8_0.gguf' })).toMatchObject({ id });
  });

  test('those that are dropped together are a model each, with all its parts and the projectors', async () => {
    const files = { ...splitGguf(SMALL, 'a', 2), 'b.gguf': FILE, 'mmproj-b.gguf': PROJECTOR };
    const folder = folderWith(files);
    const models = modelsAmong(Object.keys(files).map((name) => path.join(folder, name)));
    expect(models.map(({ members }) => members.map((file) => path.basename(file)))).toEqual([
      ['a-00001-of-00002.gguf', 'a-00002-of-00002.gguf', 'mmproj-b.gguf'],
      ['b.gguf', 'mmproj-b.gguf'],
    ]);
    const { notes } = await importHere(models[1].path, { only: models[1].only });
    expect(notes).toEqual([expect.stringMatching(/left out: mmproj-b.gguf/)]);
  });
});

describe('what is wrong with a GGUF file is named', () => {
  /** The file with a 64-bit number at some distance after a text. */
  const lying = (after: string, distance: number, number: bigint) => {
    const bytes = Buffer.from(FILE);
    bytes.writeBigUInt64LE(number, bytes.indexOf(after) + after.length + distance);
    return bytes;
  };
  const withKey = (key: string, value: unknown) => ggufFile(SMALL, { [key]: value });
  const withTensor = (name: string, tensor?: object) => ggufFile(SMALL, {}, { [name]: tensor });
  const tokens = SMALL.metadata['tokenizer.ggml.tokens'] as string[];

  test.each([
    ['an empty file', Buffer.alloc(0), /needs 4 bytes, and the file has 0/],
    ['another kind of file', Buffer.from('lmgg....'), /does not begin with "GGUF"/],
    ['a cut header', FILE.subarray(0, 1000), /"tokenizer.ggml.tokens" needs \d+ bytes/],
    ['cut weights', FILE.subarray(0, -100), /truncated: "output.weight"/],
    ['version 1', Buffer.from('GGUF\x01\0\0\0'), /GGUF version 1/],
    ['the other byte order', Buffer.from('GGUF\0\0\0\x03'), /big-endian/],
    ['too many tensors', lying('GGUF', 4, 2n ** 40n), /claims 1099511627776 tensors/],
    ['too many keys', lying('GGUF', 12, 2n ** 40n), /claims 1099511627776 keys/],
    ['a text without end', lying('general.name', 4, 2n ** 50n), /"general.name" needs/],
    ['a list without end', lying('ggml.tokens', 8, 2n ** 32n), /claims 4294967296 items/],
    ['a huge tensor', lying('output_norm.weight', 4, 2n ** 60n), /truncated: "output_norm.weight"/],
    ['tensors in one place', lying('output_norm.weight', 16, 0n), /overlaps/],
    ['an odd alignment', withKey('general.alignment', 0), /no power of two/],
    [
      'another architecture',
      withKey('general.architecture', 'mamba'),
      /to "mamba"; Stagecoach builds .*llama/,
    ],
    [
      'an unknown setting',
      withKey('llama.attention.clamp_kqv', 8),
      /"llama.attention.clamp_kqv" to 8/,
    ],
    ['an embedding model', withKey('llama.pooling_type', 3), /"llama.pooling_type" to 3/],
    ['an unknown scaling', withKey('llama.rope.scaling.type', 'odd'), /scaling.type" to "odd"/],
    [
      'a missing setting',
      withKey('llama.embedding_length', undefined),
      /has no "llama.embedding_length"/,
    ],
    [
      'a setting of another type',
      withKey('llama.block_count', 'six'),
      /"llama.block_count" in "small.gguf"/,
    ],
    [
      'heads of an odd size',
      withKey('llama.attention.key_length', 12),
      /The metadata of "small.gguf" sets "head_dim"/,
    ],
    [
      'more layers than it has',
      withKey('llama.block_count', 2),
      /lacks the tensor "blk.1.attn_norm.weight"/,
    ],
    [
      'a wrong width',
      withKey('llama.feed_forward_length', 96),
      /"blk.0.ffn_gate.weight" .* \[128, 64\].* \[96, 64\]/,
    ],
    [
      'an unknown tensor',
      withTensor('blk.0.ffn_up.scale', floatTensor([1], [2])),
      /"blk.0.ffn_up.scale"/,
    ],
    [
      "another family's tensor",
      withTensor('blk.0.attn_q_norm.weight', floatTensor([1], [2])),
      /"blk.0.attn_q_norm.weight"/,
    ],
    ['an unknown tokenizer', withKey('tokenizer.ggml.model', 'rwkv'), /ggml.model" to "rwkv"/],
    ['an unknown rule for words', withKey('tokenizer.ggml.pre', 'viking'), /ggml.pre" to "viking"/],
    ['no rule for words', withKey('tokenizer.ggml.pre', undefined), /ggml.pre" to null/],
    ['a token twice', withKey('tokenizer.ggml.tokens', tokens.with(0, 'a')), /the token "a" twice/],
    ['a part under another name', withKey('split.count', 2), /is part 1 of 2, and its name/],
    ['a projector', PROJECTOR, /sees or hears/],
  ])('%s', async (_, bytes, cause) => {
    expect(await refusal(importHere(saved(bytes)))).toMatch(cause);
  });

  test('a missing part, and a piece of a file that was cut up', async () => {
    const [[name, bytes]] = Object.entries(splitGguf(SMALL, 'a', 2));
    expect(await refusal(importHere(saved(bytes, name)))).toMatch(
      /"a-00002-of-00002.gguf", which is missing/,
    );
    expect(await refusal(importHere(saved(FILE, 'a.gguf.part1of2')))).toMatch(/Join the pieces/);
  });

  test('and the store stays as it was, also if the fault shows only in the weights', async () => {
    const contents = () =>
      fs
        .readdirSync(host.home.folder, { recursive: true })
        .filter((name) => /^(blobs|tmp)./.test(String(name)));
    const before = [await host.call('models', {}), contents()];
    const head = SMALL.tensors['output.weight'];
    const notANumber = withTensor('output.weight', {
      ...head,
      bytes: Buffer.from(head.bytes).fill(255),
    });
    for (const bytes of [FILE.subarray(0, 1000), notANumber])
      expect(await refusal(host.call('add', { source: saved(bytes), name: 'scaled' }))).toMatch(
        /^file_damaged/,
      );
    expect([await host.call('models', {}), contents()]).toEqual(before);
  });
});

describe("a GGUF file's tokenizer", () => {
  const tokenizerWith = (values: Record<string, unknown>) => {
    const entries = Object.entries(values).map(([key, value]) => [`tokenizer.ggml.${key}`, value]);
    return ggufTokenizer(
      saved(ggufBytes({ 'general.architecture': 'llama', ...Object.fromEntries(entries) })),
    );
  };
  const PIECES = {
    model: 'llama',
    tokens: ['<unk>', '<s>', '</s>', '<0xC3>', '<0xA9>', '▁', 'a', 'b', 'ab', '▁a', '▁▁'],
    token_type: [2, 3, 3, 6, 6, 1, 1, 1, 1, 1, 4],
    scores: [0, 0, 0, 0, 0, -9, -9, -9, -2, -1, 0],
  };
  async function piecesOf(values: Record<string, unknown>, text: string) {
    const vocabulary = await tokenizerWith({ ...PIECES, ...values });
    return (await encode(vocabulary, text)).map(vocabulary.tokenOf).join('|');
  }

  test('SentencePiece merges by score, adds its space, and falls back to bytes', async () => {
    expect(await piecesOf({}, 'ab</s>bé')).toBe('<s>|▁a|b|</s>|▁|b|<0xC3>|<0xA9>');
    expect(await piecesOf({ add_space_prefix: false, add_bos_token: false }, 'ab  ab')).toBe(
      'ab|  |ab',
    );
    // Without scores, the order of the tokens counts.
    expect(await piecesOf({ scores: PIECES.scores.map(() => -1000) }, 'ab')).toBe('<s>|▁|ab');
    expect((await tokenizerWith(PIECES)).decode([9, 7, 5, 3, 4])).toBe('ab é');
  });

  test.each([{ model: 'gemma4' }, { pre: 'gemma4' }])(
    "Gemma 4's follows its merges, as %j",
    async (names) => {
      const values = { ...names, merges: ['a b', '▁ a'], bos_token_id: 1, add_bos_token: false };
      expect(await piecesOf(values, 'ab ab a')).toBe('<s>|ab|▁|ab|▁a');
    },
  );

  test.each([
    [
      ['<|eot_id|>', '<|eom_id|>', '</s>', '<|end|>'],
      [4, 0, 1, 3],
    ],
    [
      ['<|end|>', '<|return|>', '<|call|>', '<|start|>'],
      [4, 1, 2],
    ],
  ])('knows all the end tokens among %j', async (tokens, ends) => {
    const { made } = await tokenizerWith({
      model: 'gpt2',
      pre: 'gpt-2',
      tokens: [...tokens, 'stop'],
      merges: [],
      eos_token_id: 4,
    });
    expect(made['generation_config.json']).toMatchObject({ eos_token_id: ends });
  });

  test.each([
    ['{{ "<think></think>" }}', {}, { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 }],
    ['{{ "<|channel|>" }}', {}, { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 }],
    ['{{ "</think>" }}', { 'general.sampling.temp': 0.6 }, { temperature: 0.6, top_k: 50 }],
  ])('is not greedy if its template has thoughts: %s', async (template, said, sampling) => {
    const added = await add({ 'tokenizer.chat_template': template, ...said });
    expect(added.manifest.sampling).toEqual(sampling);
  });

  test('comes with its named templates and its sampling', async () => {
    const metadata = {
      'tokenizer.chat_template.tool_use': 'tools',
      'general.sampling.temp': 0.6,
      'general.sampling.top_k': 20,
    };
    const { config } = await ggufTokenizer(saved(ggufFile(SMALL, metadata)));
    expect(config.chat_template).toEqual([
      { name: 'default', template: SMALL.metadata['tokenizer.chat_template'] },
      { name: 'tool_use', template: 'tools' },
    ]);
    expect((await add(metadata)).manifest).toMatchObject({
      sampling: { temperature: 0.6, top_k: 20 },
    });
    expect(manifest).toMatchObject({ sampling: { temperature: 0 }, end_tokens: [257] });
  });
});

import { afterAll, expect, test } from 'vitest';
import { z } from 'zod';
import { startHost } from './support/host.ts';
import { tinyCheckpoint } from './support/tiny-checkpoint.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const { call, post, close, host } = await startHost();
afterAll(close);
await call('add', { source: tinyLlama(), quantize: 'none' });

/** The random model would seldom close a string, a list or a number by itself. */
const CLOSING = { 34: 3, 44: 2, 93: 3, 125: 3, 257: 3 };
const generate = async (body: object) =>
  (
    await post('/generate', {
      prompt: 'Go',
      temperature: 1,
      seed: 1,
      max_tokens: 150,
      logit_bias: CLOSING,
      ...body,
    })
  ).json();

const tree = z.object({
  leaf: z.boolean(),
  get next() {
    return tree.nullable();
  },
});
// JSON Schema counts code points, and zod counts UTF-16 units.
const short = z
  .string()
  .refine((text) => [2, 3, 4].includes([...text].length))
  .meta({ minLength: 2, maxLength: 4 });
const SCHEMAS = [
  z.strictObject({ name: z.string(), age: z.int().min(0).max(120), note: z.string().optional() }),
  z
    .array(z.enum(['é日😀', 'say "hi"', 'a\\b\n']))
    .min(1)
    .max(3),
  short,
  z.number().min(0.5).max(1.5),
  z.tuple([z.boolean(), z.null(), z.int().min(-20).max(-3)]),
  z.discriminatedUnion('kind', [
    z.object({ kind: z.literal('a'), x: z.boolean() }),
    z.object({ kind: z.literal('b'), y: short }),
  ]),
  z.string().regex(/^[A-Z]{2}-.{3}$/su),
  z.record(z.string(), z.boolean()),
  z.object({ day: z.string().regex(/^\d{4}-\d{2}$/), größe: z.union([z.boolean(), z.string()]) }),
  tree,
];
const PATTERNS = [
  '(yes|no|maybe)',
  '\\d{3}-\\d{4}',
  '[à-ü]{2}[一-龥]😀?',
  '.{3}',
  '[^a-z]{1,5}!',
  '^(\\w+@[a-c]+\\.(org|com))$',
  '\\xe9b\\s\\S\\D',
];
const tag = (begin: string, content: object, end: string) => ({ type: 'tag', begin, content, end });

const CASES: [object, (text: string) => boolean][] = [
  ...SCHEMAS.map((schema, index): (typeof CASES)[0] => {
    const json = z.toJSONSchema(schema);
    const forms = [
      { json_schema: json },
      { json_schema: JSON.stringify(json) },
      { response_format: { type: 'json_schema', json_schema: { name: 'it', schema: json } } },
    ];
    return [forms[index % 3], (text) => schema.safeParse(JSON.parse(text)).success];
  }),
  ...PATTERNS.map((regex): (typeof CASES)[0] => [
    { regex, logit_bias: { 64: 3, 46: 3 } },
    (text) => new RegExp(`^(?:${regex})$`, 'su').test(text) && !text.includes('\uFFFD'),
  ]),
  [{ response_format: { type: 'json_object' } }, (text) => JSON.parse(text).constructor === Object],
  [
    { structural_tag: { format: tag('<|start|>', { type: 'regex', pattern: '\\d+' }, '</n>') } },
    (text) => /^<\|start\|>\d+<\/n>$/.test(text),
  ],
  [
    {
      structural_tag: JSON.stringify({
        triggers: ['<'],
        structures: [{ begin: '<b>', schema: { type: 'boolean' }, end: '</b>' }],
      }),
      logit_bias: { 60: 5, 257: 4 },
    },
    (text) => !text.replace(/<b>(true|false)<\/b>/g, '').includes('<'),
  ],
];

test(
  'of 200 constrained generations, all that finish are valid',
  { timeout: 300_000 },
  async () => {
    const counts = { all: 0, finished: 0 };
    for (const [fields, isValid] of CASES) {
      const { choices, error } = await generate({ ...fields, n: 10 });
      expect.soft(error, JSON.stringify(fields)).toBeUndefined();
      const texts: string[] = (choices ?? [])
        .filter(({ finish_reason }) => finish_reason === 'stop')
        .map(({ text }) => text);
      expect.soft(texts.length, JSON.stringify(fields)).toBeGreaterThan(2);
      expect
        .soft(
          texts.filter((text) => !isValid(text)),
          JSON.stringify(fields),
        )
        .toEqual([]);
      counts.all += choices?.length;
      counts.finished += texts.length;
    }
    expect(counts.finished).toBeGreaterThan(180);
    expect(counts.all).toBe(200);
  },
);

test('a tokenizer that marks spaces and falls back to bytes is constrained by its text', async () => {
  const bytes = Array.from(
    { length: 256 },
    (_, byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, '0')}>`,
  );
  const tokens = [...bytes, '<|start|>', '<|end|>', '▁yes', '▁'];
  const tokenizer = {
    ...(tinyCheckpoint()['tokenizer.json'] as object),
    pre_tokenizer: null,
    decoder: {
      type: 'Sequence',
      decoders: [
        { type: 'Replace', pattern: { String: '▁' }, content: ' ' },
        { type: 'ByteFallback' },
        { type: 'Fuse' },
        { type: 'Strip', content: ' ', start: 1, stop: 0 },
      ],
    },
    model: {
      type: 'BPE',
      byte_fallback: true,
      merges: [],
      vocab: Object.fromEntries(tokens.map((token, id) => [token, id])),
    },
  };
  await call('add', { source: tinyLlama({ 'tokenizer.json': tokenizer }), name: 'pieces' });
  const { choices } = await generate({
    model: 'pieces',
    regex: ' yes é',
    logit_bias: { 258: 100, 259: 50 },
  });
  await call('remove', { model: 'pieces' });
  expect(choices).toMatchObject([{ text: ' yes é', output_ids: [258, 259, 0xc3, 0xa9, 257] }]);
});

test('a finished constraint ends the answer, whatever the least length', async () => {
  for (const fields of [{ min_tokens: 9 }, { ignore_eos: true }]) {
    const { choices } = await generate({ regex: 'a{1,3}', logit_bias: { 257: 100 }, ...fields });
    expect(choices).toMatchObject([{ text: 'aaa', finish_reason: 'stop' }]);
  }
});

test('a long string has the length that its schema demands, also within a tag', async () => {
  const json_schema = { type: 'string', minLength: 99 };
  const format = tag('<', { type: 'json_schema', json_schema }, '>');
  for (const fields of [{ json_schema }, { structural_tag: { format } }]) {
    const { choices } = await generate({ ...fields, logit_bias: { 34: 100, 97: 50 } });
    expect(choices[0].text.replace(/^<(.*)>$/, '$1')).toBe(`"${'a'.repeat(99)}"`);
  }
});

test('an answer that has no way on is an error', async () => {
  const { error } = await generate({
    json_schema: { items: { type: 'boolean' }, uniqueItems: true, minItems: 3 },
  });
  expect(error).toMatchObject({ code: 'constraint_unmet' });
});

test('a grammar that is slow to compile holds up no other answer, and ends when its client leaves', async () => {
  const leaving = new AbortController();
  const regex = Array.from({ length: 20_000 }, (_, index) => `.{0,9}${index}`).join('|');
  let isSettled = false;
  const slow = post('/generate', { prompt: 'Go', regex }, { signal: leaving.signal }).finally(
    () => (isSettled = true),
  );
  await expect.poll(() => host.engine.running).toBe(1);
  expect((await generate({ regex: 'quick' })).choices[0].text).toBe('quick');
  expect(isSettled).toBe(false);
  leaving.abort();
  await expect(slow).rejects.toThrow();
  await expect.poll(() => host.engine.running, { timeout: 15_000 }).toBe(0);
});

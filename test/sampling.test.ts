import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { Sampler } from '../src/main/engine/sampler.ts';
import { samplingParamsOf } from '../src/main/tasks/text/choice.ts';
import { Detokenizer, StopFilter } from '../src/main/tasks/text/detokenizer.ts';
import { PlainTexts, tableOf } from '../src/main/tasks/text/plain-texts.ts';
import { parseGenerationRequest } from '../src/main/tasks/text/request.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { floatFromHalf, halfFromFloat } from '../src/shared/tensor-values.ts';
import { kernelShortlist, sampleToken } from '../src/worker/sampler.ts';
import { REFERENCE } from './support/reference.ts';

const PLAIN = {
  temperature: 1,
  top_k: 0,
  top_p: 1,
  min_p: 0,
  repetition_penalty: 1,
  seen: [],
  bias: [],
  draw: 0,
};
const DRAWS = 2000;

/** How often each token is chosen over evenly spaced draws; by default from probabilities 0.1, 0.4, 0.2, 0.3. */
function shares(settings: object, given = [1, 4, 2, 3].map(Math.log), mask?: Uint8Array) {
  const counts = given.map(() => 0);
  for (let index = 0; index < DRAWS; index++) {
    const logits = Float32Array.from(given);
    counts[sampleToken(logits, { ...PLAIN, ...settings, draw: (index + 0.5) / DRAWS }, mask)] +=
      1 / DRAWS;
  }
  return counts;
}

describe('sampling', () => {
  test("our kernels' shortlist gives the tokens that the plain one does", () => {
    const shortlist = kernelShortlist(instructionSet()!)!;
    const logit = fc.oneof(
      { weight: 30, arbitrary: fc.integer({ min: -60, max: 60 }).map((half) => half / 2) },
      fc.constantFrom(-Infinity, NaN),
    );
    const settings = fc.record({
      temperature: fc.constantFrom(0, 1e-42, 0.3, 1, 50),
      top_k: fc.constantFrom(0, 1, 3, 20, 1000),
      // No sum of weights is likely to meet these exactly.
      top_p: fc.constantFrom(1, 0.9137, 0),
      min_p: fc.constantFrom(0, 0.0713),
      draw: fc.constantFrom(0.0137, 0.4139, 0.9713),
    });
    const logits = fc.array(logit, { maxLength: 300, size: 'max' });
    fc.assert(
      fc.property(logits, settings, (given, own) => {
        const sample = (...rest) =>
          sampleToken(Float32Array.of(...given, -5), { ...PLAIN, ...own }, undefined, ...rest);
        expect(sample(shortlist)).toBe(sample());
      }),
      { numRuns: 1000, seed: 1 },
    );
    const none = Float32Array.of(NaN, -Infinity);
    expect(() => sampleToken(none, PLAIN, undefined, shortlist)).toThrow('no finite logit');
  });

  test.each([
    [{}, [1, 4, 2, 3]],
    [{ temperature: 0 }, [0, 1, 0, 0]],
    [{ temperature: 0.5 }, [1, 16, 4, 9]],
    [{ top_k: 2 }, [0, 4, 0, 3]],
    [{ top_p: 0.75 }, [0, 4, 2, 3]],
    [{ top_p: 0 }, [0, 1, 0, 0]],
    [{ top_k: 3, top_p: 0.75 }, [0, 4, 0, 3]],
    [{ min_p: 0.4 }, [0, 4, 2, 3]],
    [{ repetition_penalty: 2, seen: [1] }, [1, 2, 2, 3]],
    [{ bias: [[0, Math.log(5)]] }, [5, 4, 2, 3]],
  ])('with %j, tokens come in the proportions %j', (settings, weights) => {
    const total = weights.reduce((a, b) => a + b);
    expect(shares(settings)).toEqual(weights.map((weight) => expect.closeTo(weight / total, 2)));
  });

  test('top-k and top-p keep the tokens that sorting would', () => {
    const distinct = fc.uniqueArray(fc.integer({ min: 0, max: 400 }), {
      minLength: 1,
      maxLength: 200,
    });
    const [counts, percents] = [fc.nat(60), fc.integer({ min: 1, max: 100 })];
    const property = fc.property(
      distinct,
      counts,
      percents,
      fc.nat(999),
      (values, top_k, percent, step) => {
        const logits = Float32Array.from(values, (value) => value / 64);
        const weights = Array.from(logits, Math.exp);
        const best = weights.toSorted((a, b) => b - a).slice(0, top_k || undefined);
        let missing = (percent / 100) * best.reduce((a, b) => a + b);
        const least = best.find((weight) => (missing -= weight) <= 0) ?? best.at(-1)!;
        const kept = weights.map((weight) => (weight >= least ? weight : 0));
        const draw = (step + 0.5) / 1000;
        let left = draw * kept.reduce((a, b) => a + b);
        expect(sampleToken(logits, { ...PLAIN, top_k, top_p: percent / 100, draw })).toBe(
          kept.findIndex((weight) => (left -= weight) < 0),
        );
      },
    );
    fc.assert(property, { seed: 8, numRuns: 500 });
  });

  const { logits, seen, cases } = REFERENCE.logits.samplers;
  const near = (values: number[]) => values.map((value) => expect.closeTo(value, 2.7));

  test.each(cases)(
    "with $settings, tokens come as transformers' do",
    ({ settings, probabilities }) => {
      expect(shares({ ...settings, seen }, logits)).toEqual(near(probabilities));
    },
  );

  test("frequency, presence and bias follow OpenAI's formula, over the answer's tokens alone", () => {
    const request = parseGenerationRequest({
      frequency_penalty: 0.5,
      presence_penalty: -0.2,
      logit_bias: { 3: 1 },
    });
    const manifest = { sampling: {}, end_tokens: [] } as never;
    const params = samplingParamsOf({ request, manifest, context: 99, grammar: undefined }, 1, 0);
    const state = new Sampler(params, [0]);
    for (const token of [1, 1, 1, 2]) state.add(token);
    void state.prepare();
    const weights = [1, 4 * Math.exp(-1.5 + 0.2), 2 * Math.exp(-0.5 + 0.2), 3 * Math.E];
    const total = weights.reduce((a, b) => a + b);
    expect(shares(state.order!.sampling)).toEqual(near(weights.map((weight) => weight / total)));
  });

  test('a mask applies before top-k', () => {
    expect(shares({ top_k: 2 }, undefined, Uint8Array.of(0b1101))).toEqual(near([0, 0, 0.4, 0.6]));
  });

  test('logits that are all NaN are an error, not token 0', () => {
    expect(() => sampleToken(Float32Array.of(NaN, NaN), PLAIN)).toThrow(/no finite logit/);
  });
});

test('streamed text equals the whole text up to its first stop string', () => {
  const text = (minLength: number) =>
    fc.string({ unit: fc.constantFrom('a', 'b', 'c'), minLength, maxLength: 4 });
  fc.assert(
    fc.property(fc.array(text(0)), text(1), (pieces, stop) => {
      const filter = new StopFilter([stop]);
      const streamed = pieces.map((piece) => filter.push(piece)).join('') + filter.flush();
      expect(streamed).toBe(pieces.join('').split(stop)[0]);
      expect(filter.hasStopped).toBe(pieces.join('').includes(stop));
    }),
    { seed: 1, numRuns: 500 },
  );
});

test('no character is split, even after a prompt that is cut inside one', async () => {
  const decode = async (lists: number[][]) => lists.map((bytes) => Buffer.from(bytes).toString());
  const detokenizer = new Detokenizer(decode, [...Buffer.from('日本語')]);
  const pieces = [];
  for (const byte of Buffer.from('é🐎 ok')) pieces.push(await detokenizer.push(byte));
  expect(pieces.filter(Boolean)).toEqual(['é', '🐎', ' ', 'o', 'k']);
});

test('any bytes, cut into any tokens, stream as their whole text', async () => {
  const part = fc.oneof(
    fc.constantFrom('日', '🐎', 'é', 'a').map((text) => [...Buffer.from(text)]),
    fc.array(fc.nat(255), { maxLength: 2 }),
  );
  const sizes = fc.infiniteStream(fc.nat(4));
  await fc.assert(
    fc.asyncProperty(
      fc.array(part, { maxLength: 40, size: 'max' }),
      sizes,
      fc.boolean(),
      async (parts, sizes, isPlainBytes) => {
        const bytes = parts.flat();
        const tokens: number[][] = [];
        while (bytes.length > 0) tokens.push(bytes.splice(0, sizes.next().value));
        const decode = async (lists: number[][]) =>
          lists.map((ids) => Buffer.from(ids.flatMap((id) => tokens[id])).toString());
        const vocabulary = {
          ...{ isPlainBytes, added: new Set() },
          tokenOf: (id: number) => Buffer.from(tokens[id]).toString('latin1'),
          bytesOf: (id: number) => Buffer.from(tokens[id]),
        };
        const plain = new PlainTexts(tableOf(vocabulary as never, tokens.length));
        const detokenizer = new Detokenizer(decode, [], (id) => plain.of(id));
        let text = '';
        for (const id of tokens.keys()) text += await detokenizer.push(id);
        expect(text + detokenizer.flush()).toBe(Buffer.from(parts.flat()).toString());
      },
    ),
    { seed: 1, numRuns: 500 },
  );
});

test('float16 conversion keeps every value, and rounds ties to even', () => {
  const finite = Array.from({ length: 65536 }, (_, bits) => bits).filter(
    (bits) => !Number.isNaN(floatFromHalf(bits)),
  );
  expect(finite.map((bits) => halfFromFloat(floatFromHalf(bits)))).toEqual(finite);
  expect([1, -2.5, 65504, 2049, 2051, 1e9].map(halfFromFloat)).toEqual([
    0x3c00, 0xc100, 0x7bff, 0x6800, 0x6802, 0x7c00,
  ]);
});

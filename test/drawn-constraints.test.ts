// Drawn schemas and patterns, in both directions: what the masks let a model write fits, and what
// fits can be written. Ajv and JavaScript's RegExp say what fits.
import { Ajv2020 } from 'ajv/dist/2020.js';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { masked, maskedJson, spellingsOf } from './support/grammar.ts';
import { runs } from './support/mutations.ts';

const some = <Value>(item: fc.Arbitrary<Value>, maxLength = 3, minLength = 0) =>
  fc.array(item, { minLength, maxLength });
const seeds = some(fc.nat(), 6, 6);

const text = some(fc.constantFrom(...'aab01 -"\\\né😀'), 4).map((signs) => signs.join(''));
const { pattern } = fc.letrec<Record<string, string>>((tie) => ({
  pattern: some(
    some(tie('piece'), 3, 1).map((pieces) => pieces.join('')),
    2,
    1,
  ).map((choices) => choices.join('|')),
  piece: fc.oneof(
    { maxDepth: 2 },
    tie('repeat'),
    tie('repeat'),
    fc.constantFrom('^', '$', '\\b', '\\B', '(?<=a)', '(?<!^|[b0])', '(?<!(?<=a)b+)'),
    fc
      .tuple(fc.constantFrom('(?=_)', '(?!_)', '(_)', '(?:_)*', '(_){1,2}'), tie('pattern'))
      .map(([group, inner]) => group.replace('_', () => inner)),
  ),
  repeat: fc
    .tuple(
      fc.constantFrom(
        ...'ab0."é😀',
        ...String.raw`\d \w \S \n \\ \xe9 \p{L} [^a] [a-é]`.split(' '),
      ),
      fc.constantFrom('', '', '', '*', '+', '?', '{2}', '{0,2}?'),
    )
    .map((parts) => parts.join('')),
}));

const number = fc.constantFrom(0, 1, -1, 2, 3, 10, 12, -40, 105, 0.25, -0.5, 1.5, 0.07, 19.99);
const name = fc.constantFrom('a', 'b', 'ab', 'é"');
const count = fc.nat(3);
const { value } = fc.letrec((tie) => ({
  value: fc.oneof(
    { maxDepth: 2 },
    fc.oneof(fc.constantFrom(null, true, false), number, text),
    some(tie('value')),
    fc.dictionary(name, tie('value'), { maxKeys: 2, noNullPrototype: true }),
  ),
}));

/** Each keyword is there one time in three. */
const keywords = (model: Record<string, fc.Arbitrary<unknown>>, always = {}) =>
  fc
    .record(
      Object.fromEntries(
        Object.entries(model).map(([key, one]) => [
          key,
          fc.oneof(one, { arbitrary: fc.constant(undefined), weight: 2 }),
        ]),
      ),
    )
    .map((drawn) => JSON.parse(JSON.stringify({ ...always, ...drawn })));
const typed = (...types: string[]) => fc.constantFrom(...types, [types[0], 'null']);
const merged = (...parts: fc.Arbitrary<object>[]) =>
  fc.tuple(...parts).map((drawn) => Object.assign({}, ...drawn));

// Objects and arrays always state their type, and objects whether they take further names: where a
// schema leaves that out, answers keep to what its author meant.
const { schema } = fc.letrec<Record<string, object>>((tie) => {
  const inner = fc.oneof(
    { arbitrary: tie('schema'), weight: 8 },
    fc.boolean(),
    fc.constant({ $ref: '#' }),
  );
  const several = some(tie('schema'), 3, 1);
  return {
    schema: fc.oneof(
      { maxDepth: 2, depthIdentifier: 'schema' },
      tie('scalar'),
      tie('array'),
      tie('object'),
      fc.oneof(
        ...['allOf', 'anyOf', 'oneOf'].map((keyword) => fc.record({ [keyword]: several })),
        fc.record({ not: tie('schema') }),
        fc.record({ if: tie('schema'), then: tie('schema'), else: tie('schema') }),
        ...['array', 'object', 'scalar'].map((kind) =>
          merged(tie(kind), keywords({ not: tie(kind), oneOf: some(tie(kind), 2, 2) })),
        ),
      ),
    ),
    scalar: fc.oneof(
      merged(
        keywords({ minimum: number, maximum: number, exclusiveMinimum: number }),
        keywords({ exclusiveMaximum: number, multipleOf: fc.constantFrom(2, 3, 0.5, 0.01) }),
        fc.record({ type: typed('number', 'integer') }),
      ),
      keywords({ minLength: count, maxLength: count, pattern }, { type: 'string' }),
      fc.record({ enum: fc.uniqueArray(value, { minLength: 1, selector: JSON.stringify }) }),
      fc.record({ const: value }),
      fc.record({ type: typed('boolean') }),
    ),
    array: merged(
      fc.record({ type: typed('array') }),
      keywords({ items: inner, prefixItems: some(inner, 2, 1), minItems: count, maxItems: count }),
      fc.oneof(
        fc.constant({}),
        // Ajv skips these beside `prefixItems` that an array is too short for, and misjudges `contains` for [].
        keywords({
          uniqueItems: fc.constant(true),
          contains: inner,
          maxContains: fc.constant(1),
        }).map((drawn) => ({ allOf: [{ minItems: Number('contains' in drawn), ...drawn }] })),
      ),
    ),
    object: merged(
      fc.record({
        type: typed('object'),
        properties: fc.dictionary(name, inner, { maxKeys: 3 }),
        additionalProperties: fc.oneof(fc.boolean(), inner),
      }),
      keywords({ required: fc.uniqueArray(name, { maxLength: 2 }) }),
      fc.oneof(
        fc.constant({}),
        keywords({
          patternProperties: fc.dictionary(fc.constantFrom('^a', 'b$'), inner),
          propertyNames: fc.constantFrom({ maxLength: 1 }, { pattern: '^[ab]+$' }),
          minProperties: count,
          maxProperties: count,
          dependentRequired: fc.constant({ a: ['b'] }),
        }),
      ),
    ),
  };
});

const ajv = new Ajv2020({
  strict: false,
  validateSchema: false,
  ownProperties: true,
});
// Ajv divides doubles, by which 19.99 is no multiple of 0.01.
ajv.removeKeyword('multipleOf').addKeyword({
  keyword: 'multipleOf',
  type: 'number',
  validate(divisor: number, dividend: number) {
    const [digits, power] = dividend.toExponential().split('e');
    const shift = 400 + Number(power) - (digits.split('.')[1]?.length ?? 0);
    const scaled = BigInt(digits.replace('.', '')) * 10n ** BigInt(shift);
    return scaled % (BigInt(divisor * 100) * 10n ** 398n) === 0n;
  },
});

/** Undefined where the constraint is refused because nothing fits it. */
function unlessEmpty<Result>(make: () => Result): Result | undefined {
  try {
    return make();
  } catch (error) {
    if (/^no (value|text) fits/.test((error as Error).message)) return undefined;
    throw error;
  }
}

test('answers fit their schema, and values that fit can be written', () => {
  const seen = { answers: 0, fitting: 0 };
  fc.assert(
    fc.property(schema, some(value, 40, 40), seeds, (drawn, values, seeds) => {
      const source = JSON.stringify(drawn);
      const fits = ajv.compile(JSON.parse(source));
      const grammar = unlessEmpty(() => maskedJson(JSON.parse(source)));
      // Only distinct items and names can run out.
      const mayRunOut = /uniqueItems|minProperties/.test(source);
      for (const answer of seeds.map((seed) => grammar?.walk(seed, mayRunOut))) {
        // A double can't hold a longer number, so Ajv would judge another one.
        if (answer === undefined || /[\d.]{16}/.test(answer)) continue;
        expect(fits(JSON.parse(answer)), `${source} lets through ${answer}`).toBe(true);
        seen.answers += 1;
      }
      for (const one of values) {
        const isAdmitted = spellingsOf(one).some((spelling) => grammar?.admits(spelling));
        // An array that must repeat an item is never written.
        if (!isAdmitted && /"(not|oneOf|if|maxContains)"/.test(source) && /unique/.test(source))
          continue;
        expect(isAdmitted, `${source} with ${JSON.stringify(one)}`).toBe(fits(one));
        seen.fitting += Number(isAdmitted);
      }
    }),
    runs(150),
  );
  expect(Math.min(seen.answers, seen.fitting)).toBeGreaterThan(400);
});

test('answers match their pattern, and texts that match can be written', () => {
  let matching = 0;
  fc.assert(
    fc.property(pattern, some(text, 30, 30), seeds, (source, texts, seeds) => {
      const whole = new RegExp(`^(?:${source})$`, 'su');
      const grammar = unlessEmpty(() => masked({ type: 'regex', pattern: source }));
      // On a longer text, RegExp may backtrack for hours.
      const answers = seeds
        .flatMap((seed) => grammar?.walk(seed) ?? [])
        .filter(({ length }) => length <= 8);
      for (const answer of answers) expect(answer).toMatch(whole);
      for (const one of texts) expect(grammar?.admits(one) ?? false, one).toBe(whole.test(one));
      matching += answers.length;
    }),
    runs(200),
  );
  expect(matching).toBeGreaterThan(600);
});

import Ajv from 'ajv';
import { expect, test } from 'vitest';
import { chatWith, TEMPLATES } from '../support/chat-formats.ts';
import { masked } from '../support/grammar.ts';

test.for(['xml', 'delimited', 'pythonic', 'named'] as const)(
  "in the format %s, whatever a strict tool's grammar lets through is read as JSON that fits",
  (name) => {
    const parameters = {
      type: 'object',
      properties: {
        'a:b': { enum: ['1', 'x\n', 2, null] },
        b: { anyOf: [{ type: 'string' }, { type: 'integer', minimum: 50 }, { $ref: '#/$defs/c' }] },
        c: { $ref: '#/$defs/c' },
        d: { type: 'object', additionalProperties: { type: 'boolean' }, maxProperties: 2 },
      },
      $defs: { c: { type: 'array', items: { enum: ['"', "'", 0] }, uniqueItems: true } },
      required: ['b'],
      additionalProperties: { type: 'number' },
    };
    const strict = { type: 'function', function: { name: 'f', parameters, strict: true } };
    const { format, read } = chatWith(TEMPLATES[name], {
      ...{ tools: [strict], tool_choice: 'required', parallel_tool_calls: false },
      ...(name === 'xml' && { reasoning_effort: 'none' }),
    });
    const fits = new Ajv({ strict: false }).compile(parameters);
    const ends = ['\n</parameter>\n', '</function>', '<|"|>', "'", ')', ':', '=', '>\n'];
    const { walk } = masked(format, ends);
    const texts = Array.from({ length: 100 }, (_, seed) => walk(seed, true) ?? []).flat();
    expect(texts.length).toBeGreaterThan(25);
    for (const text of texts) expect(fits(JSON.parse(read(text).calls[0][1])), text).toBe(true);
  },
);

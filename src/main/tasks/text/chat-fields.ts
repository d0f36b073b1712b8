import { z } from 'zod';
import { asWritten } from '../../../shared/written-json.ts';
import { jsonSchemaSchema } from './grammar/format.ts';

const MOST_TOOLS = 128;

/** Checks a value and returns the original. zod's copy would lose how its numbers and keys were written. */
function uncopied<Value>(schema: z.ZodType<Value, Value>): z.ZodType<Value> {
  const checked = z.unknown().superRefine((value, context) => {
    for (const issue of schema.safeParse(value).error?.issues ?? []) context.addIssue({ ...issue });
  });
  const described = { ...z.toJSONSchema(schema, { io: 'input' }), $schema: undefined };
  return checked.meta(described) as z.ZodType<Value>;
}

/** The fields of `chat_template_kwargs`, or a call's arguments. */
export const valuesSchema = uncopied(z.record(z.string(), z.unknown()));

const contentSchema = z.union(
  [
    z.string(),
    z
      .array(z.object({ type: z.enum(['text', 'input_text']), text: z.string() }))
      .transform((parts) => parts.map(({ text }) => text).join('')),
  ],
  'expected a string, or parts of the type "text"',
);

const argumentsSchema = z.union(
  [z.string(), valuesSchema.transform(asWritten)],
  'expected JSON in a string',
);
const callSchema = z.object({
  id: z.string().nullish(),
  function: z.object({ name: z.string(), arguments: argumentsSchema }),
});

export const messageSchema = z.looseObject({
  role: z.string().transform((role) => (role === 'developer' ? 'system' : role)),
  content: contentSchema.nullish().transform((content) => content ?? ''),
  tool_calls: z.array(callSchema).nullish(),
  tool_call_id: z.string().nullish(),
});
export type Message = z.infer<typeof messageSchema>;

const toolSchema = z.object({
  type: z.literal('function'),
  function: z.object({
    name: z.string().regex(/^[\w.:-]{1,128}$/, 'expected up to 128 letters, digits and "_.:-"'),
    description: z.string().nullish(),
    parameters: jsonSchemaSchema.nullish(),
    strict: z.boolean().nullish(),
  }),
});
export type Tool = z.infer<typeof toolSchema>;

export const toolsSchema = z
  .array(uncopied(toolSchema))
  .max(MOST_TOOLS)
  .refine(
    (tools) => new Set(tools.map((tool) => tool.function.name)).size === tools.length,
    'two tools have the same name',
  );

const namedSchema = z.object({
  type: z.literal('function'),
  function: z.object({ name: z.string() }),
});

const allowedSchema = z.object({
  type: z.literal('allowed_tools'),
  allowed_tools: z.object({
    mode: z.enum(['auto', 'required']),
    tools: z.array(namedSchema).min(1),
  }),
});

export const toolChoiceSchema = z.union(
  [z.enum(['none', 'auto', 'required']), namedSchema, allowedSchema],
  'expected "none", "auto", "required", a function or "allowed_tools"',
);

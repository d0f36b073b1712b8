import { z } from 'zod';
import { jsonSchemaSchema } from './grammar/format.ts';

const MOST_TOOLS = 128;

const contentSchema = z.union(
  [
    z.string(),
    z
      .array(z.object({ type: z.enum(['text', 'input_text']), text: z.string() }))
      .transform((parts) => parts.map(({ text }) => text).join('')),
  ],
  'expected a string, or parts of the type "text"',
);

const callSchema = z.object({
  id: z.string().nullish(),
  function: z.object({
    name: z.string(),
    arguments: z.union(
      [z.string(), z.looseObject({}).transform((values) => JSON.stringify(values))],
      'expected JSON in a string',
    ),
  }),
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
  .array(toolSchema)
  .max(MOST_TOOLS)
  .refine(
    (tools) => new Set(tools.map((tool) => tool.function.name)).size === tools.length,
    'two tools have the same name',
  );

const namedSchema = z.object({
  type: z.literal('function'),
  function: z.object({ name: z.string() }),
});

export const toolChoiceSchema = z.union(
  [
    z.enum(['none', 'auto', 'required']),
    namedSchema,
    z.object({
      type: z.literal('allowed_tools'),
      allowed_tools: z.object({
        mode: z.enum(['auto', 'required']),
        tools: z.array(namedSchema).min(1),
      }),
    }),
  ],
  'expected "none", "auto", "required", a function or "allowed_tools"',
);

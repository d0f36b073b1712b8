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

const imageSchema = z.object({ url: z.string(), detail: z.string().nullish() });
const partSchema = z.discriminatedUnion('type', [
  z.object({ type: z.enum(['text', 'input_text']), text: z.string() }),
  // Some clients give the URL alone.
  z.object({ type: z.literal('image_url'), image_url: z.union([imageSchema, z.string()]) }),
]);
const contentSchema = z.union(
  [z.string(), z.array(partSchema)],
  'expected a string, or parts of the types "text" and "image_url"',
);

/** A picture of a message. */
export interface Attachment extends z.infer<typeof imageSchema> {
  /** How much of the message's text comes before it. */
  readonly at: number;
}

function textAndPictures(given: z.infer<typeof contentSchema>): {
  content: string;
  attachments?: Attachment[];
} {
  if (typeof given === 'string') return { content: given };
  let content = '';
  const attachments: Attachment[] = [];
  for (const part of given) {
    if (part.type !== 'image_url') content += part.text;
    else {
      const image = typeof part.image_url === 'string' ? { url: part.image_url } : part.image_url;
      attachments.push({ ...image, at: content.length });
    }
  }
  return attachments.length > 0 ? { content, attachments } : { content };
}

const argumentsSchema = z.union(
  [z.string(), valuesSchema.transform(asWritten)],
  'expected JSON in a string',
);
const callSchema = z.object({
  id: z.string().nullish(),
  function: z.object({ name: z.string(), arguments: argumentsSchema }),
});

const givenMessageSchema = z.looseObject({
  role: z.string().transform((role) => (role === 'developer' ? 'system' : role)),
  content: contentSchema.nullish(),
  tool_calls: z.array(callSchema).nullish(),
  tool_call_id: z.string().nullish(),
});
export type Message = Pick<
  z.infer<typeof givenMessageSchema>,
  'role' | 'tool_calls' | 'tool_call_id'
> &
  Record<string, unknown> &
  ReturnType<typeof textAndPictures>;

/** A message's content becomes one text, and its pictures a list beside that. */
export const messageSchema = givenMessageSchema.transform((given): Message => {
  const message = { ...given };
  delete message.attachments;
  return { ...message, ...textAndPictures(given.content ?? '') };
});

export const toolNameSchema = z
  .string()
  .regex(/^[\w.:-]{1,128}$/, 'expected up to 128 letters, digits and "_.:-"');

const toolSchema = z.object({
  type: z.literal('function'),
  function: z.object({
    name: toolNameSchema,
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

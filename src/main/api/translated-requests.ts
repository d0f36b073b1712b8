// What the dialects share that put a request of their own into the fields of a chat completion.
import { z } from 'zod';
import type { GivenNames } from '../tasks/text/foreign-fields.ts';
import { parseGenerationRequest, type GenerationRequest } from '../tasks/text/request.ts';
import { refuseUnserved, type Unserved } from '../tasks/text/unserved.ts';
import { checkSizeBesidePictures, parseRequest } from './bodies.ts';

const REMEDY = 'See docs/dialects.md.';

export type Part =
  | { readonly type: 'text'; readonly text: string }
  | {
      readonly type: 'image_url';
      readonly image_url: { readonly url: string; readonly detail?: string | null };
    };

export interface ChatMessage {
  readonly role: string;
  readonly content: Part[];
  reasoning_content?: string;
  tool_calls?: { id?: string | null; function: { name: string; arguments: unknown } }[];
  readonly tool_call_id?: string | null;
}

interface FunctionTool {
  readonly name: string;
  readonly description?: string | null;
  readonly parameters?: unknown;
  readonly strict?: boolean | null;
}

/** The model reads all of this, so it gets no field that says nothing. */
export function chatToolOf({ name, description, parameters, strict }: FunctionTool): object {
  const described = {
    name,
    ...(description && { description }),
    ...(parameters instanceof Object && { parameters }),
    ...(strict && { strict }),
  };
  return { type: 'function', function: described };
}

export function textPart(text: string): Part {
  return { type: 'text', text };
}

/** The picture's type is told from its bytes. */
export function picturePart(base64: string): Part {
  return { type: 'image_url', image_url: { url: `data:image/*;base64,${base64}` } };
}

/** Agents send each instruction as a part of its own. Without a gap, one's last word would join the next one's first. */
export function inParagraphs(message: ChatMessage): ChatMessage {
  const content = message.content.flatMap((part, index, parts) =>
    part.type === 'text' && parts[index - 1]?.type === 'text' ? [textPart('\n\n'), part] : [part],
  );
  return { ...message, content };
}

/** The option by which a union of types refuses any other by its name. */
export const NAMING_THE_TYPE = {
  error: ({ input }: { input?: unknown }): string | undefined => {
    const type = input instanceof Object && 'type' in input && input.type;
    if (typeof type !== 'string') return undefined;
    return `the type ${JSON.stringify(type.slice(0, 100))} is not served`;
  },
};

/** A list, for which a text may stand. A union of the two would not say what is wrong within the list. */
export function textOrList<Item extends z.ZodType>(
  item: Item,
  itemOf: (text: string) => object,
): z.ZodType<z.output<Item>[]> {
  const list = z.array(item);
  const described = { ...z.toJSONSchema(list, { io: 'input' }), $schema: undefined };
  return z
    .unknown()
    .meta({ anyOf: [{ type: 'string' }, described] })
    .transform((value) => (typeof value === 'string' ? [itemOf(value)] : value))
    .pipe(list as z.ZodType<z.output<Item>[]>);
}

/** Parses a body, unless it asks for one of the `unserved` fields. */
export function readRequest<Schema extends z.ZodType>(
  schema: Schema,
  body: unknown,
  unserved: Unserved = {},
): z.output<Schema> {
  refuseUnserved(body, unserved);
  return parseRequest(schema, body, 'The request', REMEDY);
}

/** `names` has what the dialect calls each field, for the errors. */
export function generationRequestOf(fields: object, names: GivenNames): GenerationRequest {
  checkSizeBesidePictures(fields);
  return parseGenerationRequest(fields, names);
}

import { z } from 'zod';

export const jsonSchemaSchema = z.record(z.string(), z.unknown(), 'expected a JSON schema');
export type JsonSchema = z.infer<typeof jsonSchemaSchema>;

const tagSchema = z.object({
  type: z.literal('tag').default('tag'),
  begin: z.string(),
  get content(): z.ZodType<Format> {
    return formatSchema;
  },
  end: z.string(),
});

export interface Tag {
  type: 'tag';
  begin: string;
  content: Format;
  end: string;
}

interface Tags {
  tags: Tag[];
  at_least_one?: boolean;
  stop_after_first?: boolean;
}

/**
 * How a call's arguments are spelled:
 * - `json`: `{"a": "x", "b": [1]}`; in `compact` the spaces may be missing
 * - `python`: `(a='x', b=[1])`
 * - `delimited`: `{a:<|"|>x<|"|>,b:[1]}`
 * - `xml`: a `<parameter=a>` for each
 */
export type Notation = 'json' | 'compact' | 'python' | 'delimited' | 'xml';

/** What an answer must look like, in the terms of XGrammar's structural tags. */
export type Format =
  | { type: 'any_text'; excludes?: string[] }
  | { type: 'const_string'; value: string }
  | { type: 'regex'; pattern: string }
  | { type: 'grammar'; grammar: string }
  /** `notation` and `is_loose` are our additions. With that, keywords that can't be enforced are ignored. */
  | { type: 'json_schema'; json_schema: JsonSchema; is_loose?: boolean; notation?: Notation }
  | { type: 'sequence' | 'or'; elements: Format[] }
  | Tag
  | (Tags & { type: 'triggered_tags'; triggers: string[] })
  | (Tags & { type: 'tags_with_separator'; separator: string | Format });

const tags = {
  tags: z.array(tagSchema).min(1),
  at_least_one: z.boolean().optional(),
  stop_after_first: z.boolean().optional(),
};
const triggers = z.array(z.string().min(1)).min(1);

const formatSchema: z.ZodType<Format> = z.lazy(() =>
  z.discriminatedUnion('type', [
    z.object({ type: z.literal('any_text'), excludes: z.array(z.string()).optional() }),
    z.object({ type: z.literal('const_string'), value: z.string() }),
    z.object({ type: z.literal('regex'), pattern: z.string().min(1) }),
    z.object({ type: z.literal('grammar'), grammar: z.string() }),
    z.object({ type: z.literal('json_schema'), json_schema: jsonSchemaSchema }),
    z.object({ type: z.enum(['sequence', 'or']), elements: z.array(formatSchema).min(1) }),
    tagSchema.extend({ type: z.literal('tag') }),
    z.object({ type: z.literal('triggered_tags'), triggers, ...tags }),
    z.object({ type: z.literal('tags_with_separator'), separator: z.string(), ...tags }),
  ]),
);

export const anyOf = (...elements: Format[]): Format => ({ type: 'or', elements });
export const inTurn = (...elements: Format[]): Format => ({ type: 'sequence', elements });
export const exactly = (value: string): Format => ({ type: 'const_string', value });
export const perhaps = (format: Format): Format => anyOf(format, exactly(''));

/** A `format`, or the older form with `structures` and `triggers`. */
export const structuralTagSchema = z
  .object({
    type: z.literal('structural_tag').optional(),
    format: formatSchema.optional(),
    structures: z
      .array(z.object({ begin: z.string(), schema: jsonSchemaSchema, end: z.string() }))
      .min(1)
      .optional(),
    triggers: triggers.optional(),
  })
  .refine(
    ({ format, structures, triggers }) => format ?? (structures && triggers),
    'expected "format", or "structures" and "triggers"',
  );

type StructuralTag = Omit<z.infer<typeof structuralTagSchema>, 'type'>;

export function formatOfTag({ format, structures = [], triggers = [] }: StructuralTag): Format {
  const tags = structures.map(({ begin, schema, end }): Tag => ({
    type: 'tag',
    begin,
    content: { type: 'json_schema', json_schema: schema },
    end,
  }));
  return format ?? { type: 'triggered_tags', triggers, tags };
}

import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { VERSION } from '../../programs/installation.ts';
import { requestSchema } from '../../tasks/text/request.ts';
import { errorReplySchema } from '../replies.ts';
import { OPERATIONS, type Content, type Operation } from './operations.ts';

/** A request is described as clients write it, and a reply as it comes out of its schema. */
type Side = 'input' | 'output';

const COMPONENTS = '#/components/schemas/';

/** The schemas that many routes share, or that refer to themselves. */
const NAMED = new Map<z.ZodType, { name: string; side: Side }>([
  [requestSchema, { name: 'GenerationRequest', side: 'input' }],
  [errorReplySchema, { name: 'Error', side: 'output' }],
]);

function jsonSchemaOf(schema: z.ZodType, io: Side): z.core.JSONSchema.BaseSchema {
  const converted = z.toJSONSchema(schema, {
    io,
    override({ jsonSchema }) {
      // JavaScript's own limits say nothing, and a later version may add a field to any reply.
      if (jsonSchema.maximum === Number.MAX_SAFE_INTEGER) delete jsonSchema.maximum;
      if (jsonSchema.minimum === Number.MIN_SAFE_INTEGER) delete jsonSchema.minimum;
      if (io === 'output' && jsonSchema.additionalProperties === false)
        delete jsonSchema.additionalProperties;
    },
  });
  return { ...converted, $schema: undefined };
}

function mapValues<From, To>(
  record: Readonly<Record<string, From>>,
  convert: (value: From) => To,
): Record<string, To> {
  return Object.fromEntries(Object.entries(record).map(([key, value]) => [key, convert(value)]));
}

function contentOf(content: Content, side: Side): object {
  return mapValues(content, (schema) => {
    const named = schema && NAMED.get(schema);
    if (named) return { schema: { $ref: COMPONENTS + named.name } };
    return { schema: schema ? jsonSchemaOf(schema, side) : {} };
  });
}

/** A schema's own definitions become components too, since references start at the document's root. */
function namedSchemas(): object {
  const entries = [...NAMED].flatMap(([schema, { name, side }]) => {
    const text = JSON.stringify(jsonSchemaOf(schema, side)).replaceAll(
      '#/$defs/',
      COMPONENTS + name,
    );
    const { $defs = {}, ...rest } = JSON.parse(text) as z.core.JSONSchema.BaseSchema;
    return Object.entries({ '': rest, ...$defs }).map(([key, part]) => [name + key, part] as const);
  });
  return Object.fromEntries(entries);
}

function fieldsOf(schema: z.ZodObject | undefined): Record<string, object> {
  return mapValues<z.ZodType, object>(schema?.shape ?? {}, (field) => ({
    description: field.description,
    required: !field.safeParse(undefined).success,
    schema: jsonSchemaOf(field, 'input'),
  }));
}

function describe(tag: string, operation: Operation): object {
  const { method, path, summary, body, reply, failure = errorReplySchema } = operation;
  const inPath = path.match(/(?<=\{)\w+/g)?.map((name) => [name, z.string()] as const) ?? [];
  const places = {
    path: z.object(Object.fromEntries(inPath)),
    query: operation.query,
    header: operation.headers,
  };
  return {
    tags: [tag],
    summary,
    operationId: `${method}${path}`.replace(/\W+/g, '_').replace(/_$/, ''),
    parameters: Object.entries(places).flatMap(([place, schema]) =>
      Object.entries(fieldsOf(schema)).map(([name, field]) => ({ name, in: place, ...field })),
    ),
    requestBody: body && { required: true, content: contentOf(body, 'input') },
    responses: {
      200: {
        description: 'Success',
        headers: operation.replyHeaders && fieldsOf(operation.replyHeaders),
        content: contentOf(reply, 'output'),
      },
      default: {
        description: 'Failure',
        content: contentOf({ 'application/json': failure }, 'output'),
      },
    },
  };
}

/** Made from the schemas that the routes themselves parse with, or are typed by. */
function openApiDocument(): object {
  const paths: Record<string, object> = {};
  for (const [tag, operations] of Object.entries(OPERATIONS)) {
    for (const operation of operations) {
      const { path, method } = operation;
      paths[path] = { ...paths[path], [method]: describe(tag, operation) };
    }
  }
  return {
    openapi: '3.1.0',
    info: { title: 'Stagecoach', version: VERSION },
    paths,
    components: {
      schemas: namedSchemas(),
      securitySchemes: { api_key: { type: 'http', scheme: 'bearer' } },
    },
    // A key is needed only where one is set.
    security: [{}, { api_key: [] }],
  };
}

export function openApiRoute(app: FastifyInstance): void {
  let document: object | undefined;
  app.get('/openapi.json', () => (document ??= openApiDocument()));
}

// GET /openapi.json. Each route describes itself with `documented`, by the schemas that it parses
// with or is typed by. Fastify is not given those schemas: it would then validate and serialise with
// them, which would change our error messages and the bytes of replies.
import Fastify, { type FastifyContextConfig, type FastifyInstance } from 'fastify';
import { z } from 'zod';
import { VERSION } from '../programs/installation.ts';
import { requestSchema } from '../tasks/text/request.ts';
import { errorReplySchema } from './responses.ts';

/** The schema of a JSON body, or else a schema for each media type. */
type Content = z.ZodType | Readonly<Record<string, z.ZodType>>;

interface Operation {
  readonly summary: string;
  /** The path to show, for a route whose own path has a wildcard. */
  readonly path?: string;
  readonly query?: z.ZodObject;
  readonly headers?: z.ZodObject;
  readonly body?: Content;
  readonly reply?: Content;
  readonly replyHeaders?: z.ZodObject;
  /** For a route whose errors do not have OpenAI's form. */
  readonly failure?: z.ZodType;
}

declare module 'fastify' {
  interface FastifyContextConfig {
    operation?: Operation;
  }
}

export const BYTES = { 'application/octet-stream': z.unknown() };

/** The options that give a route its entry in the document. */
export function documented(
  summary: string,
  details?: Omit<Operation, 'summary'>,
): { config: FastifyContextConfig } {
  return { config: { operation: { summary, ...details } } };
}

/** A request is described as clients write it, and a reply as it comes out of its schema. */
type Side = 'input' | 'output';

/** The schemas that many routes share. The document has each of them once, under this name. */
const SHARED = new Map<z.ZodType, string>([
  [requestSchema, 'GenerationRequest'],
  [errorReplySchema, 'Error'],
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

function contentOf(content: Content, side: Side): object {
  const byType = content instanceof z.ZodType ? { 'application/json': content } : content;
  const entries = Object.entries(byType).map(([type, schema]) => {
    const name = SHARED.get(schema);
    return [type, { schema: name ? { $ref: `${name}#` } : jsonSchemaOf(schema, side) }] as const;
  });
  return { content: Object.fromEntries(entries) };
}

/** An operation in the form that @fastify/swagger reads. */
function swaggerSchemaOf({ summary, query, headers, body, reply, failure }: Operation): object {
  return {
    summary,
    querystring: query && jsonSchemaOf(query, 'input'),
    headers: headers && jsonSchemaOf(headers, 'input'),
    body: body && contentOf(body, 'input'),
    response: {
      200: { description: 'Success', ...contentOf(reply ?? z.unknown(), 'output') },
      default: { description: 'Failure', ...contentOf(failure ?? errorReplySchema, 'output') },
    },
  };
}

function headersOf({ shape }: z.ZodObject<Record<string, z.ZodType>>): object {
  const entries = Object.entries(shape).map(([name, field]) => {
    const { description, ...schema } = jsonSchemaOf(field, 'output');
    return [name, { description, required: !field.safeParse(undefined).success, schema }] as const;
  });
  return Object.fromEntries(entries);
}

export class OpenApi {
  private readonly routes: (Operation & { method: string; url: string; tag: string })[] = [];
  private readonly jsonRoutes: RegExp[] = [];
  private document: Promise<object> | undefined;

  /** Lists the routes that are added to a scope, under one tag. */
  watch(scope: FastifyInstance, tag: string): void {
    scope.addHook('onRoute', ({ method, url, config }) => {
      if (method === 'HEAD') return;
      const operation = config?.operation;
      if (!operation) throw new Error(`The route ${url} is not documented.`);
      this.routes.push({ ...operation, method: String(method), url: operation.path ?? url, tag });
      const { body = {} } = operation;
      if (method === 'POST' && (body instanceof z.ZodType || 'application/json' in body))
        this.jsonRoutes.push(RegExp(`^${url.replace(/:\w+/g, '[^/]+').replace('*', '.+')}$`));
    });
  }

  /** Whether a path is that of a POST route for clients which takes JSON. */
  takesJson(path: string): boolean {
    const isPlain =
      URL.canParse(path, 'http://host') && new URL(path, 'http://host').pathname === path;
    return isPlain && this.jsonRoutes.some((route) => route.test(path));
  }

  serve(app: FastifyInstance): void {
    app.get('/openapi.json', documented('This document'), () => (this.document ??= this.make()));
  }

  /**
   * The plugin costs 3 MB of memory and few people ask for the document. So the plugin is loaded at
   * the first request, into a second Fastify that has the same routes and never listens.
   */
  private async make(): Promise<object> {
    const app = Fastify();
    await app.register(import('@fastify/swagger'), {
      openapi: {
        openapi: '3.1.0',
        info: { title: 'Stagecoach', version: VERSION },
        components: { securitySchemes: { api_key: { type: 'http', scheme: 'bearer' } } },
        // The empty entry says that a key is needed only where one is set.
        security: [{}, { api_key: [] }],
      },
      convertConstToEnum: false,
      refResolver: { buildLocalReference: ({ $id }) => $id as string },
    });
    for (const [schema, $id] of SHARED) app.addSchema({ ...jsonSchemaOf(schema, 'input'), $id });
    for (const { method, url, tag, ...operation } of this.routes) {
      const operationId = `${method.toLowerCase()}${url}`.replace(/\W+/g, '_');
      const schema = { ...swaggerSchemaOf(operation), tags: [tag], operationId };
      const config = { swaggerTransform: () => ({ schema, url }) };
      app.route({ method, url, config, handler: () => null });
    }
    await app.ready();
    const document = app.swagger();
    // Added afterwards, because the plugin can't say that a reply's header is required.
    for (const { method, url, replyHeaders } of this.routes) {
      const success = document.paths?.[url]?.[method === 'GET' ? 'get' : 'post']?.responses[200];
      if (success && replyHeaders) Object.assign(success, { headers: headersOf(replyHeaders) });
    }
    return document;
  }
}

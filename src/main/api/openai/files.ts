// OpenAI's /v1/files, for the inputs and results of batches.
import fs from 'node:fs';
import multipart from '@fastify/multipart';
import type { FastifyInstance, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { formatSize, KIB } from '../../../shared/sizes.ts';
import { invalid, parseRequest } from '../bodies.ts';
import { BYTES, documented } from '../openapi.ts';
import {
  FILE_LIMITS,
  fileSchema,
  type FileStore,
  type Received,
  type StoredFile,
} from './file-store.ts';

export const lifetimeSchema = z.object({
  anchor: z.literal('created_at').optional(),
  seconds: z.coerce.number().int().min(3600).max(FILE_LIMITS.seconds).optional(),
});

const formSchema = z.object({
  purpose: z.literal('batch', 'only files for "batch" are kept'),
  'expires_after[anchor]': lifetimeSchema.shape.anchor,
  'expires_after[seconds]': lifetimeSchema.shape.seconds,
});

const querySchema = z.object({
  after: z.string().optional(),
  limit: z.coerce.number().int().min(1).max(FILE_LIMITS.count).default(FILE_LIMITS.count),
  order: z.enum(['asc', 'desc']).default('desc'),
  purpose: z.string().optional(),
});

/** Lists show a client only what it has made. Nobody can guess an id, so one works from anywhere. */
export function clientOf({ ip, headers }: FastifyRequest): string {
  return `${ip} ${headers.origin ?? ''}`;
}

/** Leaves out whose it is. */
const describe = (file: StoredFile): z.infer<typeof fileSchema> => fileSchema.parse(file);

export function pageSchemaOf(item: z.ZodType): z.ZodType {
  const id = z.string().nullable();
  const ends = { first_id: id, last_id: id, has_more: z.boolean() };
  return z.object({ object: z.literal('list'), data: z.array(item), ...ends });
}

/** One page of a list. A client may have deleted the item that it goes on after, so the list then starts anew. */
export function pageOf(
  all: readonly { id: string }[],
  { after, limit }: { after?: string; limit: number },
): object {
  const start = all.findIndex(({ id }) => id === after) + 1;
  const data = all.slice(start, start + limit);
  const ends = { first_id: data[0]?.id ?? null, last_id: data.at(-1)?.id ?? null };
  return { object: 'list', data, ...ends, has_more: start + limit < all.length };
}

async function upload(request: FastifyRequest, files: FileStore): Promise<StoredFile> {
  if (!request.isMultipart())
    throw invalid('The body is no form.', 'Send multipart/form-data with "file" and "purpose".');
  const mostBytes = Math.min(
    Number(request.headers['content-length'] ?? Infinity),
    FILE_LIMITS.bytes,
  );
  files.checkRoom(mostBytes);
  const fields: Record<string, unknown> = {};
  let file: (Received & { filename: string }) | undefined;
  try {
    const limits = { fileSize: FILE_LIMITS.bytes, files: 1, fields: 16, fieldSize: KIB };
    for await (const part of request.parts({ limits })) {
      if (part.type === 'field') {
        fields[part.fieldname] = part.value;
        continue;
      }
      const filename = (part.filename as string | undefined)?.slice(0, 255) ?? '';
      file = { ...(await files.receive(part.file, mostBytes)), filename };
      if (!part.file.truncated) continue;
      const message = `The file is larger than ${formatSize(FILE_LIMITS.bytes)}.`;
      throw new StagecoachError('media_too_large', message, 'Split it.', 'file');
    }
    if (!file) throw invalid('The form has no file.', undefined, 'file');
    const form = parseRequest(formSchema, fields, 'The form');
    const { filename, ...received } = file;
    const facts = { filename, purpose: form.purpose, client: clientOf(request) };
    return files.add(received, facts, form['expires_after[seconds]']);
  } catch (error) {
    if (file) files.delete(file.id);
    throw error;
  }
}

export function fileRoutes(
  app: FastifyInstance,
  files: FileStore,
  onDeleted: () => Promise<void>,
): void {
  type ById = { Params: { id: string } };
  void app.register(multipart);
  const body = { 'multipart/form-data': formSchema.extend({ file: z.string() }) };
  const { config } = documented("Stores a batch's input", { body, reply: fileSchema });
  app.post('/v1/files', { config: { ...config, streamsBody: true } }, (request) =>
    upload(request, files).then(describe),
  );
  const listing = { query: querySchema, reply: pageSchemaOf(fileSchema) };
  app.get('/v1/files', documented('The files', listing), (request) => {
    const { order, purpose, ...page } = parseRequest(querySchema, request.query, 'The query');
    const all = files
      .list()
      .filter(
        (file) => file.client === clientOf(request) && file.purpose === (purpose ?? file.purpose),
      )
      .map(describe);
    return pageOf(order === 'asc' ? all.reverse() : all, page);
  });
  app.get<ById>('/v1/files/:id', documented('One file', { reply: fileSchema }), ({ params }) =>
    describe(files.get(params.id)),
  );
  const content = documented("A file's content", { reply: BYTES });
  app.get<ById>('/v1/files/:id/content', content, ({ params }, reply) => {
    const { id, bytes } = files.get(params.id);
    // A client's file must never become a page of this origin.
    reply.type('application/octet-stream');
    reply.headers({ 'content-length': bytes, 'x-content-type-options': 'nosniff' });
    return reply.send(fs.createReadStream(files.pathOf(id)));
  });
  app.delete<ById>('/v1/files/:id', documented('Deletes a file'), async ({ params }) => {
    const { id } = files.get(params.id);
    files.delete(id);
    await onDeleted();
    return { id, object: 'file', deleted: true };
  });
}

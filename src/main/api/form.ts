// Bodies of the type multipart/form-data, in which OpenAI's clients send files.
import { Busboy } from '@fastify/busboy';
import type { FastifyRequest } from 'fastify';
import { messageOf } from '../../shared/errors.ts';
import { bytesOfBody, invalid } from './bodies.ts';

const MOST_PARTS = 256;
const REMEDY = 'Send a form, as "curl -F file=@FILE" does.';

/**
 * A form's texts and files by their names, for a route that takes bytes. A name that ends in `[]` gives a
 * list, under the name without that. An empty text counts as left out.
 */
export async function readForm(request: FastifyRequest): Promise<Record<string, unknown>> {
  const parts = await partsOf(request).catch((error: unknown) => {
    throw invalid(`The body is no whole multipart/form-data: ${messageOf(error)}.`, REMEDY);
  });
  const fields = new Map<string, unknown>();
  for (const [given, content] of parts.filter(([, content]) => content !== '')) {
    const name = given.replace(/\[\]$/, '');
    const value = typeof content === 'string' ? content : Buffer.concat(content);
    const earlier = fields.get(name) ?? [];
    if (name === given && fields.has(name))
      throw invalid(`The form has "${name}" twice.`, 'Send one.', name);
    fields.set(name, name === given ? value : [earlier, value].flat());
  }
  return Object.fromEntries(fields);
}

type Part = [name: string, content: string | Buffer[]];

function partsOf(request: FastifyRequest): Promise<Part[]> {
  return new Promise((resolve, reject) => {
    const parts: Part[] = [];
    const headers = { 'content-type': request.headers['content-type'] ?? '' };
    new Busboy({ headers, limits: { parts: MOST_PARTS } })
      .on('field', (name = '', text) => parts.push([name, text]))
      .on('file', (name = '', stream) => {
        const chunks: Buffer[] = [];
        parts.push([name, chunks]);
        stream.on('data', (chunk: Buffer) => chunks.push(chunk)).on('error', reject);
      })
      .on('partsLimit', () => reject(new Error(`it has over ${MOST_PARTS} parts`)))
      .on('error', reject)
      .on('finish', () => resolve(parts))
      .end(bytesOfBody(request));
  });
}

// Bodies of the type multipart/form-data, in which OpenAI's clients send a recording.
import type { MultipartFile } from '@fastify/multipart';
import type { FastifyRequest } from 'fastify';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { formatSize, KIB } from '../../shared/sizes.ts';
import { BODY_LIMITS, invalid } from './bodies.ts';

const LIMITS = { files: 1, fileSize: BODY_LIMITS.tensors, fields: 32, fieldSize: 128 * KIB };
const REMEDY = 'Send a form with one file, as "curl -F file=@FILE" does.';

/** Counts bytes as held by the request, or returns the error that refuses them. */
type Hold = (bytes: number) => StagecoachError | undefined;

/**
 * A form's texts and its file by their names, for a route with `streamsBody`. A name that ends in `[]`
 * gives a list, under the name without that. An empty text counts as left out.
 */
export async function readForm(
  request: FastifyRequest,
  hold: Hold,
): Promise<Record<string, unknown>> {
  if (!request.isMultipart()) throw invalid('The body is no form.', REMEDY);
  const fields = new Map<string, unknown>();
  try {
    for await (const part of request.parts({ limits: LIMITS })) {
      const value = part.type === 'file' ? await bytesOf(part, hold) : part.value;
      const refusal = part.type === 'field' && hold(String(value).length);
      if (refusal) throw refusal;
      const name = part.fieldname.replace(/\[\]$/, '');
      const isList = name !== part.fieldname;
      if (!isList && fields.has(name))
        throw invalid(`The form has "${name}" twice.`, 'Send one.', name);
      if (value !== '') fields.set(name, isList ? [fields.get(name) ?? [], value].flat() : value);
    }
  } catch (error) {
    if (error instanceof StagecoachError) throw error;
    throw invalid(`The form can't be read: ${messageOf(error)}.`, REMEDY);
  }
  return Object.fromEntries(fields);
}

async function bytesOf({ file }: MultipartFile, hold: Hold): Promise<Buffer> {
  const chunks: Buffer[] = [];
  for await (const chunk of file as AsyncIterable<Buffer>) {
    const refusal = hold(chunk.length);
    if (refusal) throw refusal;
    chunks.push(chunk);
  }
  if (!file.truncated) return Buffer.concat(chunks);
  const message = `The file is larger than ${formatSize(LIMITS.fileSize)}.`;
  const remedy = 'Compress it, as MP3 or Opus, or use "stagecoach run".';
  throw new StagecoachError('media_too_large', message, remedy, 'file');
}

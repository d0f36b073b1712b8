// Reads the JSON of Hugging Face's inference API, which comes from clients and from lines of batches.
import { z } from 'zod';
import { parseOrThrow } from '../../shared/errors.ts';
import type { Task } from './task.ts';

const payloadSchema = z.object({
  inputs: z.unknown().refine((inputs) => inputs != null, 'it is missing'),
  parameters: z.looseObject({}).nullish(),
  stream: z.literal(false, 'this route does not stream').nullish(),
});

/** Only the owner's commands may name a path, so a file in JSON is always its bytes. */
const fileSchema = z
  .string('expected a file in base64')
  .transform((text) => text.replace(/^data:[^,]{0,200};base64,/, ''))
  .refine((text) => !/[^\w+/=\s-]/.test(text), 'expected a file in base64; nothing is fetched')
  .transform((text) => Buffer.from(text, 'base64'));
const filesSchema = z.object({ inputs: z.array(fileSchema) });

const FAILURE = {
  code: 'invalid_request',
  subject: 'The request',
  remedy: 'Send {"inputs": …, "parameters": {…}}; see docs/tasks.md.',
} as const;

export interface Payload {
  readonly inputs: readonly unknown[];
  readonly parameters?: Readonly<Record<string, unknown>>;
  /** Whether it held a list of inputs, and not one. */
  readonly isList: boolean;
}

export function readPayload({ takes }: Pick<Task, 'takes'>, json: unknown): Payload {
  const { inputs: given, parameters } = parseOrThrow(payloadSchema, json, FAILURE);
  const isList = Array.isArray(given);
  const listed = { inputs: isList ? given : [given] };
  const { inputs } = takes === 'text' ? listed : parseOrThrow(filesSchema, listed, FAILURE);
  return { inputs, parameters: parameters ?? undefined, isList };
}

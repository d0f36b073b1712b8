// What every route needs in order to answer: errors with their HTTP status, and streams.
import type { FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import {
  asStagecoachError,
  codeOf,
  messageOf,
  StagecoachError,
  type ErrorCode,
} from '../../shared/errors.ts';
import { formatSize } from '../../shared/sizes.ts';
import { onAbort } from '../../shared/waiting.ts';
import { currentBatch } from '../placement/batch-context.ts';
import { invalid } from './bodies.ts';

const STATUSES: Partial<Record<ErrorCode, number>> = {
  invalid_request: 400,
  unsupported_field: 400,
  wrong_model_kind: 400,
  context_exceeded: 400,
  no_chat_template: 400,
  text_program_failed: 400,
  media_unreadable: 400,
  constraint_invalid: 400,
  path_escapes_model: 400,
  unauthorized: 401,
  forbidden: 403,
  not_found: 404,
  model_not_found: 404,
  unknown_sequence: 409,
  media_too_large: 413,
  constraint_unmet: 422,
  too_many_requests: 429,
  storage_full: 507,
  budget_exceeds_device: 503,
  no_route: 503,
  no_runnable_device: 503,
  lease_refused: 503,
  peer_failed: 503,
  forward_failed: 503,
  download_failed: 503,
  spot_check_failed: 503,
  stage_closed: 503,
  cancelled: 503,
};

/** OpenAI's form of an error. A dialect that has no form of its own uses it. */
export const errorReplySchema = z.object({
  error: z.object({
    message: z.string(),
    type: z.string(),
    param: z.string().nullable(),
    code: z.string(),
  }),
});
export type ErrorReply = z.infer<typeof errorReplySchema>;

export function statusOf({ code }: StagecoachError): number {
  return STATUSES[code] ?? 500;
}

export function errorReply(error: StagecoachError): ErrorReply {
  const status = statusOf(error);
  const type =
    status >= 500 ? 'server_error' : status === 429 ? 'rate_limit_error' : 'invalid_request_error';
  return {
    error: { message: error.describe(), type, param: error.param ?? null, code: error.code },
  };
}

/** Gives the reply the status and the headers of a failure, and returns the body to send. */
export function failWith(
  thrown: unknown,
  request: FastifyRequest,
  reply: FastifyReply,
): ErrorReply {
  // Fastify's own refusals, such as that of a body which is too large, carry their status.
  // It also puts a 400 on any error of ours that comes while it reads a body, which doesn't count.
  const isFastifys = thrown instanceof Error && !(thrown instanceof StagecoachError);
  const fastifyStatus = isFastifys && 'statusCode' in thrown ? Number(thrown.statusCode) : 500;
  let error = fastifyStatus < 500 ? invalid(`${messageOf(thrown)}.`) : asStagecoachError(thrown);
  if (codeOf(thrown) === 'FST_ERR_CTP_BODY_TOO_LARGE') {
    const limit = formatSize(request.routeOptions.bodyLimit);
    const message = `The body is larger than the ${limit} that this route takes.`;
    error = invalid(message, 'Send less in one request.');
  }
  const status = fastifyStatus < 500 ? fastifyStatus : statusOf(error);
  if (status === 401) reply.header('www-authenticate', 'Bearer');
  if (status === 429) reply.header('retry-after', '1');
  reply.code(status);
  return errorReply(error);
}

/** A client that reads nothing for this long is cut off, because it ties up a slot or memory. */
export const READ_TIMEOUT_MS = 60_000;

/** Aborts when the client goes away, or the batch that has sent the request is stopped. */
export function clientGone(reply: FastifyReply): AbortSignal {
  const controller = new AbortController();
  if (reply.raw.destroyed) controller.abort();
  const stopListening = onAbort(currentBatch()?.signal, () => controller.abort());
  reply.raw.once('close', () => {
    stopListening();
    controller.abort();
  });
  return controller.signal;
}

/** Takes the reply over from Fastify, and sends its headers. */
export function startStream(reply: FastifyReply, contentType: string): void {
  reply.hijack();
  reply.raw.writeHead(200, { 'content-type': contentType, 'cache-control': 'no-store' });
  reply.raw.flushHeaders();
}

/** Writes to a stream. Resolves when the socket can take more, or the client has gone. */
export async function write({ raw }: FastifyReply, data: string | Uint8Array): Promise<void> {
  if (raw.destroyed || raw.write(data)) return;
  await new Promise<void>((resolve) => {
    const timer = setTimeout(() => raw.destroy(), READ_TIMEOUT_MS);
    const done = (): void => {
      clearTimeout(timer);
      raw.off('drain', done).off('close', done);
      resolve();
    };
    raw.on('drain', done).on('close', done);
  });
}

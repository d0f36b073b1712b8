import type { FastifyReply, FastifyRequest } from 'fastify';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import { formatSize } from '../../shared/sizes.ts';
import { httpError, type HttpError } from './http-errors.ts';

/** What a failed request is answered with. Sets the headers that belong to its status. */
export function failureOf(
  thrown: unknown,
  request: FastifyRequest,
  reply: FastifyReply,
): HttpError {
  if (codeOf(thrown) === 'FST_ERR_CTP_BODY_TOO_LARGE') {
    const { bodyLimit } = request.routeOptions;
    const message = `The body is larger than the ${formatSize(bodyLimit)} that this route takes.`;
    const error = new StagecoachError('invalid_request', message, 'Send less in one request.');
    return { ...httpError(error), status: 413 };
  }
  const failure = httpError(thrown);
  if (failure.status === 401) reply.header('www-authenticate', 'Bearer');
  if (failure.status === 429) reply.header('retry-after', '1');
  return failure;
}

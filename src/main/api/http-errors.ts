import {
  asStagecoachError,
  messageOf,
  StagecoachError,
  type ErrorCode,
} from '../../shared/errors.ts';

const STATUSES: Partial<Record<ErrorCode, number>> = {
  invalid_request: 400,
  unsupported_field: 400,
  wrong_model_kind: 400,
  context_exceeded: 400,
  no_chat_template: 400,
  text_program_failed: 400,
  constraint_invalid: 400,
  path_escapes_model: 400,
  unauthorized: 401,
  forbidden: 403,
  not_found: 404,
  model_not_found: 404,
  unknown_sequence: 409,
  constraint_unmet: 422,
  too_many_requests: 429,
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

export interface HttpError {
  readonly status: number;
  readonly body: { error: { message: string; type: string; param: string | null; code: string } };
}

/** An error in OpenAI's form. */
export function httpError(thrown: unknown): HttpError {
  // Fastify's own refusals: a body that is too large, or no JSON.
  const isFastifys = thrown instanceof Error && !(thrown instanceof StagecoachError);
  const own = isFastifys && 'statusCode' in thrown ? Number(thrown.statusCode) : 500;
  const error =
    own < 500
      ? new StagecoachError('invalid_request', `${messageOf(thrown)}.`, 'See docs/api.md.')
      : asStagecoachError(thrown);
  const status = own < 500 ? own : (STATUSES[error.code] ?? 500);
  const type =
    status >= 500 ? 'server_error' : status === 429 ? 'rate_limit_error' : 'invalid_request_error';
  return {
    status,
    body: {
      error: { message: error.describe(), type, param: error.param ?? null, code: error.code },
    },
  };
}

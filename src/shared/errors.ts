import { z } from 'zod';

export type ErrorCode =
  // What was asked for
  | 'invalid_request'
  | 'invalid_setting'
  | 'unsupported_field'
  | 'model_not_found'
  | 'wrong_model_kind'
  | 'context_exceeded'
  | 'no_chat_template'
  | 'text_program_failed'
  | 'media_unreadable'
  | 'media_too_large'
  | 'constraint_invalid'
  | 'constraint_unmet'
  | 'cancelled'
  | 'consent_needed'
  | 'output_in_use'
  | 'unauthorized'
  | 'forbidden'
  | 'not_found'
  // Files and import
  | 'file_unreadable'
  | 'file_damaged'
  | 'config_unreadable'
  | 'weight_format_unsupported'
  | 'architecture_unsupported'
  | 'manifest_invalid'
  | 'manifest_needed'
  | 'choice_needed'
  | 'path_escapes_model'
  | 'download_failed'
  | 'disk_full'
  | 'storage_full'
  // The host and its home
  | 'home_busy'
  | 'home_in_use'
  | 'home_too_new'
  | 'wrong_build'
  | 'host_running'
  | 'host_unreachable'
  | 'address_unavailable'
  // A server that `query` asks
  | 'server_refused'
  | 'stream_cut'
  | 'timed_out'
  // Placement
  | 'no_runnable_device'
  | 'budget_exceeds_device'
  | 'execution_provider_declined_graph'
  | 'numeric_gate_failed'
  | 'device_lost'
  | 'no_route'
  // Workers
  | 'bad_frame'
  | 'worker_failed'
  | 'stage_closed'
  | 'runtime_error'
  | 'no_free_slot'
  | 'stale_epoch'
  | 'unknown_sequence'
  | 'too_many_requests'
  // The network
  | 'invite_invalid'
  | 'invite_refused'
  | 'no_network'
  | 'already_in_network'
  | 'lease_refused'
  | 'graph_refused'
  | 'peer_failed'
  | 'forward_failed'
  | 'run_too_long'
  | 'spot_check_failed'
  | 'duplicate_identity'
  | 'own_address'
  | 'version_mismatch'
  | 'no_relay'
  | 'internal_error';

export const errorBodySchema = z.object({
  code: z.string().max(100).catch('runtime_error'),
  message: z.string().catch('The other side gave no reason.'),
  remedy: z.string().catch(''),
  proposal: z.unknown().optional(),
});
export type ErrorBody = z.infer<typeof errorBodySchema>;

/** A failure that a person can act on: what happened, with its numbers, and what to do. */
export class StagecoachError extends Error {
  override readonly name = 'StagecoachError';

  constructor(
    readonly code: ErrorCode,
    message: string,
    readonly remedy: string,
    /** The request field at fault, where there is one. */
    readonly param?: string,
    /** With `manifest_needed`, a manifest to confirm or edit; with `choice_needed`, the choices. */
    readonly proposal?: unknown,
  ) {
    super(message);
  }

  /** Revives an error that another process sent. Codes that we don't know pass through. */
  static fromBody(body: unknown, param?: string): StagecoachError {
    const { code, message, remedy, proposal } = errorBodySchema.parse(
      body instanceof Object ? body : {},
    );
    return new StagecoachError(code as ErrorCode, message, remedy, param, proposal);
  }

  toBody(): ErrorBody {
    return { code: this.code, message: this.message, remedy: this.remedy, proposal: this.proposal };
  }

  /** Message and remedy as one text. */
  describe(): string {
    return `${this.message} ${this.remedy}`.trim();
  }
}

/** A failure at the end of a long wait. It is not retried, since that would repeat the wait. */
export class Overdue extends StagecoachError {}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The code of a system error, such as `ENOENT`, or of one of ours. */
export function codeOf(error: unknown): unknown {
  return error instanceof Object && 'code' in error ? error.code : undefined;
}

/** Whether the system failed a call, as opposed to a library that found fault with a file. */
export function isSystemError(error: unknown): boolean {
  return error instanceof Object && 'syscall' in error;
}

const PATH_FAULTS = /^(ENOENT|ENOTDIR|EISDIR|EEXIST|ELOOP|ENAMETOOLONG|EACCES|EPERM)$/;

export function asStagecoachError(error: unknown): StagecoachError {
  if (error instanceof StagecoachError) return error;
  if (error instanceof Error && error.name === 'AbortError') {
    return new StagecoachError('cancelled', 'The request was cancelled.', '');
  }
  if (codeOf(error) === 'ENOSPC')
    return new StagecoachError('disk_full', 'The disk is full.', 'Free some space and retry.');
  const message = `${messageOf(error)}.`;
  return PATH_FAULTS.test(String(codeOf(error)))
    ? new StagecoachError('file_unreadable', message, 'Check the path and its permissions.')
    : new StagecoachError('internal_error', message, 'Try again; if it recurs, report it.');
}

/** Puts a broken limit into words, where zod would write ">=1". Other faults keep zod's message. */
export function limitInWords(issue: z.core.$ZodRawIssue): string | undefined {
  if (issue.code !== 'too_small' && issue.code !== 'too_big') return undefined;
  const [limit, inclusive, exclusive] =
    issue.code === 'too_small'
      ? [issue.minimum, 'at least', 'more than']
      : [issue.maximum, 'at most', 'less than'];
  const bound = `${issue.exact ? 'exactly' : issue.inclusive ? inclusive : exclusive} ${limit}`;
  if (issue.origin !== 'string' && issue.origin !== 'array') return `it must be ${bound}`;
  const unit = issue.origin === 'string' ? 'character' : 'item';
  return `it must have ${bound} ${unit}${limit === 1 ? '' : 's'}`;
}

/** Unless it is told to stop, zod keeps an issue for each wrong item, of which a list can have millions. */
export const UP_TO_FIRST_FAULT = { error: limitInWords, abortEarly: true };

/** Parses `value`, or throws an error that names the first field at fault. */
export function parseOrThrow<Schema extends z.ZodType>(
  schema: Schema,
  value: unknown,
  failure: { code: ErrorCode; subject: string; remedy: string },
): z.output<Schema> {
  let issue: { path: PropertyKey[]; message: string } | undefined;
  try {
    const result = schema.safeParse(value, UP_TO_FIRST_FAULT);
    if (result.success) return result.data;
    issue = result.error.issues[0];
  } catch (error) {
    // `readonly` freezes even what it has refused, and bytes can't be frozen.
    if (!(error instanceof TypeError)) throw error;
    issue = { path: [], message: `a field has the wrong type (${error.message})` };
  }
  const field = issue?.path.map(String).join('.') ?? '';
  throw new StagecoachError(
    failure.code,
    `${failure.subject} is not valid${field ? ` at "${field}"` : ''}: ${issue?.message ?? ''}.`,
    failure.remedy,
    field || undefined,
  );
}

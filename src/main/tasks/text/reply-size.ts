import { sum } from '../../../shared/lists.ts';
import { scoringOf, type BytesOf } from './logprobs.ts';
import type { Prompt } from './prompt.ts';
import { invalidField, lengthsOf, type GenerationRequest } from './request.ts';

/** An entry is an echoed token, or one token's log-probability at one place. So many are 70 MB of JSON. */
const MOST_ENTRIES = 2 ** 20;
/** An entry spells its token out, so a long token counts once for each so many bytes. */
const BYTES_PER_ENTRY = 16;

/**
 * Each field is within its own limit, but a reply grows with their product. Throws if the request
 * asks for too much. One that names no length gets the longest that fits.
 */
export async function withinReplyLimit(
  request: GenerationRequest,
  prompts: readonly Prompt[],
  context: number,
  bytesOf: BytesOf,
): Promise<GenerationRequest> {
  const scoring = scoringOf(request);
  const named =
    request.token_ids_logprob.length > 0 ? await bytesOf(request.token_ids_logprob) : [];
  const namedEntries = sum(named.map(({ length }) => Math.ceil(length / BYTES_PER_ENTRY) || 1));
  const perToken = 1 + (scoring?.top ?? 0) + namedEntries;
  const { least, most } = lengthsOf(request);
  const length = scoring ? Math.max(least, most === Infinity ? 1 : most) : 0;
  const echoed = request.echo ? sum(prompts.map(({ ids }) => ids.length)) : 0;
  const tokens = echoed + sum(prompts.map(({ ids }) => Math.min(length, context - ids.length)));
  const entries = request.n * tokens * perToken;
  if (entries > MOST_ENTRIES) {
    throw invalidField(
      request.n > 1 ? 'n' : request.echo ? 'echo' : 'max_tokens',
      `The reply would have ${entries} entries, and the limit is ${MOST_ENTRIES}: "n" is ${request.n}, ` +
        `"echo" and "max_tokens" make ${tokens} tokens, and "logprobs" and "token_ids_logprob" ${perToken} entries for each.`,
    );
  }
  if (!scoring || most !== Infinity) return request;
  const room = Math.floor((MOST_ENTRIES / request.n / perToken - echoed) / prompts.length);
  return { ...request, max_completion_tokens: Math.max(room, least) };
}

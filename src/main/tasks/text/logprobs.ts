import { isUtf8 } from 'node:buffer';
import type { Score, Scoring } from '../../../shared/decoder/step.ts';
import { sum } from '../../../shared/lists.ts';
import type { Prompt } from './prompt.ts';
import { invalidField, lengthsOf, type GenerationRequest } from './request.ts';

/** An entry is an echoed token, or one token's log-probability at one place. The limit makes 70 MB of JSON. */
const MOST_ENTRIES = 2 ** 20;
/** An entry spells its token out, so a long token counts as one entry for every 16 bytes. */
const BYTES_PER_ENTRY = 16;

interface RatedToken {
  readonly id: number;
  readonly token: string;
  readonly bytes: number[];
  /** Null for a prompt's first token, which follows nothing. */
  readonly logprob: number | null;
}

/** A token of a text, with what else could have stood in its place. */
export interface TokenLogprobs extends RatedToken {
  readonly top_logprobs: RatedToken[];
  readonly token_ids_logprobs?: RatedToken[];
  /** Where it starts in the text, in code points. */
  readonly offset: number;
}

export type BytesOf = (ids: number[]) => Promise<number[][]>;

/** What the head is to report of each token, or undefined if the request wants nothing. */
export function scoringOf(request: GenerationRequest): Scoring | undefined {
  const { logprobs, token_ids_logprob: named } = request;
  const top =
    request.top_logprobs ??
    request.top_logprobs_num ??
    (typeof logprobs === 'number' ? logprobs : 0);
  const isWanted =
    (logprobs ?? false) !== false || request.return_logprob || top > 0 || named.length > 0;
  return isWanted ? { targets: [], top, named } : undefined;
}

/** A token's text. Like OpenAI, we show the bytes of a token that isn't valid UTF-8 by itself. */
function textOf(bytes: number[]): string {
  const buffer = Buffer.from(bytes);
  if (isUtf8(buffer)) return buffer.toString();
  return `bytes:${buffer.toString('hex').replace(/../g, '\\x$&')}`;
}

export async function describeScore(
  { token, top, named }: Score,
  offset: number,
  bytesOf: BytesOf,
): Promise<TokenLogprobs> {
  const pairs = [token, ...top, ...named];
  const allBytes = await bytesOf(pairs.map(([id]) => id));
  const rate = ([id, logprob]: [number, number], index: number): RatedToken => {
    const bytes = allBytes[index] ?? [];
    return { id, token: textOf(bytes), bytes, logprob };
  };
  const others = pairs.map(rate).slice(1);
  return {
    ...rate(token, 0),
    top_logprobs: others.slice(0, top.length),
    ...(named.length > 0 && { token_ids_logprobs: others.slice(top.length) }),
    offset,
  };
}

export function countCodePoints(text: string): number {
  return text.replace(/[\uDC00-\uDFFF]/g, '').length;
}

/** The entries of an echoed prompt, each with its place in `text`. The first token has no score. */
export async function describePrompt(
  first: number,
  scores: readonly Score[],
  text: string,
  bytesOf: BytesOf,
): Promise<TokenLogprobs[]> {
  const whole = Buffer.from(text);
  const opening: Score = { token: [first, 0], top: [], named: [] };
  const entries: TokenLogprobs[] = [];
  let [position, offset] = [0, 0];
  for (const score of [opening, ...scores]) {
    const entry = await describeScore(score, offset, bytesOf);
    entries.push(score === opening ? { ...entry, logprob: null } : entry);
    // Some tokenizers put a space before a text. A token that the text lacks, such as a start token, has no length.
    const spellings = [entry.bytes, entry.bytes.slice(entry.bytes[0] === 0x20 ? 1 : 0)];
    const found = spellings.find((bytes) =>
      bytes.every((byte, at) => whole[position + at] === byte),
    );
    position += found?.length ?? 0;
    offset += found?.filter((byte) => byte >> 6 !== 0b10).length ?? 0;
  }
  return entries;
}

/**
 * Each field is within its own limit, but a reply grows with their product. Throws if the request
 * asks for too much. A request that names no length gets the longest that fits.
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
  const longest = Math.floor((MOST_ENTRIES / request.n / perToken - echoed) / prompts.length);
  return { ...request, max_completion_tokens: Math.max(longest, least) };
}

import { sum } from '../../shared/lists.ts';
import { CHAT as CHAT_TASK } from '../tasks/chat.ts';
import { COMPLETION } from '../tasks/completion.ts';
import type { Generation } from '../tasks/generator.ts';
import type { FinishedChoice, Growth } from '../tasks/text/choice.ts';
import type { TokenLogprobs } from '../tasks/text/logprobs.ts';
import type { Piece } from '../tasks/text/message-parser.ts';
import type { TextTask } from '../tasks/text/prompt.ts';
import type {
  ChatLogprobs,
  ChoiceBody,
  ChunkBody,
  Delta,
  MetaInfo,
  TextLogprobs,
  Usage,
} from './replies.ts';

/** How chat and plain completions differ on the wire. */
export interface Form {
  readonly idPrefix: string;
  readonly object: string;
  readonly chunkObject: string;
  readonly task: TextTask;
  /** The finish reason of an answer that calls. */
  readonly callReason?: 'tool_calls' | 'function_call';
  readonly whole: (choice: FinishedChoice) => ChoiceBody;
  readonly chunks: (growth: Growth) => ChunkBody[];
  readonly opening?: ChunkBody;
  readonly closing: ChunkBody;
}

/** `hasFunctions` gives the older form, in which a message has one `function_call`. */
function chatForm(hasFunctions: boolean): Form {
  const callsOf = (calls: FinishedChoice['calls']): object =>
    hasFunctions ? { function_call: calls[0]?.function } : { tool_calls: calls };
  const inForm = ({ tool_calls: calls, ...delta }: Delta): Delta =>
    hasFunctions
      ? { ...delta, function_call: calls?.[0]?.function }
      : { ...delta, tool_calls: calls };
  return {
    idPrefix: 'chatcmpl',
    object: 'chat.completion',
    chunkObject: 'chat.completion.chunk',
    task: CHAT_TASK,
    callReason: hasFunctions ? 'function_call' : 'tool_calls',
    whole: ({ content, reasoning, calls, logprobs }) => ({
      message: {
        role: 'assistant',
        content: content === '' && calls.length > 0 ? null : content,
        refusal: null,
        ...(reasoning !== '' && { reasoning_content: reasoning }),
        ...(calls.length > 0 && callsOf(calls)),
      },
      logprobs: logprobs ? chatLogprobs(logprobs) : null,
    }),
    chunks: ({ pieces, logprobs }) =>
      (pieces.length > 0 ? pieces.map(deltaOf) : [{}]).map((delta, index) => ({
        delta: inForm(delta),
        logprobs: index === 0 && logprobs.length > 0 ? chatLogprobs(logprobs) : null,
      })),
    opening: { delta: { role: 'assistant', content: '' }, logprobs: null },
    closing: { delta: {}, logprobs: null },
  };
}

export const CHAT = chatForm(false);
export const CHAT_WITH_FUNCTIONS = chatForm(true);

export const TEXT: Form = {
  idPrefix: 'cmpl',
  object: 'text_completion',
  chunkObject: 'text_completion',
  task: COMPLETION,
  whole: ({ content, logprobs }) => ({
    text: content,
    logprobs: logprobs ? textLogprobs(logprobs) : null,
  }),
  chunks: ({ pieces, logprobs }) => [
    {
      text: pieces.map((piece) => (piece.kind === 'content' ? piece.text : '')).join(''),
      logprobs: logprobs.length > 0 ? textLogprobs(logprobs) : null,
    },
  ],
  closing: { text: '', logprobs: null },
};

function deltaOf(piece: Piece): Delta {
  switch (piece.kind) {
    case 'content':
      return { content: piece.text };
    case 'reasoning':
      return { reasoning_content: piece.text };
    case 'call': {
      const { index, id, name } = piece;
      return { tool_calls: [{ index, id, type: 'function', function: { name, arguments: '' } }] };
    }
    case 'arguments':
      return { tool_calls: [{ index: piece.index, function: { arguments: piece.text } }] };
  }
}

function chatLogprobs(tokens: readonly TokenLogprobs[]): ChatLogprobs {
  return { content: tokens.map((token) => ({ ...token, offset: undefined })), refusal: null };
}

function textLogprobs(tokens: readonly TokenLogprobs[]): TextLogprobs {
  const hasNamed = tokens.some((token) => token.token_ids_logprobs);
  return {
    tokens: tokens.map(({ token }) => token),
    token_ids: tokens.map(({ id }) => id),
    token_logprobs: tokens.map(({ logprob }) => logprob),
    // As OpenAI's, each has the token itself, even if it is not among the likeliest.
    top_logprobs: tokens.map((own) =>
      own.logprob === null
        ? null
        : Object.fromEntries(
            [...own.top_logprobs, own].map(({ token, logprob }) => [token, logprob]),
          ),
    ),
    token_ids_logprobs: hasNamed
      ? tokens.map((token) => token.token_ids_logprobs ?? [])
      : undefined,
    text_offset: tokens.map(({ offset }) => offset),
  };
}

export function usageOf(generation: Generation): Usage {
  const { prompt_tokens, cached_tokens, choices } = generation;
  const completionTokens = sum(choices.map(({ ids }) => ids.length));
  return {
    prompt_tokens,
    completion_tokens: completionTokens,
    total_tokens: prompt_tokens + completionTokens,
    prompt_tokens_details: { cached_tokens },
    completion_tokens_details: {
      reasoning_tokens: sum(choices.map(({ reasoningTokens }) => reasoningTokens)),
    },
  };
}

export function metaOf(generation: Generation): MetaInfo {
  const { route, queue_ms, ttft_ms, total_ms, tokens_per_s } = generation;
  const { guessed_tokens, accepted_tokens } = generation;
  const stages = route.map(({ name, layers, device, peer }) => ({ name, layers, device, peer }));
  return {
    route: stages,
    queue_ms,
    ttft_ms,
    total_ms,
    tokens_per_s,
    guessed_tokens,
    accepted_tokens,
  };
}

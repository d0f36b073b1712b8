// An answer as one of Anthropic's messages: its blocks, and the events by which they grow.
import { randomBytes } from 'node:crypto';
import { z } from 'zod';
import type { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import type { Generation } from '../../tasks/generator.ts';
import type { Growth } from '../../tasks/text/choice.ts';
import { EVENT_STREAM } from '../live-stream.ts';
import { errorReply, errorReplySchema, statusOf, type ErrorReply } from '../responses.ts';
import {
  argumentsIn,
  Blocks,
  namedEvent,
  type AnswerWriter,
  type Block,
} from '../translated-answers.ts';
import type { MessagesRequest } from './request.ts';
import { signatureOf } from './signatures.ts';

const count = z.int().nonnegative();
const contentSchema = z.discriminatedUnion('type', [
  z.object({ type: z.literal('text'), text: z.string() }),
  z.object({ type: z.literal('thinking'), thinking: z.string(), signature: z.string() }),
  z.object({
    type: z.literal('tool_use'),
    id: z.string(),
    name: z.string(),
    input: z.record(z.string(), z.unknown()),
  }),
]);
type Content = z.infer<typeof contentSchema>;

export const messageSchema = z.object({
  id: z.string(),
  type: z.literal('message'),
  role: z.literal('assistant'),
  model: z.string(),
  content: z.array(contentSchema),
  stop_reason: z
    .enum(['end_turn', 'tool_use', 'stop_sequence', 'max_tokens', 'model_context_window_exceeded'])
    .nullable(),
  stop_sequence: z.string().nullable(),
  usage: z.object({
    input_tokens: count.describe('Without those that were read from the cache'),
    cache_read_input_tokens: count,
    cache_creation_input_tokens: count,
    output_tokens: count,
    output_tokens_details: z.object({ thinking_tokens: count }),
  }),
});
type Message = z.infer<typeof messageSchema>;

export const eventSchema = z.looseObject({ type: z.string() });
type Event = z.infer<typeof eventSchema>;

export const failureSchema = errorReplySchema.extend({ type: z.literal('error') });

const ERROR_TYPES: Readonly<Record<number, string>> = {
  401: 'authentication_error',
  403: 'permission_error',
  404: 'not_found_error',
  413: 'request_too_large',
  429: 'rate_limit_error',
  503: 'overloaded_error',
};

export function failureOf({ error }: ErrorReply, status: number): z.infer<typeof failureSchema> {
  const type = ERROR_TYPES[status] ?? (status < 500 ? 'invalid_request_error' : 'api_error');
  // Claude Code shortens its history when it finds these words.
  const lead = error.code === 'context_exceeded' ? 'prompt is too long. ' : '';
  return { type: 'error', error: { ...error, type, message: lead + error.message } };
}

export class MessageWriter implements AnswerWriter<Event> {
  readonly contentType = EVENT_STREAM;
  readonly frame = namedEvent;
  private readonly id = `msg_${randomBytes(12).toString('hex')}`;
  private readonly blocks = new Blocks<Event>({
    begin: (block) => [
      { type: 'content_block_start', index: block.index, content_block: this.contentOf(block) },
    ],
    add: (block, text) => [this.growthOf(block, text)],
    end: (block) => this.end(block),
  });
  private readonly omitsThoughts: boolean;

  constructor(private readonly request: MessagesRequest) {
    this.omitsThoughts = request.thinking?.display === 'omitted';
  }

  /** How much of the prompt is cached is known only at the end, whose usage replaces this one. */
  opening(promptTokens: number): Event[] {
    const message: Message = {
      ...{ id: this.id, type: 'message', role: 'assistant', model: this.request.model },
      ...{ content: [], stop_reason: null, stop_sequence: null },
      usage: usageOf(promptTokens, 0, 0, 0),
    };
    return [{ type: 'message_start', message }];
  }

  heartbeat(): Event {
    return { type: 'ping' };
  }

  growth({ pieces }: Growth): Event[] {
    return this.blocks.add(pieces);
  }

  closing(generation: Generation): Event[] {
    const ended = this.blocks.finish();
    const { stop_reason, stop_sequence, usage } = this.whole(generation);
    const delta = { stop_reason, stop_sequence };
    return [...ended, { type: 'message_delta', delta, usage }, { type: 'message_stop' }];
  }

  failure(error: StagecoachError): Event {
    return failureOf(errorReply(error), statusOf(error));
  }

  whole({ model, choices, prompt_tokens, cached_tokens }: Generation): Message {
    const { finishReason, stopString, ids, reasoningTokens } = at(choices, 0);
    const isContextFull = ids.length < this.request.max_tokens;
    const reasons = {
      tool_calls: 'tool_use',
      stop: stopString === undefined ? 'end_turn' : 'stop_sequence',
      length: isContextFull ? 'model_context_window_exceeded' : 'max_tokens',
    } as const;
    return {
      ...{ id: this.id, type: 'message', role: 'assistant', model },
      content: this.blocks.all.map((block) => this.contentOf(block)),
      stop_reason: reasons[finishReason],
      stop_sequence: stopString ?? null,
      usage: usageOf(prompt_tokens, cached_tokens, ids.length, reasoningTokens),
    };
  }

  private contentOf(block: Block): Content {
    const { text } = block;
    if (block.kind === 'call')
      return { type: 'tool_use', id: block.id, name: block.name, input: argumentsIn(text) ?? {} };
    if (block.kind === 'content') return { type: 'text', text };
    const [thinking, omitted] = this.omitsThoughts ? ['', text] : [text, ''];
    return { type: 'thinking', thinking, signature: text && signatureOf(omitted) };
  }

  private growthOf({ kind, index }: Block, text: string): Event {
    const deltas = {
      content: { type: 'text_delta', text },
      reasoning: { type: 'thinking_delta', thinking: this.omitsThoughts ? '' : text },
      call: { type: 'input_json_delta', partial_json: text },
    };
    return { type: 'content_block_delta', index, delta: deltas[kind] };
  }

  private end(block: Block): Event[] {
    const { index } = block;
    const stop = { type: 'content_block_stop', index };
    const content = this.contentOf(block);
    if (content.type !== 'thinking') return [stop];
    const delta = { type: 'signature_delta', signature: content.signature };
    return [{ type: 'content_block_delta', index, delta }, stop];
  }
}

function usageOf(
  prompt: number,
  cached: number,
  output: number,
  thoughts: number,
): Message['usage'] {
  return {
    input_tokens: prompt - cached,
    cache_read_input_tokens: cached,
    cache_creation_input_tokens: 0,
    output_tokens: output,
    output_tokens_details: { thinking_tokens: thoughts },
  };
}

// An answer as a response: its items, and the events by which they grow.
import { randomBytes } from 'node:crypto';
import { z } from 'zod';
import type { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import type { Generation } from '../../tasks/generator.ts';
import type { Growth } from '../../tasks/text/choice.ts';
import { EVENT_STREAM } from '../live-stream.ts';
import { usageOf } from '../openai/replies.ts';
import {
  argumentsIn,
  Blocks,
  namedEvent,
  type AnswerWriter,
  type Block,
} from '../translated-answers.ts';
import type { Callable, ResponsesRequest } from './request.ts';

const count = z.int().nonnegative();
const statusSchema = z.enum(['in_progress', 'completed', 'incomplete']);
const outputItemSchema = z.looseObject({
  id: z.string(),
  type: z.enum(['reasoning', 'message', 'function_call', 'custom_tool_call']),
  status: statusSchema,
});
type OutputItem = z.infer<typeof outputItemSchema>;

export const responseSchema = z
  .looseObject({
    id: z.string(),
    object: z.literal('response'),
    created_at: count,
    model: z.string(),
    status: z.enum([...statusSchema.options, 'failed']),
    output: z.array(outputItemSchema),
    error: z.object({ code: z.string(), message: z.string() }).nullable(),
    incomplete_details: z.object({ reason: z.literal('max_output_tokens') }).nullable(),
    usage: z
      .object({
        input_tokens: count,
        input_tokens_details: z.object({ cached_tokens: count, cache_write_tokens: count }),
        output_tokens: count,
        output_tokens_details: z.object({ reasoning_tokens: count }),
        total_tokens: count,
      })
      .nullable(),
  })
  .describe("It also repeats the request's settings");
export type Response = z.infer<typeof responseSchema>;

export const eventSchema = z.looseObject({ type: z.string(), sequence_number: count });
type Event = { readonly type: string } & Record<string, unknown>;

const ID_PREFIXES = { reasoning: 'rs', content: 'msg', call: 'fc' };

/** An item's id has that of its response in it, so that a reference to the item can be looked up. */
export function responseIdOf(itemId: string): string {
  return `resp_${itemId.split('_')[1] ?? ''}`;
}

/** Agents shorten their history when they get this code. */
export function inOpenAisWords(code: string): string {
  return code === 'context_exceeded' ? 'context_length_exceeded' : code;
}

const nowS = (): number => Math.floor(Date.now() / 1000);

/** How a block's text lies in its item, and what the events about that are called. */
interface TextForm {
  readonly part: (text: string) => object;
  readonly partEvents: string;
  readonly textEvents: string;
  readonly place: object;
  readonly beside?: object;
}

const CONTENT: TextForm = {
  part: (text) => ({ type: 'output_text', text, annotations: [], logprobs: [] }),
  partEvents: 'response.content_part',
  textEvents: 'response.output_text',
  place: { content_index: 0 },
  beside: { logprobs: [] },
};
const THOUGHTS: TextForm = {
  part: (text) => ({ type: 'reasoning_text', text }),
  partEvents: 'response.content_part',
  textEvents: 'response.reasoning_text',
  place: { content_index: 0 },
};
const SUMMARY: TextForm = {
  part: (text) => ({ type: 'summary_text', text }),
  partEvents: 'response.reasoning_summary_part',
  textEvents: 'response.reasoning_summary_text',
  place: { summary_index: 0 },
};

export class ResponseWriter implements AnswerWriter<Event> {
  readonly contentType = EVENT_STREAM;
  private readonly key = randomBytes(20).toString('hex');
  private readonly blocks = new Blocks<Event>({
    begin: (block) => this.begin(block),
    add: (block, text) => this.add(block, text),
    end: (block) => this.end(block),
  });
  private readonly output: OutputItem[] = [];
  private response: Response;
  private isCutShort = false;
  private sent = 0;

  /** `onFinished` is called before the client hears of the end, since its next request may name this response. */
  constructor(
    private readonly request: ResponsesRequest,
    private readonly tools: ReadonlyMap<string, Callable>,
    private readonly onFinished: (response: Response) => void,
  ) {
    this.response = {
      ...{ id: `resp_${this.key}`, object: 'response', created_at: nowS(), completed_at: null },
      ...{ status: 'in_progress', output: [], error: null, incomplete_details: null, usage: null },
      model: request.model ?? '',
      instructions: request.instructions ?? null,
      previous_response_id: request.previous_response_id ?? null,
      tools: request.tools ?? [],
      tool_choice: request.tool_choice ?? 'auto',
      parallel_tool_calls: request.parallel_tool_calls ?? true,
      text: { format: request.text?.format ?? { type: 'text' } },
      reasoning: { effort: null, summary: null, ...request.reasoning },
      max_output_tokens: request.max_output_tokens ?? null,
      temperature: request.temperature ?? null,
      top_p: request.top_p ?? null,
      metadata: request.metadata ?? {},
      store: request.store ?? true,
      truncation: 'disabled',
    };
  }

  frame(event: Event): string {
    const numbered = { ...event, sequence_number: this.sent++ };
    return namedEvent(numbered);
  }

  opening(): Event[] {
    const { response } = this;
    return ['response.created', 'response.in_progress'].map((type) => ({ type, response }));
  }

  /** A comment would not do: Codex counts the time between events. */
  heartbeat(): Event {
    return { type: 'keepalive' };
  }

  growth({ pieces }: Growth): Event[] {
    return this.blocks.add(pieces);
  }

  closing(generation: Generation): Event[] {
    this.isCutShort = at(generation.choices, 0).finishReason === 'length';
    const events = this.blocks.finish();
    const usage = usageOf(generation);
    const status = this.isCutShort ? 'incomplete' : 'completed';
    this.response = {
      ...this.response,
      ...{ status, model: generation.model, output: this.output },
      completed_at: this.isCutShort ? null : nowS(),
      incomplete_details: this.isCutShort ? { reason: 'max_output_tokens' } : null,
      usage: {
        input_tokens: usage.prompt_tokens,
        input_tokens_details: { ...usage.prompt_tokens_details, cache_write_tokens: 0 },
        output_tokens: usage.completion_tokens,
        output_tokens_details: usage.completion_tokens_details,
        total_tokens: usage.total_tokens,
      },
    };
    this.onFinished(this.response);
    return [...events, { type: `response.${status}`, response: this.response }];
  }

  failure(cause: StagecoachError): Event {
    const error = { code: inOpenAisWords(cause.code), message: cause.describe() };
    const response = { ...this.response, status: 'failed', output: this.output, error };
    return { type: 'response.failed', response };
  }

  whole(): Response {
    return this.response;
  }

  private begin(block: Block): Event[] {
    const item = this.itemOf(block, 'in_progress');
    const added = { type: 'response.output_item.added', output_index: block.index, item };
    if (block.kind === 'call') return [added];
    const { partEvents, place, part } = this.formOf(block);
    return [added, this.about(block, `${partEvents}.added`, { ...place, part: part('') })];
  }

  private add(block: Block, delta: string): Event[] {
    if (block.kind !== 'call') {
      const { textEvents, place, beside } = this.formOf(block);
      return [this.about(block, `${textEvents}.delta`, { ...place, ...beside, delta })];
    }
    // A custom tool's input is a string in the arguments' JSON, which is read when it is whole.
    if (this.tools.get(block.name)?.type === 'custom') return [];
    return [this.about(block, 'response.function_call_arguments.delta', { delta })];
  }

  private end(block: Block): Event[] {
    const { text } = block;
    const isWhole = block.kind === 'call' ? argumentsIn(text) !== undefined : !this.isCutShort;
    const item = this.itemOf(block, isWhole ? 'completed' : 'incomplete');
    this.output.push(item);
    const done = { type: 'response.output_item.done', output_index: block.index, item };
    if (block.kind !== 'call') {
      const { textEvents, partEvents, place, beside, part } = this.formOf(block);
      return [
        this.about(block, `${textEvents}.done`, { ...place, ...beside, text }),
        this.about(block, `${partEvents}.done`, { ...place, part: part(text) }),
        done,
      ];
    }
    const { name, input } = item;
    if (item.type === 'function_call') {
      const fields = { name, arguments: text };
      return [this.about(block, 'response.function_call_arguments.done', fields), done];
    }
    return [
      this.about(block, 'response.custom_tool_call_input.delta', { delta: input }),
      this.about(block, 'response.custom_tool_call_input.done', { input }),
      done,
    ];
  }

  /** Many clients show only summaries. One that asks for a summary gets the whole thoughts as that. */
  private formOf({ kind }: Block): TextForm {
    if (kind === 'content') return CONTENT;
    return this.request.reasoning?.summary ? SUMMARY : THOUGHTS;
  }

  private idOf({ kind, index }: Block): string {
    return `${ID_PREFIXES[kind]}_${this.key}_${index}`;
  }

  private about(block: Block, type: string, fields: object): Event {
    return { type, item_id: this.idOf(block), output_index: block.index, ...fields };
  }

  private itemOf(block: Block, status: OutputItem['status']): OutputItem {
    const head = { id: this.idOf(block), status };
    if (block.kind === 'call') {
      const { name = block.name, namespace, type } = this.tools.get(block.name) ?? {};
      const call = { ...head, call_id: block.id, name, namespace };
      if (type !== 'custom') return { type: 'function_call', ...call, arguments: block.text };
      return { type: 'custom_tool_call', ...call, input: argumentsIn(block.text)?.input ?? '' };
    }
    const form = this.formOf(block);
    const parts = status === 'in_progress' ? [] : [form.part(block.text)];
    if (form === CONTENT) return { type: 'message', ...head, role: 'assistant', content: parts };
    const texts = form === SUMMARY ? { summary: parts } : { summary: [], content: parts };
    return { type: 'reasoning', ...head, ...texts };
  }
}

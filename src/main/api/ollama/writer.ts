// An answer as Ollama writes it: lines of JSON, of which the last has the figures.
import { z } from 'zod';
import type { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { asWritten } from '../../../shared/written-json.ts';
import type { Generation } from '../../tasks/generator.ts';
import type { FinishedChoice, Growth } from '../../tasks/text/choice.ts';
import type { TokenLogprobs } from '../../tasks/text/logprobs.ts';
import { argumentsIn, type AnswerWriter } from '../translated-answers.ts';
import { contextOf, type Turns } from './request.ts';

export const NDJSON = 'application/x-ndjson';

const count = z.int().nonnegative();
const ratedSchema = z.object({
  token: z.string(),
  logprob: z.number().nullable(),
  bytes: z.array(count),
});
const figuresSchema = z.object({
  done_reason: z.enum(['stop', 'length', 'load', 'unload']),
  total_duration: count.describe('In nanoseconds, as all durations'),
  load_duration: count.describe('Until the request had its slot on the loaded model'),
  prompt_eval_count: count,
  prompt_eval_cached_count: count,
  prompt_eval_duration: count,
  eval_count: count,
  eval_duration: count,
});
const lineSchema = figuresSchema.partial().extend({
  model: z.string(),
  created_at: z.string(),
  done: z.boolean(),
  logprobs: z.array(ratedSchema.extend({ top_logprobs: z.array(ratedSchema) })).optional(),
});

const callSchema = z.object({
  id: z.string(),
  function: z.object({
    index: count,
    name: z.string(),
    arguments: z.record(z.string(), z.unknown()),
  }),
});
export const chatLineSchema = lineSchema.extend({
  message: z.object({
    role: z.literal('assistant'),
    content: z.string(),
    thinking: z.string().optional(),
    tool_calls: z.array(callSchema).optional(),
  }),
});
export const generateLineSchema = lineSchema.extend({
  response: z.string(),
  thinking: z.string().optional(),
  context: z.array(count).optional(),
});
export const failureSchema = z.object({ error: z.string() });

type Said = Partial<Pick<FinishedChoice, 'content' | 'reasoning' | 'calls' | 'logprobs'>>;

export const nanosecondsOf = (ms: number): number => Math.max(0, Math.round(ms * 1e6));

function logprobsOf(tokens: readonly TokenLogprobs[]): z.infer<typeof lineSchema>['logprobs'] {
  const rated = ({
    token,
    logprob,
    bytes,
  }: z.infer<typeof ratedSchema>): z.infer<typeof ratedSchema> => ({ token, logprob, bytes });
  if (tokens.length === 0) return undefined;
  return tokens.map((own) => ({ ...rated(own), top_logprobs: own.top_logprobs.map(rated) }));
}

/** A call that was cut short is left out, since its arguments are no object. */
function wholeCalls(calls: FinishedChoice['calls']): z.infer<typeof callSchema>[] {
  return calls.flatMap(({ id, function: { name, arguments: text } }, index) => {
    const values = argumentsIn(text);
    return values ? [{ id, function: { index, name, arguments: values } }] : [];
  });
}

export class LineWriter implements AnswerWriter<object> {
  readonly contentType = NDJSON;

  /** `model` is the name that the client sent. With `turns`, the last line has a `context`. */
  constructor(
    private readonly route: 'chat' | 'generate',
    private readonly model: string,
    private readonly turns?: Turns,
  ) {}

  frame(line: object): string {
    return `${asWritten(line)}\n`;
  }

  opening(): object[] {
    return [];
  }

  /** Clients parse every line, so it can't be an empty one. */
  heartbeat(): object {
    return this.line({});
  }

  growth({ pieces, logprobs }: Growth): object[] {
    const textOf = (kind: 'content' | 'reasoning'): string =>
      pieces.map((piece) => (piece.kind === kind ? piece.text : '')).join('');
    const said = { content: textOf('content'), reasoning: textOf('reasoning'), logprobs };
    return said.content || said.reasoning || logprobs.length > 0 ? [this.line(said)] : [];
  }

  /** Ollama sends calls whole, and before its last line. */
  closing(generation: Generation): object[] {
    const { calls } = at(generation.choices, 0);
    const called = wholeCalls(calls).length > 0 ? [this.line({ calls })] : [];
    return [...called, { ...this.line({}), ...this.endOf(generation) }];
  }

  failure(error: StagecoachError): object {
    return { error: error.describe() };
  }

  whole(generation: Generation): object {
    return { ...this.line(at(generation.choices, 0)), ...this.endOf(generation) };
  }

  /** The reply to a request that has nothing to answer. */
  only(reason: 'load' | 'unload'): object {
    return { ...this.line({}), done: true, done_reason: reason };
  }

  private line({ content = '', reasoning, calls = [], logprobs = [] }: Said): object {
    const thoughts = reasoning ? { thinking: reasoning } : {};
    const called = wholeCalls(calls);
    const message = { role: 'assistant', content, ...thoughts };
    return {
      model: this.model,
      created_at: new Date().toISOString(),
      ...(this.route === 'chat'
        ? { message: called.length > 0 ? { ...message, tool_calls: called } : message }
        : { response: content, ...thoughts }),
      logprobs: logprobsOf(logprobs),
      done: false,
    };
  }

  private endOf(generation: Generation): object {
    const { total_ms, start_ms, ttft_ms, prompt_tokens, cached_tokens } = generation;
    const { finishReason, ids, content } = at(generation.choices, 0);
    const figures: z.infer<typeof figuresSchema> = {
      done_reason: finishReason === 'length' ? 'length' : 'stop',
      total_duration: nanosecondsOf(total_ms),
      load_duration: nanosecondsOf(start_ms),
      prompt_eval_count: prompt_tokens,
      prompt_eval_cached_count: cached_tokens,
      prompt_eval_duration: nanosecondsOf(ttft_ms - start_ms),
      eval_count: ids.length,
      eval_duration: nanosecondsOf(total_ms - ttft_ms),
    };
    const context = this.turns && contextOf([...this.turns, { role: 'assistant', content }]);
    return { done: true, ...figures, context };
  }
}

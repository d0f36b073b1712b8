import { randomUUID } from 'node:crypto';
import type { ChatResult, ToolCall } from '../../../shared/bridge.ts';
import { HIDDEN_STATE, type Score } from '../../../shared/decoder/step.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { numbersOf } from '../../../shared/tensor-values.ts';
import type { Tensor } from '../../../shared/tensor.ts';
import { Sampler, type SamplingParams } from '../../engine/sampler.ts';
import type { Output, Work } from '../../engine/sequence.ts';
import type { LanguageManifest } from '../../models/manifest.ts';
import { Detokenizer, StopFilter } from './detokenizer.ts';
import type { Grammar } from './grammar/grammars.ts';
import {
  countCodePoints,
  describeScore,
  scoringOf,
  type BytesOf,
  type TokenLogprobs,
} from './logprobs.ts';
import { PLAIN_MANNER, type Manner } from './manner.ts';
import type { MessageParser, Piece } from './message-parser.ts';
import { lengthsOf, type GenerationRequest } from './request.ts';

/** The lowest `logit_bias`, which keeps a token from being chosen. */
const BARRED = -100;

/** What a choice has gained. */
export interface Growth {
  readonly pieces: readonly Piece[];
  readonly logprobs: readonly TokenLogprobs[];
}

export interface FinishedChoice {
  readonly content: string;
  readonly reasoning: string;
  readonly calls: readonly ToolCall[];
  readonly finishReason: ChatResult['finish_reason'];
  /** The stop string that has ended it, if one has. */
  readonly stopString: string | undefined;
  readonly ids: readonly number[];
  readonly reasoningTokens: number;
  /** How many of its prompt's tokens an earlier request had computed. */
  readonly cached: number;
  /** How many draft tokens were tried, and how many of those were right. */
  readonly drafted: number;
  readonly accepted: number;
  readonly logprobs: readonly TokenLogprobs[] | undefined;
  readonly hiddenState: number[] | undefined;
}

/** What the choices of one request share. */
export interface ChoiceParts {
  readonly request: GenerationRequest;
  readonly manifest: LanguageManifest;
  readonly manner: Manner;
  readonly context: number;
  readonly grammar: Grammar | undefined;
  readonly drafts: boolean;
  readonly newParser: () => MessageParser;
  readonly decode: (lists: number[][]) => Promise<string[]>;
  readonly plainText: (token: number) => string;
  readonly bytesOf: BytesOf;
  readonly onToken: () => void;
}

/** The prompt, where the request wants it back. */
export interface Echo {
  readonly text: string;
  readonly logprobs: readonly TokenLogprobs[];
}

/** One answer to one prompt: the work that it gives the engine, and the text that its tokens make. */
export class Choice {
  readonly work: Work & { readonly sampler: Sampler };
  private readonly ids: number[] = [];
  private readonly logprobs: TokenLogprobs[] = [];
  private readonly detokenizer: Detokenizer;
  private readonly stops: StopFilter;
  private readonly parser: MessageParser;
  private readonly counts = { reasoningTokens: 0, cached: 0, drafted: 0, accepted: 0 };
  private hasBegun = false;
  private isOver = false;
  private echoed = '';
  private offset = 0;
  private hiddenState: Tensor | undefined;

  /** `number` tells apart the choices of one prompt. */
  constructor(
    private readonly parts: ChoiceParts,
    prompt: readonly number[],
    private readonly number: number,
    private readonly onGrowth: (growth: Growth) => void | Promise<void>,
  ) {
    const sampler = new Sampler(samplingParamsOf(parts, prompt.length, number), prompt);
    this.work = { tokens: prompt, sampler, drafts: parts.drafts };
    this.detokenizer = new Detokenizer(parts.decode, prompt, parts.plainText);
    this.stops = new StopFilter(parts.request.stop, parts.request.no_stop_trim);
    this.parser = parts.newParser();
  }

  /** Whether a stop string, or the end of its final message, has ended it. */
  get hasStopped(): boolean {
    return this.isOver || this.stops.hasStopped;
  }

  startWith({ text, logprobs }: Echo): Promise<void> {
    this.echoed = text;
    this.offset = countCodePoints(text);
    return this.grow([{ kind: 'content', text }], logprobs);
  }

  /** Turns a step's tokens into text, and drops any that follow a stop string. */
  async add({ position, token, earlier = [], drafted, scores, tensors }: Output): Promise<void> {
    const { counts, parts, work } = this;
    // An echo's own scores, and the choices before this one, have put the prompt there.
    const isFirst = this.number === 0 && !(parts.request.echo && work.sampler.params.scoring);
    if (isFirst && !this.hasBegun) counts.cached = position;
    this.hasBegun = true;
    if (token === null) return;
    this.hiddenState = tensors.find(({ name }) => name === HIDDEN_STATE);
    if (parts.request.return_hidden_states && !this.hiddenState) throw noHiddenState();
    counts.drafted += drafted;
    counts.accepted += drafted > 0 ? earlier.length : 0;
    for (const next of [...earlier, token])
      if (!this.hasStopped) await this.show(next, scores?.[0]);
  }

  async finish(): Promise<FinishedChoice> {
    const { parser, stops, work } = this;
    const rest = stops.push(this.detokenizer.flush()) + stops.flush();
    await this.grow([...parser.push(rest), ...parser.flush()], []);
    const { content, reasoning, calls } = parser;
    const ownEnd = calls.length > 0 ? 'tool_calls' : 'stop';
    return {
      ...{ content: this.echoed + content, reasoning, calls, ids: this.ids, ...this.counts },
      finishReason: this.hasStopped ? 'stop' : work.sampler.isComplete ? ownEnd : 'length',
      stopString: stops.found,
      logprobs: work.sampler.params.scoring && this.logprobs,
      hiddenState: this.hiddenState && numbersOf(this.hiddenState),
    };
  }

  private async show(token: number, score: Score | undefined): Promise<void> {
    const { request, bytesOf, onToken } = this.parts;
    this.ids.push(token);
    onToken();
    const logprobs = score ? [await describeScore(score, this.offset, bytesOf)] : [];
    const isTrimmed = this.work.sampler.params.endTokens.has(token) && !request.no_stop_trim;
    const text = isTrimmed ? '' : await this.detokenizer.push(token);
    const wasThinking = this.parser.isThinking;
    const [{ stops }, role] = [this, this.parser.roleOf(text)];
    this.isOver = role === 'end';
    // A stop string such as "assistant" must not end an answer in a header that nobody sees.
    const passed = role === 'text' ? stops.push(text) : stops.flush() + (this.isOver ? '' : text);
    const pieces = this.parser.push(passed);
    if (this.parser.isThinking || wasThinking) this.counts.reasoningTokens += 1;
    this.offset += countCodePoints(text);
    await this.grow(pieces, logprobs);
  }

  private async grow(pieces: Piece[], logprobs: readonly TokenLogprobs[]): Promise<void> {
    for (const entry of logprobs) this.logprobs.push(entry);
    if (pieces.length + logprobs.length > 0) await this.onGrowth({ pieces, logprobs });
  }
}

/** A request's settings, with the model's own where it has none. */
export function samplingParamsOf(
  {
    request,
    manifest,
    context,
    grammar,
    manner = PLAIN_MANNER,
  }: Pick<ChoiceParts, 'request' | 'manifest' | 'context' | 'grammar'> & { manner?: Manner },
  promptLength: number,
  number: number,
): SamplingParams {
  const { sampling: defaults } = manifest;
  const { ignore_eos: ignoresEnd, stop_token_ids: stopTokens } = request;
  const { least, most } = lengthsOf(request);
  const listed = manifest.end_tokens.filter((token) => !manner.innerTokens.includes(token));
  // A constraint that allows nothing more needs its end token, whatever the request says.
  const ownEnds = ignoresEnd && !grammar ? [] : [...listed, ...manner.endTokens];
  const endTokens = [...ownEnds, ...stopTokens].filter((token) => token >= 0);
  const barred = [...manner.barredTokens, ...(defaults.suppress_tokens ?? [])];
  const bias = {
    ...Object.fromEntries(barred.map((id) => [id, BARRED])),
    ...request.logit_bias,
  };
  return {
    temperature: request.temperature ?? defaults.temperature ?? 1,
    top_k: Math.max(request.top_k ?? defaults.top_k ?? 0, 0),
    top_p: request.top_p ?? defaults.top_p ?? 1,
    min_p: request.min_p ?? defaults.min_p ?? 0,
    repetition_penalty: request.repetition_penalty ?? defaults.repetition_penalty ?? 1,
    frequency_penalty: request.frequency_penalty,
    presence_penalty: request.presence_penalty,
    bias: Object.entries(bias).map(([token, amount]) => [Number(token), amount]),
    seed: `${request.seed ?? randomUUID()}${number > 0 ? `#${number}` : ''}`,
    maxTokens: Math.min(most, context - promptLength),
    endTokens: new Map(
      endTokens.map((token) => [
        token,
        ignoresEnd && !stopTokens.includes(token) ? Infinity : least,
      ]),
    ),
    constraint: grammar,
    scoring: scoringOf(request),
    returnsHiddenState: request.return_hidden_states,
  };
}

function noHiddenState(): StagecoachError {
  return new StagecoachError(
    'unsupported_field',
    "This model's head projects no hidden state of floats that could be returned.",
    'Leave "return_hidden_states" out, or add another variant.',
    'return_hidden_states',
  );
}

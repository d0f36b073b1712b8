import type { ChatResult, ToolCall } from '../../../shared/bridge.ts';
import {
  HIDDEN_STATE,
  MOST_DRAFT_TOKENS,
  MOST_FURTHER_TOKENS,
  type Scoring,
} from '../../../shared/decoder/step.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { numbersOf } from '../../../shared/tensor-values.ts';
import { Guesser } from '../../engine/drafter.ts';
import type { HeadOrder } from '../../engine/passage.ts';
import type { Chosen, Sequence } from '../../engine/sequence.ts';
import type { LanguageManifest } from '../../models/manifest.ts';
import type { Manner } from './chat-template.ts';
import type { Demands } from './constraint.ts';
import { Detokenizer, StopFilter } from './detokenizer.ts';
import { setAllowed, type Grammar } from './grammar/grammars.ts';
import { countCodePoints, describeScore, type BytesOf, type TokenLogprobs } from './logprobs.ts';
import { MessageParser, type Piece } from './message-parser.ts';
import { lengthsOf, type GenerationRequest } from './request.ts';
import { SamplingState } from './sampling-state.ts';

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
  readonly ids: readonly number[];
  readonly reasoningTokens: number;
  /** How many tokens were guessed, and how many of those were right. */
  readonly guessed: number;
  readonly accepted: number;
  readonly logprobs: readonly TokenLogprobs[] | undefined;
  readonly hiddenState: number[] | undefined;
}

/** What the choices of one request share. */
export interface ChoiceParts {
  readonly request: GenerationRequest;
  readonly manifest: LanguageManifest;
  readonly demands: Demands;
  readonly grammar: Grammar | undefined;
  /** Undefined where thoughts and calls stay in the text. */
  readonly manner: Manner | undefined;
  readonly scoring: Scoring | undefined;
  readonly speculates: boolean;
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

/** One choice as it grows. It holds all but the KV cache, so it can go on over another route. */
export class Choice {
  private readonly ids: number[] = [];
  private readonly logprobs: TokenLogprobs[] = [];
  private readonly sampling: SamplingState;
  private readonly detokenizer: Detokenizer;
  private readonly stops: StopFilter;
  private readonly parser: MessageParser;
  /** Each token needs a mask, or gives figures of its own. */
  private readonly goesByToken: boolean;
  private readonly guesser: Guesser | undefined;
  /** For the token to come. It is made once, as the grammar takes each token once. */
  private order: { position: number; value: HeadOrder | undefined } | undefined;
  private last: Chosen | undefined;
  private offset: number;
  private reasoningTokens = 0;
  private guessed = 0;
  private accepted = 0;
  private hasEnded = false;

  /** `number` tells apart the choices of one prompt. */
  constructor(
    private readonly parts: ChoiceParts,
    private readonly prompt: readonly number[],
    number: number,
    private readonly echo: Echo | undefined,
    private readonly onGrowth: (growth: Growth) => void | Promise<void>,
  ) {
    const { request, manifest, grammar } = parts;
    this.sampling = new SamplingState(request, manifest, prompt, {
      number,
      isConstrained: grammar !== undefined,
    });
    this.detokenizer = new Detokenizer(parts.decode, prompt, parts.plainText);
    this.stops = new StopFilter(request.stop, request.no_stop_trim);
    this.parser = new MessageParser(parts.manner, parts.demands);
    this.goesByToken = grammar !== undefined || !!parts.scoring || request.return_hidden_states;
    this.guesser = parts.speculates ? new Guesser(prompt) : undefined;
    this.offset = countCodePoints(echo?.text ?? '');
  }

  /** Feeds a sequence what it lacks of the tokens so far, and goes on to the choice's end. */
  async finishOn(sequence: Sequence, context: number): Promise<FinishedChoice> {
    const { prompt, ids, stops, parser } = this;
    const limit = Math.min(lengthsOf(this.parts.request).most, context - prompt.length);
    let order = await this.nextOrder(limit);
    let next = order && sequence.prefill([...prompt, ...ids], order);
    while (next && !stops.hasStopped) {
      const chosen: Chosen = await next;
      const { earlier = [] } = chosen;
      const gained = [...earlier.map((token) => ({ token, tensors: [] })), chosen];
      this.guessed += order?.draft?.length ?? 0;
      if (order?.draft) this.accepted += earlier.length;
      for (const one of gained) this.add(one);
      order = await this.nextOrder(limit);
      order &&= this.reachingAhead(order, sequence, limit);
      // The workers start on the next token while these become text.
      next = order && sequence.decode(chosen.token, order);
      await this.showAll(gained);
    }
    const rest = stops.push(this.detokenizer.flush()) + stops.flush();
    await this.grow([...parser.push(rest), ...parser.flush()], []);
    return this.result();
  }

  private add(chosen: Chosen): void {
    const { request } = this.parts;
    if (request.return_hidden_states && !chosen.tensors.some(({ name }) => name === HIDDEN_STATE)) {
      const message =
        "This model's head projects no hidden state of floats that could be returned.";
      throw new StagecoachError(
        'unsupported_field',
        message,
        'Leave "return_hidden_states" out, or add another variant.',
        'return_hidden_states',
      );
    }
    this.ids.push(chosen.token);
    this.sampling.add(chosen.token);
    this.guesser?.add(chosen.token);
    this.last = chosen;
    this.hasEnded = this.sampling.endTokens.has(chosen.token);
  }

  /** Gets several tokens of one step where that can be done: by guesses, or else by going on. */
  private reachingAhead(order: HeadOrder, sequence: Sequence, limit: number): HeadOrder {
    if (this.goesByToken) return order;
    const room = limit - this.ids.length - 1;
    const most = Math.min(MOST_DRAFT_TOKENS, room);
    const tokens = this.guesser?.guess(most, (count) => sequence.costOf(count)) ?? [];
    const guesses = this.sampling.guessesOf(tokens);
    if (guesses.length > 0) return { ...order, draft: guesses };
    if (!sequence.mayGoOnward) return order;
    return { ...order, multiStep: this.sampling.onward(Math.min(MOST_FURTHER_TOKENS, room)) };
  }

  /** Undefined if no token is to follow. */
  private async nextOrder(limit: number): Promise<HeadOrder | undefined> {
    const position = this.ids.length;
    if (this.hasEnded || position >= limit) return undefined;
    if (this.order?.position !== position) this.order = { position, value: await this.makeOrder() };
    return this.order.value;
  }

  private async makeOrder(): Promise<HeadOrder | undefined> {
    const { grammar, scoring, request } = this.parts;
    const order = {
      sampling: this.sampling.next(),
      scoring,
      hidden_state: request.return_hidden_states || undefined,
    };
    if (!grammar) return order;
    const { mask, mayEnd } = await grammar.maskAfter(this.ids.at(-1) ?? null);
    for (const token of this.sampling.endTokens) setAllowed(mask, token, mayEnd);
    if (mask.some(Boolean)) return { ...order, mask };
    if (!mayEnd)
      throw unmet(
        `After ${this.ids.length} tokens, the model has none that the constraint allows.`,
      );
    // A model may have no end token.
    this.hasEnded = true;
    return undefined;
  }

  /** Takes the last tokens of `ids`, and drops any that follow a stop string. */
  private async showAll(gained: readonly Chosen[]): Promise<void> {
    for (const chosen of gained) {
      if (this.stops.hasStopped) {
        this.ids.pop();
        continue;
      }
      this.parts.onToken();
      await this.show(chosen);
    }
  }

  private async show({ token, scores: [score] = [] }: Chosen): Promise<void> {
    const { request, bytesOf } = this.parts;
    const logprobs = score ? [await describeScore(score, this.offset, bytesOf)] : [];
    const isTrimmed = this.sampling.endTokens.has(token) && !request.no_stop_trim;
    const text = isTrimmed ? '' : await this.detokenizer.push(token);
    const wasThinking = this.parser.isThinking;
    const pieces = this.parser.push(this.stops.push(text));
    if (this.parser.isThinking || wasThinking) this.reasoningTokens += 1;
    this.offset += countCodePoints(text);
    await this.grow(pieces, logprobs);
  }

  private async grow(pieces: Piece[], logprobs: TokenLogprobs[]): Promise<void> {
    this.logprobs.push(...logprobs);
    if (pieces.length + logprobs.length > 0) await this.onGrowth({ pieces, logprobs });
  }

  private result(): FinishedChoice {
    const { parser, echo, hasEnded, stops } = this;
    const { content, reasoning, calls } = parser;
    const isWhole = hasEnded && !stops.hasStopped;
    const hiddenState = this.last?.tensors.find(({ name }) => name === HIDDEN_STATE);
    const cutShort = stops.hasStopped ? 'stop' : 'length';
    return {
      content: (echo?.text ?? '') + content,
      reasoning,
      calls,
      finishReason: !isWhole ? cutShort : calls.length > 0 ? 'tool_calls' : 'stop',
      ids: this.ids,
      reasoningTokens: this.reasoningTokens,
      guessed: this.guessed,
      accepted: this.accepted,
      logprobs: this.parts.scoring && [...(echo?.logprobs ?? []), ...this.logprobs],
      hiddenState: hiddenState && numbersOf(hiddenState),
    };
  }
}

function unmet(message: string): StagecoachError {
  return new StagecoachError(
    'constraint_unmet',
    message,
    'Try again, or loosen the constraint; see docs/constraints.md.',
  );
}

import { createHash, randomUUID } from 'node:crypto';
import type { DraftToken, MultiStep, Sampling } from '../../../shared/decoder/step.ts';
import type { LanguageManifest } from '../../models/manifest.ts';
import { lengthsOf, type GenerationRequest } from './request.ts';

/** Far below any logit, yet finite, so that it can be chosen where a mask leaves nothing else. */
const FORBIDDEN = -1e30;

/** Waking the host and the client for every token costs a small model a fifth of its time. No reader sees this wait. */
const ONWARD_MS = 50;

/** Turns a request and the tokens so far into the settings for choosing the next token. */
export class SamplingState {
  readonly endTokens: ReadonlySet<number>;
  private readonly seed: string;
  private readonly seen: Set<number>;
  private readonly counts = new Map<number, number>();
  /** Tokens that wait: the end tokens for the least length, and with `ignore_eos` for ever. */
  private readonly waits: { readonly token: number; readonly until: number }[];
  private generated = 0;

  constructor(
    private readonly request: GenerationRequest,
    private readonly manifest: LanguageManifest,
    prompt: readonly number[],
    choice: { readonly number: number; readonly isConstrained: boolean },
  ) {
    this.seed = `${request.seed ?? randomUUID()}${choice.number > 0 ? `#${choice.number}` : ''}`;
    this.seen = new Set(prompt);
    // A constraint that allows nothing more needs its end token, whatever the request says.
    const own = request.ignore_eos && !choice.isConstrained ? [] : manifest.end_tokens;
    this.endTokens = new Set([...own, ...request.stop_token_ids].filter((token) => token >= 0));
    const { least } = lengthsOf(request);
    this.waits = [...this.endTokens].map((token) => ({
      token,
      until: request.ignore_eos && !request.stop_token_ids.includes(token) ? Infinity : least,
    }));
  }

  add(token: number): void {
    this.seen.add(token);
    this.counts.set(token, (this.counts.get(token) ?? 0) + 1);
    this.generated += 1;
  }

  next(): Sampling {
    const { request } = this;
    const defaults = this.manifest.sampling;
    const repetitionPenalty = request.repetition_penalty ?? defaults.repetition_penalty ?? 1;
    return {
      temperature: request.temperature ?? defaults.temperature ?? 1,
      top_k: Math.max(request.top_k ?? defaults.top_k ?? 0, 0),
      top_p: request.top_p ?? defaults.top_p ?? 1,
      min_p: request.min_p ?? defaults.min_p ?? 0,
      repetition_penalty: repetitionPenalty,
      seen: repetitionPenalty === 1 ? [] : [...this.seen],
      bias: this.bias(),
      draw: this.drawFor(this.generated),
    };
  }

  /** The first of some guessed tokens: none ends the text, and no end token's wait runs out in them. */
  guessesOf(tokens: readonly number[]): DraftToken[] {
    const { frequency_penalty: frequency, presence_penalty: presence } = this.request;
    const guesses: DraftToken[] = [];
    for (const [index, token] of tokens.entries()) {
      const generated = this.generated + index + 1;
      if (this.endTokens.has(token) || this.waitEndsAt(generated)) break;
      const isNew = !this.counts.has(token) && tokens.indexOf(token) === index;
      const penalty = -frequency - (isNew ? presence : 0);
      guesses.push({ token, penalty, draw: this.drawFor(generated) });
    }
    return guesses;
  }

  /** For up to so many tokens after the next, if the head can tell their settings itself. */
  onward(most: number): MultiStep | undefined {
    const { frequency_penalty: frequency, presence_penalty: presence } = this.request;
    if (frequency !== 0 || presence !== 0) return undefined;
    const draws: number[] = [];
    for (let place = this.generated + 1; draws.length < most && !this.waitEndsAt(place); place++)
      draws.push(this.drawFor(place));
    return draws.length > 0 ? { draws, ends: [...this.endTokens], ms: ONWARD_MS } : undefined;
  }

  private waitEndsAt(place: number): boolean {
    return this.waits.some(({ until }) => until === place);
  }

  private drawFor(place: number): number {
    return createHash('sha256').update(`${this.seed}/${place}`).digest().readUIntBE(0, 6) / 2 ** 48;
  }

  private bias(): Sampling['bias'] {
    const { request } = this;
    const { frequency_penalty: frequency, presence_penalty: presence } = request;
    const bias = Object.entries(request.logit_bias).map(([token, amount]): [number, number] => [
      Number(token),
      amount,
    ]);
    if (frequency !== 0 || presence !== 0) {
      for (const [token, count] of this.counts) bias.push([token, -count * frequency - presence]);
    }
    for (const { token, until } of this.waits)
      if (this.generated < until) bias.push([token, FORBIDDEN]);
    return bias;
  }
}

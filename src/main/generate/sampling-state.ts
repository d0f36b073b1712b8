import { createHash, randomUUID } from 'node:crypto';
import type { Sampling } from '../../shared/decoder/step.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import type { GenerationRequest } from './request.ts';

/** Far below any logit, yet finite, so that it survives every encoding. */
const FORBIDDEN = -1e30;

/** Turns a request and the tokens so far into the settings for choosing the next token. */
export class SamplingState {
  readonly endTokens: ReadonlySet<number>;
  private readonly seed: string;
  private readonly seen: Set<number>;
  private readonly counts = new Map<number, number>();
  private generated = 0;

  constructor(
    private readonly request: GenerationRequest,
    private readonly manifest: LanguageManifest,
    prompt: readonly number[],
  ) {
    this.seed = String(request.seed ?? randomUUID());
    this.seen = new Set(prompt);
    this.endTokens = new Set([
      ...(request.ignore_eos ? [] : manifest.end_tokens),
      ...request.stop_token_ids,
    ]);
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
      draw:
        createHash('sha256').update(`${this.seed}/${this.generated}`).digest().readUIntBE(0, 6) /
        2 ** 48,
    };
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
    if (
      this.generated <
      (request.min_completion_tokens ?? request.min_tokens ?? request.min_new_tokens ?? 0)
    ) {
      for (const token of this.endTokens) bias.push([token, FORBIDDEN]);
    }
    return bias;
  }
}

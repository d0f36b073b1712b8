import type { Sampling, Step } from '../../shared/decoder/step.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { ignore } from '../../shared/waiting.ts';
import { PREFILL_CHUNK_TOKENS } from '../machine/estimate.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import type { Pipeline } from './pipeline.ts';

/** One generation's slots on a route. */
export class Sequence {
  private length = 0;
  private readonly inFlight = new Set<Promise<unknown>>();

  private constructor(
    private readonly pipeline: Pipeline,
    private readonly manifest: LanguageManifest,
    private readonly name: string,
    private readonly signal: AbortSignal,
  ) {}

  static async open(
    pipeline: Pipeline,
    manifest: LanguageManifest,
    signal: AbortSignal,
  ): Promise<Sequence> {
    return new Sequence(pipeline, manifest, await pipeline.claim(signal), signal);
  }

  /** Appends a prompt in chunks, one in flight for each stage, and chooses the token after it. */
  async prefill(tokens: readonly number[], sampling: Sampling): Promise<number> {
    const chunks: Promise<(number | null)[]>[] = [];
    const chunkTokens = this.manifest.takes_one_token ? 1 : PREFILL_CHUNK_TOKENS;
    for (let start = 0; start < tokens.length; start += chunkTokens) {
      await chunks.at(-this.pipeline.length);
      const end = start + chunkTokens;
      const step = this.nextStep(
        tokens.slice(start, end),
        end >= tokens.length ? sampling : undefined,
      );
      chunks.push(this.track(this.pipeline.pass([step], this.signal)));
    }
    return chosen((await Promise.all(chunks)).at(-1)?.[0]);
  }

  /** Appends one token, and chooses the next. */
  decode(token: number, sampling: Sampling): Promise<number> {
    this.signal.throwIfAborted();
    return this.track(this.pipeline.passInBatch(this.nextStep([token], sampling)).then(chosen));
  }

  async close(): Promise<void> {
    // A step that found its slot gone would fail the whole batch that it travels in.
    await Promise.allSettled(this.inFlight);
    await this.pipeline.release(this.name);
  }

  private nextStep(tokens: readonly number[], sampling: Sampling | undefined): Step {
    const { name, dtype } = this.manifest.token_input;
    const position = this.length;
    this.length += tokens.length;
    const tensors = [tensorOf(name, dtype, [1, tokens.length], tokens)];
    return { sequence: this.name, position, length: tokens.length, sampling, tensors };
  }

  private track<Value>(step: Promise<Value>): Promise<Value> {
    this.inFlight.add(step);
    step.finally(() => this.inFlight.delete(step)).catch(ignore);
    return step;
  }
}

function chosen(token: number | null | undefined): number {
  if (typeof token === 'number') return token;
  throw new StagecoachError('runtime_error', 'The head chose no token.', 'Add the model again.');
}

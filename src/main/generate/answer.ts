import type { ChatResult } from '../../shared/bridge.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import type { Sequence } from '../routes/sequence.ts';
import { Detokenizer } from './detokenizer.ts';
import type { GenerationRequest } from './request.ts';
import { SamplingState } from './sampling-state.ts';
import { StopFilter } from './stop-filter.ts';
import type { TextProgram } from './text-program.ts';

export interface AnswerListener {
  readonly onToken: () => void;
  readonly onText: (text: string) => void | Promise<void>;
}

/** One answer as it grows. It holds all but the KV cache, so it can go on over another route. */
export class Answer {
  readonly timesMs = { first: 0, last: 0 };
  private readonly ids: number[] = [];
  private readonly sampling: SamplingState;
  private readonly detokenizer: Detokenizer;
  private readonly stops: StopFilter;
  private text = '';

  constructor(
    program: TextProgram,
    manifest: LanguageManifest,
    private readonly request: GenerationRequest,
    private readonly prompt: readonly number[],
    private readonly listener: AnswerListener,
  ) {
    this.sampling = new SamplingState(request, manifest, prompt);
    this.detokenizer = new Detokenizer(
      (lists) => program.decode(manifest, lists, request.skip_special_tokens),
      prompt,
    );
    this.stops = new StopFilter(request.stop);
  }

  /** Feeds a sequence what it lacks of the tokens so far, and goes on to the answer's end. */
  async finishOn(
    sequence: Sequence,
    context: number,
  ): Promise<Pick<ChatResult, 'text' | 'finish_reason' | 'output_ids'>> {
    const { request, prompt, ids, sampling, detokenizer, stops, timesMs } = this;
    const wanted =
      request.max_completion_tokens ?? request.max_tokens ?? request.max_new_tokens ?? Infinity;
    const limit = Math.min(wanted, context - prompt.length);
    let hasEnded = false;
    let next: Promise<number> | undefined = sequence.prefill([...prompt, ...ids], sampling.next());
    while (next && !stops.hasStopped) {
      const token: number = await next;
      timesMs.last = performance.now();
      timesMs.first ||= timesMs.last;
      ids.push(token);
      sampling.add(token);
      this.listener.onToken();
      hasEnded = sampling.endTokens.has(token);
      // The workers start on the next token while this one becomes text.
      next = hasEnded || ids.length >= limit ? undefined : sequence.decode(token, sampling.next());
      if (!hasEnded) await this.emit(stops.push(await detokenizer.push(token)));
    }
    await this.emit(stops.push(await detokenizer.flush()) + stops.flush());
    return {
      text: this.text,
      finish_reason: hasEnded || stops.hasStopped ? 'stop' : 'length',
      output_ids: ids,
    };
  }

  private async emit(piece: string): Promise<void> {
    this.text += piece;
    if (piece !== '') await this.listener.onText(piece);
  }
}

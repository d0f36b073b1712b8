import type { ChatResult } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Progress } from '../../shared/status.ts';
import type { LanguageManifest, Model } from '../models/manifest.ts';
import type { Store } from '../models/store.ts';
import { Pipeline } from '../routes/pipeline.ts';
import { contextOf } from '../routes/placer.ts';
import type { Routes } from '../routes/routes.ts';
import { Sequence } from '../routes/sequence.ts';
import { Detokenizer } from './detokenizer.ts';
import { checkRoom, promptOf } from './prompt.ts';
import type { GenerationRequest } from './request.ts';
import { SamplingState } from './sampling-state.ts';
import { StopFilter } from './stop-filter.ts';
import type { TextProgram } from './text-program.ts';

export interface GenerationListener {
  readonly signal: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
  /** Once the request is known to be servable, and has its slots. */
  readonly onStart?: (model: string) => void;
  /** The generation waits for what this returns, so a slow reader slows only itself. */
  readonly onText: (text: string) => void | Promise<void>;
}

export type Generation = ChatResult & { readonly model: string };

type LanguageModel = Model<LanguageManifest>;

/** Serves generation requests, from text to text. */
export class Generator {
  private lastUsed: string | undefined;

  constructor(
    private readonly store: Store,
    private readonly routes: Routes,
    private readonly text: TextProgram,
    private readonly settings: () => Settings,
  ) {}

  async generate(request: GenerationRequest, listener: GenerationListener): Promise<Generation> {
    const startMs = performance.now();
    const model = await this.modelFor(request.model);
    const context = contextOf(model, this.settings());
    const prompt = await promptOf(this.text, model.manifest, request, context);
    return this.routes.use(model, listener, async (route) => {
      const pipeline = await Pipeline.of(route);
      checkRoom(prompt.length, pipeline.context);
      const sequence = await Sequence.open(pipeline, model.manifest, listener.signal);
      try {
        this.lastUsed = model.name;
        listener.onStart?.(model.name);
        const wanted =
          request.max_completion_tokens ?? request.max_tokens ?? request.max_new_tokens ?? Infinity;
        const limit = Math.min(wanted, pipeline.context - prompt.length);
        const { timesMs, ...answer } = await this.run(
          sequence,
          model.manifest,
          request,
          prompt,
          limit,
          listener,
        );
        const decoded = answer.output_ids.length - 1;
        return {
          ...answer,
          model: model.name,
          prompt_tokens: prompt.length,
          ttft_ms: timesMs.first - startMs,
          tokens_per_s: decoded > 0 ? (1000 * decoded) / (timesMs.last - timesMs.first) : null,
          route: route.status(),
        };
      } finally {
        await sequence.close();
      }
    });
  }

  private async run(
    sequence: Sequence,
    manifest: LanguageManifest,
    request: GenerationRequest,
    prompt: readonly number[],
    limit: number,
    { onText }: GenerationListener,
  ): Promise<
    Pick<ChatResult, 'text' | 'finish_reason' | 'output_ids'> & {
      timesMs: { first: number; last: number };
    }
  > {
    const sampling = new SamplingState(request, manifest, prompt);
    const detokenizer = new Detokenizer(
      (lists) => this.text.decode(manifest, lists, request.skip_special_tokens),
      prompt,
    );
    const stops = new StopFilter(request.stop);
    const ids: number[] = [];
    const timesMs = { first: 0, last: 0 };
    let text = '';
    const emit = async (piece: string): Promise<void> => {
      text += piece;
      if (piece !== '') await onText(piece);
    };

    let hasEnded = false;
    let next: Promise<number> | undefined = sequence.prefill(prompt, sampling.next());
    while (next && !stops.hasStopped) {
      const token: number = await next;
      timesMs.last = performance.now();
      timesMs.first ||= timesMs.last;
      ids.push(token);
      sampling.add(token);
      hasEnded = sampling.endTokens.has(token);
      // The workers start on the next token while this one becomes text.
      next = hasEnded || ids.length >= limit ? undefined : sequence.decode(token, sampling.next());
      if (!hasEnded) await emit(stops.push(await detokenizer.push(token)));
    }
    await emit(stops.push(await detokenizer.flush()) + stops.flush());
    return {
      text,
      finish_reason: hasEnded || stops.hasStopped ? 'stop' : 'length',
      output_ids: ids,
      timesMs,
    };
  }

  async languageModels(): Promise<LanguageModel[]> {
    return (await this.store.models()).filter(isLanguageModel);
  }

  private async modelFor(name: string | undefined): Promise<LanguageModel> {
    if (name !== undefined) {
      const model = await this.store.model(name);
      if (isLanguageModel(model)) return model;
      const message = `"${name}" is not a language model. ${model.manifest.notes.join(' ')}`.trim();
      throw new StagecoachError(
        'wrong_model_kind',
        message,
        'Give it tensors with "stagecoach run".',
        'model',
      );
    }
    const models = await this.languageModels();
    const model =
      models.length === 1
        ? models[0]
        : models.find((candidate) => candidate.name === this.lastUsed);
    if (model) return model;
    const names = models.map((candidate) => `"${candidate.name}"`).join(', ');
    throw names === ''
      ? new StagecoachError(
          'model_not_found',
          'This host has no language model.',
          'Add one with "stagecoach add".',
          'model',
        )
      : new StagecoachError(
          'invalid_request',
          'The request names no model.',
          `Set "model" to one of: ${names}.`,
          'model',
        );
  }
}

function isLanguageModel(model: Model): model is LanguageModel {
  return model.manifest.kind === 'language';
}

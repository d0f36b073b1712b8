import type { ChatResult } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { RateMeter } from '../../shared/rate-meter.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Progress } from '../../shared/status.ts';
import type { LanguageManifest, Model } from '../models/manifest.ts';
import type { Library } from '../network/library.ts';
import { Pipeline } from '../routes/pipeline.ts';
import { contextOf } from '../routes/placer.ts';
import type { Routes } from '../routes/routes.ts';
import { Sequence } from '../routes/sequence.ts';
import type { SpotChecks } from '../routes/spot-checks.ts';
import { Answer } from './answer.ts';
import { checkRoom, promptOf } from './prompt.ts';
import type { GenerationRequest } from './request.ts';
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
  readonly tokens = new RateMeter();
  private lastUsed: string | undefined;

  constructor(
    private readonly library: Library,
    private readonly routes: Routes,
    private readonly checks: SpotChecks,
    private readonly text: TextProgram,
    private readonly settings: () => Settings,
  ) {}

  async generate(request: GenerationRequest, listener: GenerationListener): Promise<Generation> {
    const startMs = performance.now();
    const model = await this.modelFor(request.model, listener.signal);
    const context = contextOf(model, this.settings());
    const prompt = await promptOf(this.text, model.manifest, request, context);
    const answer = new Answer(this.text, model.manifest, request, prompt, {
      onText: listener.onText,
      onToken: () => this.tokens.add(1),
    });
    let hasStarted = false;
    const sequence = new Sequence(model.manifest, this.checks, listener.signal);
    try {
      return await this.routes.use(model, listener, async (route) => {
        const pipeline = await Pipeline.of(route);
        checkRoom(prompt.length, pipeline.context);
        await sequence.enter(pipeline);
        this.lastUsed = model.name;
        if (!hasStarted) listener.onStart?.(model.name);
        hasStarted = true;
        const result = await answer.finishOn(sequence, pipeline.context);
        const { first, last } = answer.timesMs;
        const decoded = result.output_ids.length - 1;
        return {
          ...result,
          model: model.name,
          prompt_tokens: prompt.length,
          ttft_ms: first - startMs,
          tokens_per_s: decoded > 0 ? (1000 * decoded) / (last - first) : null,
          route: route.status(),
        };
      });
    } finally {
      await sequence.close();
    }
  }

  private async modelFor(name: string | undefined, signal: AbortSignal): Promise<LanguageModel> {
    if (name !== undefined) {
      const model = await this.library.model(name, signal);
      if (isLanguageModel(model)) return model;
      const message = `"${name}" is not a language model. ${model.manifest.notes.join(' ')}`.trim();
      throw new StagecoachError(
        'wrong_model_kind',
        message,
        'Give it tensors with "stagecoach run".',
        'model',
      );
    }
    const own = (await this.library.store.models()).filter(isLanguageModel);
    const models = own.length > 0 ? own : (await this.library.models()).filter(isLanguageModel);
    const model =
      models.length === 1
        ? models[0]
        : models.find((candidate) => candidate.name === this.lastUsed);
    if (model) return this.modelFor(model.name, signal);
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

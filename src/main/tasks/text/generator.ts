import { EventEmitter } from 'node:events';
import type { ChatResult } from '../../../shared/bridge.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { at, sum } from '../../../shared/lists.ts';
import { RateMeter } from '../../../shared/rate-meter.ts';
import type { Settings } from '../../../shared/settings.ts';
import type { Progress } from '../../../shared/status.ts';
import { unlessAborted } from '../../../shared/waiting.ts';
import { Pipeline } from '../../engine/pipeline.ts';
import { Sequence } from '../../engine/sequence.ts';
import type { LanguageManifest, Model } from '../../models/manifest.ts';
import type { Library } from '../../network/library.ts';
import { contextOf, slotChoicesOf } from '../../placement/demand.ts';
import type { Routes } from '../../placement/routes.ts';
import type { SpotChecks } from '../../placement/spot-checks.ts';
import { Answer, type AnswerListener } from './answer.ts';
import type { ChoiceParts, FinishedChoice } from './choice.ts';
import { demandsOf, formatOf } from './constraint.ts';
import { inGivenNames } from './foreign-fields.ts';
import { scoringOf, withinReplyLimit, type BytesOf } from './logprobs.ts';
import { checkRoom, promptsOf, type Prompt } from './prompt.ts';
import { Queue, type Ticket } from './queue.ts';
import type { GenerationRequest } from './request.ts';
import type { TextProgram } from './text-program.ts';
import { TAGGED } from './tool-dialects.ts';

export interface GenerationListener extends AnswerListener {
  readonly signal: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
  /** Who asks. Clients take turns in the queue, and never share a prefix. */
  readonly client: string;
  /** Whether thoughts and calls stay in the text, as in a plain completion. */
  readonly isPlain: boolean;
  /** Once the request is known to be servable, and has its slots. */
  readonly onStart?: (model: string) => void;
}

export interface Generation extends Pick<
  ChatResult,
  | 'prompt_tokens'
  | 'cached_tokens'
  | 'guessed_tokens'
  | 'accepted_tokens'
  | 'ttft_ms'
  | 'tokens_per_s'
  | 'route'
> {
  readonly model: string;
  readonly choices: readonly FinishedChoice[];
  readonly queue_ms: number;
  readonly total_ms: number;
}

/** A request that has been checked and has its place in the queue. */
interface Admitted {
  readonly model: LanguageModel;
  readonly prompts: readonly Prompt[];
  readonly ticket: Ticket;
  readonly startMs: number;
}

type LanguageModel = Model<LanguageManifest>;

/** Serves generation requests, from text to text. */
export class Generator {
  readonly tokens = new RateMeter();
  readonly queue = new Queue();
  readonly events = new EventEmitter<{ finished: [Generation] }>();
  private lastUsed: string | undefined;

  constructor(
    private readonly library: Library,
    private readonly routes: Routes,
    private readonly checks: SpotChecks,
    private readonly text: TextProgram,
    private readonly settings: () => Settings,
  ) {}

  answer(request: GenerationRequest, listener: GenerationListener): Promise<Generation> {
    return this.generate(request, listener).catch((error: unknown) => {
      throw inGivenNames(error, request.givenNames);
    });
  }

  private async generate(
    request: GenerationRequest,
    listener: GenerationListener,
  ): Promise<Generation> {
    const startMs = performance.now();
    const { signal, client } = listener;
    const demands = demandsOf(request);
    const model = await this.modelFor(request.model, signal);
    const { manifest } = model;
    const { text } = this;
    const settings = this.settings();
    const limits = { slots: at(slotChoicesOf(settings), 0), mostWaiting: settings.max_queue };
    const ticket = this.queue.join(model.name, client, limits);
    let grammar: ChoiceParts['grammar'];
    try {
      const context = contextOf(model, settings);
      const prompts = await promptsOf(text, manifest, request, context, signal);
      const bytesOf: BytesOf = (ids) => text.bytesOf(manifest, ids, signal);
      const bounded = await withinReplyLimit(request, prompts, context, bytesOf);
      const plainTexts = await unlessAborted(text.plainTexts(manifest), signal);
      const queuedMs = performance.now();
      await ticket.turn(signal);
      const waitedMs = performance.now() - queuedMs;
      const { dialect = TAGGED, thinking = 'never' } = at(prompts, 0).manner ?? {};
      // Plain text has no other place for thoughts, so there a constraint holds from the first token.
      const manner = { dialect, thinking: listener.isPlain ? ('never' as const) : thinking };
      const format = formatOf(demands, manner);
      const field = demands.content && !demands.mustCall ? demands.content.field : 'tools';
      grammar =
        format &&
        (await text.grammar(manifest, format, field, signal, cacheScopeOf(request, listener)));
      const decoding = {
        skipsSpecial: request.skip_special_tokens,
        spacesSpecial: request.spaces_between_special_tokens,
        shown: grammar?.shown ?? [],
        keepsThoughts: manner.thinking !== 'never',
      };
      const parts: Omit<ChoiceParts, 'onToken'> = {
        ...{ request: bounded, manifest, demands, grammar, bytesOf },
        manner: listener.isPlain ? undefined : manner,
        scoring: scoringOf(request),
        // Which steps guess depends on their times, and a quantised model's rounding on that.
        speculates: settings.speculation && (request.speculation ?? request.seed === undefined),
        decode: (lists) => text.decode(manifest, lists, decoding, signal),
        plainText: (token) => (decoding.spacesSpecial ? '' : plainTexts.of(token)),
      };
      const result = await this.run({ model, prompts, ticket, startMs }, parts, listener);
      const generation = { ...result, queue_ms: waitedMs };
      this.events.emit('finished', generation);
      return generation;
    } finally {
      grammar?.close();
      ticket.leave();
    }
  }

  private async run(
    { model, prompts, ticket, startMs }: Admitted,
    parts: Omit<ChoiceParts, 'onToken'>,
    listener: GenerationListener,
  ): Promise<Omit<Generation, 'queue_ms'>> {
    const tokens = { count: 0, firstMs: 0, lastMs: 0 };
    const onToken = (): void => {
      this.tokens.add(1);
      tokens.count += 1;
      tokens.lastMs = performance.now();
      tokens.firstMs ||= tokens.lastMs;
    };
    const answer = new Answer({ ...parts, onToken }, prompts, listener);
    const caches = this.settings().prefix_cache && parts.request.cache_prompt !== false;
    const scope = cacheScopeOf(parts.request, listener);
    const cachedPrompt = caches ? { tokens: at(prompts, 0).ids, scope } : undefined;
    const sequence = new Sequence(model.manifest, this.checks, listener.signal, cachedPrompt);
    let hasStarted = false;
    try {
      return await this.routes.use(model, listener, async (route) => {
        const pipeline = await Pipeline.of(route);
        ticket.learnSlots(pipeline.slots);
        for (const prompt of prompts) checkRoom(prompt, pipeline.context);
        await sequence.enter(pipeline);
        this.lastUsed = model.name;
        if (!hasStarted) listener.onStart?.(model.name);
        hasStarted = true;
        const choices = await answer.finishOn(sequence, pipeline.context);
        const { count, firstMs, lastMs } = tokens;
        const endMs = performance.now();
        return {
          model: model.name,
          choices,
          prompt_tokens: sum(prompts.map(({ ids }) => ids.length)),
          cached_tokens: answer.cachedTokens,
          guessed_tokens: sum(choices.map(({ guessed }) => guessed)),
          accepted_tokens: sum(choices.map(({ accepted }) => accepted)),
          ttft_ms: (firstMs || endMs) - startMs,
          tokens_per_s: count > 1 ? (1000 * (count - 1)) / (lastMs - firstMs) : null,
          total_ms: endMs - startMs,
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

/** Only requests of one scope share cached prefixes and grammars: a hit tells what was sent before. */
function cacheScopeOf(request: GenerationRequest, { client }: GenerationListener): string {
  const { user, safety_identifier, cache_salt, extra_key } = request;
  return JSON.stringify([client, user, safety_identifier, cache_salt, extra_key]);
}

function isLanguageModel(model: Model): model is LanguageModel {
  return model.manifest.kind === 'language';
}

import { EventEmitter } from 'node:events';
import type { ChatResult } from '../../shared/bridge.ts';
import type { Reasoning } from '../../shared/conversations.ts';
import type { Score } from '../../shared/decoder/step.ts';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import { at, sum } from '../../shared/lists.ts';
import { RateMeter } from '../../shared/rate-meter.ts';
import type { Settings } from '../../shared/settings.ts';
import type { Progress } from '../../shared/status.ts';
import { unlessAborted } from '../../shared/waiting.ts';
import type { Engine } from '../engine/engine.ts';
import type { Sequence } from '../engine/sequence.ts';
import { withAdapterText, type Adapter } from '../models/adapter.ts';
import {
  hasStaticState,
  isTextDecoderModel,
  type LanguageManifest,
  type Model,
} from '../models/manifest.ts';
import type { Library } from '../network/library.ts';
import { contextOf } from '../placement/demand.ts';
import { ChatPictures, PictureCache } from './chat-pictures.ts';
import { chatPromptOf } from './chat.ts';
import { plainInputsOf, plainPromptOf } from './completion.ts';
import type { MediaProgram } from './media/media-program.ts';
import {
  Choice,
  type ChoiceParts,
  type Echo,
  type FinishedChoice,
  type Growth,
} from './text/choice.ts';
import { demandsOf, formatOf } from './text/constraint.ts';
import { inGivenNames } from './text/foreign-fields.ts';
import { describePrompt, scoringOf, withinReplyLimit } from './text/logprobs.ts';
import {
  checkLength,
  checkTokens,
  type Prompt,
  type Prompting,
  type TextTask,
} from './text/prompt.ts';
import { invalidField, MOST_CHOICES, type GenerationRequest } from './text/request.ts';
import type { TextProgram } from './text/text-program.ts';

export interface GenerationListener {
  readonly task: TextTask;
  readonly signal: AbortSignal;
  /** Who asks. Clients take turns in the queue, and never share a prefix. */
  readonly client: string;
  readonly onProgress?: (progress: Progress) => void;
  /** Called once the request is known to be servable, and has its slot. */
  readonly onStart?: (model: string, promptTokens: number) => void;
  /** The generation waits for what these two return, so a slow reader slows only itself. */
  readonly onGrowth?: (index: number, growth: Growth) => void | Promise<void>;
  readonly onChoice?: (
    index: number,
    choice: FinishedChoice,
    isLast: boolean,
  ) => void | Promise<void>;
}

type Measures = 'prompt_tokens' | 'cached_tokens' | 'guessed_tokens' | 'accepted_tokens';

export interface Generation extends Pick<
  ChatResult,
  Measures | 'ttft_ms' | 'tokens_per_s' | 'route'
> {
  readonly model: string;
  readonly choices: readonly FinishedChoice[];
  readonly queue_ms: number;
  /** Until it had its slot on the loaded model. */
  readonly start_ms: number;
  readonly total_ms: number;
}

/** What a request runs on, and what its reply calls that. */
interface Chosen {
  readonly model: Model<LanguageManifest>;
  readonly adapter: Adapter | undefined;
  readonly name: string;
}

/** Serves the tasks that generate text: it makes a request's prompts, and has the engine run its choices. */
export class Generator {
  readonly tokens = new RateMeter();
  readonly events = new EventEmitter<{ finished: [Generation] }>();
  private lastUsed: string | undefined;
  private readonly embeddings = new PictureCache();

  constructor(
    private readonly library: Library,
    private readonly engine: Engine,
    private readonly text: TextProgram,
    private readonly media: MediaProgram,
    private readonly settings: () => Settings,
  ) {}

  answer(request: GenerationRequest, listener: GenerationListener): Promise<Generation> {
    return this.generate(request, listener).catch((error: unknown) => {
      throw inGivenNames(error, request.givenNames);
    });
  }

  /** What `reasoning_effort` can do for a model. The model is not loaded for this. */
  async reasoningOf(name: string, signal: AbortSignal): Promise<Reasoning> {
    const { model, adapter } = await this.modelFor(name, signal);
    const manifest = withAdapterText(model.manifest, adapter?.manifest);
    return this.text.tokenizerOf(manifest, signal).reasoning();
  }

  /** The tokens of a request's prompt, even if the context can't hold them. The model is not loaded for this. */
  async tokenize(
    request: GenerationRequest,
    signal: AbortSignal,
  ): Promise<{ ids: number[]; context: number }> {
    try {
      const { model, adapter } = await this.chosenBy(request, signal);
      const manifest = withAdapterText(model.manifest, adapter?.manifest);
      const parts = { engine: this.engine, media: this.media, cache: this.embeddings };
      const prompting = {
        ...{ manifest, request, context: manifest.context_limit },
        tokenizer: this.text.tokenizerOf(manifest, signal),
        pictures: new ChatPictures(parts, model, { signal, cacheScope: undefined }),
      };
      const [field, [input, ...further]] = plainInputsOf(request) ?? ['messages', []];
      const { messages } = request;
      const prompt =
        input === undefined
          ? messages && (await chatPromptOf(prompting, messages))
          : further.length === 0 && (await plainPromptOf(prompting, input));
      if (!prompt) throw invalidField(field, 'The request needs "messages", or one "prompt".');
      return { ids: prompt.ids, context: contextOf(model, this.settings()) };
    } catch (error) {
      throw inGivenNames(error, request.givenNames);
    }
  }

  /** The text of tokens, special ones included. */
  async detokenize(name: string | undefined, ids: number[], signal: AbortSignal): Promise<string> {
    const { model, adapter } = await this.modelFor(name, signal);
    const manifest = withAdapterText(model.manifest, adapter?.manifest);
    checkTokens('tokens', ids, { manifest });
    return at(
      await this.text.tokenizerOf(manifest, signal).decode([ids], { skipsSpecial: false }),
      0,
    );
  }

  private async generate(
    request: GenerationRequest,
    listener: GenerationListener,
  ): Promise<Generation> {
    const startMs = performance.now();
    const { engine, text } = this;
    const { task, signal, client, onProgress } = listener;
    const demands = demandsOf(request);
    const { model, adapter, name } = await this.chosenBy(request, signal);
    const manifest = withAdapterText(model.manifest, adapter?.manifest);
    const settings = this.settings();
    // Only requests of one scope share cached prefixes and grammars: a hit tells what was sent before.
    const { user, safety_identifier, cache_salt, extra_key } = request;
    const scope = JSON.stringify([client, user, safety_identifier, cache_salt, extra_key]);
    const cacheScope = settings.prefix_cache && request.cache_prompt !== false ? scope : undefined;
    const sequence = engine.open({ model, adapter, client, cacheScope, onProgress });
    let grammar: ChoiceParts['grammar'];
    try {
      const context = contextOf(model, settings);
      const tokenizer = text.tokenizerOf(manifest, signal);
      const parts = { engine, media: this.media, cache: this.embeddings };
      const pictures = new ChatPictures(parts, model, { signal, onProgress, cacheScope });
      const prompts = await promptsOf({ tokenizer, manifest, request, context, pictures });
      const { bytesOf } = tokenizer;
      const bounded = await withinReplyLimit(request, prompts, context, bytesOf);
      // The table is made while the model loads.
      const tabling = text.plainTexts(manifest);
      const queuedMs = performance.now();
      await engine.turn(sequence, signal);
      const waitedMs = performance.now() - queuedMs;

      // A grammar takes a process, so it waits for its turn. A wrong one fails before the model loads.
      const manner = task.mannerOf(at(prompts, 0), demands);
      const { markers } = manner;
      const format = formatOf(demands, manner);
      const field = demands.content && !demands.mustCall ? demands.content.field : 'tools';
      grammar = format && (await text.grammar(manifest, { format, markers }, field, signal, scope));
      const { context: loadedContext, isBatchInvariant } = await engine.start(
        sequence,
        at(prompts, 0).ids,
        signal,
        await pictures.encode(at(prompts, 0).pictures ?? []),
      );
      for (const prompt of prompts) checkLength(prompt, loadedContext);
      const plainTexts = await unlessAborted(tabling, signal);
      this.lastUsed = model.name;
      const startedMs = performance.now();
      const promptTokens = sum(prompts.map(({ ids }) => ids.length));
      listener.onStart?.(name, promptTokens);

      const decoding = {
        skipsSpecial: request.skip_special_tokens,
        spacesSpecial: request.spaces_between_special_tokens,
        shown: grammar?.shown ?? markers,
      };
      const tokens = { count: 0, firstMs: 0, lastMs: 0 };
      const choices = await this.choose(sequence, prompts, listener, {
        ...{ request: bounded, manifest, manner, grammar, bytesOf, context: loadedContext },
        // Timing decides which steps get drafts. So where they can change the rounding, a seed turns them off.
        drafts:
          settings.speculation &&
          (request.speculation ?? (isBatchInvariant || request.seed === undefined)),
        newParser: () => task.parserOf(manner, demands),
        decode: (lists) => tokenizer.decode(lists, decoding),
        plainText: (token) => (decoding.spacesSpecial ? '' : plainTexts.of(token)),
        onToken: () => {
          this.tokens.add(1);
          tokens.count += 1;
          tokens.lastMs = performance.now();
          tokens.firstMs ||= tokens.lastMs;
        },
      });
      const { count, firstMs, lastMs } = tokens;
      const endMs = performance.now();
      const generation = {
        model: name,
        choices,
        prompt_tokens: promptTokens,
        cached_tokens: sum(choices.map(({ cached }) => cached)),
        guessed_tokens: sum(choices.map(({ drafted }) => drafted)),
        accepted_tokens: sum(choices.map(({ accepted }) => accepted)),
        queue_ms: waitedMs,
        start_ms: startedMs - startMs,
        ttft_ms: (firstMs || endMs) - startMs,
        tokens_per_s: count > 1 ? (1000 * (count - 1)) / (lastMs - firstMs) : null,
        total_ms: endMs - startMs,
        route: sequence.executor?.route.status() ?? [],
      };
      this.events.emit('finished', generation);
      return generation;
    } finally {
      grammar?.close();
      await engine.close(sequence);
    }
  }

  /** Makes `n` choices for each prompt, one after another in the sequence's slot. */
  private async choose(
    sequence: Sequence,
    prompts: readonly Prompt[],
    { signal, onGrowth, onChoice }: GenerationListener,
    parts: ChoiceParts,
  ): Promise<FinishedChoice[]> {
    const { n, echo: echoes } = parts.request;
    const finished: FinishedChoice[] = [];
    for (const prompt of prompts) {
      const echo = echoes ? await this.echoOf(sequence, prompt, parts, signal) : undefined;
      for (let number = 0; number < n; number++) {
        const index = finished.length;
        const choice = new Choice(parts, prompt.ids, number, (growth) => onGrowth?.(index, growth));
        if (echo) await choice.startWith(echo);
        for await (const output of this.engine.run(sequence, choice.work, signal)) {
          await choice.add(output);
          if (choice.hasStopped) break;
        }
        finished.push(await choice.finish());
        await onChoice?.(index, at(finished, index), finished.length === prompts.length * n);
      }
    }
    return finished;
  }

  private async echoOf(
    sequence: Sequence,
    { ids, text: given }: Prompt,
    { request, decode, bytesOf }: ChoiceParts,
    signal: AbortSignal,
  ): Promise<Echo> {
    const text = given ?? at(await decode([ids]), 0);
    const scoring = scoringOf(request);
    if (!scoring) return { text, logprobs: [] };
    const work = {
      tokens: ids.slice(0, -1),
      from: 0,
      scoring: { ...scoring, targets: ids.slice(1) },
    };
    const scores: Score[] = [];
    for await (const output of this.engine.run(sequence, work, signal))
      scores.splice(output.position, Infinity, ...(output.scores ?? []));
    return { text, logprobs: await describePrompt(at(ids, 0), scores, text, bytesOf) };
  }

  private async chosenBy(
    { model: name, lora_path: adapterName }: GenerationRequest,
    signal: AbortSignal,
  ): Promise<Chosen> {
    if (adapterName === undefined) return this.modelFor(name, signal);
    const asked = name === undefined ? undefined : await this.modelFor(name, signal);
    const found = await this.library.withBase(adapterName, signal).catch((error: unknown) => {
      if (codeOf(error) !== 'model_not_found' || this.library.store.has(adapterName)) throw error;
      const message = `There is no adapter ${JSON.stringify(adapterName.slice(0, 200))}.`;
      const remedy =
        '"lora_path" takes the name of one that was added with "stagecoach add", and never a path.';
      throw new StagecoachError('model_not_found', message, remedy, 'lora_path');
    });
    const { adapter } = found;
    if (!adapter)
      throw invalidField('lora_path', `"${adapterName}" is a whole model, and no adapter.`);
    if (!asked) return this.modelFor(adapter.name, signal);
    if (asked.adapter && asked.adapter.id !== adapter.id)
      throw invalidField(
        'lora_path',
        `"${asked.name}" is an adapter too, and a request can have only one.`,
      );
    if (asked.model.id === found.model.id) return { ...asked, adapter };
    throw invalidField(
      'lora_path',
      `"${adapterName}" is an adapter of "${found.model.name}", and not of "${asked.name}".`,
    );
  }

  private async modelFor(name: string | undefined, signal: AbortSignal): Promise<Chosen> {
    const { library } = this;
    if (name !== undefined) {
      const { model, adapter } = await library.withBase(name, signal);
      if (isTextDecoderModel(model)) return { model, adapter, name: (adapter ?? model).name };
      const message = `"${name}" is not a language model. ${model.manifest.notes.join(' ')}`.trim();
      const takes = hasStaticState(model.manifest) ? 'a recording' : 'tensors';
      const remedy = `Give it ${takes} with "stagecoach run".`;
      throw new StagecoachError('wrong_model_kind', message, remedy, 'model');
    }
    const own = (await library.store.models()).filter(isTextDecoderModel);
    const names = (own.length > 0 ? own : (await library.models()).filter(isTextDecoderModel)).map(
      (model) => model.name,
    );
    const chosen = names.find((other) => names.length === 1 || other === this.lastUsed);
    if (chosen !== undefined) return this.modelFor(chosen, signal);
    if (names.length === 0) {
      const remedy = 'Add one with "stagecoach add".';
      throw new StagecoachError(
        'model_not_found',
        'This host has no language model.',
        remedy,
        'model',
      );
    }
    const remedy = `Set "model" to one of: ${names.map((other) => `"${other}"`).join(', ')}.`;
    throw new StagecoachError('invalid_request', 'The request names no model.', remedy, 'model');
  }
}

/** The tokens that a request starts from. They, and all others that it names, are checked against the model. */
export async function promptsOf(prompting: Prompting): Promise<Prompt[]> {
  const { request, context } = prompting;
  checkTokens('logit_bias', Object.keys(request.logit_bias).map(Number), prompting);
  checkTokens('stop_token_ids', request.stop_token_ids, prompting);
  checkTokens('token_ids_logprob', request.token_ids_logprob, prompting);
  const [field, inputs] = plainInputsOf(request) ?? ['messages', []];
  const count = inputs.length * request.n;
  if (count > MOST_CHOICES)
    throw invalidField(
      field,
      `The request asks for ${count} choices; the limit is ${MOST_CHOICES}.`,
    );
  const checked = (prompt: Prompt): Prompt => {
    if (prompt.ids.length === 0) throw invalidField(field, 'The prompt is empty.');
    checkTokens(field, prompt.ids, prompting);
    checkLength(prompt, context);
    return prompt;
  };
  if (field === 'messages') {
    if (request.messages) return [checked(await chatPromptOf(prompting, request.messages))];
    throw invalidField(
      field,
      'The request has none of "messages", "prompt", "text" and "input_ids".',
    );
  }
  const prompts: Prompt[] = [];
  for (const input of inputs) prompts.push(checked(await plainPromptOf(prompting, input)));
  return prompts;
}

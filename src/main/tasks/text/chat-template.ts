// A model's chat template: it makes the prompt, and shows how the model will write its answer.
import { z } from 'zod';
import type { Effort, Reasoning } from '../../../shared/conversations.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { asWritten } from '../../../shared/written-json.ts';
import type { PictureText } from '../../models/pictures.ts';
import type { Message, Tool } from './chat-fields.ts';
import { escaperOf, isControl, type AddedToken } from './control-tokens.ts';
import {
  conversationOf,
  variablesOf,
  wantsOf,
  type Conversation,
  type Escapers,
  type Turn,
  type Wants,
} from './conversation.ts';
import { effortRefused, reasoningOf, switched, variablesFor, type Variables } from './efforts.ts';
import { fitted, spelledOut } from './fitting.ts';
import { HARMONY, HARMONY_EFFORTS, HARMONY_ENDS, isHarmony } from './harmony.ts';
import { loads } from './jinja/printing.ts';
import { strip } from './jinja/strings.ts';
import { readTemplate, type Template } from './jinja/template.ts';
import { asDict } from './jinja/values.ts';
import type { Manner } from './manner.ts';
import { markOf, picturesIn, type PictureAddress, type PictureForm } from './picture-marks.ts';
import { thinkingAfter, thoughtStyleOf, type Thinking, type ThoughtStyle } from './thoughts.ts';
import { namedTokens, type TokenizerConfig } from './tokenizer-config.ts';
import { dialectOf, dialectToTeach, type Dialect } from './tool-dialects.ts';

/** Put after a message that is to be continued, so that the prompt can be cut before the template closes it. */
const END_MARK = 'THE_MESSAGE_GOES_ON_HERE';
const RESULT_TAGS = '<tool_response></tool_response>';
const QUESTION: Turn = { role: 'user', content: 'Hello', calls: [] };
const GREETING: Conversation = { turns: [QUESTION], tools: [] };

export interface Chat {
  readonly messages: readonly Message[];
  readonly tools: readonly Tool[];
  readonly continueFinal: boolean;
  readonly variables: Variables;
  /** These two set the variables for thinking, where `variables` doesn't. */
  readonly effort?: Effort;
  readonly thinks?: boolean;
  /** Given if the messages have pictures. */
  readonly pictureText?: PictureText;
}

/** A config has one template, or several by their names, in a list or an object. */
const templatesSchema = z.union([
  z.string().transform((template): Record<string, string> => ({ default: template })),
  z
    .array(z.object({ name: z.string(), template: z.string() }))
    .transform((list) => Object.fromEntries(list.map(({ name, template }) => [name, template]))),
  z.record(z.string(), z.string()),
]);

/** By their sources. They go when their model's config does. */
const templates = new WeakMap<TokenizerConfig, Map<string, ChatTemplate>>();

/** The template for a request with tools, or for one without. */
export function templateOf(
  config: TokenizerConfig,
  tokens: readonly AddedToken[],
  hasTools: boolean,
): ChatTemplate {
  const known = templates.get(config) ?? new Map<string, ChatTemplate>();
  templates.set(config, known);
  const { default: usual, tool_use: forTools } =
    templatesSchema.safeParse(config.chat_template).data ?? {};
  // If we can't read the calls that the tool template teaches, the usual template gets the tools as text.
  const isReadable = forTools !== undefined && dialectOf(forTools, () => false);
  const source = hasTools ? (isReadable ? forTools : (usual ?? forTools)) : usual;
  if (!source) {
    throw new StagecoachError(
      'no_chat_template',
      'This model has no chat template.',
      'Have it continue a text instead: use "stagecoach complete", or send a "prompt" to /v1/completions.',
      'messages',
    );
  }
  const template = known.get(source) ?? new ChatTemplate(source, config, tokens);
  known.set(source, template);
  return template;
}

/** The prompt that transformers' `apply_chat_template` makes, of messages that are fitted to the template. */
export function render(config: TokenizerConfig, chat: Chat): string {
  return templateOf(config, [], chat.tools.length > 0).promptOf(chat).text;
}

export class ChatTemplate {
  private readonly template: Template;
  private readonly namedTokens: Variables;
  private readonly ids: ReadonlyMap<string, number>;
  /** Undefined if the template has no tools, or calls that we can't read. */
  private readonly ownDialect: Dialect | undefined;
  private readonly dialect: Dialect;
  private readonly thoughts: ThoughtStyle;
  private readonly isHarmony: boolean;
  private readonly escapers: Escapers;
  private wants: Wants;
  /** The token that the template writes after an answer. GGUF files and exports often don't list it as an end. */
  private readonly turnEnd: string | undefined;

  constructor(
    private readonly source: string,
    config: TokenizerConfig,
    private readonly tokens: readonly AddedToken[],
  ) {
    this.template = readTemplate(source);
    this.namedTokens = Object.fromEntries(
      Array.from(namedTokens(config), ([name, { content }]) => [name, content]),
    );
    this.ids = new Map(tokens.map(({ content, id }) => [content, id]));
    const hasToken = (text: string): boolean => this.ids.has(text);
    this.ownDialect = dialectOf(source, hasToken);
    this.dialect = this.ownDialect ?? dialectToTeach(hasToken);
    const greets = (): boolean => this.attempt(GREETING)?.includes(QUESTION.content) === true;
    const wants = (this.wants = wantsOf(source, this.dialect));
    if (!greets()) this.wants = { ...wants, parts: true };
    if (!greets()) this.wants = wants;
    this.thoughts = thoughtStyleOf(source);
    this.isHarmony = isHarmony(source);
    // Harmony's markers make whole messages, so they are no tags within one.
    const callTags = this.isHarmony ? [] : [...this.dialect.markers, RESULT_TAGS];
    const tags = [this.thoughts.begin, this.thoughts.end, ...callTags].join();
    const control = tokens.filter((token) => isControl(token, source + tags));
    this.escapers = {
      all: escaperOf(control),
      butTags: escaperOf(control.filter(({ content }) => !tags.includes(content))),
    };
    const answered = { turns: [QUESTION, { ...QUESTION, role: 'assistant', content: END_MARK }] };
    const closed = this.attempt({ ...answered, tools: [] }, { add_generation_prompt: false });
    const after = closed?.split(END_MARK)[1]?.trimStart();
    this.turnEnd = control.find(({ content }) => after?.startsWith(content))?.content;
  }

  /** What `reasoning_effort` can do in a plain chat. */
  get reasoning(): Reasoning {
    return this.reasoningIn(GREETING, {});
  }

  /** The text has marks that only the model's tokenizer removes: see control-tokens.ts. */
  promptOf(chat: Chat): { text: string; manner: Manner; pictures: PictureAddress[] } {
    const { effort, thinks, continueFinal, pictureText } = chat;
    if (pictureText) this.learnPictures(pictureText);
    const given = [chat.variables, continueFinal ? { add_generation_prompt: false } : {}];
    const switches = thinks === undefined ? {} : switched(thinks);
    const settings = { ...(effort && variablesFor(effort)), ...switches };
    const conversation = this.fittedOf(chat, given);
    const reasoning = effort && this.reasoningIn(conversation, chat.variables);
    const isServed = !effort || reasoning?.efforts.includes(effort) === true;
    const whole = this.render(conversation, isServed ? settings : switches, ...given);
    const text = continueFinal ? upToMark(whole) : this.reopened(whole, settings, ...given);
    const manner = this.mannerAfter(text, chat);
    const pictures = picturesIn(conversation.turns);
    if (!reasoning || isServed) return { text, manner, pictures };
    const met = reasoning.efforts.length === 0 && this.withoutSetting(effort, manner);
    if (met) return { text, manner: met, pictures };
    throw effortRefused(effort, reasoning);
  }

  /** A template that writes no placeholder for a picture, as Ollama's files may have, gets that in the text. */
  private learnPictures({ placeholder }: PictureText): void {
    const using = (pictures: PictureForm): Wants => ({ ...this.wants, pictures });
    this.wants = using({ placeholder, asPart: true });
    const turns = [{ ...QUESTION, content: markOf([0, 0]) + QUESTION.content }];
    const asPart = this.attempt({ turns, tools: [] })?.split(placeholder).length === 2;
    this.wants = using({ placeholder, asPart });
  }

  /** How a model whose template has no setting for it meets an effort, if it can. */
  private withoutSetting(effort: Effort, manner: Manner): Manner | undefined {
    const { thinking, hasChannels } = manner;
    if (hasChannels || thinking === 'begun') return effort === 'none' ? undefined : manner;
    if (effort !== 'none') return undefined;
    // A model that is kept from the token that begins thoughts can't think.
    const barredTokens = this.idsOf([this.thoughts.begin]);
    return thinking === 'maybe' && barredTokens.length === 0
      ? undefined
      : { ...manner, barredTokens };
  }

  /** Of two variables with one name, the later counts. */
  private render(conversation: Conversation, ...layers: Variables[]): string {
    const defaults = { tools: null, documents: null, add_generation_prompt: true };
    const variables = [this.namedTokens, defaults, ...layers].flatMap((layer) => [
      ...asDict(loads(asWritten(layer))),
    ]);
    const own = variablesOf(conversation, this.wants);
    return this.template(new Map([...variables, ...own]));
  }

  private attempt(conversation: Conversation, ...layers: Variables[]): string | undefined {
    try {
      return this.render(conversation, ...layers);
    } catch {
      return undefined;
    }
  }

  private fittedOf({ messages, tools, continueFinal }: Chat, given: Variables[]): Conversation {
    const last = messages.at(-1);
    // The space shows whether the template trims a message.
    const marked =
      continueFinal && last
        ? messages.with(-1, { ...last, content: `${last.content}${END_MARK} ` })
        : messages;
    const sent = conversationOf(marked, tools, this.escapers);
    const conversation = this.ownDialect ? sent : spelledOut(sent, this.dialect);
    return fitted(conversation, this.dialect, (one) => this.attempt(one, ...given));
  }

  /** A system message or tools can override a setting. What follows the first question only takes time. */
  private reasoningIn({ turns, tools }: Conversation, given: Variables): Reasoning {
    const length = turns.findIndex(({ role }) => role === 'user') + 1 || turns.length;
    return reasoningOf(
      (variables) => this.attempt({ turns: turns.slice(0, length), tools }, given, variables),
      this.source.includes('reasoning_effort'),
      this.isHarmony ? HARMONY_EFFORTS : undefined,
    );
  }

  /** After results of calls that came with words, Gemma 4's templates end the model's turn and open none. */
  private reopened(prompt: string, ...layers: Variables[]): string {
    if (this.turnEnd === undefined || !prompt.trimEnd().endsWith(this.turnEnd)) return prompt;
    const open = this.attempt(GREETING, ...layers) ?? '';
    const closed = this.attempt(GREETING, ...layers, { add_generation_prompt: false }) ?? open;
    return open.startsWith(closed) ? prompt + open.slice(closed.length) : prompt;
  }

  private idsOf(texts: readonly (string | undefined)[]): number[] {
    return texts.flatMap((text = '') => this.ids.get(text) ?? []);
  }

  private thinkingAfter(prompt: string, { continueFinal, messages }: Chat): Thinking {
    if (this.isHarmony) return 'never';
    const { thoughts } = this;
    const canThink = this.ids.has(thoughts.end) || this.source.includes(thoughts.end);
    const continued = continueFinal ? (messages.at(-1)?.content ?? '') : '';
    return thinkingAfter(prompt, continued, thoughts, canThink);
  }

  private mannerAfter(prompt: string, chat: Chat): Manner {
    const { dialect, thoughts } = this;
    const thinking = this.thinkingAfter(prompt, chat);
    // A message that is continued is already in its channel.
    const hasChannels = this.isHarmony && !chat.continueFinal;
    const markers = [
      ...(hasChannels ? Object.values(HARMONY) : []),
      ...(thinking !== 'never' || thoughts.recurs ? [thoughts.begin, thoughts.end] : []),
      ...(chat.tools.length > 0 ? dialect.markers : []),
    ];
    const ends = this.isHarmony ? HARMONY_ENDS : [this.turnEnd, ...(dialect.ends ?? [])];
    const endTokens = this.idsOf(ends);
    return {
      ...{ dialect, thoughts, thinking, hasChannels, endTokens, barredTokens: [] },
      markers: this.tokens
        .filter(({ content, special }) => special && markers.some((one) => one.includes(content)))
        .map(({ id }) => id),
      innerTokens: hasChannels && endTokens.length > 0 ? this.idsOf(Object.values(HARMONY)) : [],
    };
  }
}

function upToMark(prompt: string): string {
  const end = prompt.lastIndexOf(END_MARK);
  if (end < 0) throw new Error('the last message does not appear in the prompt');
  const text = prompt.slice(0, end);
  return prompt.startsWith(`${END_MARK} `, end) ? text : strip(text, 'right');
}

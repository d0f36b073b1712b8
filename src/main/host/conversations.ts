import { randomBytes } from 'node:crypto';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { BridgeEvent, CallOptions, ChatResult, Parameters } from '../../shared/bridge.ts';
import {
  answersOf,
  MOST_ATTACHED_BYTES,
  shownAnswerOf,
  type Answer,
  type AnswerSoFar,
  type ChatsView,
  type Conversation,
  type Measures,
  type NewPicture,
  type Reasoning,
  type Turn,
} from '../../shared/conversations.ts';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { at, sum } from '../../shared/lists.ts';
import { formatSize, MIB } from '../../shared/sizes.ts';
import type { Home } from '../home/home.ts';
import { ConversationPictures, describePicture } from './conversation-pictures.ts';
import { ConversationStore } from './conversation-store.ts';

const TITLE_LENGTH = 80;
/** A growing answer is saved this often, so a crash loses no more of it. */
const SAVE_INTERVAL_MS = 2000;
/** Four times what the longest contexts hold. It is limited because reading a chat blocks the host. */
const FULL_BYTES = 4 * MIB;

/** An answer that is being written. */
interface Answering {
  /** The chat as it was last stored. */
  conversation: Conversation;
  soFar: AnswerSoFar;
  readonly stopping: AbortController;
  readonly saveTimer: NodeJS.Timeout;
}

function titleOf(question: string): string {
  const start = question.replace(/\s+/g, ' ').slice(0, 2 * TITLE_LENGTH);
  return Array.from(start).slice(0, TITLE_LENGTH).join('');
}

function measuresOf(result: ChatResult): Measures {
  return {
    ttft_ms: result.ttft_ms,
    tokens_per_s: result.tokens_per_s,
    output_tokens: result.output_ids.length,
    cached_tokens: result.cached_tokens,
    accepted_tokens: result.accepted_tokens,
    finish_reason: result.finish_reason,
    route: result.route.map(({ name, device, peer }) => ({
      name,
      device,
      peer: peer?.name ?? null,
    })),
  };
}

/** What the model reads in order to answer the last turn. */
async function messagesOf(
  { id, options: { system }, turns }: Conversation,
  stored: ConversationPictures,
): Promise<object[]> {
  const questionOf = async ({ question: text, pictures = [] }: Turn): Promise<object> => {
    const images = pictures.map(async ({ hash }) => {
      const url = `data:;base64,${(await stored.read(id, hash)).toString('base64')}`;
      return { type: 'image_url', image_url: { url } };
    });
    const parts = [...(await Promise.all(images)), { type: 'text', text }];
    return { role: 'user', content: images.length > 0 ? parts : text };
  };
  const past = turns.slice(0, -1).flatMap((turn) => {
    const read = [...answersOf(turn), shownAnswerOf(turn)].findLast(({ answer }) => answer !== '');
    // Many templates demand that roles alternate, so a question without an answer is left out.
    if (!read) return [];
    return [
      questionOf(turn),
      Promise.resolve({
        role: 'assistant',
        content: read.answer,
        reasoning_content: read.reasoning,
      }),
    ];
  });
  return [
    ...(system ? [{ role: 'system', content: system }] : []),
    ...(await Promise.all([...past, questionOf(at(turns, turns.length - 1))])),
  ];
}

/** The size is checked before a question is taken, so that no answer has to be cut short. */
function checkSize(conversation: Conversation): void {
  if (Buffer.byteLength(JSON.stringify(conversation)) <= FULL_BYTES) return;
  throw new StagecoachError(
    'invalid_request',
    `That does not fit in this chat, which holds at most ${formatSize(FULL_BYTES)}.`,
    'Shorten it, or go on in a new chat.',
  );
}

function checkAttached(pictures: readonly NewPicture[]): void {
  const bytes = sum(pictures.map((picture) => picture.bytes.length));
  if (bytes <= MOST_ATTACHED_BYTES) return;
  const message = `The pictures have ${formatSize(bytes)}; a question's may have ${formatSize(MOST_ATTACHED_BYTES)}.`;
  throw new StagecoachError('media_too_large', message, 'Attach fewer, or smaller ones.');
}

function changedMeanwhile(): StagecoachError {
  const message = 'This chat has changed meanwhile.';
  return new StagecoachError('invalid_request', message, 'Look at it, and try again.');
}

/** The window's chats. They and their answers belong to the host: a page asks, and watches. */
export class Conversations {
  readonly store: ConversationStore;
  readonly pictures: ConversationPictures;
  private readonly answering = new Map<string, Answering>();

  constructor(
    home: Home,
    private readonly chat: (request: object, options: Required<CallOptions>) => Promise<ChatResult>,
    private readonly reasoningOf: (model: string, signal: AbortSignal) => Promise<Reasoning>,
  ) {
    this.store = new ConversationStore(home);
    this.pictures = new ConversationPictures(home);
  }

  status(): { revision: string; answering: number } {
    return { revision: this.store.revision, answering: this.answering.size };
  }

  open(id: string): Conversation {
    return this.answering.get(id)?.conversation ?? this.store.get(id);
  }

  async view({ id, revision: known }: Parameters<'conversation_view'>): Promise<ChatsView> {
    const { store } = this;
    // Taken before the listing, so that a change during it has the page ask again.
    const { revision } = store;
    const soFar = (): AnswerSoFar | undefined => this.answering.get(id ?? '')?.soFar;
    if (revision === known) return { revision, answering: soFar() };
    const history = await store.list();
    const stored = { history, problem: store.problem?.toBody(), unsaved_ids: store.unsavedIds };
    try {
      const open = id === undefined ? undefined : this.open(id);
      return { revision, stored: { ...stored, open }, answering: soFar() };
    } catch (error) {
      return { revision, stored: { ...stored, open_error: asStagecoachError(error).toBody() } };
    }
  }

  /** Returns the chat's id. */
  ask({ chat, model, question, pictures = [] }: Parameters<'conversation_ask'>): string {
    checkAttached(pictures);
    const { title = '', options = {} } = typeof chat === 'string' ? {} : chat;
    const before: Conversation =
      typeof chat === 'string'
        ? this.open(chat)
        : { id: randomBytes(16).toString('hex'), title, updated_at: '', options, turns: [] };
    const attached = pictures.length > 0 && { pictures: pictures.map(describePicture) };
    const asked = {
      ...before,
      title: before.title || titleOf(question || (pictures[0]?.name ?? '')),
      turns: [...before.turns, { question, ...attached, model, answer: '' }],
    };
    this.answer(asked, pictures);
    return before.id;
  }

  askAgain({ id, model, turn: index }: Parameters<'conversation_ask_again'>): void {
    const before = this.open(id);
    if (index !== before.turns.length - 1) throw changedMeanwhile();
    const last = at(before.turns, index);
    const turn: Turn = {
      question: last.question,
      pictures: last.pictures,
      earlier_answers: answersOf(last),
      model,
      answer: '',
    };
    this.answer({ ...before, turns: before.turns.with(index, turn) });
  }

  /** The text so far is kept. It doesn't wait for the worker, which may hang. */
  stop(id: string): void {
    const answering = this.answering.get(id);
    if (answering) this.finish(answering, {});
  }

  show({ id, turn: index, answer }: Parameters<'conversation_show'>): void {
    const before = this.open(id);
    const turn = before.turns[index];
    const newest = turn?.earlier_answers?.length ?? 0;
    if (!turn || answer > newest) throw changedMeanwhile();
    const shown = answer === newest ? undefined : answer;
    this.put({ ...before, turns: before.turns.with(index, { ...turn, shown }) });
  }

  change({ id, title, options }: Parameters<'conversation_change'>): void {
    const before = this.open(id);
    const changed = { ...before, title: title ?? before.title, options: options ?? before.options };
    if (options) checkSize(changed);
    this.put(changed);
  }

  /** Follows a model's new name, so that each chat goes on with the model that it had. */
  async renameModel(from: string, to: string): Promise<void> {
    const renamed = <Item extends Answer>(item: Item): Item =>
      item.model === from ? { ...item, model: to } : item;
    for (const { id } of await this.store.list()) {
      await nextTurn();
      let before: Conversation;
      try {
        before = this.open(id);
      } catch {
        // The chat is damaged, or has just been deleted.
        continue;
      }
      if (!before.turns.flatMap(answersOf).some(({ model }) => model === from)) continue;
      const turns = before.turns.map((turn) => ({
        ...renamed(turn),
        earlier_answers: turn.earlier_answers?.map(renamed),
      }));
      this.put({ ...before, turns });
    }
  }

  delete(id: string): void {
    this.stop(id);
    // The pictures go first: without the chat's file, nothing would lead to them.
    this.pictures.delete(id);
    this.store.delete(id);
  }

  close(): void {
    for (const id of this.answering.keys()) this.stop(id);
    this.store.close();
  }

  /** Stores the chat, and starts to answer its last turn. */
  private answer(asked: Conversation, pictures: readonly NewPicture[] = []): void {
    if (this.answering.has(asked.id)) {
      const message = 'This chat is still being answered.';
      throw new StagecoachError('invalid_request', message, 'Wait for the answer, or stop it.');
    }
    checkSize(asked);
    this.pictures.write(asked.id, pictures);
    const conversation = { ...asked, updated_at: new Date().toISOString() };
    const { id } = conversation;
    const answering: Answering = {
      conversation,
      soFar: { answer: '' },
      stopping: new AbortController(),
      saveTimer: setInterval(() => this.saveSoFar(answering, {}), SAVE_INTERVAL_MS),
    };
    this.answering.set(id, answering);
    this.store.put(conversation);
    const onEvent = (event: BridgeEvent): void => {
      const { soFar } = answering;
      if (event.type === 'progress') answering.soFar = { ...soFar, progress: event.progress };
      if (event.type !== 'text') return;
      const field = event.is_reasoning ? 'reasoning' : 'answer';
      answering.soFar = { ...soFar, [field]: (soFar[field] ?? '') + event.text };
    };
    this.request(conversation, { signal: answering.stopping.signal, onEvent }).then(
      (result) => this.finish(answering, { measures: measuresOf(result) }),
      (error: unknown) => this.finish(answering, { error: asStagecoachError(error).toBody() }),
    );
  }

  private async request(
    conversation: Conversation,
    call: Required<CallOptions>,
  ): Promise<ChatResult> {
    const { options, turns } = conversation;
    const { model } = at(turns, turns.length - 1);
    const { temperature, max_tokens, reasoning_effort: wanted } = options;
    // A chat may go on with a model that lacks the effort, which then thinks as it does by itself.
    const reasoning = wanted === undefined ? undefined : await this.reasoningOf(model, call.signal);
    const reasoning_effort = reasoning?.efforts.find((effort) => effort === wanted);
    const messages = await messagesOf(conversation, this.pictures);
    return this.chat({ model, messages, temperature, max_tokens, reasoning_effort }, call);
  }

  private finish(answering: Answering, ending: Partial<Answer>): void {
    if (answering.stopping.signal.aborted) return;
    answering.stopping.abort();
    clearInterval(answering.saveTimer);
    this.saveSoFar(answering, ending);
    this.answering.delete(answering.conversation.id);
  }

  private saveSoFar({ conversation, soFar }: Answering, ending: Partial<Answer>): void {
    const { turns } = conversation;
    const { answer, reasoning } = soFar;
    const turn = { ...at(turns, turns.length - 1), answer, reasoning, ...ending };
    this.put({ ...conversation, turns: turns.with(-1, turn) });
  }

  private put(conversation: Conversation): void {
    const answering = this.answering.get(conversation.id);
    if (answering) answering.conversation = conversation;
    this.store.put(conversation);
  }
}

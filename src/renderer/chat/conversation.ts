import { create } from 'zustand';
import type { ChatResult } from '../../shared/bridge.ts';
import type {
  Conversation,
  ConversationSummary,
  Measures,
  Turn,
} from '../../shared/conversations.ts';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import type { Progress } from '../../shared/status.ts';
import { SerialQueue } from '../../shared/waiting.ts';
import { call } from '../host/bridge.ts';
import { goTo } from '../navigation.ts';
import { randomId } from '../parts/random-id.ts';

const TITLE_LENGTH = 80;
/** Markdown is parsed whole at each draw, so tokens are drawn in batches. */
const DRAW_INTERVAL_MS = 80;
/** What a crash, or closing the window, can cost of an answer. */
const SAVE_INTERVAL_MS = 2000;

interface Answering {
  /** With the answer so far. The owner may be reading another one meanwhile. */
  readonly conversation: Conversation;
  readonly progress?: Progress;
  readonly stop: () => void;
}

interface Chat {
  /** The model that the owner picked. */
  readonly model?: string;
  readonly history: readonly ConversationSummary[];
  readonly open: Conversation;
  /** What is typed and not yet sent. */
  readonly draft: string;
  readonly answering?: Answering;
  /** Why the history could not be read or written. */
  readonly problem?: ErrorBody;
}

function blank(): Conversation {
  return {
    id: randomId(),
    title: '',
    updated_at: new Date().toISOString(),
    options: {},
    turns: [],
  };
}

export const useChat = create<Chat>(() => ({ history: [], open: blank(), draft: '' }));

/** In turn, so that an earlier save never lands after a later one, or after a deletion. */
const storage = new SerialQueue();

function withStorage(work: () => Promise<void>): Promise<void> {
  return storage.run(work).then(
    () => useChat.setState({ problem: undefined }),
    (error: unknown) => useChat.setState({ problem: asStagecoachError(error).toBody() }),
  );
}

const without = (id: string): ConversationSummary[] =>
  useChat.getState().history.filter((other) => other.id !== id);

function save(conversation: Conversation): Promise<void> {
  const { id, title } = conversation;
  const summary = { id, title, updated_at: new Date().toISOString() };
  return withStorage(async () => {
    await call('conversation_save', { ...conversation, ...summary });
    useChat.setState({ history: [summary, ...without(id)] });
  });
}

export function loadHistory(): void {
  void withStorage(async () => useChat.setState({ history: await call('conversations', {}) }));
}

export function openChat(id: string): void {
  void withStorage(async () => {
    const stored = await call('conversation_open', { id });
    const live = useChat.getState().answering?.conversation;
    const open = live?.id === id ? live : stored;
    useChat.setState({ open, model: open.turns.at(-1)?.model });
  });
}

export function deleteChat(id: string): void {
  const { answering, open } = useChat.getState();
  if (answering?.conversation.id === id) {
    useChat.setState({ answering: undefined });
    answering.stop();
  }
  if (open.id === id) useChat.setState({ open: blank() });
  void withStorage(async () => {
    await call('conversation_delete', { id });
    useChat.setState({ history: without(id) });
  });
}

export function startNewChat(): void {
  useChat.setState({ open: blank(), problem: undefined });
  goTo({ screen: 'chat' });
}

export function changeChat(changes: Pick<Conversation, 'title' | 'options'>): void {
  const { answering, open: before } = useChat.getState();
  const open = { ...before, ...changes };
  useChat.setState({ open });
  if (answering?.conversation.id === open.id)
    useChat.setState({ answering: { ...answering, conversation: open } });
  if (open.turns.length > 0) void save(open);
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

function messagesOf({ options: { system }, turns }: Conversation, question: string): object[] {
  // Many templates demand that roles alternate, so a question without an answer is left out.
  const past = turns
    .filter(({ answer }) => answer !== '')
    .flatMap((turn) => [
      { role: 'user', content: turn.question },
      { role: 'assistant', content: turn.answer },
    ]);
  return [
    ...(system ? [{ role: 'system', content: system }] : []),
    ...past,
    { role: 'user', content: question },
  ];
}

/** Asks in the open conversation, after its first `keptTurns`. One question is answered at a time. */
export async function ask(model: string, question: string, keptTurns = Infinity): Promise<void> {
  const { open, answering } = useChat.getState();
  if (answering) return;
  const title =
    open.title || Array.from(question.replace(/\s+/g, ' ')).slice(0, TITLE_LENGTH).join('');
  const before = { ...open, title, turns: open.turns.slice(0, keptTurns) };
  const stopping = new AbortController();
  const stop = (): void => stopping.abort();
  const turn: Turn = { model, question, answer: '' };
  let progress: Progress | undefined;

  /** Undefined once the conversation has been deleted. */
  const draw = (): Conversation | undefined => {
    const state = useChat.getState();
    if (state.answering?.stop !== stop) return undefined;
    const conversation = { ...state.answering.conversation, turns: [...before.turns, { ...turn }] };
    useChat.setState({
      answering: { conversation, progress, stop },
      open: state.open.id === conversation.id ? conversation : state.open,
    });
    return conversation;
  };
  const drawAndSave = async (): Promise<void> => {
    const conversation = draw();
    if (conversation) await save(conversation);
  };

  useChat.setState({ model, answering: { conversation: before, stop } });
  void drawAndSave();
  const timers = [
    setInterval(draw, DRAW_INTERVAL_MS),
    setInterval(() => void drawAndSave(), SAVE_INTERVAL_MS),
  ];
  try {
    const { temperature, max_tokens: maxTokens } = before.options;
    const result = await call(
      'chat',
      { model, messages: messagesOf(before, question), temperature, max_tokens: maxTokens },
      {
        signal: stopping.signal,
        onEvent(event) {
          if (event.type === 'progress') progress = event.progress;
          if (event.type !== 'text') return;
          if (event.is_reasoning) turn.reasoning = (turn.reasoning ?? '') + event.text;
          else turn.answer += event.text;
        },
      },
    );
    turn.measures = measuresOf(result);
  } catch (error) {
    if (!stopping.signal.aborted) turn.error = asStagecoachError(error).toBody();
  }
  timers.forEach(clearInterval);
  const saved = drawAndSave();
  if (useChat.getState().answering?.stop === stop) useChat.setState({ answering: undefined });
  await saved;
}

import { create } from 'zustand';
import type { Parameters } from '../../shared/bridge.ts';
import {
  MOST_ATTACHED_BYTES,
  MOST_PICTURES,
  type AnswerSoFar,
  type ChatsView,
  type Conversation,
  type NewPicture,
} from '../../shared/conversations.ts';
import { asStagecoachError, StagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import { formatSize } from '../../shared/sizes.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import { call } from '../host/bridge.ts';
import { useConnection } from '../host/connection.ts';
import { goTo } from '../navigation.ts';

/** Markdown is parsed whole at each draw, so tokens are drawn in batches. */
const DRAW_INTERVAL_MS = 80;
/** The key under which a tab remembers its open chat through a reload. */
const OPEN_KEY = 'open-chat';

const PICTURE_TYPES = ['image/jpeg', 'image/png', 'image/webp'];

type TitleAndOptions = Pick<Conversation, 'title' | 'options'>;

/** What this page has last seen of the host's chats, and what is the page's own. */
interface Chat {
  readonly revision?: string;
  readonly stored: NonNullable<ChatsView['stored']>;
  readonly answering?: AnswerSoFar;
  /** Undefined for a new chat, which the host learns of with its first question. */
  readonly openId?: string;
  readonly newChat: TitleAndOptions;
  /** The model that the owner picked. */
  readonly model?: string;
  /** What is typed and not yet sent. */
  readonly draft: string;
  readonly attached: readonly { readonly key: number; readonly file: File }[];
  readonly isAsking: boolean;
  /** Why the host didn't do what this page last asked of it. */
  readonly refusal?: ErrorBody;
}

const UNTITLED = { title: '', options: {} };

export const useChat = create<Chat>(() => ({
  stored: { history: [], unsaved_ids: [] },
  openId: sessionStorage.getItem(OPEN_KEY) ?? undefined,
  newChat: UNTITLED,
  draft: '',
  attached: [],
  isAsking: false,
}));

function setOpen(openId: string | undefined): void {
  if (openId === undefined) sessionStorage.removeItem(OPEN_KEY);
  else sessionStorage.setItem(OPEN_KEY, openId);
  useChat.setState(({ stored }) => ({
    openId,
    stored: { ...stored, open: undefined, open_error: undefined },
    revision: undefined,
    answering: undefined,
    refusal: undefined,
    newChat: UNTITLED,
  }));
}

/** Views are fetched one at a time, so that an older view never replaces a newer one. */
const views = new SerialQueue();

async function fetchView(): Promise<void> {
  const { openId: id, revision } = useChat.getState();
  const view = await call('conversation_view', { id, revision });
  const now = useChat.getState();
  if (now.openId !== id || now.revision !== revision) return;
  useChat.setState({ answering: undefined, ...view });
  const refusal = view.stored?.open_error;
  if (refusal?.code !== 'not_found') return;
  setOpen(undefined);
  useChat.setState({ refusal });
}

/** After a failure `followChats` asks again. `watchHost` reports a host that is away. */
function refresh(): Promise<void> {
  return views.run(fetchView).catch(() => useChat.setState({ revision: undefined }));
}

/**
 * Keeps this page's view of the chats current, and returns how to stop. The status tells when to ask:
 * a stream of its own would take a second of the six connections that a browser's tabs share.
 */
export function followChats(): () => void {
  let timer: number | undefined;
  let isFollowing = true;
  let announced: string | undefined;
  const look = async (): Promise<void> => {
    const connection = useConnection.getState();
    const latest = connection.state === 'connected' ? connection.status.chats.revision : announced;
    const { revision, answering } = useChat.getState();
    if (latest !== announced || revision === undefined || answering) await refresh();
    announced = latest;
    if (isFollowing) timer = setTimeout(() => void look(), DRAW_INTERVAL_MS);
  };
  void look();
  return () => {
    isFollowing = false;
    clearTimeout(timer);
  };
}

/** Has the host change something, and shows the outcome. Resolves to whether it did. */
async function request(work: () => Promise<unknown>): Promise<boolean> {
  const refusal = await work().then(ignore, (error: unknown) => asStagecoachError(error).toBody());
  useChat.setState({ refusal });
  await refresh();
  return refusal === undefined;
}

/** A second click, before the first has had its effect, asks nothing. */
async function requestAnswer(work: () => Promise<unknown>): Promise<boolean> {
  if (useChat.getState().isAsking) return false;
  useChat.setState({ isAsking: true });
  const isTaken = await request(work);
  useChat.setState({ isAsking: false });
  return isTaken;
}

export function openChat(id: string): void {
  setOpen(id);
  useChat.setState({ model: undefined });
  void refresh();
}

export function startNewChat(): void {
  setOpen(undefined);
  goTo({ screen: 'chat' });
}

export function deleteChat(id: string): void {
  if (useChat.getState().openId === id) setOpen(undefined);
  void request(() => call('conversation_delete', { id }));
}

export function changeChat(changes: Partial<TitleAndOptions>): void {
  const { openId: id, newChat } = useChat.getState();
  if (id === undefined) useChat.setState({ newChat: { ...newChat, ...changes } });
  else void request(() => call('conversation_change', { id, ...changes }));
}

let lastKey = 0;

/** Why these files can't be a question's pictures, if they can't. */
function refusalOf(files: readonly File[]): StagecoachError | undefined {
  const other = files.find(({ type }) => !PICTURE_TYPES.includes(type));
  if (other) {
    const message = `"${other.name}" is not a JPEG, PNG or WebP picture.`;
    return new StagecoachError('media_unreadable', message, 'Save it as one of those.');
  }
  if (files.length <= MOST_PICTURES && sum(files.map(({ size }) => size)) <= MOST_ATTACHED_BYTES)
    return undefined;
  const message = `A question can have ${MOST_PICTURES} pictures, of ${formatSize(MOST_ATTACHED_BYTES)} together.`;
  return new StagecoachError('media_too_large', message, 'Attach fewer, or smaller ones.');
}

/** Adds pictures to the question that is being written. One that can't be added doesn't keep the others out. */
export function attach(files: readonly File[]): void {
  const attached = [...useChat.getState().attached];
  let refusal: StagecoachError | undefined;
  for (const file of files) {
    const own = refusalOf([...attached.map((one) => one.file), file]);
    if (!own) attached.push({ key: ++lastKey, file });
    refusal ??= own;
  }
  useChat.setState({ attached, refusal: refusal?.toBody() });
}

export function detach(key: number): void {
  useChat.setState(({ attached }) => ({ attached: attached.filter((one) => one.key !== key) }));
}

async function read(file: File): Promise<NewPicture> {
  try {
    return { name: file.name, bytes: new Uint8Array(await file.arrayBuffer()) };
  } catch {
    const message = `"${file.name}" has been changed or moved since it was attached.`;
    throw new StagecoachError('file_unreadable', message, 'Remove it, and attach it again.');
  }
}

/** Asks in the open chat. Resolves to whether the host has taken the question. */
export function ask(
  model: string,
  question: string,
  files: readonly File[] = [],
): Promise<boolean> {
  return requestAnswer(async () => {
    const { openId, newChat } = useChat.getState();
    useChat.setState({ model });
    const pictures = await Promise.all(files.map(read));
    const { id } = await call('conversation_ask', {
      chat: openId ?? newChat,
      model,
      question,
      pictures,
    });
    if (openId === undefined && useChat.getState().openId === undefined) setOpen(id);
  });
}

export function askAgain(parameters: Parameters<'conversation_ask_again'>): void {
  void requestAnswer(() => call('conversation_ask_again', parameters));
}

export function showAnswer(parameters: Parameters<'conversation_show'>): void {
  void request(() => call('conversation_show', parameters));
}

/** Stops the open chat's answer, if it has one under way. */
export function stopAnswer(): void {
  const { openId: id, answering, isAsking } = useChat.getState();
  if (id !== undefined && (answering || isAsking))
    void request(() => call('conversation_stop', { id }));
}

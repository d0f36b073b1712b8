import fs from 'node:fs';
import { setImmediate as nextTurn } from 'node:timers/promises';
import {
  conversationIdSchema,
  conversationSchema,
  MOST_CONVERSATIONS,
  type Conversation,
  type CONVERSATION_COMMANDS,
  type ConversationSummary,
} from '../../shared/conversations.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { formatExactSize, formatSize, MIB } from '../../shared/sizes.ts';
import type { Home } from '../home/home.ts';
import { checkJsonLimits } from '../home/text-limits.ts';
import type { Handlers } from './commands.ts';

const FOLDER = 'conversations';
/** Twice what the longest contexts hold. A file is read and written in one turn of the event loop. */
const LARGEST_BYTES = 2 * MIB;

const fileOf = (id: string): string => `${FOLDER}/${id}.json`;

function storedIds(home: Home): string[] {
  const names = fs.existsSync(home.path(FOLDER)) ? fs.readdirSync(home.path(FOLDER)) : [];
  return names
    .filter((name) => name.endsWith('.json'))
    .map((name) => name.slice(0, -'.json'.length))
    .filter((id) => conversationIdSchema.safeParse(id).success);
}

function open(home: Home, id: string): Conversation {
  const stored = home.read(fileOf(id), conversationSchema);
  if (!stored) throw new StagecoachError('not_found', 'That chat was deleted.', 'Start a new one.');
  // The file's name decides, so that saving a copy does not replace its original.
  return { ...stored, id };
}

function summarize(home: Home, id: string): ConversationSummary | undefined {
  try {
    const { title, updated_at: updatedAt } = open(home, id);
    return { id, title, updated_at: updatedAt };
  } catch {
    const file = fs.statSync(home.path(fileOf(id)), { throwIfNoEntry: false });
    return file && { id, title: 'A damaged chat', updated_at: file.mtime.toISOString() };
  }
}

async function list(home: Home): Promise<ConversationSummary[]> {
  const summaries: ConversationSummary[] = [];
  for (const id of storedIds(home)) {
    const summary = summarize(home, id);
    if (summary) summaries.push(summary);
    await nextTurn();
  }
  return summaries.sort((a, b) => Date.parse(b.updated_at) - Date.parse(a.updated_at));
}

/** At a limit it refuses: no chat is ever deleted to make room. */
function save(home: Home, conversation: Conversation): void {
  const text = JSON.stringify(conversation);
  const bytes = Buffer.byteLength(text);
  if (bytes > LARGEST_BYTES) {
    throw new StagecoachError(
      'invalid_request',
      `This chat is not saved: it has ${formatExactSize(bytes)}, and the limit is ${formatSize(LARGEST_BYTES)}.`,
      'Go on in a new chat.',
    );
  }
  // What is saved must open again.
  checkJsonLimits('This chat', text);
  const file = fileOf(conversation.id);
  if (!fs.existsSync(home.path(file)) && storedIds(home).length >= MOST_CONVERSATIONS) {
    throw new StagecoachError(
      'invalid_request',
      `This chat is not saved: the history holds at most ${MOST_CONVERSATIONS}.`,
      'Delete some that you no longer need.',
    );
  }
  home.reserve.spendOn(() => fs.mkdirSync(home.path(FOLDER), { recursive: true, mode: 0o700 }));
  home.write(file, conversation);
}

export const CONVERSATION_HANDLERS: Pick<Handlers, keyof typeof CONVERSATION_COMMANDS> = {
  conversations: ({ host }) => list(host.home),
  conversation_open: ({ host }, { id }) => open(host.home, id),
  conversation_save({ host }, conversation) {
    save(host.home, conversation);
    return null;
  },
  conversation_delete({ host }, { id }) {
    host.home.delete(fileOf(id));
    return null;
  },
};

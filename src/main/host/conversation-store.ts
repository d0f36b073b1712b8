import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import {
  conversationIdSchema,
  conversationSchema,
  type Conversation,
  type ConversationSummary,
} from '../../shared/conversations.ts';
import { codeOf, isSystemError, messageOf, StagecoachError } from '../../shared/errors.ts';
import type { Home } from '../home/home.ts';

export const FOLDER = 'conversations';
const RETRY_INTERVAL_MS = 2000;
const MOST_REMEMBERED = 16;

const fileOf = (id: string): string => `${FOLDER}/${id}.json`;

function summaryOf({ id, title, updated_at: updatedAt }: Conversation): ConversationSummary {
  return { id, title, updated_at: updatedAt };
}

/** A failure of the disk in plain words, after what it means for the owner. */
export function diskFailure(effect: string, error: unknown, folder: string): StagecoachError {
  const failure = (cause: string, remedy: string): StagecoachError =>
    new StagecoachError('file_unreadable', `${effect}, because ${cause}.`, remedy);
  switch (codeOf(error)) {
    case 'ENOSPC':
    case 'EDQUOT':
      return new StagecoachError(
        'disk_full',
        `${effect}, because the disk is full.`,
        'Free some space.',
      );
    case 'ENOTDIR':
    case 'EEXIST':
      return failure(`"${folder}" is not a folder`, 'Move that file away.');
    case 'EROFS':
      return failure(`the disk with "${folder}" is read-only`, 'Make it writable.');
    case 'EACCES':
    case 'EPERM':
    case 'EBUSY':
      return failure(
        `access to "${folder}" is denied`,
        'Check its permissions, and that no other program holds its files.',
      );
    default:
      return failure(`"${folder}" can't be used (${messageOf(error)})`, 'Check that folder.');
  }
}

/** The chats' files. A chat that can't be written stays in memory, and is tried until it can. */
export class ConversationStore {
  /** A new random value after each change. */
  revision = randomUUID();

  private readonly unsaved = new Map<string, Conversation>();
  /** The latest chats, so that they can go on while their folder can't be read. */
  private readonly remembered = new LRUCache<string, Conversation>({ max: MOST_REMEMBERED });
  /** A summary of each known file. `stamp` tells whether the file must be read again. */
  private readonly summaries = new Map<string, { stamp?: string; summary: ConversationSummary }>();
  private saveFailure: unknown;
  private listFailure: unknown;
  private retry: NodeJS.Timeout | undefined;

  constructor(private readonly home: Home) {}

  get unsavedIds(): string[] {
    return [...this.unsaved.keys()];
  }

  get problem(): StagecoachError | undefined {
    if (this.unsaved.size === 0) {
      if (this.listFailure === undefined) return undefined;
      return this.failure("Earlier chats can't be read", this.listFailure);
    }
    const subject = this.unsaved.size === 1 ? 'A chat is' : `${this.unsaved.size} chats are`;
    const { code, message, remedy } = this.failure(`${subject} not saved yet`, this.saveFailure);
    const promise = 'Stagecoach keeps trying, and loses nothing as long as it runs.';
    return new StagecoachError(code, message, `${remedy} ${promise}`);
  }

  async list(): Promise<ConversationSummary[]> {
    try {
      const ids = new Set(this.storedIds());
      for (const id of this.summaries.keys()) if (!ids.has(id)) this.summaries.delete(id);
      for (const id of ids) if (this.summarize(id)) await nextTurn();
      this.listFailure = undefined;
    } catch (error) {
      this.listFailure = error;
      this.retryLater();
    }
    const stored = [...this.summaries.values()].map(({ summary }) => summary);
    return [
      ...stored.filter(({ id }) => !this.unsaved.has(id)),
      ...[...this.unsaved.values()].map(summaryOf),
    ].sort((a, b) => Date.parse(b.updated_at) - Date.parse(a.updated_at));
  }

  /** Throws for a damaged file, which is therefore never written over. */
  get(id: string): Conversation {
    try {
      const unsaved = this.unsaved.get(id);
      if (unsaved) return unsaved;
      const conversation = this.read(id);
      this.remembered.set(id, conversation);
      return conversation;
    } catch (error) {
      if (!isSystemError(error)) throw error;
      const remembered = this.remembered.get(id);
      if (remembered) return remembered;
      throw this.failure("This chat can't be read", error);
    }
  }

  /** It never fails: `problem` tells if the chat is not on the disk yet. */
  put(conversation: Conversation): void {
    this.unsaved.set(conversation.id, conversation);
    this.save(conversation);
    this.revision = randomUUID();
  }

  delete(id: string): void {
    try {
      this.home.delete(fileOf(id));
    } catch (error) {
      const hasNoFile = this.unsaved.has(id) && !this.summaries.has(id);
      if (!hasNoFile) throw this.failure('The chat is not deleted', error);
    }
    for (const byId of [this.unsaved, this.remembered, this.summaries]) byId.delete(id);
    this.revision = randomUUID();
  }

  /** Tries once more, and leaves the owner a notice of what is lost. */
  close(): void {
    for (const conversation of this.unsaved.values()) this.save(conversation);
    clearTimeout(this.retry);
    if (this.unsaved.size === 0) return;
    const titles = [...this.unsaved.values()].map(({ title }) => `"${title}"`).join(', ');
    const effect = `The latest changes to ${titles} in Chat were lost when Stagecoach stopped`;
    this.home.notices.add(this.failure(effect, this.saveFailure).message);
  }

  private save(conversation: Conversation): void {
    const { home } = this;
    const { id } = conversation;
    try {
      home.reserve.spendOn(() => fs.mkdirSync(home.path(FOLDER), { recursive: true, mode: 0o700 }));
      home.write(fileOf(id), conversation);
    } catch (error) {
      this.saveFailure = error;
      this.retryLater();
      return;
    }
    this.unsaved.delete(id);
    this.remembered.set(id, conversation);
    this.summaries.set(id, { summary: summaryOf(conversation) });
  }

  /** The new revision has pages list the chats again, which is how a failed listing is retried. */
  private retryLater(): void {
    this.retry ??= setTimeout(() => {
      this.retry = undefined;
      for (const conversation of this.unsaved.values()) this.save(conversation);
      this.revision = randomUUID();
    }, RETRY_INTERVAL_MS).unref();
  }

  private storedIds(): string[] {
    const folder = this.home.path(FOLDER);
    return (fs.statSync(folder, { throwIfNoEntry: false }) ? fs.readdirSync(folder) : [])
      .filter((name) => name.endsWith('.json'))
      .map((name) => name.slice(0, -'.json'.length))
      .filter((id) => conversationIdSchema.safeParse(id).success);
  }

  private read(id: string): Conversation {
    const stored = this.home.read(fileOf(id), conversationSchema);
    if (!stored)
      throw new StagecoachError('not_found', 'That chat was deleted.', 'Go on in a new one.');
    // The file's name decides, so that saving a copy does not replace its original.
    return { ...stored, id };
  }

  /** Brings a file's summary up to date. Returns whether the file had to be read. */
  private summarize(id: string): boolean {
    const file = fs.lstatSync(this.home.path(fileOf(id)), { throwIfNoEntry: false });
    if (!file) return false;
    const stamp = `${file.size} ${file.ctimeMs}`;
    if (this.summaries.get(id)?.stamp === stamp) return false;
    try {
      this.summaries.set(id, { stamp, summary: summaryOf(this.read(id)) });
    } catch {
      const summary = { id, title: 'A damaged chat', updated_at: file.mtime.toISOString() };
      this.summaries.set(id, { summary });
    }
    return true;
  }

  private failure(effect: string, error: unknown): StagecoachError {
    return diskFailure(effect, error, this.home.path(FOLDER));
  }
}

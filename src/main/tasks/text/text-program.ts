import { LRUCache } from 'lru-cache';
import { StagecoachError } from '../../../shared/errors.ts';
import { SerialQueue, unlessAborted } from '../../../shared/waiting.ts';
import { asWritten } from '../../../shared/written-json.ts';
import type { Blobs } from '../../models/blobs.ts';
import type { LanguageManifest, TextFiles } from '../../models/manifest.ts';
import { Program } from '../../programs/program.ts';
import type { Chat, Manner } from './chat-template.ts';
import type { Format } from './grammar/format.ts';
import { Grammars, type Grammar } from './grammar/grammars.ts';
import { askInTime, HEAP_MIB, KEPT_TOKENIZERS } from './limits.ts';
import { PlainTexts } from './plain-texts.ts';
import type { TokenizerFiles } from './vocabulary.ts';

/** Far above any real text. All streams wait while a text is tokenised, so longer ones never are. */
export const MAX_CHARACTERS_PER_TOKEN = 32;

/** What becomes of special tokens. */
export interface Decoding {
  readonly skipsSpecial: boolean;
  readonly spacesSpecial: boolean;
  /** These, and with `keepsThoughts` the markers of thoughts, count as plain text. */
  readonly shown: readonly number[];
  readonly keepsThoughts: boolean;
}

type Task =
  | { op: 'encode'; text: string; maxTokens?: number }
  /** The chat is JSON, with its numbers and keys as the client wrote them. */
  | { op: 'chat'; chat: string; maxCharacters: number }
  | { op: 'decode'; lists: number[][]; decoding: Decoding }
  | { op: 'plain'; size: number }
  | { op: 'bytes'; ids: number[] };

export interface TextRequest extends TokenizerFiles {
  readonly task: Task;
}

function failed(how: string): StagecoachError {
  const remedy = "Shorten the input; if that doesn't help, the model's files are at fault.";
  return new StagecoachError(
    'text_program_failed',
    `The model's tokenizer or template ${how}`,
    remedy,
  );
}

/** The host's side of the text program. Tasks take turns, so one that kills it fails alone. */
export class TextProgram {
  private program: Program<TextRequest, unknown> | undefined;
  private readonly turns = new SerialQueue();
  private readonly grammars = new Grammars();
  /** By the tokenizer's hash. */
  private readonly tables = new LRUCache<string, Promise<PlainTexts>>({ max: KEPT_TOKENIZERS });
  private isClosed = false;

  constructor(private readonly blobs: Blobs) {}

  /** A text that has more than `maxTokens` is cut, but keeps its special tokens. */
  encode(
    files: TextFiles,
    text: string,
    signal: AbortSignal,
    maxTokens?: number,
  ): Promise<number[]> {
    return this.ask(files, { op: 'encode', text, maxTokens }, signal);
  }

  chat(
    files: TextFiles,
    chat: Chat,
    maxCharacters: number,
    signal: AbortSignal,
  ): Promise<{ ids: number[]; manner: Manner }> {
    return this.ask(files, { op: 'chat', chat: asWritten(chat), maxCharacters }, signal);
  }

  decode(
    files: TextFiles,
    lists: number[][],
    decoding: Decoding,
    signal: AbortSignal,
  ): Promise<string[]> {
    return this.ask(files, { op: 'decode', lists, decoding }, signal);
  }

  /** Without a table, every token is decoded by the program. */
  plainTexts(manifest: LanguageManifest): Promise<PlainTexts> {
    const { tables } = this;
    const { hash } = manifest.tokenizer;
    const texts =
      tables.get(hash) ??
      this.ask<string>(manifest, { op: 'plain', size: manifest.vocabulary_size })
        .catch(() => {
          tables.delete(hash);
          return '';
        })
        .then((table) => new PlainTexts(table));
    tables.set(hash, texts);
    return texts;
  }

  bytesOf(files: TextFiles, ids: number[], signal: AbortSignal): Promise<number[][]> {
    return this.ask(files, { op: 'bytes', ids }, signal);
  }

  /** Compiles a format in another program than this one, on which all streams depend. */
  async grammar(
    manifest: LanguageManifest,
    format: Format,
    field: string,
    signal: AbortSignal,
    scope?: string,
  ): Promise<Grammar> {
    if (this.isClosed) throw failed('was stopped.');
    const opening = {
      files: this.pathsOf(manifest),
      vocabularySize: manifest.vocabulary_size,
      format,
      scope,
    };
    return this.grammars.open(opening, field, signal);
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await Promise.all([this.program?.close(), this.grammars.close()]);
  }

  private pathsOf({ tokenizer, tokenizer_config: config }: TextFiles): TokenizerFiles {
    return {
      tokenizerFile: this.blobs.pathOf(tokenizer.hash),
      configFile: this.blobs.pathOf(config.hash),
    };
  }

  /** A task that has begun goes on, since ending the program would cost every stream its reload. */
  private ask<Result>(files: TextFiles, task: Task, signal?: AbortSignal): Promise<Result> {
    const answer = this.turns.run(() => {
      signal?.throwIfAborted();
      if (this.isClosed) throw failed('was stopped.');
      if (!this.program?.isAlive) {
        this.program = new Program({
          entry: 'tasks/text/main.js',
          heapMib: HEAP_MIB,
          isLean: true,
          died: failed,
        });
      }
      return askInTime(this.program, { ...this.pathsOf(files), task }, failed) as Promise<Result>;
    });
    return unlessAborted(answer, signal);
  }
}

import { LRUCache } from 'lru-cache';
import type { Reasoning } from '../../../shared/conversations.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { inPortions } from '../../../shared/lists.ts';
import { SerialQueue, unlessAborted } from '../../../shared/waiting.ts';
import { asWritten } from '../../../shared/written-json.ts';
import type { Blobs } from '../../models/blobs.ts';
import type { LanguageManifest, TextFiles } from '../../models/manifest.ts';
import { Program } from '../../programs/program.ts';
import type { Chat } from './chat-template.ts';
import type { Encoding, Located, Texts } from './encodings.ts';
import { Grammars, type Grammar, type Opening } from './grammar/grammars.ts';
import { askInTime, HEAP_MIB, KEPT_TOKENIZERS } from './limits.ts';
import type { Manner } from './manner.ts';
import type { PicturePlace } from './picture-marks.ts';
import { PlainTexts } from './plain-texts.ts';
import type { TokenizerFiles } from './vocabulary.ts';

/** Far above any real text. All streams wait while a text is tokenised, so a longer text is refused first. */
export const MAX_CHARACTERS_PER_TOKEN = 32;

/** How much of many texts the program takes at a time. Streams get their turns in between. */
const CHARACTERS_AT_ONCE = 32_000;

/** How special tokens are decoded. */
export interface Decoding {
  readonly skipsSpecial: boolean;
  readonly spacesSpecial?: boolean;
  /** These tokens count as plain text. */
  readonly shown?: readonly number[];
}

/** One model's tokenizer and chat template, for the length of one request. */
export interface Tokenizer {
  /** A text that has more than `maxTokens` is cut, but keeps its special tokens. */
  readonly encode: (text: string, maxTokens?: number) => Promise<number[]>;
  /** Likewise for many texts or pairs. `maxSecond` bounds the second text of each pair. */
  readonly encodeAll: (
    texts: readonly Texts[],
    maxTokens: number,
    maxSecond?: number,
  ) => Promise<Encoding[]>;
  readonly locate: (texts: readonly string[]) => Promise<Located[]>;
  /** The text of each list of tokens, which are given as the vocabulary spells them. */
  readonly join: (phrases: string[][]) => Promise<string[]>;
  readonly chat: (
    chat: Chat,
    maxCharacters: number,
  ) => Promise<{ ids: number[]; manner: Manner; places: PicturePlace[] }>;
  /** What `reasoning_effort` can do in a plain chat. */
  readonly reasoning: () => Promise<Reasoning>;
  readonly decode: (lists: number[][], decoding: Decoding) => Promise<string[]>;
  readonly bytesOf: (ids: number[]) => Promise<number[][]>;
}

type Task =
  | { op: 'encode'; text: string; maxTokens?: number }
  | { op: 'encode_all'; texts: readonly Texts[]; maxTokens: number; maxSecond?: number }
  | { op: 'locate'; texts: readonly string[] }
  | { op: 'join'; phrases: string[][] }
  /** The chat is JSON, with its numbers and keys as the client wrote them. */
  | { op: 'chat'; chat: string; maxCharacters: number }
  | { op: 'reasoning' }
  | { op: 'decode'; lists: number[][]; decoding: Decoding }
  | { op: 'plain'; size: number }
  | { op: 'bytes'; ids: number[] };

export interface TextRequest extends TokenizerFiles {
  readonly task: Task;
}

function failed(how: string): StagecoachError {
  const remedy = "Shorten the input; if that doesn't help, the model's files are at fault.";
  const message = `The model's tokenizer or template ${how}`;
  return new StagecoachError('text_program_failed', message, remedy);
}

const PROGRAM = {
  entry: 'tasks/text/main.js',
  heapMib: HEAP_MIB,
  semiSpaceMib: 1,
  isOffline: true,
  died: failed,
};

/** The host's side of the text program. Tasks run one at a time, so a task that crashes it fails alone. */
export class TextProgram {
  private program: Program<TextRequest, unknown> | undefined;
  private readonly turns = new SerialQueue();
  private readonly grammars = new Grammars();
  /** By the tokenizer's hash. */
  private readonly tables = new LRUCache<string, Promise<PlainTexts>>({ max: KEPT_TOKENIZERS });
  private isClosed = false;

  constructor(private readonly blobs: Blobs) {}

  tokenizerOf(files: TextFiles, signal: AbortSignal): Tokenizer {
    const ask = <Result>(task: Task): Promise<Result> =>
      unlessAborted(this.ask<Result>(files, task, signal), signal);
    return {
      encode: (text, maxTokens) => ask({ op: 'encode', text, maxTokens }),
      async encodeAll(all, maxTokens, maxSecond) {
        const sizeOf = ([first, second]: Texts): number => first.length + (second?.length ?? 0);
        const encodings: Encoding[] = [];
        for (const texts of inPortions(all, sizeOf, CHARACTERS_AT_ONCE))
          encodings.push(
            ...(await ask<Encoding[]>({ op: 'encode_all', texts, maxTokens, maxSecond })),
          );
        return encodings;
      },
      locate: (texts) => ask({ op: 'locate', texts }),
      join: (phrases) => ask({ op: 'join', phrases }),
      chat: (chat, maxCharacters) => ask({ op: 'chat', chat: asWritten(chat), maxCharacters }),
      reasoning: () => ask({ op: 'reasoning' }),
      decode: (lists, decoding) => ask({ op: 'decode', lists, decoding }),
      bytesOf: (ids) => ask({ op: 'bytes', ids }),
    };
  }

  /** If the table can't be made, this gives an empty one, and the program decodes every token. */
  plainTexts(manifest: LanguageManifest): Promise<PlainTexts> {
    const { hash } = manifest.tokenizer;
    const texts =
      this.tables.get(hash) ??
      this.ask<string>(manifest, { op: 'plain', size: manifest.vocabulary_size })
        .catch(() => void this.tables.delete(hash))
        .then((table = '') => new PlainTexts(table));
    this.tables.set(hash, texts);
    return texts;
  }

  /** Compiles a format in a grammar program, since all streams would wait for the text program. */
  async grammar(
    manifest: LanguageManifest,
    { format, markers }: Pick<Opening, 'format' | 'markers'>,
    field: string,
    signal: AbortSignal,
    scope?: string,
  ): Promise<Grammar> {
    if (this.isClosed) throw failed('was stopped.');
    const [files, vocabularySize] = [this.pathsOf(manifest), manifest.vocabulary_size];
    return this.grammars.open({ files, vocabularySize, format, markers, scope }, field, signal);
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

  /** Aborting only skips a task that hasn't begun: ending the program would make every stream wait for a new one. */
  private ask<Result>(files: TextFiles, task: Task, signal?: AbortSignal): Promise<Result> {
    return this.turns.run(() => {
      signal?.throwIfAborted();
      if (this.isClosed) throw failed('was stopped.');
      if (!this.program?.isAlive) this.program = new Program(PROGRAM);
      return askInTime<Result>(this.program, { ...this.pathsOf(files), task }, failed);
    });
  }
}

import { StagecoachError } from '../../shared/errors.ts';
import { SerialQueue } from '../../shared/waiting.ts';
import type { Blobs } from '../models/blobs.ts';
import type { TextFiles } from '../models/manifest.ts';
import { Program } from '../programs/program.ts';
import type { Message } from './request.ts';

const TASK_TIMEOUT_MS = 20_000;
const HEAP_MIB = 1024;

/** Far above any real text. All streams wait while a text is tokenised, so longer ones never are. */
export const MAX_CHARACTERS_PER_TOKEN = 32;

export interface Chat {
  readonly messages: readonly Message[];
  readonly continueFinal: boolean;
  readonly variables: Readonly<Record<string, unknown>>;
}

type Task =
  | { op: 'encode'; text: string; maxTokens?: number }
  | { op: 'chat'; chat: Chat }
  | { op: 'decode'; lists: number[][]; skipSpecial: boolean };

export interface TextRequest {
  readonly tokenizerFile: string;
  readonly configFile: string;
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
  private isClosed = false;

  constructor(private readonly blobs: Blobs) {}

  /** A text that has more than `maxTokens` loses its end, but keeps its special tokens. */
  encode(files: TextFiles, input: string | Chat, maxTokens?: number): Promise<number[]> {
    const task: Task =
      typeof input === 'string'
        ? {
            op: 'encode',
            text: input.slice(0, maxTokens && maxTokens * MAX_CHARACTERS_PER_TOKEN),
            maxTokens,
          }
        : { op: 'chat', chat: input };
    return this.ask(files, task) as Promise<number[]>;
  }

  decode(files: TextFiles, lists: number[][], skipSpecial: boolean): Promise<string[]> {
    return this.ask(files, { op: 'decode', lists, skipSpecial }) as Promise<string[]>;
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await this.program?.close();
  }

  private ask({ tokenizer, tokenizer_config: config }: TextFiles, task: Task): Promise<unknown> {
    return this.turns.run(async () => {
      if (this.isClosed) throw failed('was stopped.');
      if (!this.program?.isAlive) {
        this.program = new Program({
          entry: 'generate/text-main.js',
          heapMib: HEAP_MIB,
          died: failed,
        });
      }
      const deadline = new AbortController();
      const timer = setTimeout(
        () => deadline.abort(failed(`took over ${TASK_TIMEOUT_MS / 1000} s.`)),
        TASK_TIMEOUT_MS,
      );
      try {
        const files = {
          tokenizerFile: this.blobs.pathOf(tokenizer.hash),
          configFile: this.blobs.pathOf(config.hash),
        };
        return await this.program.ask({ ...files, task }, deadline.signal);
      } finally {
        clearTimeout(timer);
      }
    });
  }
}

import { StagecoachError } from '../../../shared/errors.ts';
import { Program } from '../../programs/program.ts';
import { askInTime, HEAP_MIB } from '../limits.ts';
import type { TokenizerFiles } from '../vocabulary.ts';
import type { Format, JsonSchema } from './format.ts';

/** A program takes a second to start and keeps what it has compiled, so it waits for the next request. */
const IDLE_MS = 5 * 60_000;

export interface Opening {
  readonly files: TokenizerFiles;
  readonly vocabularySize: number;
  readonly format: Format;
}

export type GrammarTask =
  | (Opening & { op: 'open' })
  | { op: 'mask'; after: number | null }
  | { op: 'check'; schema: JsonSchema; text: string };

type GrammarProgram = Program<GrammarTask, unknown>;

/** One request's grammar, in a program of its own. */
export interface Grammar {
  /** The special tokens that it spells out. */
  readonly shown: readonly number[];
  /** The tokens that may follow this one, or with null start a text; and whether the text may end. */
  maskAfter(token: number | null): Promise<{ mask: Uint8Array; mayEnd: boolean }>;
  /** How a text breaks a schema, if it does. */
  check(schema: JsonSchema, text: string): Promise<string | null>;
  close(): void;
}

function failed(how: string): StagecoachError {
  return new StagecoachError('constraint_invalid', `its grammar ${how}`, '');
}

/** The grammar programs: one for each constrained request that has its turn. */
export class Grammars {
  private readonly all = new Set<GrammarProgram>();
  private readonly idle = new Map<GrammarProgram, NodeJS.Timeout>();

  /** `field` is the request's field that errors name. */
  async open(opening: Opening, field: string, signal: AbortSignal): Promise<Grammar> {
    signal.throwIfAborted();
    const program = this.take();
    const ask = <Result>(task: GrammarTask): Promise<Result> =>
      (askInTime(program, task, failed, signal) as Promise<Result>).catch((error: unknown) => {
        void this.end(program);
        if (!(error instanceof StagecoachError)) throw error;
        const message = `"${field}" can't be used: ${error.message}`;
        throw new StagecoachError(
          error.code,
          message,
          'Correct or simplify it; see docs/generation.md.',
          field,
        );
      });
    const { shown, isSpoiled } = await ask<{ shown: number[]; isSpoiled: boolean }>({
      op: 'open',
      ...opening,
    });
    const { vocabularySize: end } = opening;
    return {
      shown,
      async maskAfter(after) {
        const mask = Buffer.from(await ask<string>({ op: 'mask', after }), 'base64');
        const mayEnd = allows(mask, end);
        setAllowed(mask, end, false);
        return { mask, mayEnd };
      },
      check: (schema, text) => ask({ op: 'check', schema, text }),
      close: () => {
        if (isSpoiled || !program.isAlive) void this.end(program);
        else this.idle.set(program, setTimeout(() => void this.end(program), IDLE_MS).unref());
      },
    };
  }

  async close(): Promise<void> {
    await Promise.all([...this.all].map((program) => this.end(program)));
  }

  private take(): GrammarProgram {
    const program =
      [...this.idle.keys()].findLast(({ isAlive }) => isAlive) ??
      new Program({ entry: 'generate/grammar/main.js', heapMib: HEAP_MIB, died: failed });
    this.wake(program);
    this.all.add(program);
    return program;
  }

  private wake(program: GrammarProgram): void {
    clearTimeout(this.idle.get(program));
    this.idle.delete(program);
  }

  private async end(program: GrammarProgram): Promise<void> {
    this.wake(program);
    await program.close();
    this.all.delete(program);
  }
}

function allows(mask: Uint8Array, token: number): boolean {
  return ((mask[token >> 3] ?? 0) & (1 << (token & 7))) !== 0;
}

export function setAllowed(mask: Uint8Array, token: number, isAllowed: boolean): void {
  if (allows(mask, token) !== isAllowed)
    mask[token >> 3] = (mask[token >> 3] ?? 0) ^ (1 << (token & 7));
}

import { StagecoachError } from '../../../../shared/errors.ts';
import { Program } from '../../../programs/program.ts';
import { askInTime, HEAP_MIB } from '../limits.ts';
import type { TokenizerFiles } from '../vocabulary.ts';
import type { Format } from './format.ts';

/** A program takes a second to start and keeps what it has compiled, so it waits for the next request. */
const IDLE_MS = 5 * 60_000;

export interface Opening {
  readonly files: TokenizerFiles;
  readonly vocabularySize: number;
  readonly format: Format;
  /** Who asks. What is kept from one scope isn't used for another, which could tell by the time it takes. */
  readonly scope?: string;
}

export type GrammarTask = (Opening & { op: 'open' }) | { op: 'mask'; after: number | null };

/** One bit for each token that may come next, and whether the text may end here. */
export interface Mask<Bits = Uint8Array> {
  readonly mask: Bits;
  readonly mayEnd: boolean;
}

type GrammarProgram = Program<GrammarTask, unknown>;

/** One request's grammar, in a program of its own. */
export interface Grammar {
  /** The special tokens that it spells out. */
  readonly shown: readonly number[];
  /** What may follow this token, or with null start a text. */
  maskAfter(token: number | null): Promise<Mask>;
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
          'Correct or simplify it; see docs/constraints.md.',
          field,
        );
      });
    return {
      shown: await ask<number[]>({ op: 'open', ...opening }),
      async maskAfter(after) {
        const { mask, mayEnd } = await ask<Mask<string>>({ op: 'mask', after });
        return { mask: Buffer.from(mask, 'base64'), mayEnd };
      },
      close: () => {
        if (!program.isAlive) void this.end(program);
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
      new Program({ entry: 'tasks/text/grammar/main.js', heapMib: HEAP_MIB, died: failed });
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

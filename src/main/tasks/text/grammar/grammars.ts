import { StagecoachError } from '../../../../shared/errors.ts';
import { Program } from '../../../programs/program.ts';
import { askInTime, HEAP_MIB } from '../limits.ts';
import type { TokenizerFiles } from '../vocabulary.ts';
import type { Format } from './format.ts';

/** How long a program is kept for the next request. Starting takes a second, and loses what was compiled. */
const IDLE_MS = 5 * 60_000;
const REMEDY = 'Correct or simplify it; see docs/constraints.md.';

export interface Opening {
  readonly files: TokenizerFiles;
  readonly vocabularySize: number;
  readonly format: Format;
  /** Special tokens that count as text, besides those that the format spells out. */
  readonly markers?: readonly number[];
  /** Who asks. Caches aren't shared between scopes, since a quick answer would betray another's grammar. */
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
  /** The special tokens that count as text in this answer. */
  readonly shown: readonly number[];
  /** Which tokens may follow this one. With null, which tokens may start a new text. */
  maskAfter(token: number | null): Promise<Mask>;
  close(): void;
}

function failed(how: string): StagecoachError {
  return new StagecoachError('constraint_invalid', `its grammar ${how}`, '');
}

/** The grammar programs: one for each constrained request that is being answered. */
export class Grammars {
  /** Each has a timer that ends it while it is idle, and none while a request uses it. */
  private readonly programs = new Map<GrammarProgram, NodeJS.Timeout | undefined>();

  /** `field` is the request's field that errors name. */
  async open(opening: Opening, field: string, signal: AbortSignal): Promise<Grammar> {
    signal.throwIfAborted();
    const program = this.take();
    const ask = <Result>(task: GrammarTask): Promise<Result> =>
      askInTime<Result>(program, task, failed, signal).catch((error: unknown) => {
        void this.end(program);
        if (!(error instanceof StagecoachError)) throw error;
        const message = `"${field}" can't be used: ${error.message}`;
        throw new StagecoachError(error.code, message, REMEDY, field);
      });
    return {
      shown: await ask<number[]>({ op: 'open', ...opening }),
      async maskAfter(after) {
        const { mask, mayEnd } = await ask<Mask<string>>({ op: 'mask', after });
        return { mask: Buffer.from(mask, 'base64'), mayEnd };
      },
      close: () => {
        if (!program.isAlive) return void this.end(program);
        // It moves to the end, so the next request gets the program that was used last.
        this.programs.delete(program);
        this.programs.set(program, setTimeout(() => void this.end(program), IDLE_MS).unref());
      },
    };
  }

  async close(): Promise<void> {
    await Promise.all([...this.programs.keys()].map((program) => this.end(program)));
  }

  private take(): GrammarProgram {
    const [idle, timer] = [...this.programs].findLast(([one, ends]) => ends && one.isAlive) ?? [];
    clearTimeout(timer);
    const program =
      idle ??
      new Program({
        entry: 'tasks/text/grammar/main.js',
        heapMib: HEAP_MIB,
        isOffline: true,
        died: failed,
      });
    this.programs.set(program, undefined);
    return program;
  }

  private async end(program: GrammarProgram): Promise<void> {
    clearTimeout(this.programs.get(program));
    await program.close();
    this.programs.delete(program);
  }
}

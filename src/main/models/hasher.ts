import { StagecoachError } from '../../shared/errors.ts';
import { SerialQueue } from '../../shared/waiting.ts';
import { Program } from '../programs/program.ts';

/** A model's files are checked one after another, so the program waits a moment for the next. */
const IDLE_MS = 1_000;

export interface HashRequest {
  readonly folder: string;
  readonly hash: string;
}

/** Checks blobs in a child process of low priority, so that neither the host nor a stage waits. */
export class Hasher {
  private program: Program<HashRequest, boolean> | undefined;
  private idleTimer: NodeJS.Timeout | undefined;
  private readonly turns = new SerialQueue();
  private readonly closing = new AbortController();

  isSound(request: HashRequest): Promise<boolean> {
    return this.turns.run(async () => {
      this.closing.signal.throwIfAborted();
      clearTimeout(this.idleTimer);
      if (!this.program?.isAlive) {
        this.program = new Program({
          entry: 'models/hasher-main.js',
          heapMib: 128,
          isLean: true,
          died: (how) =>
            new StagecoachError('internal_error', `The check of a file ${how}`, 'Try again.'),
        });
      }
      const { program } = this;
      try {
        return await program.ask(request, this.closing.signal);
      } finally {
        this.idleTimer = setTimeout(() => void program.close(), IDLE_MS).unref();
      }
    });
  }

  async close(): Promise<void> {
    this.closing.abort();
    await this.program?.close();
  }
}

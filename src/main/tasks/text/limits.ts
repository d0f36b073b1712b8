import type { StagecoachError } from '../../../shared/errors.ts';
import { onAbort } from '../../../shared/waiting.ts';
import type { Program } from '../../programs/program.ts';

/** The limits of a program that runs a stranger's tokenizer, template or grammar. */
export const HEAP_MIB = 1024;
/** The tokenizers library allocates outside the heap: about 330 MiB for a large tokenizer. */
export const MEMORY_MIB = 3072;
export const KEPT_TOKENIZERS = 3;
const TASK_TIMEOUT_MS = 20_000;

/** Ends the program if the task takes too long, or `signal` aborts while it runs. */
export async function askInTime<Result>(
  program: Program<object, unknown>,
  request: object,
  failed: (how: string) => StagecoachError,
  signal?: AbortSignal,
): Promise<Result> {
  signal?.throwIfAborted();
  if (!program.isAlive) throw failed('was stopped.');
  const deadline = new AbortController();
  const giveUp = (): void => deadline.abort(failed(`took over ${TASK_TIMEOUT_MS / 1000} s.`));
  const timer = setTimeout(giveUp, TASK_TIMEOUT_MS);
  const stopListening = onAbort(signal, () => deadline.abort(signal?.reason));
  try {
    return (await program.ask(request, deadline.signal)) as Result;
  } finally {
    clearTimeout(timer);
    stopListening();
  }
}

import { StagecoachError } from '../../../../shared/errors.ts';
import type { Clause, PhonemeRequest } from '../../../programs/gpl/espeak.ts';
import { Program } from '../../../programs/program.ts';

const PROGRAM = {
  ...{ entry: 'programs/gpl/espeak.js', heapMib: 256, isOffline: true },
  died: (how: string) =>
    new StagecoachError('text_program_failed', `The phoneme program ${how}`, 'Try another text.'),
};

/** It is a child of the media program, and so has that one's deadline and ends with it. */
let program: Program<PhonemeRequest, Clause[]> | undefined;

export function phonemize(request: PhonemeRequest): Promise<Clause[]> {
  if (!program?.isAlive) program = new Program(PROGRAM);
  return program.ask(request);
}

import { CopiedCache } from '../shared/decoder/cache.ts';
import { Decoder } from '../shared/decoder/decoder.ts';
import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { StagecoachError } from '../shared/errors.ts';
import { at } from '../shared/lists.ts';
import type { StageCalls } from '../shared/protocol/stage-calls.ts';
import { InPlaceCache } from './in-place-cache.ts';
import type { Session } from './runtime/session.ts';

export interface LoadedCalls extends StageCalls {
  /** Releases all but the sessions, which are the caller's. */
  dispose(): void;
}

/** Drives a stage's graphs, which are in the order in which `load` brought them. */
export function callsOf(
  sessions: readonly Session[],
  layout: DecoderLayout | undefined,
): LoadedCalls {
  const session = at(sessions, 0);
  const run: StageCalls['run'] = (inputs, signal) => session.run(inputs, signal);
  const inPlace = layout?.in_place ? new InPlaceCache(layout, session) : undefined;
  const decoder = layout && new Decoder(layout, inPlace ?? new CopiedCache(layout, run));
  const sequences = (): Decoder => {
    if (decoder) return decoder;
    const message = 'This stage holds no sequences.';
    throw new StagecoachError('invalid_request', message, 'Load it with a "decoder" layout.');
  };
  return {
    run,
    claim: (sequence) => sequences().claim(sequence),
    step: (steps, epoch, signal) => sequences().step(steps, epoch, signal),
    release: (sequence) => sequences().release(sequence),
    dispose: () => inPlace?.release(),
  };
}

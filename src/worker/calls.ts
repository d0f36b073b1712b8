import type { DecoderLayout } from '../shared/decoder/layout.ts';
import { StagecoachError } from '../shared/errors.ts';
import { at } from '../shared/lists.ts';
import type { StageCalls } from '../shared/protocol/stage-calls.ts';
import { Decoder } from './decoder.ts';
import { DeviceCache } from './device-cache.ts';
import { FixedCache } from './fixed-cache.ts';
import { InPlaceCache } from './in-place-cache.ts';
import type { Session } from './runtime/session.ts';
import { CopiedCache, type Cache } from './state/state.ts';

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
  const cache = layout && cacheFor(sessions, layout);
  const decoder = layout && cache && new Decoder(layout, cache);
  const sequences = (): Decoder => {
    if (decoder) return decoder;
    const message = 'This stage holds no sequences.';
    throw new StagecoachError('invalid_request', message, 'Load it with a "decoder" layout.');
  };
  return {
    run,
    claim: (sequence) => sequences().claim(sequence),
    step: (steps, epoch, signal) => sequences().step(steps, epoch, signal),
    release: (sequence, keeps) => sequences().release(sequence, keeps),
    dispose: () => cache?.release?.(),
  };
}

function cacheFor(sessions: readonly Session[], layout: DecoderLayout): Cache {
  const session = at(sessions, 0);
  if (layout.fixed) return new FixedCache(layout, layout.fixed, sessions);
  if (!layout.in_place) {
    return new CopiedCache(layout, (inputs, signal) => session.run(inputs, signal));
  }
  return new (layout.cache_on_device ? DeviceCache : InPlaceCache)(layout, session);
}

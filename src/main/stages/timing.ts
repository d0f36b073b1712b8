// How a loaded stage is timed, for `auto` and for `doctor`.
import { sum } from '../../shared/lists.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { ignore } from '../../shared/waiting.ts';
import type { DecoderTimes } from '../machine/findings.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import type { Part } from '../models/part.ts';
import { madeUpSteps } from './sample-run.ts';
import { chunkTokensOf } from './stage.ts';

const TIMED_RUNS = 5;
const TIMING_MS = 1_000;
/** A slow device gets two of these chunks, and a fast one all. They fit in a cache that has not grown. */
const PROMPT = { chunkTokens: 128, chunks: 7 };

export async function quickestMs(run: () => Promise<unknown>): Promise<number> {
  const endMs = performance.now() + TIMING_MS;
  const times: number[] = [];
  while (times.length < TIMED_RUNS && performance.now() < endMs) times.push(await elapsedMs(run));
  return Math.min(...times);
}

/**
 * Times a prompt, its hand-over and decoding apart, since a device may be good at only one of them. The first
 * chunk and the first token don't count, because a GPU compiles its programs for them.
 */
export async function timeDecoder(
  calls: StageCalls,
  manifest: LanguageManifest,
  part: Part,
  signal: AbortSignal,
): Promise<DecoderTimes> {
  const sequence = 'timing';
  const stepAt = madeUpSteps(manifest, part, sequence);
  let position = 0;
  /** Takes at least two steps where they fit, and then more for a while. */
  const stepsMs = async (length: number, most: number): Promise<number[]> => {
    const times: number[] = [];
    const goesOn = (): boolean =>
      times.length < 2 || (times.length < most && sum(times) < TIMING_MS);
    while (goesOn() && position + length <= part.context) {
      const step = stepAt(position, length);
      times.push(await elapsedMs(() => calls.step([step], 0, signal)));
      position += length;
    }
    return times.slice(times.length > 1 ? 1 : 0);
  };
  const quarter = Math.max(Math.floor(part.context / 4), 1);
  const length = Math.min(PROMPT.chunkTokens, chunkTokensOf(manifest), quarter);
  await calls.claim(sequence);
  const chunks = await stepsMs(length, Math.min(PROMPT.chunks, Math.floor((3 * quarter) / length)));
  const promptTokens = position;
  const last = { sequence, position: position - length, length, recurrent: true };
  // Where a device's state can't be copied, the device can still do all the work itself.
  const handOverMs = await quickestMs(async () =>
    calls.writeState(last, await calls.readState(last, signal)),
  ).catch(ignore);
  position = await calls.claim(sequence, position);
  const tokens = await stepsMs(1, 1 + TIMED_RUNS);
  await calls.release(sequence);
  const prefillMs = sum(chunks) / (chunks.length * length);
  return {
    prompt_tokens: promptTokens,
    prefill_ms: prefillMs,
    decode_ms: tokens.length > 0 ? Math.min(...tokens) : prefillMs,
    // A worker does one half of a hand-over.
    hand_over_ms: handOverMs === undefined ? null : handOverMs / (2 * length),
  };
}

async function elapsedMs(run: () => Promise<unknown>): Promise<number> {
  const startMs = performance.now();
  await run();
  return performance.now() - startMs;
}

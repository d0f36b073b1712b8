import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { PREFILL_CHUNK_TOKENS } from '../../shared/decoder/state.ts';
import { at } from '../../shared/lists.ts';
import { findTensor } from '../../shared/tensor.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import type { Stage } from '../stages/stage.ts';
import type { TensorLog } from './activation-log.ts';

export interface Hop {
  readonly stage: Stage;
  readonly layout: DecoderLayout;
}

export function chunkTokensOf(manifest: LanguageManifest): number {
  return manifest.takes_one_token ? 1 : PREFILL_CHUNK_TOKENS;
}

/** The hops that lack a sequence's state, and those before them whose outputs were not logged. */
export function hopsToReplay<Kind extends Hop>(
  hops: readonly Kind[],
  hasState: (stage: Stage) => boolean,
  isLogged: (name: string) => boolean,
): Kind[] {
  const wanted = new Set<string>();
  const needed = hops.toReversed().filter(({ stage, layout: { state, inputs, outputs } }) => {
    const isNeeded =
      (state.length > 0 && !hasState(stage)) || outputs.some((name) => wanted.has(name));
    if (isNeeded) for (const name of inputs) if (!isLogged(name)) wanted.add(name);
    return isNeeded;
  });
  return needed.reverse();
}

export interface Replay {
  readonly sequence: string;
  readonly length: number;
  readonly chunkTokens: number;
  readonly epoch: number;
  readonly signal: AbortSignal;
}

/** Runs a sequence's first tokens through hops, from the log and into it. */
export async function replay(
  hops: readonly Hop[],
  log: TensorLog,
  { sequence, length, chunkTokens, epoch, signal }: Replay,
): Promise<void> {
  for (let position = 0; position < length; position += chunkTokens) {
    const end = Math.min(position + chunkTokens, length);
    for (const { stage, layout } of hops) {
      const tensors = layout.inputs.map((name) => log.read(name, position, end));
      const step = { sequence, position, length: end - position, tensors };
      const result = at(await stage.step([step], epoch, signal), 0);
      for (const name of layout.outputs) log.write(position, findTensor(result.tensors, name));
    }
  }
}

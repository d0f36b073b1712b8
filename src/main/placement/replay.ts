import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { PREFILL_CHUNK_TOKENS } from '../../shared/decoder/state.ts';
import { at } from '../../shared/lists.ts';
import { findTensor, type Tensor } from '../../shared/tensor.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import type { Stage } from '../stages/stage.ts';
import type { ActivationLog } from './activation-log.ts';

export function chunkTokensOf(manifest: LanguageManifest): number {
  return manifest.takes_one_token ? 1 : PREFILL_CHUNK_TOKENS;
}

export interface Replay {
  readonly sequence: string;
  /** For each stage, the position from which it runs. By default, all run from the start. */
  readonly starts?: readonly number[];
  readonly length: number;
  readonly chunkTokens: number;
  readonly epoch: number;
  readonly signal: AbortSignal;
}

/** Runs a sequence's first tokens through stages again. Their inputs come from the log, and their outputs go into it. */
export async function replay(
  stages: readonly { stage: Stage; layout: DecoderLayout }[],
  log: ActivationLog,
  { sequence, starts = stages.map(() => 0), length, chunkTokens, epoch, signal }: Replay,
): Promise<void> {
  for (let position = Math.min(...starts), end; position < length; position = end) {
    end = Math.min(position + chunkTokens, length, ...starts.filter((start) => start > position));
    const made = new Map<string, Tensor>();
    for (const [index, { stage, layout }] of stages.entries()) {
      if (at(starts, index) > position) continue;
      const tensors: Tensor[] = [];
      for (const name of layout.inputs)
        tensors.push(made.get(name) ?? log.read(name, position, end));
      const step = { sequence, position, length: end - position, tensors };
      const result = at(await stage.step([step], epoch, signal), 0);
      for (const name of layout.outputs) made.set(name, findTensor(result.tensors, name));
    }
    for (const tensor of made.values()) log.write(position, tensor);
  }
}

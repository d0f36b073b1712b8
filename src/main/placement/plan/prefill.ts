// Where a model's prompts are read, if not where its tokens are made.
import { isRecurrent, kvBytes, PREFILL_CHUNK_TOKENS } from '../../../shared/decoder/state.ts';
import { sum } from '../../../shared/lists.ts';
import { byteCount } from '../../../shared/tensor.ts';
import type { Manifest } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import { prefillBytes } from '../../models/reads.ts';
import type { Demand } from '../demand.ts';
import type { Capacity, RatedDevice } from './capacity.ts';

/** A second worker costs memory, and times are noisy, so it must read a prompt this many times as fast. */
export const LEAST_GAIN = 1.25;
/** A graph of fixed shapes takes as long for fewer tokens, and the calls' own time counts for more. */
const LEAST_TOKENS = 64;

/** What one token of a prompt costs at some place. */
export interface PromptCost {
  readonly prefillMs: number;
  /** To move its state, either way. */
  readonly handOverMs: number;
}

/** How many times as fast a place reads a prompt as the main route, which takes `mainMs` for a token. */
export function gainOf({ prefillMs, handOverMs }: PromptCost, mainMs: number): number {
  return mainMs / (prefillMs + handOverMs);
}

/** Whether some tokens are read sooner at a place that lacks the state of `lacking` tokens before them. */
export function pays(cost: PromptCost, mainMs: number, tokens: number, lacking: number): boolean {
  const apartMs = tokens * cost.prefillMs + (tokens + lacking) * cost.handOverMs;
  return tokens >= LEAST_TOKENS && apartMs < tokens * mainMs;
}

/** The stages of a prefill route on this host. They have one slot, and no head, since they choose no token. */
export function prefillParts({ blocks }: Manifest, { context, stages }: Demand): Part[] {
  const end = Math.max(blocks.length - 1, 1);
  const count = Math.max(Math.min(stages, end - 1), 1);
  const edge = (index: number): number => 1 + Math.round(((end - 1) * index) / count);
  return Array.from({ length: count }, (_, index) => ({
    start: index === 0 ? 0 : edge(index),
    end: edge(index + 1),
    context,
    slots: 1,
  }));
}

/** The time for one token of a prompt, by the rate that a device has shown with any model. */
export function ratedPrefillMs({ blocks }: Manifest, device: RatedDevice): number {
  const bytes = sum(blocks.map((block) => prefillBytes(block, PREFILL_CHUNK_TOKENS)));
  return (1000 * bytes) / device.prefillBytesPerS;
}

export function costOnPeer(manifest: Manifest, peer: Capacity, device: RatedDevice): PromptCost {
  const { blocks } = manifest;
  const state = blocks.flatMap((block) => block.state);
  const recurrent = state.filter(isRecurrent);
  const chunkBytes =
    kvBytes(state, PREFILL_CHUNK_TOKENS) +
    sum(recurrent.map(({ dtype, shape }) => byteCount(dtype, shape)));
  const chunkMs = (1000 * chunkBytes) / peer.networkBytesPerS + peer.rttMs;
  return {
    prefillMs: ratedPrefillMs(manifest, device),
    handOverMs: chunkMs / PREFILL_CHUNK_TOKENS,
  };
}

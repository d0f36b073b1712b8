// How much of a block's weights a step reads. Speed depends on this, and room on what is stored.
import { sum } from '../../shared/lists.ts';
import type { Block } from './manifest.ts';

/** A laptop gets through about this many bytes of weights in its cache while it fetches one from memory. */
const FETCH_COST = 5;

export function hasExperts(blocks: readonly Block[]): boolean {
  return blocks.some(({ experts }) => experts);
}

/**
 * The bytes that a step of some tokens reads. Its tokens share all weights but the experts, of which
 * each chooses its own. Real routers have favourites, so this errs on the high side.
 */
export function bytesRead({ read_bytes: ofOne, experts }: Block, tokens = 1): number {
  if (!experts) return ofOne;
  const passedOver = 1 - experts.chosen / experts.count;
  return ofOne + experts.bytes * (passedOver - passedOver ** tokens);
}

/**
 * The work for each token of a prompt's chunk, in the bytes that prefill rates count. A token computes
 * with what it reads, and takes its share of fetching the other tokens' experts.
 */
export function prefillBytes(block: Block, tokens: number): number {
  return block.read_bytes + (FETCH_COST * (bytesRead(block, tokens) - block.read_bytes)) / tokens;
}

/** What a second token in a step reads besides, as a share of what the first one reads. */
export function secondTokenShare(blocks: readonly Block[]): number {
  const bytesOf = (tokens: number): number => sum(blocks.map((block) => bytesRead(block, tokens)));
  return bytesOf(2) / bytesOf(1) - 1 || 0;
}

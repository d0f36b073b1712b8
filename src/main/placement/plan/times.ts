// What a plan minimises: the seconds to set a route up, and then to serve a few chats on it.
import { covers, type Room, type RoomDevice } from './room.ts';
import type { Sizes } from './sizes.ts';

const PROMPT_TOKENS = 2_000;
const NEW_TOKENS = 1_000;
/** For a step to reach a worker and come back, on top of any link. */
const HOP_MS = 0.3;
const WORKER_START_S = 0.5;
const LOAD_BYTES_PER_S = 500e6;

export function computeSeconds(bytes: number, device: RoomDevice): number {
  return bytes * (NEW_TOKENS / device.decodeBytesPerS + PROMPT_TOKENS / device.prefillBytesPerS);
}

/** Of going to one stage and back, where each token carries so many bytes. */
export function hopSeconds({ peer, rttMs, networkBytesPerS }: Room, tokenBytes: number): number {
  const sentBytes = peer === null ? 0 : 2 * tokenBytes * (NEW_TOKENS + PROMPT_TOKENS);
  return (NEW_TOKENS * (rttMs + HOP_MS)) / 1000 + sentBytes / networkBytesPerS;
}

export function newStageSeconds(room: Room, tokenBytes: number): number {
  return WORKER_START_S + hopSeconds(room, tokenBytes);
}

/** Of loading one block, and of fetching it first. */
export function setupSeconds(room: Room, sizes: Sizes, block: number): number {
  const fetchRate = covers(room.stored, block) ? Infinity : room.networkBytesPerS;
  return sizes.bytes(block, block + 1) * (1 / LOAD_BYTES_PER_S + 1 / fetchRate);
}

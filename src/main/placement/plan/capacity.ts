import type { Device } from '../../../shared/protocol/providers.ts';
import { overBudget, type Shortfall } from '../../machine/charge.ts';
import { layerCount, type Model } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import type { Sizes } from './sizes.ts';
// What a plan minimises: the seconds to set a route up, and then to serve a few chats on it.

const PROMPT_TOKENS = 2_000;
const NEW_TOKENS = 1_000;
/** For a step to reach a worker and come back, on top of any link. */
const HOP_MS = 0.3;
const WORKER_START_S = 0.5;
const LOAD_BYTES_PER_S = 500e6;

/** Half-open. */
export type Range = readonly [start: number, end: number];

export interface RoomDevice {
  /** Undefined where the devices are not known, as with an outside worker. */
  readonly id: string | undefined;
  readonly type: Device;
  /** As they will be for this host's requests: under its load, and at its priority. */
  readonly decodeBytesPerS: number;
  readonly prefillBytesPerS: number;
}

/** What one host can hold of one model, and how fast. */
export interface Capacity {
  /** Null for this host. */
  readonly peer: string | null;
  readonly freeBytes: number;
  /** How many more layers it takes. */
  readonly maxLayers: number;
  readonly rttMs: number;
  /** For hidden states to and from it, and for the weights that it must fetch. */
  readonly networkBytesPerS: number;
  readonly devices: readonly RoomDevice[];
  /** The blocks that are on its disk. */
  readonly stored: readonly Range[];
  /** The stages that it runs for others, and would share. */
  readonly loaded: readonly {
    part: Part;
    device: RoomDevice;
    isReady: boolean;
    freeSlots: number;
  }[];
  /** Undefined if its memory would hold the parts, as new stages. */
  readonly shortfall: (parts: readonly Part[]) => Shortfall | undefined;
}

export interface Placement {
  readonly part: Part;
  readonly peer: string | null;
}

export function covers(ranges: readonly Range[], index: number): boolean {
  return ranges.some(([start, end]) => start <= index && index < end);
}

/** Throws if the room's memory would not hold the parts. */
export function checkMemory(room: Capacity, what: string, parts: readonly Part[]): void {
  const shortfall = room.shortfall(parts);
  if (shortfall) throw overBudget(what, shortfall);
}

export function layersIn({ manifest }: Model, { start, end }: Part): number {
  return layerCount(manifest.blocks.slice(start, end));
}

/** The largest count from 1 to `most` that `isPossible`, or 0. All of a model can need less than most of it. */
export function largest(most: number, isPossible: (count: number) => boolean): number {
  if (most <= 0 || isPossible(most)) return Math.max(most, 0);
  let [low, high] = [0, most];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (isPossible(middle)) low = middle;
    else high = middle;
  }
  return low;
}

export function computeSeconds(bytes: number, device: RoomDevice): number {
  return bytes * (NEW_TOKENS / device.decodeBytesPerS + PROMPT_TOKENS / device.prefillBytesPerS);
}

/** Of going to one stage and back, where each token carries so many bytes. */
export function hopSeconds(
  { peer, rttMs, networkBytesPerS }: Capacity,
  tokenBytes: number,
): number {
  const sentBytes = peer === null ? 0 : 2 * tokenBytes * (NEW_TOKENS + PROMPT_TOKENS);
  return (NEW_TOKENS * (rttMs + HOP_MS)) / 1000 + sentBytes / networkBytesPerS;
}

export function newStageSeconds(room: Capacity, tokenBytes: number): number {
  return WORKER_START_S + hopSeconds(room, tokenBytes);
}

/** Of loading one block, and of fetching it first. */
export function setupSeconds(room: Capacity, sizes: Sizes, block: number): number {
  const fetchRate = covers(room.stored, block) ? Infinity : room.networkBytesPerS;
  return sizes.bytes(block, block + 1) * (1 / LOAD_BYTES_PER_S + 1 / fetchRate);
}

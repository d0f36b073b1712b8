import { isDeepStrictEqual } from 'node:util';
import { sum } from '../../shared/lists.ts';
import { overBudget, type Shortfall } from '../machine/charge.ts';
import { estimateBytes } from '../machine/estimate.ts';
import { layerCount, type Model } from '../models/manifest.ts';
import { blocksOf, type Part } from '../models/part.ts';
import type { OnlinePeer } from '../network/peers.ts';

/** What one host can hold of the model. */
export interface Room {
  /** Null for this host. */
  readonly peer: string | null;
  readonly freeBytes: number;
  readonly maxLayers: number | null;
  readonly rttMs: number;
  /** Undefined if its memory would hold the parts. */
  readonly shortfall: (parts: readonly Part[]) => Shortfall | undefined;
}

export interface Placement {
  readonly part: Part;
  readonly peer: string | null;
}

export function roomOf({ id, advert, rttMs }: OnlinePeer, model: Model): Room {
  const { free_bytes: freeBytes, max_layers: maxLayers } = advert;
  // What it has loaded already costs it nothing more.
  const isLoaded = (part: Part): boolean =>
    advert.loaded.some((stage) => stage.model === model.id && isDeepStrictEqual(stage.part, part));
  const shortfall = (parts: readonly Part[]): Shortfall | undefined => {
    const neededBytes = sum(
      parts.map((part) => (isLoaded(part) ? 0 : estimateBytes(model.manifest, part))),
    );
    return neededBytes > freeBytes ? { neededBytes, freeBytes } : undefined;
  };
  return { peer: id, freeBytes, maxLayers, rttMs, shortfall };
}

export function fits(room: Room, model: Model, parts: readonly Part[]): boolean {
  const layers = layerCount(parts.flatMap((part) => blocksOf(model.manifest, part)));
  return layers <= (room.maxLayers ?? Infinity) && !room.shortfall(parts);
}

/** Throws if the room's memory would not hold the parts. */
export function checkMemory(room: Room, what: string, parts: readonly Part[]): void {
  const shortfall = room.shortfall(parts);
  if (shortfall) throw overBudget(what, shortfall);
}

/** The largest count up to `most` that `isPossible`, or -1. */
export function largest(most: number, isPossible: (count: number) => boolean): number {
  let count = most;
  while (count >= 0 && !isPossible(count)) count--;
  return count;
}

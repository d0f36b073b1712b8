import { isDeepStrictEqual } from 'node:util';
import { sum } from '../../shared/lists.ts';
import { estimateBytes } from '../machine/estimate.ts';
import { layerCount, type Model } from '../models/manifest.ts';
import { blocksOf, type Part } from '../models/part.ts';

/** What one host can hold of the model. */
export interface Room {
  /** Null for this host. */
  readonly peer: string | null;
  readonly freeBytes: number;
  readonly maxLayers: number | null;
  readonly rttMs: number;
  /** Parts that it has loaded already, which cost it nothing more. */
  readonly loaded: readonly Part[];
}

export interface Placement {
  readonly part: Part;
  readonly peer: string | null;
}

export function bytesIn(room: Room, { manifest }: Model, parts: readonly Part[]): number {
  const fresh = parts.filter(
    (part) => !room.loaded.some((loaded) => isDeepStrictEqual(loaded, part)),
  );
  return sum(fresh.map((part) => estimateBytes(manifest, part)));
}

export function fits(room: Room, model: Model, parts: readonly Part[]): boolean {
  const layers = layerCount(parts.flatMap((part) => blocksOf(model.manifest, part)));
  return layers <= (room.maxLayers ?? Infinity) && bytesIn(room, model, parts) <= room.freeBytes;
}

/** The largest count up to `most` that `isPossible`, or -1. */
export function largest(most: number, isPossible: (count: number) => boolean): number {
  let count = most;
  while (count >= 0 && !isPossible(count)) count--;
  return count;
}

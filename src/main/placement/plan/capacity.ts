import type { Device } from '../../../shared/protocol/providers.ts';
import { overBudget, type Shortfall } from '../../machine/charge.ts';
import { layerCount, type Model } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';

/** The blocks from `start` up to, but without, `end`. */
export type Range = readonly [start: number, end: number];

/** A device, with the speeds that this host's requests will get under its load and their priority. */
export interface RatedDevice {
  /** Undefined where the devices are not known, as with an outside worker. */
  readonly id: string | undefined;
  readonly type: Device;
  readonly decodeBytesPerS: number;
  readonly prefillBytesPerS: number;
  /** False while its rate of decoding is a guess. */
  readonly isMeasured: boolean;
}

/** What one host can hold of one model, and how fast it is. */
export interface Capacity {
  /** Null for this host. */
  readonly peer: string | null;
  readonly freeBytes: number;
  /** How many more layers its owner lets it take. */
  readonly maxLayers: number;
  /** Whether a peer lends less disk than memory. */
  readonly isShortOfDisk?: boolean;
  readonly rttMs: number;
  /** For activations to and from the host, and for the weights that it must fetch. */
  readonly networkBytesPerS: number;
  readonly devices: readonly RatedDevice[];
  /** Whether its CPU runs quantised models with our kernels. */
  readonly hasKernels: boolean;
  /** The blocks that are on its disk. */
  readonly stored: readonly Range[];
  /** The stages that it runs for others, and would share. */
  readonly loaded: readonly {
    part: Part;
    device: RatedDevice;
    isReady: boolean;
    freeSlots: number;
  }[];
  /** Why its memory would not hold the parts as new stages. Undefined if it would. */
  readonly shortfall: (parts: readonly Part[]) => Shortfall | undefined;
}

export interface Placement {
  readonly part: Part;
  readonly peer: string | null;
}

export function covers(ranges: readonly Range[], block: number): boolean {
  return ranges.some(([start, end]) => start <= block && block < end);
}

/** Throws if a host's memory would not hold the parts. */
export function checkMemory(capacity: Capacity, what: string, parts: readonly Part[]): void {
  const shortfall = capacity.shortfall(parts);
  if (shortfall) throw overBudget(what, shortfall);
}

export function layersIn({ manifest }: Model, { start, end }: Part): number {
  return layerCount(manifest.blocks.slice(start, end));
}

/**
 * The largest count from 1 to `most` that `isPossible`, or 0. The search begins at a `likely` answer.
 * Without one it tries `most` first, since a whole model can need less memory than most of it.
 */
export function largest(
  most: number,
  isPossible: (count: number) => boolean,
  likely?: number,
): number {
  let low = 0;
  let high = most + 1;
  for (let tries = 0; high - low > 1; tries++) {
    const isEarly = tries < (likely === undefined ? 1 : 3);
    const wanted = isEarly ? (likely ?? most) : (low + high) >> 1;
    const count = Math.min(Math.max(wanted, low + 1), high - 1);
    if (isPossible(count)) low = count;
    else high = count;
  }
  return low;
}

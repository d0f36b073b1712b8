import { StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import { totalOf, type MemoryItems } from '../../shared/memory.ts';
import type { Device } from '../../shared/protocol/providers.ts';
import { flagName } from '../../shared/settings.ts';
import { formatExactSize, MIB } from '../../shared/sizes.ts';
import { MACHINE, type Limit, type Limits } from './limits.ts';

/** What a worker on one device costs. */
export interface Charge {
  readonly device: Device;
  /** The account of the device's own memory, which holds the weights and the cache. Null if it has none. */
  readonly pool: string | null;
  readonly items: MemoryItems;
}

/** A reservation exceeds a measured peak by this factor, since peaks vary from run to run. */
export const HEADROOM = 1.1;

export function poolBytesOf({ pool, items }: Charge): number {
  return pool === null ? 0 : items.weights_bytes + items.cache_bytes;
}

export function ramBytesOf(charge: Charge): number {
  return totalOf(charge.items) - poolBytesOf(charge);
}

/** Raises a charge's `runtime_bytes`, if need be, until the charge has `bytes` of RAM. */
export function coverRam(charge: Charge, bytes: number): Charge {
  const missing = Math.max(Math.ceil(bytes) - ramBytesOf(charge), 0);
  return {
    ...charge,
    items: { ...charge.items, runtime_bytes: charge.items.runtime_bytes + missing },
  };
}

/** What a graph's worker keeps reserved once a run has shown its peak. The rest is for V8's garbage. */
export function bytesForPeak(peakBytes: number): number {
  return Math.ceil(HEADROOM * peakBytes) + 48 * MIB;
}

/** The charge of a worker on the CPU whose peak is known, so that the estimate's items no longer count. */
export function fitToPeak(charge: Charge, peakBytes: number): Charge {
  const weightBytes = Math.min(charge.items.weights_bytes, peakBytes);
  const items = {
    weights_bytes: weightBytes,
    runtime_bytes: bytesForPeak(peakBytes) - weightBytes,
  };
  return { ...charge, items: { ...items, cache_bytes: 0, compile_bytes: 0, transport_bytes: 0 } };
}

export function withCompileBytes(charge: Charge, bytes: number): Charge {
  return { ...charge, items: { ...charge.items, compile_bytes: Math.max(Math.ceil(bytes), 0) } };
}

/** How much of some charges counts against one of the ledger's accounts. */
export function bytesUnder(account: string, charges: readonly Charge[]): number {
  return sum(
    charges.map((charge) => {
      if (account === charge.pool) return poolBytesOf(charge);
      const isCharged = account === MACHINE || (account === charge.device && charge.pool === null);
      return isCharged ? ramBytesOf(charge) : 0;
    }),
  );
}

export interface Shortfall {
  readonly neededBytes: number;
  readonly freeBytes: number;
  readonly account?: string;
  readonly limit?: Limit;
}

/**
 * The first limit that the `wanted` charges would exceed, on top of those `held`. If they replace
 * charges that a worker `had`, that much is always granted, even under a limit that was lowered.
 */
export function shortfallOf(
  limits: Limits,
  held: readonly Charge[],
  wanted: readonly Charge[],
  had: readonly Charge[] = [],
): Shortfall | undefined {
  for (const [account, limit] of limits) {
    const neededBytes = bytesUnder(account, wanted);
    const freeBytes = Math.max(limit.capacityBytes - bytesUnder(account, held), 0);
    if (neededBytes > Math.max(freeBytes, bytesUnder(account, had)))
      return { neededBytes, freeBytes, account, limit };
  }
  return undefined;
}

/** A lack of memory. The error keeps its numbers, because they are all that a peer is told. */
export class OverBudget extends StagecoachError {
  constructor(
    message: string,
    remedy: string,
    readonly freeBytes: number,
    /** Unknown where the system refused an allocation. */
    readonly neededBytes?: number,
  ) {
    super('budget_exceeds_device', message, remedy);
  }
}

export function overBudget(what: string, { neededBytes, freeBytes, limit }: Shortfall): OverBudget {
  const where = limit?.device ? ` on the ${limit.poolName ?? limit.device}` : '';
  const flag = flagName(limit?.setting ?? 'memory');
  return new OverBudget(
    `${what} needs ${formatExactSize(neededBytes)} of memory${where}, and ${formatExactSize(freeBytes)} is free.`,
    `Raise the memory limit (${flag}), unload another model, lower --context, or have a peer lend its memory.`,
    freeBytes,
    neededBytes,
  );
}

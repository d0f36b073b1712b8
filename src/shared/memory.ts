import type { Device } from './protocol/providers.ts';

/** What a worker needs memory for. */
export interface MemoryItems {
  readonly weights_bytes: number;
  /** Every slot's KV cache, at the full context. */
  readonly cache_bytes: number;
  /** Node, the runtime, and a run's activations. */
  readonly runtime_bytes: number;
  /** What loading holds on top of the rest, for a while. */
  readonly compile_bytes: number;
  /** Frames on their way in and out. */
  readonly transport_bytes: number;
}

export function totalOf(items: MemoryItems): number {
  return (
    items.weights_bytes +
    items.cache_bytes +
    items.runtime_bytes +
    items.compile_bytes +
    items.transport_bytes
  );
}

export interface ReservationStatus {
  readonly id: string;
  /** For people: the model, its stage, and the peer that it is for. */
  readonly owner: string;
  readonly model: string;
  readonly lent: boolean;
  readonly device: Device;
  /** The total of `items`. */
  readonly bytes: number;
  /** Of `bytes`, those in a discrete GPU's own memory. The rest is system RAM. */
  readonly own_memory_bytes: number;
  readonly items: MemoryItems;
  /** The RSS of its worker; null before there is one. */
  readonly measured_bytes: number | null;
  readonly state: 'active' | 'quarantined';
}

/** A limit of the owner's, and what is reserved under it. */
export interface LimitStatus {
  readonly device: Device;
  /** Null for the share of system RAM; else the name of the discrete GPU whose own pool this is. */
  readonly pool: string | null;
  /** What a percentage in the setting is of. */
  readonly total_bytes: number;
  readonly capacity_bytes: number;
  readonly reserved_bytes: number;
}

export interface MemoryStatus {
  /** The machine's RAM, and how much of it no program uses. */
  readonly total_bytes: number;
  readonly free_bytes: number;
  /** The owner's limit for the machine, and the system RAM that is reserved under it. */
  readonly capacity_bytes: number;
  readonly reserved_bytes: number;
  readonly limits: readonly LimitStatus[];
  readonly reservations: readonly ReservationStatus[];
}

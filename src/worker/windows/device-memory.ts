import koffi from 'koffi';
import { sum } from '../../shared/lists.ts';
import type { NativeFunction } from '../../shared/native.ts';
import type { Pointer } from '../runtime/library.ts';
import { bindIfPresent, systemFile } from './system-library.ts';

/** An NPU's driver is a kind of display driver, so Windows counts its memory here too. */
const COUNTERS = ['Dedicated Usage', 'Shared Usage'].map(
  (name) => `\\GPU Process Memory(*)\\${name}`,
);

const FORMAT_INT64 = 0x400;
const MORE_DATA = 0x800007d2;
const NO_DATA = 0x800007d5;
/** Statuses 0 and 1 both mean a valid value. */
const LAST_VALID_STATUS = 1;
/** A PDH_FMT_COUNTERVALUE_ITEM_W: a pointer to the name, a status, and a value at offset 16. */
const ITEM_BYTES = 24;

let meter: (() => number | null) | undefined;

/** This process's memory on all GPUs and NPUs. Part of it may be in the RSS too. Null if unknown. */
export function deviceMemoryBytes(): number | null {
  meter ??= openMeter(systemFile('pdh.dll'), process.pid);
  return meter();
}

/** Opening the query is the slow part, so it stays open for the life of the process. */
export function openMeter(library: string | null, pid: number): () => number | null {
  const api = bindIfPresent(library, {
    open: 'uint32_t PdhOpenQueryW(str16, uintptr_t, void *)',
    // The other variant wants the counter's name in the language of this Windows.
    add: 'uint32_t PdhAddEnglishCounterW(void *, str16, uintptr_t, void *)',
    collect: 'uint32_t PdhCollectQueryData(void *)',
    read: 'uint32_t PdhGetFormattedCounterArrayW(void *, uint32_t, void *, void *, void *)',
  });
  const query = api && handleFrom(api.open, null, 0);
  const counters = query
    ? COUNTERS.flatMap((name) => handleFrom(api.add, query, name, 0) ?? [])
    : [];
  if (!api || counters.length < COUNTERS.length) return () => null;
  return () => {
    const status = api.collect(query);
    if (status !== 0) return status === NO_DATA ? 0 : null;
    const sizes = counters.map((counter) => bytesOfProcess(api.read, counter, pid));
    return sizes.every((bytes) => bytes !== null) ? sum(sizes) : null;
  };
}

function handleFrom(create: NativeFunction, ...parameters: unknown[]): Pointer | null {
  const handle = new BigUint64Array(1);
  return create(...parameters, handle) === 0 ? (handle[0] ?? null) : null;
}

/** A counter has an item for each process and adapter, named like `pid_1234_luid_0x…_phys_0`. */
function bytesOfProcess(read: NativeFunction, counter: Pointer, pid: number): number | null {
  const size = new Uint32Array(1);
  const count = new Uint32Array(1);
  const status = read(counter, FORMAT_INT64, size, count, null);
  if (status !== MORE_DATA) return status === 0 || status === NO_DATA ? 0 : null;
  const items = Buffer.alloc(size[0] ?? 0);
  if (read(counter, FORMAT_INT64, size, count, items) !== 0) return null;
  const own = Array.from({ length: count[0] ?? 0 }, (_, index) =>
    items.subarray(index * ITEM_BYTES),
  )
    .filter((item) => item.readUInt32LE(8) <= LAST_VALID_STATUS)
    .filter((item) => koffi.decode.string16(item.readBigUInt64LE()).startsWith(`pid_${pid}_`));
  return sum(own.map((item) => Number(item.readBigInt64LE(16))));
}

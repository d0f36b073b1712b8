import v8 from 'node:v8';

let transfers = 0;

/**
 * V8 counts a transfer's dead buffers against a small heap's limit, and so marks the whole heap after
 * every 15 MiB: half of a receiver's time. This lifts the limit, by about 50 MiB, until it is undone.
 */
export function makeHeapRoomy(): () => void {
  if (transfers++ === 0) v8.setFlagsFromString('--heap-growing-percent=400');
  return () => {
    if (--transfers === 0) v8.setFlagsFromString('--heap-growing-percent=0');
  };
}

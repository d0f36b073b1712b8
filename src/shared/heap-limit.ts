import v8 from 'node:v8';

let raisers = 0;

/**
 * V8 counts dead buffers against a small heap's limit, and so marks the whole heap after every few MiB
 * of them: half of the time of a host that receives a file. This lifts the limit, by about 50 MiB,
 * until it is undone.
 */
export function raiseHeapLimit(): () => void {
  if (raisers++ === 0) v8.setFlagsFromString('--heap-growing-percent=400');
  return () => {
    if (--raisers === 0) v8.setFlagsFromString('--heap-growing-percent=0');
  };
}

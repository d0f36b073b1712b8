import v8 from 'node:v8';

/**
 * V8's space for short-lived objects would grow by 30 to 50 MiB, most of that while modules load. So a
 * program calls this before it imports them. Node's own modules load more slowly once any flag of V8's
 * has changed, which is why this is not a flag on the command line.
 */
export function keepYoungHeapSmall(): void {
  const stopGrowth = (): void => v8.setFlagsFromString('--semi-space-growth-factor=1');
  stopGrowth();
  // V8 resets that flag for each new thread.
  process.on('worker', (thread) => thread.once('online', stopGrowth));
  // Collecting so little is over before another thread could help, and the kernels need the cores.
  v8.setFlagsFromString('--no-parallel-scavenge');
}

#!/usr/bin/env node
import v8 from 'node:v8';

// V8's space for short-lived objects would grow by 50 MiB, most of that while the modules load.
// Its size can't be limited after the start, but its growth can.
const stopGrowth = (): void => v8.setFlagsFromString('--semi-space-growth-factor=1');
stopGrowth();
// V8 resets that flag for each new thread.
process.on('worker', (thread) => thread.once('online', stopGrowth));
// Collecting so little is over before another thread could help, and workers need the cores.
v8.setFlagsFromString('--no-parallel-scavenge');

await import('./program.ts');

#!/usr/bin/env node
import v8 from 'node:v8';
import { keepYoungHeapSmall } from '../../shared/young-heap.ts';

keepYoungHeapSmall();
// V8 then collects the rest of the heap sooner, which lowers a host's peak by 8 MiB.
v8.setFlagsFromString('--optimize-for-size');
await import('./program.ts');

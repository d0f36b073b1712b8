#!/usr/bin/env node
import { keepYoungHeapSmall } from '../../shared/young-heap.ts';

keepYoungHeapSmall();
await import('./program.ts');

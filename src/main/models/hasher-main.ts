// The program behind a Hasher.
import os from 'node:os';
import { answerRequests } from '../programs/program.ts';
import { Blobs } from './blobs.ts';
import type { HashRequest } from './checked-blobs.ts';

try {
  os.setPriority(os.constants.priority.PRIORITY_BELOW_NORMAL);
} catch {
  // It has inherited an even lower one, and may not raise that.
}

answerRequests(({ folder, hash }: HashRequest) => new Blobs(folder).isSound(hash));

import { GIB, MIB } from '../../shared/sizes.ts';

/** So that an offer doesn't change with every page that some program touches. */
const OFFER_STEP_BYTES = 64 * MIB;

export interface SystemMemory {
  readonly totalBytes: number;
  readonly availableBytes: number;
}

/** What no loan may take of the system's free memory. */
function headroomBytes({ totalBytes }: SystemMemory): number {
  return Math.min(Math.max(totalBytes / 10, 512 * MIB), 2 * GIB);
}

/** Only at half the headroom, so that a loan that just fits doesn't end itself. */
export function isShortOfMemory(memory: SystemMemory): boolean {
  return memory.availableBytes < headroomBytes(memory) / 2;
}

/** What a new loan may take. `promisedBytes` are reserved, but not yet touched by their workers. */
export function spareBytes(memory: SystemMemory, promisedBytes: number): number {
  const bytes = Math.max(memory.availableBytes - headroomBytes(memory) - promisedBytes, 0);
  return Math.floor(bytes / OFFER_STEP_BYTES) * OFFER_STEP_BYTES;
}

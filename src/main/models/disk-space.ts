import fs from 'node:fs';
import { StagecoachError } from '../../shared/errors.ts';
import { formatSize } from '../../shared/sizes.ts';

export function checkFreeSpace(folder: string, neededBytes: number): void {
  const { bavail, bsize } = fs.statfsSync(folder);
  if (bavail * bsize >= neededBytes) return;
  throw new StagecoachError(
    'disk_full',
    `The model needs ${formatSize(neededBytes)} of disk; ${folder} has ${formatSize(bavail * bsize)} free.`,
    'Free some space, or name a home on another disk with --home.',
  );
}

/** The size of the disk that holds a folder. */
export function diskBytes(folder: string): number {
  const { blocks, bsize } = fs.statfsSync(folder);
  return blocks * bsize;
}

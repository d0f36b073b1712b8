import fs from 'node:fs';
import { KIB } from './sizes.ts';

/** The most memory that this process has held. */
export function peakRssBytes(): number {
  // On Linux, maxRSS starts from the size of the parent that forked us.
  const status = process.platform === 'linux' ? fs.readFileSync('/proc/self/status', 'utf8') : '';
  return Number(/^VmHWM:\s*(\d+)/m.exec(status)?.[1] ?? process.resourceUsage().maxRSS) * KIB;
}

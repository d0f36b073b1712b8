import fs from 'node:fs/promises';
import path from 'node:path';
import { ignore } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';

const DAY_MS = 24 * 3600 * 1000;

/** What an unfinished import leaves for the next try, and for how long. */
const LEFTOVERS = [
  { folder: 'downloads', names: /^[0-9a-f]{64}(\.results)?$/, keptMs: 7 * DAY_MS },
  { folder: 'tmp', names: /^upload-/, keptMs: DAY_MS },
];

async function deleteIfUnchanged(place: string, sinceMs: number): Promise<void> {
  const inside = (await fs.stat(place)).isDirectory()
    ? await fs.readdir(place, { recursive: true })
    : [];
  for (const name of ['', ...inside])
    if ((await fs.stat(path.join(place, name))).mtimeMs > sinceMs) return;
  await fs.rm(place, { recursive: true });
}

/** What can't be deleted now is tried again the next time. */
export async function deleteAbandoned(home: Home): Promise<void> {
  for (const { folder, names, keptMs } of LEFTOVERS) {
    for (const name of (await fs.readdir(home.path(folder)).catch(ignore)) ?? []) {
      if (!names.test(name)) continue;
      await deleteIfUnchanged(home.path(folder, name), Date.now() - keptMs).catch(ignore);
    }
  }
}

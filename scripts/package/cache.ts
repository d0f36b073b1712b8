import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { tryLock } from 'fs-native-extensions';
import { packagePath } from '../../src/main/programs/installation.ts';

const LOCK_POLL_MS = 200;

export function sha256(content: string | Uint8Array): string {
  return createHash('sha256').update(content).digest('hex');
}

/**
 * The folder .cache/packaging/NAME, which `fill` makes anew when `recipe` differs from last time's.
 * Of several processes that ask at once, one fills it and the others wait.
 */
export async function cachedFolder(
  name: string,
  recipe: string,
  fill: (folder: string) => Promise<void> | void,
): Promise<string> {
  const folder = packagePath('.cache', 'packaging', name);
  const stamp = `${folder}.made`;
  fs.mkdirSync(path.dirname(folder), { recursive: true });
  const lock = fs.openSync(`${folder}.lock`, 'a+');
  try {
    while (!tryLock(lock)) await sleep(LOCK_POLL_MS);
    const isFresh = fs.existsSync(stamp) && fs.readFileSync(stamp, 'utf8') === sha256(recipe);
    if (isFresh && fs.existsSync(folder)) return folder;
    fs.rmSync(stamp, { force: true });
    fs.rmSync(folder, { recursive: true, force: true });
    fs.mkdirSync(folder);
    await fill(folder);
    fs.writeFileSync(stamp, sha256(recipe));
    return folder;
  } finally {
    fs.closeSync(lock);
  }
}

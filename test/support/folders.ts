import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { afterAll } from 'vitest';

export const ROOT = path.resolve(import.meta.dirname, '../..');
export const SAMPLE = path.join(ROOT, 'resources/sample');

// With a space and non-Latin letters, so that every test also shows that such paths work.
const scratch = fs.realpathSync(fs.mkdtempSync(path.join(os.tmpdir(), 'stagecoach тест-')));
afterAll(() => fs.rmSync(scratch, { recursive: true, force: true, maxRetries: 5 }));

/** A new empty folder, deleted after the file's tests. */
export function newFolder() {
  return fs.mkdtempSync(path.join(scratch, 'f'));
}

/** A new folder with these files. Objects are written as JSON. */
export function folderWith(files: Record<string, string | Uint8Array | object>, name = 'model') {
  const folder = path.join(newFolder(), name);
  for (const [file, content] of Object.entries(files)) {
    const isRaw = typeof content === 'string' || content instanceof Uint8Array;
    fs.mkdirSync(path.dirname(path.join(folder, file)), { recursive: true });
    fs.writeFileSync(path.join(folder, file), isRaw ? content : JSON.stringify(content));
  }
  return folder;
}

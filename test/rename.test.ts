import fs from 'node:fs';
import path from 'node:path';
import { afterEach, expect, test, vi } from 'vitest';
import { rename } from '../src/main/home/rename.ts';
import { writeJson } from '../src/main/home/text-files.ts';
import { newFolder } from './support/folders.ts';

afterEach(() => void vi.restoreAllMocks());

test('on Windows, a file that a scanner holds for a moment is still put in place', async () => {
  const file = path.join(newFolder(), 'settings.json');
  const held = Object.assign(new Error('held'), { code: 'EPERM' });
  vi.spyOn(process, 'platform', 'get').mockReturnValue('win32');
  vi.spyOn(fs, 'renameSync').mockImplementationOnce(() => {
    throw held;
  });
  writeJson(file, 1);
  const renaming = vi.spyOn(fs.promises, 'rename').mockRejectedValueOnce(held);
  await rename(file, `${file}.moved`);
  expect(fs.readFileSync(`${file}.moved`, 'utf8')).toBe('1\n');

  renaming.mockRejectedValue(held);
  await expect(rename(`${file}.moved`, file)).rejects.toBe(held);
});

import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { once } from '../../scripts/kernels/tools.ts';
import { newFolder } from './folders.ts';

/** Compiles NAME.c of this folder, and copies the library into a new folder of its own. */
export function cLibrary(name: string, ...flags: string[]) {
  const source = path.join(import.meta.dirname, `${name}.c`);
  const hash = createHash('sha256').update(fs.readFileSync(source)).digest('hex');
  const built = once(`${name}-${hash.slice(0, 12)}.so`, (work) => {
    const out = path.join(work, 'library.so');
    const words = ['-shared', '-fPIC', '-pthread', '-O1', '-Wall', '-Werror', ...flags];
    execFileSync('gcc', [...words, '-o', out, source], { stdio: 'pipe' });
    return out;
  });
  const library = path.join(newFolder(), `${name}.so`);
  fs.copyFileSync(built, library);
  return library;
}

/** The lines that a library has appended to the log beside it. */
export function logOf(library: string) {
  const file = `${library}.log`;
  return fs.existsSync(file) ? fs.readFileSync(file, 'utf8').split('\n').slice(0, -1) : [];
}

import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { newFolder, ROOT } from './folders.ts';

const CACHE = path.join(ROOT, '.cache/c');

/** Test files run side by side, so each makes its own and the first to finish is kept. */
export function once(name: string, make: (work: string) => string) {
  const kept = path.join(CACHE, name);
  if (fs.existsSync(kept)) return kept;
  fs.mkdirSync(CACHE, { recursive: true });
  const work = fs.mkdtempSync(`${kept}-`);
  try {
    const made = make(work);
    if (!fs.existsSync(kept)) fs.renameSync(made, kept);
  } finally {
    fs.rmSync(work, { recursive: true, force: true });
  }
  return kept;
}

/** The folder of ONNX Runtime's C headers, which its npm package lacks. */
export function runtimeHeaders() {
  return once('onnxruntime-1.24', (work) => {
    const prefix = path.join(work, 'prefix');
    const words = ['create', '-qy', '--no-deps', '-p', prefix, '-c', 'conda-forge'];
    execFileSync('micromamba', [...words, 'onnxruntime-cpp=1.24.*=*_cpu'], { stdio: 'pipe' });
    return path.join(prefix, 'include/onnxruntime/core/session');
  });
}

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

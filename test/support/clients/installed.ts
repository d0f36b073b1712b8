// Other makers' clients, in environments of their own under .cache.
import { execFile } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { promisify } from 'node:util';
import { ROOT } from '../folders.ts';
import { cached } from '../python.ts';

const run = promisify(execFile);

/** The folder whose node_modules has the packages of packages.txt. None of their scripts is run. */
export async function nodeClients() {
  const folder = path.join(ROOT, '.cache/clients-node');
  const list = path.join(import.meta.dirname, 'packages.txt');
  await cached(folder, list, () => {
    const packages = fs.readFileSync(list, 'utf8').trim().split('\n');
    const quietly = ['--ignore-scripts', '--no-audit', '--no-fund'];
    return run('npm', ['install', '--prefix', folder, ...quietly, ...packages]);
  });
  return folder;
}

/** The Python that has the packages of requirements.txt. */
export async function pythonClients() {
  const folder = path.join(ROOT, '.cache/clients-python');
  const list = path.join(import.meta.dirname, 'requirements.txt');
  const program = path.join(folder, 'bin/python');
  await cached(folder, list, async () => {
    await run('python3', ['-m', 'venv', folder]);
    await run(program, ['-m', 'pip', 'install', '-q', '--no-compile', '-r', list]);
  });
  return program;
}

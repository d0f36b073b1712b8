// Builds and runs the C program in test/kernels, which checks the kernels against their twins.
import { execFile } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { promisify } from 'node:util';
import { compile, link } from '../../scripts/kernels/compiler.ts';
import { kernelLibraryName, type Target } from '../../scripts/package/target.ts';
import { newFolder, ROOT } from './folders.ts';
import { runs } from './mutations.ts';

export const THIS_PC = { platform: process.platform, arch: process.arch } as Target;

/** The program's arguments, for a share of its cases. */
export function checkWords(percent: number) {
  const { seed, numRuns } = runs(percent);
  return [String(seed), String(numRuns)];
}

/**
 * On x64, the twins need F16C for float16. They do without FMA, since qemu 7.2 reads sixteen bytes
 * for its operand of four, and so hits the guard pages.
 */
export function checkSources(arch: Target['arch']) {
  const files = fs.readdirSync(path.join(ROOT, 'test/kernels')).filter((name) => /\.c$/.test(name));
  return files.map((name) => ({
    file: `test/kernels/${name}`,
    features: arch === 'x64' && !['main.c', 'support.c'].includes(name) ? ['f16c'] : [],
  }));
}

/** The program, beside a copy of the committed library that it checks. */
export async function buildChecks(target: Target) {
  const folder = newFolder();
  const library = path.join(folder, kernelLibraryName(target));
  fs.copyFileSync(path.join(ROOT, 'resources/kernels', path.basename(library)), library);
  const sources = [...checkSources(target.arch), { file: 'native/windows.c', features: [] }];
  const objects = await compile(target, sources, folder, ['-O2']);
  const program = path.join(folder, 'check.exe');
  await link(target, 'program', [...objects, library], program);
  return program;
}

/** Throws with the program's message if a check fails. `emulator` is a command that runs it. */
export async function runChecks(program: string, percent = 100, emulator: string[] = []) {
  const [command, ...rest] = [...emulator, program, ...checkWords(percent)];
  const env = { ...process.env, LD_LIBRARY_PATH: path.dirname(program) };
  const { stdout } = await promisify(execFile)(command, rest, { env }).catch((error) => {
    throw new Error(`${error.signal ?? error.code}: ${error.stdout}${error.stderr}`);
  });
  return JSON.parse(stdout) as { sets: string[]; digest: string };
}

// Compiles native/ for any target, to the same bytes in any folder on any machine.
import { execFile } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { promisify } from 'node:util';
import { packagePath } from '../../src/main/programs/installation.ts';
import type { Target } from '../package/target.ts';
import { CACHE, runtimeHeaders, zig } from './tools.ts';

const AVX2 = ['avx2', 'fma', 'f16c'];
const AVX512 = ['avx512f', 'avx512bw', 'avx512dq', 'avx512vl', 'avx512vnni', 'evex512'];

/** The features that native/sets/NAME.c may use. All other files run on any processor. */
const SETS: Record<Target['arch'], Record<string, readonly string[]>> = {
  x64: { avx2: AVX2, 'avx-vnni': [...AVX2, 'avxvnni'], 'avx512-vnni': [...AVX2, ...AVX512] },
  arm64: { 'neon-dot': ['dotprod'], 'neon-i8mm': ['dotprod', 'i8mm'] },
};

export const C_FLAGS = [
  '-std=gnu23',
  // A product and a sum are fused only where the source says so, so all sets round alike.
  '-ffp-contract=off',
  '-fno-math-errno',
  '-fno-strict-aliasing',
  '-fvisibility=hidden',
  '-Wall',
  '-Wextra',
  '-Werror',
];

export interface Source {
  /** Relative to the repository, so that no folder's name reaches the library. */
  readonly file: string;
  readonly features: readonly string[];
}

export function librarySources(arch: Target['arch']): Source[] {
  const common = fs.readdirSync(packagePath('native')).filter((name) => name.endsWith('.c'));
  return [
    ...common.sort().map((name) => ({ file: `native/${name}`, features: [] })),
    ...Object.entries(SETS[arch]).map(([set, features]) => ({
      file: `native/sets/${set}.c`,
      features,
    })),
  ].filter(({ file }) => fs.existsSync(packagePath(file)));
}

/** glibc 2.28 is the oldest that Node runs on. */
function triple({ platform, arch }: Target): string {
  const system = platform === 'win32' ? 'windows-gnu' : 'linux-gnu.2.28';
  return `${arch === 'x64' ? 'x86_64' : 'aarch64'}-${system}`;
}

async function runZig(words: readonly string[]): Promise<void> {
  const cache = path.join(CACHE, 'zig-cache');
  await promisify(execFile)(zig(), words, {
    cwd: packagePath(),
    env: { ...process.env, ZIG_GLOBAL_CACHE_DIR: cache, ZIG_LOCAL_CACHE_DIR: cache },
  });
}

/** Returns the object files, which it writes into `work`. Zig's cache skips what is unchanged. */
export function compile(
  target: Target,
  sources: readonly Source[],
  work: string,
  flags: readonly string[],
): Promise<string[]> {
  return Promise.all(
    sources.map(async ({ file, features }) => {
      const object = path.join(work, `${file.replaceAll('/', '-')}.o`);
      await runZig([
        ...['cc', '-target', triple(target), `-mcpu=${['baseline', ...features].join('+')}`],
        ...[...C_FLAGS, ...flags, '-g0', '-fPIC', '-fomit-frame-pointer'],
        ...['-c', file, '-o', object],
      ]);
      return object;
    }),
  );
}

/**
 * Links to the system's own libraries, and puts in no code but ours. Zig's support library would
 * replace the system's `memcpy` and `fmaf`, and MinGW's start-up code takes a minute and a half to
 * build for each architecture. native/windows.c has the little that Windows then lacks.
 */
export function link(
  target: Target,
  kind: 'library' | 'program',
  objects: readonly string[],
  output: string,
): Promise<void> {
  const isWindows = target.platform === 'win32';
  return runZig([
    ...(kind === 'library'
      ? ['build-lib', '-dynamic', `-fsoname=${path.basename(output)}`]
      : ['build-exe']),
    ...['-target', triple(target), '-OReleaseFast', '-fstrip', '-fno-compiler-rt', ...objects],
    ...(isWindows ? ['-lkernel32', '-ladvapi32', '-lucrtbase'] : ['-lc', '-z', 'defs']),
    ...['--name', path.parse(output).name, `-femit-bin=${output}`],
  ]);
}

export async function buildLibrary(target: Target, output: string): Promise<void> {
  const flags = ['-O2', '-isystem', runtimeHeaders()];
  const objects = await compile(target, librarySources(target.arch), path.dirname(output), flags);
  await link(target, 'library', objects, output);
}

/** Files that need no C library, as a WebAssembly module that exports what the library does. */
export function compileWebAssembly(files: readonly string[], output: string): Promise<void> {
  return runZig([
    ...['cc', '-target', 'wasm32-freestanding', ...C_FLAGS, '-O2', '-msimd128', '-mbulk-memory'],
    ...['-nostdlib', '-s', '-Wl,--no-entry', '-Wl,--export-dynamic', ...files, '-o', output],
  ]);
}

// The pinned tools that the kernels are built with. Each is installed into .cache/c on first use.
import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { packagePath } from '../../src/main/programs/installation.ts';
import { sha256 } from '../package/cache.ts';

export const CACHE = packagePath('.cache', 'c');

export const ZIG_VERSION = '0.15.2';
/** Of the Zig project's own wheels: Linux and Windows on x64 and arm64, and macOS on arm64. */
const ZIG_HASHES = [
  '806316453d1ede7174ed3fefb8e5348154629089c3bb5fe812dfd0e172fac130',
  'edc0aa60ec964a4cf462d40f68d7de242ddf37fd9a80f2afaee6397059463230',
  'ca80dc9c70dbdfdd9ee51d000de3501a95d33d9782ab9ab9b56f700484ebcd83',
  'a81ebfc61e1b7aa43a33add23f93b98954d757434f894eb21bd40b176b6688aa',
  'acae2a9ce67ed249ad68d42c21bc73b5f9d51a33ba5ea42f609f78683e8d9bb7',
];

const RUNTIME_VERSION = '1.24.2';
const HEADER_HASHES = {
  'onnxruntime_c_api.h': '9ed0d7054a4e74249467365b25b415d36f51a44a6349e2a994a1812e4723d1e2',
  'onnxruntime_ep_c_api.h': 'e94ac3490697bdb107844fa9d403952ee7136134132a057eae5c1207b57ce352',
};

const CLANG_FORMAT_VERSION = '22.1.6';

/**
 * The file or folder .cache/c/NAME, which `make` makes in `work` if it is missing. Of several
 * processes that ask at once, each makes its own, and the first to finish is kept.
 */
export function once(name: string, make: (work: string) => string): string {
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

/** Returns the folder that it installed into. */
export function micromamba(work: string, ...words: string[]): string {
  const prefix = path.join(work, 'prefix');
  const create = ['create', '-qy', '-p', prefix, '--override-channels', '-c', 'conda-forge'];
  execFileSync('micromamba', [...create, ...words], { stdio: 'pipe' });
  return prefix;
}

/** The program `zig`, which holds clang, its linker and every target's system headers. */
export function zig(): string {
  const folder = once(`zig-${ZIG_VERSION}`, (work) => {
    const requirements = path.join(work, 'requirements.txt');
    const hashes = ZIG_HASHES.map((hash) => `--hash=sha256:${hash}`);
    fs.writeFileSync(requirements, [`ziglang==${ZIG_VERSION}`, ...hashes].join(' '));
    const install = ['install', '--quiet', '--no-compile', '--only-binary=:all:'];
    execFileSync(
      process.platform === 'win32' ? 'python' : 'python3',
      ['-m', 'pip', ...install, '--require-hashes', '-r', requirements, '--target', work],
      { stdio: 'pipe' },
    );
    return path.join(work, 'ziglang');
  });
  return path.join(folder, 'zig');
}

/** The folder of ONNX Runtime's C headers, which its npm package lacks. */
export function runtimeHeaders(): string {
  return once(`onnxruntime-${RUNTIME_VERSION}`, (work) => {
    const wanted = `onnxruntime-cpp=${RUNTIME_VERSION}=*_cpu`;
    const prefix = micromamba(work, '--no-deps', '--platform', 'linux-64', wanted);
    const folder = path.join(prefix, 'include/onnxruntime/core/session');
    for (const [file, pinned] of Object.entries(HEADER_HASHES)) {
      const found = sha256(fs.readFileSync(path.join(folder, file)));
      if (found !== pinned) {
        throw new Error(`${file} has the SHA-256 ${found}, but ${pinned} is pinned.`);
      }
    }
    return folder;
  });
}

export function clangFormat(): string {
  const prefix = once(`clang-format-${CLANG_FORMAT_VERSION}`, (work) =>
    micromamba(work, `clang-format==${CLANG_FORMAT_VERSION}`),
  );
  return path.join(prefix, process.platform === 'win32' ? 'Library/bin' : 'bin', 'clang-format');
}

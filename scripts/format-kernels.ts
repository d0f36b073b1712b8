// Formats the kernels' C and their tests' with clang-format. With --check it only finds fault.
import { spawnSync } from 'node:child_process';
import fs from 'node:fs';
import { packagePath } from '../src/main/programs/installation.ts';
import { clangFormat } from './kernels/tools.ts';

const files = ['native', 'test/kernels'].flatMap((folder) =>
  fs
    .readdirSync(packagePath(folder), { recursive: true, encoding: 'utf8' })
    .filter((file) => /\.[ch]$/.test(file))
    .map((file) => packagePath(folder, file)),
);
const mode = process.argv.includes('--check') ? ['--dry-run', '--Werror'] : ['-i'];
process.exitCode = spawnSync(clangFormat(), [...mode, ...files], { stdio: 'inherit' }).status ?? 1;

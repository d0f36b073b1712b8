// The checks of test/kernels.test.ts on other processors and systems, and under sanitizers.
import { execFile, execFileSync } from 'node:child_process';
import path from 'node:path';
import { promisify } from 'node:util';
import { beforeEach, describe, expect, test } from 'vitest';
import { C_FLAGS, librarySources } from '../../scripts/kernels/compiler.ts';
import { zig } from '../../scripts/kernels/tools.ts';
import { orSkip } from '../support/available.ts';
import { newFolder, ROOT } from '../support/folders.ts';
import { buildChecks, checkSources, checkWords, runChecks } from '../support/kernel-checks.ts';
import { openWine, wineVersion } from '../support/wine.ts';

const execute = promisify(execFile);
const X64 = ['qemu-x86_64'];
const ARM64 = ['qemu-aarch64', '-L', '/usr/aarch64-linux-gnu'];

/** The program for Linux on x64, and what it says on this PC. */
const onThisPc = async (percent: number) =>
  runChecks(await buildChecks({ platform: 'linux', arch: 'x64' }), percent);

/** `percent` of the cases are run. All must give the bits that they give on this PC. */
async function emulate(emulator: string[], cpu: string, percent: number) {
  const program = await buildChecks({
    platform: 'linux',
    arch: emulator === X64 ? 'x64' : 'arm64',
  });
  const { sets, digest } = await runChecks(program, percent, [...emulator, '-cpu', cpu]);
  if (sets.length > 0) expect(digest).toBe((await onThisPc(percent)).digest);
  return sets;
}

/** The instrumented code is clang's, and the sanitizers' run-time libraries are gcc's. */
async function buildSanitized() {
  const folder = newFolder();
  const sanitize = ['-fsanitize=address,undefined', '-fno-sanitize-recover=all'];
  // gcc's library lacks what this one check calls.
  const without = '-fno-sanitize=function';
  const headers = ['-isystem', path.join(zig(), '../lib/include')];
  // With any optimisation, each set takes half a minute to compile.
  const flags = [
    ...C_FLAGS,
    ...sanitize,
    without,
    ...headers,
    '-O0',
    '-gline-tables-only',
    '-fPIC',
    '-w',
  ];
  const sources = [...librarySources('x64'), ...checkSources('x64')].filter(
    ({ file }) => !/operators?\.c$/.test(file),
  );
  const objects = sources.map((_, index) => path.join(folder, `${index}.o`));
  for (const [index, { file, features }] of sources.entries()) {
    const words = [...flags, ...features.map((name) => `-m${name}`), '-c', file];
    await execute(zig(), ['clang', ...words, '-o', objects[index]], { cwd: ROOT });
  }
  const program = path.join(folder, 'check');
  await execute('gcc', [...sanitize, ...objects, '-lm', '-o', program]);
  return program;
}

describe.runIf(process.arch === 'x64')('the kernels', () => {
  beforeEach(async (context) => void (await orSkip(context, zig)));

  describe('under qemu', () => {
    beforeEach(async (context) => {
      const loader = '/usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1';
      await orSkip(context, () => execFileSync('qemu-aarch64', [loader, '--version']));
    });

    test('both sets of arm64 pass a tenth of the checks', { tags: 'smoke' }, async () => {
      expect(await emulate(ARM64, 'max', 10)).toEqual(['neon-i8mm', 'neon-dot']);
    });

    test.for([
      ['max', ['neon-i8mm', 'neon-dot'], 100, ARM64],
      ['neoverse-n1', ['neon-dot'], 25, ARM64],
      ['cortex-a72', [], 100, ARM64],
      ['Haswell', ['avx2'], 25, X64],
      // It has AVX2, but its system would not save the registers.
      ['Haswell,-xsave', [], 100, X64],
      ['IvyBridge', [], 100, X64],
      ['Nehalem', [], 100, X64],
    ] as [string, string[], number, string[]][])(
      'the processor %s runs %j, with the same bits as this PC',
      async ([cpu, sets, percent, emulator]) => {
        expect(await emulate(emulator, cpu, percent)).toEqual(sets);
      },
    );
  });

  test('for Windows on x64 give the same bits under Wine', async (context) => {
    await orSkip(context, wineVersion);
    const program = await buildChecks({ platform: 'win32', arch: 'x64' });
    const { code, stdout } = await (await openWine()).run(program, checkWords(100));
    expect({ code, stdout }).toMatchObject({ code: 0 });
    expect(JSON.parse(stdout)).toEqual(await onThisPc(100));
  });

  test('give the same bits under AddressSanitizer and UBSan, which find nothing', async (context) => {
    await orSkip(context, () => execFileSync('gcc', ['--version']));
    expect(await runChecks(await buildSanitized(), 100)).toEqual(await onThisPc(100));
  });
});

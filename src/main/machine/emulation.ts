import { createRequire } from 'node:module';
import type Koffi from 'koffi';
import { StagecoachError } from '../../shared/errors.ts';
import { inSystem32 } from '../../shared/windows.ts';
import { VERSION } from '../programs/installation.ts';

const THIS_PROCESS = -1;
const MACHINE_ARM64 = 0xaa64;

/** What to tell the owner if this is the x64 build on an Arm PC. Node's own functions report x64 there. */
export function wrongBuild(
  library = process.platform === 'win32' ? inSystem32('kernel32.dll') : undefined,
): StagecoachError | undefined {
  if (library === undefined || process.arch !== 'x64') return undefined;
  const koffi = createRequire(import.meta.url)('koffi') as typeof Koffi;
  const [own, native] = [new Uint16Array(1), new Uint16Array(1)];
  try {
    const ask = koffi.load(library).func('int IsWow64Process2(intptr, void *, void *)');
    ask(THIS_PROCESS, own, native);
  } catch {
    // The first releases of Windows 10 lack the function, and ran on no Arm PC.
  }
  if (native[0] !== MACHINE_ARM64) return undefined;
  return new StagecoachError(
    'wrong_build',
    "This is Stagecoach for x64, on a PC with an Arm processor. Windows emulates it, so it is slow and can't use the NPU.",
    `Install Stagecoach-${VERSION}-windows-arm64-setup.exe; your models and settings stay. The command from npm needs the arm64 Node instead.`,
  );
}

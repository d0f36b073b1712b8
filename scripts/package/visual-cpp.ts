// Microsoft's Visual C++ runtime, which ONNX Runtime imports and a new Windows lacks.
import { spawnSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { NtExecutable } from 'pe-library';
import { fromCondaForge, hasMicromamba } from './conda-forge.ts';
import type { Target } from './target.ts';

const CONDA_VERSION = '14.51.36247';
/** ONNX Runtime imports the first four. The others are for the providers that vendors install. */
const LIBRARIES = [
  'vcruntime140.dll',
  'msvcp140.dll',
  'msvcp140_1.dll',
  'msvcp140_atomic_wait.dll',
  'msvcp140_2.dll',
  'msvcp140_codecvt_ids.dll',
  'concrt140.dll',
];
/** The copy among the arm64 files is for emulated x64 programs. */
const X64_ONLY = 'vcruntime140_1.dll';

export interface VisualCpp {
  readonly files: readonly string[];
  readonly licenceFile?: string;
}

function toolsetOf(library: string): number {
  const { majorLinkerVersion, minorLinkerVersion } = NtExecutable.from(fs.readFileSync(library), {
    ignoreCert: true,
  }).newHeader.optionalHeader;
  return 100 * majorLinkerVersion + minorLinkerVersion;
}

function visualStudioFolders(arch: Target['arch']): string[] {
  const programs = process.env['ProgramFiles(x86)'];
  if (programs === undefined) return [];
  const pattern = `VC\\Redist\\MSVC\\*\\${arch}\\Microsoft.VC*.CRT\\msvcp140.dll`;
  const { status, stdout } = spawnSync(
    path.join(programs, 'Microsoft Visual Studio', 'Installer', 'vswhere.exe'),
    ['-products', '*', '-utf8', '-find', pattern],
    { encoding: 'utf8' },
  );
  if (status !== 0) return [];
  return (stdout.match(/[^\r\n]+/g) ?? []).map((file) => path.dirname(file));
}

/**
 * From STAGECOACH_VC_RUNTIME/ARCH, Visual Studio or conda-forge. A runtime older than the tools that
 * built `importer` would load, and then crash in its first mutex.
 */
export async function visualCpp(arch: Target['arch'], importer: string): Promise<VisualCpp> {
  const needed = toolsetOf(importer);
  const names = arch === 'x64' ? [...LIBRARIES, X64_ONLY] : LIBRARIES;
  const filesIn = (folder: string): string[] => names.map((name) => path.join(folder, name));
  const serves = (folder: string): boolean =>
    filesIn(folder).every((file) => fs.existsSync(file) && toolsetOf(file) >= needed);

  const given = process.env.STAGECOACH_VC_RUNTIME;
  const local = (given ? [path.join(given, arch)] : visualStudioFolders(arch)).find(serves);
  if (local !== undefined) return { files: filesIn(local) };
  if (!given && hasMicromamba()) {
    const folder = await fromCondaForge('vc14_runtime', CONDA_VERSION, arch);
    const licenceFile = path.join(folder, 'info/licenses/LICENSE.TXT');
    if (serves(folder)) return { files: filesIn(folder), licenceFile };
  }
  throw new Error(
    `No Visual C++ runtime ${(needed / 100).toFixed(2)} or later for ${arch} was found${given ? ` in ${path.join(given, arch)}` : ''}. Install Visual Studio's C++ build tools or micromamba, or set STAGECOACH_VC_RUNTIME to a folder whose "${arch}" holds ${names.join(', ')}.`,
  );
}

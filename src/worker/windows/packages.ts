import fs from 'node:fs';
import path from 'node:path';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { runPowerShell, WINDOWS_POWERSHELL } from '../../shared/windows.ts';
import { dependOnPackageOf, MICROSOFT, newestFirst, parsePackageName } from './package-graph.ts';
import { bindIfPresent, systemFile } from './system-library.ts';

const TIMEOUT_MS = 20_000;

/** Each vendor's plugin, under its name in the catalog. */
const PLUGINS = [
  { name: 'OpenVINOExecutionProvider', file: 'onnxruntime_providers_openvino_plugin.dll' },
  { name: 'QNNExecutionProvider', file: 'onnxruntime_providers_qnn.dll' },
  // Its neighbour onnxruntime_providers_ryzenai.dll lists the NPU too, but takes no nodes.
  { name: 'VitisAIExecutionProvider', file: 'onnxruntime_vitisai_ep.dll' },
];

/** Prints each package's full name and folder. Base64 gets them past the console's code page. */
const LISTING = `
$lines = Get-AppxPackage | Where-Object { $_.Name -like '*.EP.*' } |
  ForEach-Object { $_.PackageFullName + '|' + $_.InstallLocation };
[Convert]::ToBase64String([Text.Encoding]::UTF8.GetBytes($lines -join [char]10))`;

interface ProviderLibrary {
  readonly name: string;
  readonly version: string;
  readonly library_path: string;
}

/** The vendors' plugins that Windows has installed for this user, found without the catalog. */
export async function installedProviderLibraries(
  powershell = WINDOWS_POWERSHELL,
): Promise<ProviderLibrary[]> {
  if (!fs.existsSync(powershell)) return [];
  try {
    const output = await runPowerShell(LISTING, TIMEOUT_MS, powershell);
    const listing = Buffer.from(output, 'base64').toString();
    return providerLibrariesIn(listing, process.arch, fs.existsSync);
  } catch (error) {
    throw new StagecoachError(
      'runtime_error',
      `PowerShell could not list the installed providers: ${messageOf(error)}`,
      "Name the vendor's provider library in the settings.",
    );
  }
}

/** The newest plugin of each vendor among the packages of a listing. */
export function providerLibrariesIn(
  listing: string,
  architecture: string,
  exists: (file: string) => boolean,
): ProviderLibrary[] {
  const packages = listing
    .split('\n')
    .flatMap((line) => {
      const [fullName = '', folder] = line.split('|');
      const found = parsePackageName(fullName);
      if (!folder || found?.publisher !== MICROSOFT || found.architecture !== architecture)
        return [];
      // Versions start anew in each generation of Windows ML, which ends the package's name.
      return { ...found, folder, generation: /[\d.]*$/.exec(found.name)?.[0] ?? '' };
    })
    .sort((a, b) => newestFirst(a.generation, b.generation) || newestFirst(a.version, b.version));
  return PLUGINS.flatMap(
    ({ name, file }) =>
      packages
        .map(({ folder, version }) => ({
          name,
          version,
          library_path: path.join(folder, 'ExecutionProvider', file),
        }))
        .find(({ library_path }) => exists(library_path)) ?? [],
  );
}

/** Lets a plugin load, and find the libraries beside it. Call it before registering the plugin. */
export function prepareLibraryFolder(libraryPath: string): void {
  if (process.platform !== 'win32') return;
  dependOnPackageOf(libraryPath);
  // Windows searches one list or the other, depending on the flags that a library is loaded with.
  const folder = path.dirname(path.resolve(libraryPath));
  bindIfPresent(systemFile('kernel32.dll'), { add: 'void *AddDllDirectory(str16)' })?.add(folder);
  process.env.PATH = [folder, process.env.PATH].filter(Boolean).join(path.delimiter);
}

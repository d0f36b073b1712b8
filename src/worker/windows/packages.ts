import fs from 'node:fs';
import path from 'node:path';
import koffi from 'koffi';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { runPowerShell, WINDOWS_POWERSHELL } from '../../shared/windows.ts';
import { bindIfPresent, failed, systemFile } from './system-library.ts';

/** The part of a package's name that only Microsoft can sign for. */
export const MICROSOFT = '8wekyb3d8bbwe';
const MAX_PATH_CHARACTERS = 32_768;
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

/** Each vendor's plugins among the packages of a listing, newest first. */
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
  return PLUGINS.flatMap(({ name, file }) =>
    packages
      .map(({ folder, version }) => ({
        name,
        version,
        library_path: path.join(folder, 'ExecutionProvider', file),
      }))
      .filter(({ library_path }) => exists(library_path)),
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

type PackageName = Record<'name' | 'version' | 'architecture' | 'publisher', string>;

/** Reads a package's full name, which is also the name of its folder. */
function parsePackageName(fullName: string): PackageName | undefined {
  const [, name, version, architecture, publisher] =
    /^([^_]+)_(\d+(?:\.\d+){3})_([^_]+)_[^_]*_(\w{13})$/.exec(fullName) ?? [];
  if (!name || !version || !architecture || !publisher) return undefined;
  return { name, version, architecture, publisher };
}

function newestFirst(a: string, b: string): number {
  return b.localeCompare(a, 'en', { numeric: true });
}

/** The folders of a family's packages that are installed for this user and processor, newest first. */
export function packageFolders(family: string, library = systemFile('kernel32.dll')): string[] {
  const api = bindIfPresent(library, {
    list: 'int GetPackagesByPackageFamily(str16, void *, void *, void *, void *)',
    pathOf: 'int GetPackagePathByFullName(str16, void *, void *)',
  });
  if (!api) return [];
  const count = new Uint32Array(1);
  const length = new Uint32Array(1);
  api.list(family, count, null, length, null);
  const pointers = new BigUint64Array(count[0] ?? 0);
  const text = Buffer.alloc(2 * (length[0] ?? 0));
  if (pointers.length === 0 || api.list(family, count, pointers, length, text) !== 0) return [];
  return text
    .toString('utf16le')
    .split('\0')
    .filter((fullName) => parsePackageName(fullName)?.architecture === process.arch)
    .sort(newestFirst)
    .flatMap((fullName) => {
      const folder = Buffer.alloc(2 * MAX_PATH_CHARACTERS);
      if (api.pathOf(fullName, Uint32Array.of(MAX_PATH_CHARACTERS), folder) !== 0) return [];
      return folder.toString('utf16le').split('\0', 1);
    });
}

/**
 * Makes this process depend on the package that holds `file`, if one does. Windows refuses to load
 * the code of a package that is no framework otherwise. A failure shows when the file is loaded.
 */
export function dependOnPackageOf(file: string, library = systemFile('kernelbase.dll')): void {
  const owner = path.win32.normalize(file).split('\\').map(parsePackageName).find(Boolean);
  if (!owner) return;
  const api = bindIfPresent(library, {
    create: 'int TryCreatePackageDependency(void *, str16, uint64_t, int, int, str16, int, void *)',
    add: 'int AddPackageDependency(str16, int, int, void *, void *)',
  });
  const id = new BigUint64Array(1);
  // The zeros ask for any version, this process's architecture, and its lifetime.
  const family = `${owner.name}_${owner.publisher}`;
  if (!api || failed(api.create(null, family, 0, 0, 0, null, 0, id))) return;
  api.add(koffi.decode.string16(id[0]), 0, 0, new BigUint64Array(1), null);
}

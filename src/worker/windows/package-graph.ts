import path from 'node:path';
import koffi from 'koffi';
import { bindIfPresent, failed, systemFile } from './system-library.ts';

/** The part of a package's name that only Microsoft can sign for. */
export const MICROSOFT = '8wekyb3d8bbwe';
const MAX_PATH_CHARACTERS = 32_768;

type PackageName = Record<'name' | 'version' | 'architecture' | 'publisher', string>;

/** Reads a package's full name, which is also the name of its folder. */
export function parsePackageName(fullName: string): PackageName | undefined {
  const [, name, version, architecture, publisher] =
    /^([^_]+)_(\d+(?:\.\d+){3})_([^_]+)_[^_]*_(\w{13})$/.exec(fullName) ?? [];
  if (!name || !version || !architecture || !publisher) return undefined;
  return { name, version, architecture, publisher };
}

export function newestFirst(a: string, b: string): number {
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

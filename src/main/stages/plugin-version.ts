// Which of a vendor's libraries is the newest. A plugin's own word doesn't tell: every release of
// Qualcomm's calls itself 0.1.0. And Windows ML's packages count differently from the makers' releases.
import fs from 'node:fs';
import path from 'node:path';
import { ignore } from '../../shared/waiting.ts';

/** In a DLL, this key and this signature precede the version's four numbers. */
const VERSION_KEY = Buffer.from('VS_VERSION_INFO\0', 'utf16le');
const SIGNATURE = 0xfeef04bd;
const SIGNATURE_AT = VERSION_KEY.length + 2;
/** Where each number lies after the signature. */
const NUMBERS_AT = [10, 8, 14, 12];

/** The maker's version of a provider library, from the file itself or from the Python wheel around it. */
export async function versionOfLibrary(file: string): Promise<string | undefined> {
  const version = /\.dll$/i.test(file) ? versionOfDll(file) : versionOfWheel(file);
  return (await version.catch(ignore)) ?? undefined;
}

async function versionOfDll(file: string): Promise<string | undefined> {
  const bytes = await fs.promises.readFile(file);
  const key = bytes.lastIndexOf(VERSION_KEY);
  if (key < 0 || bytes.readUInt32LE(key + SIGNATURE_AT) !== SIGNATURE) return undefined;
  const numbers = NUMBERS_AT.map((offset) => bytes.readUInt16LE(key + SIGNATURE_AT + offset));
  return numbers.some(Boolean) ? numbers.join('.').replace(/\.0$/, '') : undefined;
}

/** A package's folder NAME has a neighbour NAME-VERSION.dist-info. */
async function versionOfWheel(file: string): Promise<string | undefined> {
  const { dir, base } = path.parse(path.dirname(file));
  const versions = (await fs.promises.readdir(dir)).flatMap((entry) => {
    const [, name, version] = /^(.+)-(\d[^-]*)\.dist-info$/.exec(entry) ?? [];
    return name === base && version ? version : [];
  });
  return versions.sort(newestFirst)[0];
}

/** An unknown version is the oldest. */
export function newestFirst(a: string | null, b: string | null): number {
  return (b ?? '').localeCompare(a ?? '', 'en', { numeric: true });
}

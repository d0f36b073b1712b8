// A target's production node_modules. It holds what `npm ci --omit=dev --os=… --cpu=…` would,
// less what nothing loads, and costs a tenth of the time because installed packages are reused.
import { execSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { extract } from 'tar';
import { packagePath } from '../../src/main/programs/installation.ts';
import { cachedFolder } from './cache.ts';
import type { Target } from './target.ts';

interface Locked {
  readonly name?: string;
  readonly version: string;
  readonly integrity?: string;
  readonly dev?: boolean;
  readonly os?: readonly string[];
  readonly cpu?: readonly string[];
  readonly libc?: readonly string[];
}

export const LICENCE_FILE = /^(licen[cs]e|copying|notice|third-?party)/i;
const NEVER_LOADED = /\.([cm]?ts|map|md|bare|lib|c|cc|cpp|h|hh)$/;
/** What an install script compiled or downloaded for this machine, and each package's own tests. */
const NOT_PUBLISHED_CODE =
  /^(node_modules|build\/Release|tests?)$|_providers_(cuda|tensorrt|shared)/;

/** libav.js for threads, which we don't ask for, and for engines without WebAssembly. */
const UNUSED_BUILD = /^dist\/libav-.*\.(asm|thr)\./;

/** sharp as WebAssembly, for machines that it has no addon for. Every target has one. */
const UNUSED_PACKAGE = /\/(@img\/sharp-wasm32|@emnapi\/runtime)$/;

function admits(list: readonly string[] | undefined, value: string): boolean {
  if (!list) return true;
  if (list.includes(`!${value}`)) return false;
  return list.includes(value) || list.every((entry) => entry.startsWith('!'));
}

/** `file` is relative to its package, with forward slashes. */
function isForAnotherMachine(file: string, { platform, arch }: Target): boolean {
  const prebuild = /^prebuilds\/([^/]+)/.exec(file)?.[1];
  if (prebuild !== undefined) return prebuild !== `${platform}-${arch}`;
  // The tokenizers package has an addon for every machine, as NAME.SYSTEM-PROCESSOR-LIBC.node.
  const addon = /^tokenizers\.(.+)\.node$/.exec(file)?.[1];
  if (addon !== undefined)
    return !['gnu', 'msvc'].some((libc) => addon === `${platform}-${arch}-${libc}`);
  const [, system = platform, processor = arch] =
    /^bin\/napi-v\d+\/([^/]+)(?:\/([^/]+))?/.exec(file) ?? [];
  // Electron needs glibc.
  return system !== platform || processor !== arch || /\bmusl(\b|_)/.test(file);
}

/** A package with libvips lists the libraries in it, and their licences, in its README. */
export function isLibvipsTerms(folder: string, file = 'README.md'): boolean {
  return file === 'README.md' && fs.existsSync(path.join(folder, 'versions.json'));
}

function copyPackage(from: string, to: string, target: Target, within = ''): void {
  for (const entry of fs.readdirSync(path.join(from, within), { withFileTypes: true })) {
    const file = path.posix.join(within, entry.name);
    if (
      NOT_PUBLISHED_CODE.test(file) ||
      UNUSED_BUILD.test(file) ||
      isForAnotherMachine(file, target)
    )
      continue;
    if (entry.isDirectory()) copyPackage(from, to, target, file);
    else if (
      LICENCE_FILE.test(entry.name) ||
      isLibvipsTerms(from, file) ||
      !NEVER_LOADED.test(file)
    ) {
      fs.mkdirSync(path.join(to, within), { recursive: true });
      fs.copyFileSync(path.join(from, file), path.join(to, file), fs.constants.COPYFILE_FICLONE);
    }
  }
}

function installedVersion(folder: string): string | undefined {
  const manifest = path.join(folder, 'package.json');
  if (!fs.existsSync(manifest)) return undefined;
  return (JSON.parse(fs.readFileSync(manifest, 'utf8')) as Locked).version;
}

function fetchPackage(name: string, { version, integrity = '' }: Locked): Promise<string> {
  return cachedFolder(`npm-${name.replace('/', '-')}`, integrity, (folder) => {
    execSync(`npm pack ${name}@${version} --prefer-offline --loglevel=error`, { cwd: folder });
    const archive = path.join(folder, fs.readdirSync(folder)[0] ?? '');
    const found = `sha512-${createHash('sha512').update(fs.readFileSync(archive)).digest('base64')}`;
    if (found !== integrity) {
      throw new Error(`${name}@${version} does not match its hash in package-lock.json.`);
    }
    extract({ file: archive, cwd: folder, strip: 1, sync: true });
    fs.rmSync(archive);
  });
}

/** Writes APP/node_modules, and returns the folder of each package in it. */
export async function stageModules(app: string, target: Target): Promise<string[]> {
  const lock = JSON.parse(fs.readFileSync(packagePath('package-lock.json'), 'utf8')) as {
    packages: Record<string, Locked>;
  };
  const needed = Object.entries(lock.packages).filter(
    ([place, { dev, os, cpu, libc }]) =>
      place !== '' &&
      !dev &&
      !UNUSED_PACKAGE.test(place) &&
      admits(os, target.platform) &&
      admits(cpu, target.arch) &&
      admits(libc, 'glibc'),
  );
  for (const [place, locked] of needed) {
    const isInstalled = installedVersion(packagePath(place)) === locked.version;
    const name = locked.name ?? place.replace(/^.*node_modules\//, '');
    const source = isInstalled ? packagePath(place) : await fetchPackage(name, locked);
    copyPackage(source, path.join(app, place), target);
  }
  return needed.map(([place]) => path.join(app, place));
}

import { spawnSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { cachedFolder } from './cache.ts';
import type { Target } from './target.ts';

const SUBDIRECTORIES = { x64: 'win-64', arm64: 'win-arm64' };

export function hasMicromamba(): boolean {
  return spawnSync('micromamba', ['--version']).status === 0;
}

/**
 * The files of one Windows package of conda-forge, with its licences under info/licenses.
 * micromamba checks them against the channel's hashes.
 */
export function fromCondaForge(
  name: string,
  version: string,
  arch: Target['arch'],
): Promise<string> {
  return cachedFolder(`conda-${name}-${arch}`, version, (folder) => {
    const work = path.join(folder, 'installing');
    const prefix = path.join(work, 'prefix');
    const source = ['--override-channels', '-c', 'conda-forge', '--platform', SUBDIRECTORIES[arch]];
    const places = ['--root-prefix', path.join(work, 'root'), '--prefix', prefix];
    const { status, stderr } = spawnSync(
      'micromamba',
      ['create', '--yes', '--quiet', '--no-deps', ...source, ...places, `${name}==${version}`],
      // The unpacked package is moved away below, so it must not be in the user's own cache.
      { encoding: 'utf8', env: { ...process.env, CONDA_PKGS_DIRS: path.join(work, 'packages') } },
    );
    if (status !== 0) {
      throw new Error(`conda-forge gave no ${name} ${version} for Windows on ${arch}:\n${stderr}`);
    }
    const records = path.join(prefix, 'conda-meta');
    const record = fs.readdirSync(records).find((file) => file.endsWith('.json')) ?? '';
    const { extracted_package_dir: unpacked } = JSON.parse(
      fs.readFileSync(path.join(records, record), 'utf8'),
    ) as { extracted_package_dir: string };
    for (const entry of fs.readdirSync(unpacked)) {
      fs.renameSync(path.join(unpacked, entry), path.join(folder, entry));
    }
    fs.rmSync(work, { recursive: true });
  });
}

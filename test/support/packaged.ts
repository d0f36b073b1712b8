import { execFile } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { promisify } from 'node:util';
import { cachedFolder, sha256 } from '../../scripts/package/cache.ts';
import { findElectron } from './electron.ts';
import { ROOT } from './folders.ts';

/** dist/.built is the hash of all that dist/ was built from, the lock file too. */
const INPUTS = ['dist/.built', 'package.json', 'electron-builder.yml', 'resources', 'scripts'];

/** What `npm run package:PLATFORM -- WORDS` does once dist/ is built. Rejects if that fails. */
export function runPackaging(words: string[], variables: NodeJS.ProcessEnv = {}) {
  return promisify(execFile)(
    process.execPath,
    ['--import', 'tsx', 'scripts/package.ts', ...words],
    { cwd: ROOT, env: { ...process.env, ...variables } },
  );
}

function hashOf(entry: string): string {
  if (!fs.statSync(entry).isDirectory()) return sha256(fs.readFileSync(entry));
  const names = fs.readdirSync(entry).sort();
  return sha256(names.map((name) => name + hashOf(path.join(entry, name))).join());
}

/**
 * The executable of the Linux package, which is built once for each state of the source. Its fuses
 * shut out Playwright's _electron: start it with --remote-debugging-port, and connect to that.
 */
export async function packagedLinuxApp() {
  const electron = path.dirname(findElectron());
  const hashes = INPUTS.map((input) => hashOf(path.join(ROOT, input)));
  const recipe = [electron, process.version, ...hashes].join();
  const output = await cachedFolder('linux', recipe, async (folder) => {
    await runPackaging(['linux', '--layout-only', '--output', folder], {
      ELECTRON_OVERRIDE_DIST_PATH: electron,
    });
  });
  const unpacked = process.arch === 'x64' ? 'linux-unpacked' : `linux-${process.arch}-unpacked`;
  return path.join(output, unpacked, 'stagecoach');
}

// Installs the dependencies and builds dist/, each only when it is out of date (or with --force,
// the build always). Plain JavaScript, because it runs before anything is installed.
import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';

const BUILD_INPUTS = [
  'package-lock.json',
  'tsconfig.json',
  'tsconfig.build.json',
  'scripts/bundle.js',
  'vite.config.ts',
  'resources/icon.png',
];

process.chdir(path.resolve(import.meta.dirname, '..'));

/** @param {string} command */
function run(command) {
  // Standard output stays free for the command that follows, which may print JSON.
  const { status } = spawnSync(command, { shell: true, stdio: ['ignore', 2, 2] });
  if (status !== 0) process.exit(status ?? 1);
}

/** @param {string[]} files */
function digest(files) {
  const hash = createHash('sha256');
  for (const file of files.sort()) hash.update(file).update(fs.readFileSync(file));
  return hash.digest('hex');
}

/**
 * @param {string} stampFile
 * @param {string[]} inputs
 * @param {() => void} make
 */
function makeIfStale(stampFile, inputs, make) {
  const stamp = digest(inputs);
  if (fs.existsSync(stampFile) && fs.readFileSync(stampFile, 'utf8') === stamp) return;
  make();
  fs.writeFileSync(stampFile, stamp);
}

makeIfStale('node_modules/.installed', ['package-lock.json'], () => {
  // No install script is needed. onnxruntime-node's would download CUDA libraries, and our own
  // `prepare` would run this again. An npm that runs this hands down its flags, such as --global.
  run(
    'npm install --ignore-scripts --include=dev --no-save --no-global --no-dry-run --loglevel=error',
  );
});

const sources = fs
  .readdirSync('src', { recursive: true, withFileTypes: true })
  .filter((entry) => entry.isFile())
  .map((entry) => path.join(entry.parentPath, entry.name));

if (process.argv.includes('--force')) fs.rmSync('dist/.built', { force: true });

makeIfStale('dist/.built', [...sources, ...BUILD_INPUTS], () => {
  fs.rmSync('dist', { recursive: true, force: true });
  run('node node_modules/typescript/bin/tsc -p tsconfig.build.json');
  run('node scripts/bundle.js');
  run('node node_modules/vite/bin/vite.js build --logLevel warn');
  fs.chmodSync('dist/main/cli/main.js', 0o755);
});

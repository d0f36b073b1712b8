// Builds the libraries in resources/kernels from native/: see docs/development.md.
import fs from 'node:fs';
import path from 'node:path';
import { Argument, Command } from 'commander';
import { packagePath } from '../src/main/programs/installation.ts';
import { messageOf } from '../src/shared/errors.ts';
import { buildLibrary, compileWebAssembly } from './kernels/compiler.ts';
import { CACHE } from './kernels/tools.ts';
import { ARCHITECTURES, kernelLibraryName, type Target } from './package/target.ts';

const FOLDER = packagePath('resources', 'kernels');
const TARGETS = new Map(
  (['linux', 'win32'] as const).flatMap((platform) =>
    ARCHITECTURES.map((arch): [string, Target] => [`${platform}-${arch}`, { platform, arch }]),
  ),
);

/** Has `build` write the file NAME in an empty folder, and then keeps or compares it. */
async function update(
  name: string,
  isCheck: boolean,
  build: (output: string) => Promise<void>,
): Promise<void> {
  const file = path.join(FOLDER, name);
  fs.mkdirSync(CACHE, { recursive: true });
  const work = fs.mkdtempSync(path.join(CACHE, 'kernels-'));
  try {
    await build(path.join(work, name));
    const built = fs.readFileSync(path.join(work, name));
    if (fs.existsSync(file) && built.equals(fs.readFileSync(file))) return;
    if (isCheck) {
      throw new Error(`${file} is not what native/ builds to. Run \`npm run build:kernels\`.`);
    }
    fs.mkdirSync(FOLDER, { recursive: true });
    // Writing into the old file would crash a worker that has it loaded.
    fs.rmSync(file, { force: true });
    fs.writeFileSync(file, built);
  } finally {
    fs.rmSync(work, { recursive: true, force: true });
  }
}

async function buildAll(names: string[], { check = false }: { check?: boolean }): Promise<void> {
  for (const [name, target] of TARGETS) {
    if (names.length > 0 && !names.includes(name)) continue;
    await update(kernelLibraryName(target), check, (output) => buildLibrary(target, output));
  }
  if (!fs.existsSync(packagePath('native/quantize.c'))) return;
  // Where no library runs, an import quantises with this.
  const files = ['native/quantize.c', 'native/repack.c'];
  await update('quantize.wasm', check, (output) => compileWebAssembly(files, output));
}

try {
  await new Command('build-kernels')
    .addArgument(new Argument('[TARGET...]', 'all by default').choices([...TARGETS.keys()]))
    .option('--check', 'write nothing, and fail if a committed library differs')
    .action(buildAll)
    .parseAsync();
} catch (error) {
  console.error(messageOf(error));
  process.exitCode = 1;
}

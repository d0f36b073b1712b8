// Builds the packages that docs/packaging.md describes: `npm run package:win`, `package:linux`.
import fs from 'node:fs';
import path from 'node:path';
import { Command, Option } from 'commander';
import { Arch, build, getArchSuffix, Platform, WinPackager } from 'electron-builder';
import type { AfterPackContext, Configuration } from 'electron-builder';
import { create } from 'tar';
import { packagePath, VERSION } from '../src/main/programs/installation.ts';
import { messageOf } from '../src/shared/errors.ts';
import { completeLayout } from './package/layout.ts';
import { electronStandIn } from './package/stand-in.ts';
import { ARCHITECTURES, kernelLibraryName, type Target } from './package/target.ts';

interface Options {
  readonly layoutOnly?: boolean;
  readonly arch?: Target['arch'][];
  readonly output: string;
}

/** Node and Microsoft's libraries come signed. Smart App Control blocks other code that is not. */
async function signNativeCode(
  { appOutDir, packager }: AfterPackContext,
  target: Target,
): Promise<void> {
  if (!(packager instanceof WinPackager)) return;
  for (const file of fs.readdirSync(appOutDir, { recursive: true, encoding: 'utf8' })) {
    const name = path.basename(file);
    const isUnsigned = /\.node$|^libvips.*\.dll$/.test(name) || name === kernelLibraryName(target);
    if (isUnsigned) await packager.signIf(path.join(appOutDir, file));
  }
}

/** Returns the unpacked folder. */
async function pack(
  target: Target,
  formats: string[],
  config: Configuration,
  output: string,
): Promise<string> {
  const platform = Platform.fromString(target.platform);
  const isInstaller = formats.includes('nsis');
  await build({
    projectDir: packagePath(),
    targets: platform.createTarget(formats, Arch[target.arch]),
    publish: 'never',
    config: {
      ...config,
      directories: { output },
      // False leaves node_modules to us: electron-builder would copy this machine's.
      beforeBuild: () => false,
      afterPack: async (context) => {
        await completeLayout(context.appOutDir, target, isInstaller);
        if (isInstaller) await signNativeCode(context, target);
      },
    },
  });
  const suffix = getArchSuffix(Arch[target.arch]);
  return path.resolve(output, `${platform.buildConfigurationKey}${suffix}-unpacked`);
}

async function packageWindows({ layoutOnly, arch: chosen, output }: Options): Promise<void> {
  for (const arch of chosen ?? (layoutOnly ? (['x64'] as const) : ARCHITECTURES)) {
    const target = { platform: 'win32', arch } as const;
    if (layoutOnly) {
      const config = { electronDist: await electronStandIn(arch), win: { signExecutable: false } };
      const folder = await pack(target, ['dir'], config, output);
      console.log(`${folder} has a stand-in for Electron. It shows the layout, and is no build.`);
    } else {
      await pack(target, ['nsis', 'zip'], {}, output);
    }
  }
}

async function packageLinux({ layoutOnly, output }: Options): Promise<void> {
  const arch = ARCHITECTURES.find((known) => known === process.arch);
  if (process.platform !== 'linux' || arch === undefined) {
    throw new Error(
      'The Linux package ships the Node that builds it. Build on Linux, x64 or arm64.',
    );
  }
  const override = process.env.ELECTRON_OVERRIDE_DIST_PATH;
  const config = override ? { electronDist: path.resolve(override) } : {};
  const folder = await pack({ platform: 'linux', arch }, ['dir'], config, output);
  if (layoutOnly) return;
  // electron-builder's own tar.gz would download 7-Zip.
  const prefix = `Stagecoach-${VERSION}-linux-${arch}`;
  const file = path.resolve(output, `${prefix}.tar.gz`);
  await create({ file, prefix, cwd: folder, gzip: true, portable: true }, fs.readdirSync(folder));
  console.log(`Wrote ${file}`);
}

const program = new Command('package');
const command = (name: string): Command =>
  program
    .command(name)
    .option('--layout-only', 'stop at the unpacked folder')
    .option(
      '--output <DIR>',
      'where to build',
      (folder) => path.resolve(folder),
      packagePath('release'),
    );
command('win')
  .addOption(
    new Option('--arch <ARCH...>', 'both, or x64 with --layout-only').choices(ARCHITECTURES),
  )
  .action(packageWindows);
command('linux').action(packageLinux);

try {
  await program.parseAsync();
} catch (error) {
  console.error(`Packaging failed: ${messageOf(error)}`);
  // electron-builder's exit hook would put an exitCode back to 0.
  process.exit(1);
}

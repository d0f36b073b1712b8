// Completes the folder that electron-builder has filled with Electron and dist/.
import fs from 'node:fs';
import path from 'node:path';
import { packagePath } from '../../src/main/programs/installation.ts';
import { stageModules } from './modules.ts';
import { ownNode, windowsNode } from './node-binary.ts';
import { thirdPartyNotices } from './notices.ts';
import { addPlugins } from './plugins.ts';
import { kernelLibraryName, type Target } from './target.ts';
import { visualCpp, type VisualCpp } from './visual-cpp.ts';

function copyInto(folder: string, files: readonly string[]): void {
  fs.mkdirSync(folder, { recursive: true });
  for (const file of files) fs.copyFileSync(file, path.join(folder, path.basename(file)));
}

/**
 * For a library that koffi loads, Windows looks beside node.exe and then in System32, whose runtime
 * may be too old; for an addon it looks beside that addon.
 */
async function addVisualCpp(resources: string, arch: Target['arch']): Promise<VisualCpp> {
  const libraries = path.join(
    resources,
    'app/node_modules/onnxruntime-node/bin/napi-v6/win32',
    arch,
  );
  const runtime = await visualCpp(arch, path.join(libraries, 'onnxruntime.dll'));
  copyInto(path.join(resources, 'node'), runtime.files);
  copyInto(libraries, runtime.files);
  const forTokenizers = runtime.files.filter((file) => path.basename(file).startsWith('vcruntime'));
  copyInto(path.join(resources, 'app/node_modules/tokenizers'), forTokenizers);
  return runtime;
}

/** Of the kernels' libraries, a package has its own target's alone. */
export function addKernels(app: string, target: Target): void {
  const library = packagePath('resources', 'kernels', kernelLibraryName(target));
  copyInto(path.join(app, 'resources/kernels'), [library]);
}

export async function completeLayout(
  root: string,
  target: Target,
  isOnline: boolean,
): Promise<void> {
  const resources = path.join(root, 'resources');
  const isWindows = target.platform === 'win32';
  // electron-builder removes these only from an Electron that it downloaded.
  for (const file of ['version', 'resources/default_app.asar']) {
    fs.rmSync(path.join(root, file), { force: true });
  }
  const packages = await stageModules(path.join(resources, 'app'), target);
  addKernels(path.join(resources, 'app'), target);
  const plugins = isOnline ? await addPlugins(path.join(resources, 'app'), target) : [];
  const runtime = isWindows ? await addVisualCpp(resources, target.arch) : undefined;
  const node = isWindows ? await windowsNode(target.arch) : ownNode();
  fs.cpSync(node.file, path.join(resources, 'node', isWindows ? 'node.exe' : 'node'));
  fs.writeFileSync(
    path.join(root, 'THIRD-PARTY-NOTICES.txt'),
    await thirdPartyNotices({ packages, plugins, node, visualCpp: runtime }, isOnline),
  );
}

// electron-builder's afterPack hook. It puts a plain Node binary where the app looks for the one
// that runs its workers, and drops ONNX Runtime's libraries for other machines.
import fs from 'node:fs';
import path from 'node:path';
import { Arch } from 'electron-builder';

/**
 * @param {string} folder
 * @param {string} kept
 */
function keepOnly(folder, kept) {
  for (const name of fs.readdirSync(folder).filter((other) => other !== kept)) {
    fs.rmSync(path.join(folder, name), { recursive: true });
  }
}

/** @param {import('electron-builder').AfterPackContext} context */
export default function packNode({ appOutDir, arch, electronPlatformName, packager }) {
  const target = `${electronPlatformName}-${Arch[arch]}`;
  const here = `${process.platform}-${process.arch}`;
  if (target !== here) {
    throw new Error(
      `A package for ${target} would get the Node binary and the addons of ${here}. Build it on ${target}.`,
    );
  }
  const resources = packager.getResourcesDir(appOutDir);
  const name = process.platform === 'win32' ? 'node.exe' : 'node';
  fs.cpSync(process.execPath, path.join(resources, 'node', name), { dereference: true });
  const libraries = path.join(resources, 'app/node_modules/onnxruntime-node/bin/napi-v6');
  keepOnly(libraries, process.platform);
  keepOnly(path.join(libraries, process.platform), process.arch);
}

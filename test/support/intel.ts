// Intel's plugin in the two ways in which it runs without Intel's hardware.
import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { onTestFinished } from 'vitest';
import { stageModules } from '../../scripts/package/modules.ts';
import { windowsNode } from '../../scripts/package/node-binary.ts';
import { visualCpp } from '../../scripts/package/visual-cpp.ts';
import { sum } from '../../src/shared/lists.ts';
import { newFolder, ROOT } from './folders.ts';
import { vendorPlugin } from './vendor-plugins.ts';
import { openWine, windowsPath, wineVersion } from './wine.ts';

/** The NPUs for which the plugin compiles without them. */
export const NPUS = {
  'Lunar Lake': 'openvino-plugin:npu:8086:643e',
  'Panther Lake': 'openvino-plugin:npu:8086:b03e',
};

/** Only the package for Windows has the NPU's compiler, so that runs under Wine. */
export async function openCompiler() {
  wineVersion();
  const [app, plugin] = [newFolder(), newFolder()];
  const original = await vendorPlugin('openvino-windows');
  fs.cpSync(path.dirname(original), plugin, { recursive: true });
  await stageModules(app, { platform: 'win32', arch: 'x64' });
  for (const name of ['dist', 'package.json'])
    fs.cpSync(path.join(ROOT, name), path.join(app, name), { recursive: true });
  const [node, script] = ['node.exe', 'main.js'].map((name) => path.join(app, name));
  fs.copyFileSync((await windowsNode('x64')).file, node);
  fs.copyFileSync(path.join(ROOT, 'test/support/intel-compiler-main.js'), script);
  const { files } = await visualCpp('x64', original);
  for (const file of files) fs.copyFileSync(file, path.join(app, path.basename(file)));
  const native = files.map((file) => path.basename(file, '.dll')).join();
  const wine = await openWine({ WINEDLLOVERRIDES: `${native}=n` });

  /** Compiles each list of graphs into one context. */
  return async (lists: Uint8Array[][], weightsFolder: string, deviceId = NPUS['Lunar Lake']) => {
    const [inputs, outputs] = [newFolder(), lists.map(() => newFolder())];
    const write = (name: string, content: Uint8Array | string) => {
      fs.writeFileSync(path.join(inputs, name), content);
      return windowsPath(path.join(inputs, name));
    };
    const job = {
      library: windowsPath(path.join(plugin, path.basename(original))),
      deviceId,
      request: { weights_dir: windowsPath(weightsFolder), decoder: {} },
      contexts: lists.map((graphs, list) => ({
        folder: windowsPath(outputs[list]),
        graphs: graphs.map((graph, index) => write(`${list}-${index}.onnx`, graph)),
      })),
    };
    const words = [windowsPath(script), write('job.json', JSON.stringify(job))];
    const { code, stdout, stderr } = await wine.run(node, words);
    if (code !== 0) throw new Error(stderr.slice(-2000));
    const lines = stdout.split('\n').filter((line) => line.startsWith('{'));
    return outputs.map((folder, list) => {
      const sizes = fs.readdirSync(folder).map((name) => fs.statSync(path.join(folder, name)).size);
      return { ...JSON.parse(lines[list]), contextBytes: sum(sizes) };
    });
  };
}

/**
 * The plugin lists OpenVINO's CPU only on Intel's processors. So until the test ends, the processes
 * that a host starts run on qemu's Haswell. Returns the plugin's library.
 */
export async function onIntelProcessor() {
  execFileSync('qemu-x86_64', ['--version']);
  const library = await vendorPlugin('openvino');
  const [node, emulated] = [process.execPath, path.join(newFolder(), 'node')];
  const script = `#!/bin/sh\nexec qemu-x86_64 -cpu Haswell '${node}' "$@"\n`;
  fs.writeFileSync(emulated, script, { mode: 0o755 });
  process.execPath = emulated;
  onTestFinished(() => void (process.execPath = node));
  return library;
}

// The options that AMD's documentation tells an application to give its provider. See docs/amd.md.
import fs from 'node:fs';
import path from 'node:path';
import { isFirstAmdNpu } from '../../shared/amd.ts';
import type { DeviceInfo } from '../../shared/devices.ts';

const FIRMWARE = path.join('xclbins', 'phoenix', '4x4.xclbin');

/** The firmware of Phoenix and Hawk Point: beside the provider, or in an installed Ryzen AI Software. */
function findFirmware(library: string): string | undefined {
  const installation = process.env.RYZEN_AI_INSTALLATION_PATH;
  const folders = [
    path.dirname(library),
    ...(installation ? [path.join(installation, 'voe-4.0-win_amd64')] : []),
  ];
  return folders.map((folder) => path.join(folder, FIRMWARE)).find((file) => fs.existsSync(file));
}

/** Empty for any other device. `compileTo` is where the runtime is to write the compiled graph. */
export function amdOptionsFor(device: DeviceInfo, compileTo?: string): Record<string, string> {
  if (device.ep !== 'vitisai' || !device.plugin) return {};
  // Its own cache is in C:\temp, where it would outlast the model, and serve a later driver.
  const cache = compileTo !== undefined && { cache_dir: path.dirname(compileTo) };
  if (!isFirstAmdNpu(device)) return { ...cache };
  const xclbin = findFirmware(device.plugin.path);
  return { ...cache, target: 'X1', ...(xclbin !== undefined && { xclbin }) };
}

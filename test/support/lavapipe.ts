import fs from 'node:fs';
import path from 'node:path';
import { micromamba, once } from '../../scripts/kernels/tools.ts';
import { newFolder } from './folders.ts';

const VERSION = '26.2.3';

/** Mesa's software Vulkan, as a file for `VK_ICD_FILENAMES`. Unlike SwiftShader, it has float16. */
export function lavapipe() {
  const prefix = once(`lavapipe-${VERSION}`, (work) =>
    micromamba(work, `mesa-lavapipe=${VERSION}`),
  );
  // Its own such file names the folder that it was installed into.
  const driver = { library_path: path.join(prefix, 'lib/libvulkan_lvp.so'), api_version: '1.3.0' };
  const file = path.join(newFolder(), 'lavapipe.json');
  fs.writeFileSync(file, JSON.stringify({ file_format_version: '1.0.0', ICD: driver }));
  return file;
}

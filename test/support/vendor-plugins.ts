import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { cachedFolder } from '../../scripts/package/cache.ts';

const WHEELS = {
  qnn: ['onnxruntime-qnn==2.7.0'],
  // The last one that the runtime refuses.
  'qnn-old': ['onnxruntime-qnn==2.3.0'],
  'qnn-windows': ['onnxruntime-qnn==2.7.0', '--platform=win_arm64'],
  openvino: ['onnxruntime-ep-openvino==1.8.1'],
  'openvino-windows': ['onnxruntime-ep-openvino==1.8.1', '--platform=win_amd64'],
};

/** The provider library in a vendor's own wheel. Its other libraries lie beside it. */
export async function vendorPlugin(name: keyof typeof WHEELS) {
  const folder = await cachedFolder(`plugin-${name}`, WHEELS[name].join(' '), (empty) => {
    const wheel = ['--no-deps', '--only-binary=:all:', '--python-version=3.11', ...WHEELS[name]];
    execFileSync('python3', ['-m', 'pip', 'install', '--quiet', '--target', empty, ...wheel], {
      stdio: 'pipe',
    });
  });
  const pattern = /onnxruntime_providers_(qnn|openvino)(_plugin)?\.(so|dll)$/;
  const files = fs.readdirSync(folder, { recursive: true, encoding: 'utf8' });
  return path.join(
    folder,
    files.find((file) => pattern.test(file))!,
  );
}

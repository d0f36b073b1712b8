import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { cachedFolder } from '../../scripts/package/cache.ts';

const WHEELS = {
  qnn: 'onnxruntime-qnn==2.7.0',
  openvino: 'onnxruntime-ep-openvino==1.8.1',
};

/** The provider library in a vendor's own wheel for Linux. Its other libraries lie beside it. */
export async function vendorPlugin(vendor: keyof typeof WHEELS) {
  const folder = await cachedFolder(`plugin-${vendor}`, WHEELS[vendor], (empty) => {
    const wheel = ['--no-deps', '--only-binary=:all:', '--python-version=3.11', WHEELS[vendor]];
    execFileSync('python3', ['-m', 'pip', 'install', '--quiet', '--target', empty, ...wheel], {
      stdio: 'pipe',
    });
  });
  const pattern = new RegExp(`libonnxruntime_providers_${vendor}(_plugin)?\\.so$`);
  const files = fs.readdirSync(folder, { recursive: true, encoding: 'utf8' });
  return path.join(
    folder,
    files.find((file) => pattern.test(file))!,
  );
}

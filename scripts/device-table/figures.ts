import { withCompileBytes } from '../../src/main/machine/charge.ts';
import { CPU_WORKER, estimateCharge } from '../../src/main/machine/estimate.ts';
import type { Target } from '../../src/main/models/lower/needs.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { totalOf } from '../../src/shared/memory.ts';

export const ACCELERATORS = {
  WebGPU: { ep: 'webgpu', type: 'gpu', has_float16: true },
  DirectML: { ep: 'dml', type: 'gpu' },
  "Qualcomm's NPU": { ep: 'qnn', type: 'npu' },
  "Intel's NPU": { ep: 'openvino', type: 'npu' },
} satisfies Record<string, Target>;

/** The default of `--parallel`. */
const SLOTS = 4;

/** What the ledger reserves for the owner's whole model on a device that uses the PC's RAM. */
export function ledgerOn(
  manifest: LanguageManifest,
  device: Target,
  context: number,
): { loadingBytes: number; loadedBytes: number } {
  const part = { start: 0, end: manifest.blocks.length, context, slots: SLOTS };
  const isCpu = device.ep === 'cpu';
  const worker = { ...CPU_WORKER, ...device, hasKernels: isCpu, growsCache: !isCpu };
  const charge = estimateCharge(manifest, part, worker);
  return {
    loadingBytes: totalOf(charge.items),
    loadedBytes: totalOf(withCompileBytes(charge, 0).items),
  };
}

import { withCompileBytes } from '../../src/main/machine/charge.ts';
import { CPU_WORKER, estimateCharge } from '../../src/main/machine/estimate.ts';
import type { Target } from '../../src/main/models/lower/needs.ts';
import type { LanguageManifest } from '../../src/main/models/manifest.ts';
import { outlineOf } from '../../src/main/models/outline.ts';
import { totalOf } from '../../src/shared/memory.ts';

/** Layers, hidden size, the MLP's size and query heads. */
export const QWEN3_SIZES = {
  '0.6B': [28, 1024, 3072, 16],
  '1.7B': [28, 2048, 6144, 16],
  '4B': [36, 2560, 9728, 32],
} as const;

export const ACCELERATORS = {
  WebGPU: { ep: 'webgpu', type: 'gpu', has_float16: true },
  DirectML: { ep: 'dml', type: 'gpu' },
  "Qualcomm's NPU": { ep: 'qnn', type: 'npu' },
  "Intel's NPU": { ep: 'openvino', type: 'npu' },
} satisfies Record<string, Target>;

/** The default of `--parallel`. */
const SLOTS = 4;

/** As `add` would quantise it: the 4B to int4, and the smaller ones to int8. */
export function qwen3(size: keyof typeof QWEN3_SIZES): LanguageManifest {
  const [layers, hidden, width, heads] = QWEN3_SIZES[size];
  return outlineOf({
    model_type: 'qwen3',
    num_hidden_layers: layers,
    hidden_size: hidden,
    intermediate_size: width,
    num_attention_heads: heads,
    num_key_value_heads: 8,
    head_dim: 128,
    vocab_size: 151_936,
    tie_word_embeddings: true,
    max_position_embeddings: 40_960,
  }).manifest;
}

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

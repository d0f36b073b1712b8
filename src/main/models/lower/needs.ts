import type { FixedLayout } from '../../../shared/decoder/layout.ts';
import type { DeviceInfo } from '../../../shared/devices.ts';
import { FUSED_OPERATORS, type FusedOperator } from './plain-operators.ts';

export type Target = Pick<DeviceInfo, 'ep' | 'type'>;

/** What a graph must be like for a provider. See docs/rewrites.md. */
export interface Needs {
  readonly fixedShapes: boolean;
  /** A GPU's memory is out of the worker's reach. An NPU reads ours, so it returns only new rows. */
  readonly cacheWriter: FixedLayout['cache_writer'];
  readonly lacks: readonly FusedOperator[];
  /** Whether it computes in float16, whatever the graph says. */
  readonly float16?: boolean;
  readonly onlyQdq?: boolean;
  readonly failsOnAllowZero?: boolean;
  /** Whether it refuses a row of quantised weights whose last zero point has a byte to itself. */
  readonly pairsZeroPoints?: boolean;
}

export function needsOf({ ep, type }: Target): Needs {
  // Any plugin takes the least that can be asked of it: standard operators, on fixed shapes.
  const plugin: Needs = { fixedShapes: true, cacheWriter: 'worker', lacks: FUSED_OPERATORS };
  switch (ep) {
    // Its kernels take any shape, fused attention included.
    case 'webgpu':
      return { fixedShapes: false, cacheWriter: 'graph', lacks: ['FusedMatMul'] };
    // A new shape slows it for good, its fused attention ignores the past in a step of several
    // tokens, and its MatMulNBits throws on a bias.
    case 'dml':
      return {
        fixedShapes: true,
        cacheWriter: 'graph',
        lacks: ['MatMulNBits'],
        failsOnAllowZero: true,
      };
    // On a PC without the NPU, its CPU device is the NPU's simulator.
    case 'qnn':
      return { ...plugin, float16: type !== 'gpu', pairsZeroPoints: true };
    case 'openvino':
      return { ...plugin, float16: type === 'npu' };
    case 'vitisai':
      return { ...plugin, onlyQdq: true };
    default:
      return { ...plugin, cacheWriter: type === 'gpu' ? 'graph' : 'worker' };
  }
}

/** A prompt goes through a fixed graph in chunks of this many tokens. */
const CHUNK_TOKENS = 64;

/** The tokens that each graph of a fixed decoder takes. */
export function chunksOf(
  { takes_one_token }: { takes_one_token: boolean },
  { context, caches, logits }: { context: number; caches: readonly unknown[]; logits: unknown },
): number[] {
  // A head alone has no use for any token but the last.
  const isHead = caches.length === 0 && logits !== null;
  return takes_one_token || isHead || context === 1 ? [1] : [Math.min(CHUNK_TOKENS, context), 1];
}

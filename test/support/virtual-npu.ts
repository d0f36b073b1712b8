import fs from 'node:fs';
import { runtimeHeaders } from '../../scripts/kernels/tools.ts';
import { cLibrary, logOf } from './c-library.ts';

export const VIRTUAL_NPU_PROVIDER = 'VirtualNpuExecutionProvider';

/** How the NPU misbehaves. A process reads it once, as it registers the library. */
export interface NpuPlan {
  /** It takes no node. */
  decline?: boolean;
  wrong_numbers?: boolean;
  /** A result whose rows are at least this long is all zeros. */
  wrong_at_width?: number;
  crash_on_load?: boolean;
  crash_on_compile?: boolean;
  /** Reported as `os_driver_version`. A graph that another driver compiled is refused. */
  driver?: number;
  /** The same, but reported nowhere. */
  hidden_driver?: number;
  /** From this run of a process on, counted from 1, runs fail with error 887A0005. */
  lose_at_run?: number;
  crash_at_run?: number;
  run_delay_ms?: number;
  /** What a real compile takes, and holds while it lasts. */
  compile_delay_ms?: number;
  compile_mib?: number;
  /** It takes `MatMulNBits` too, as real NPUs do. */
  takes_quantized?: boolean;
}

/**
 * A provider library with one NPU. It takes float32 MatMul and Gemm with a constant 2-D weight,
 * Add, Mul and Relu, where shapes are static. Its EPContext nodes embed their program. In a shared
 * context, the weights lie beside them, and sessions hold each only once.
 */
export function virtualNpu(plan: NpuPlan = {}) {
  const library = cLibrary('virtual-npu', '-I', runtimeHeaders());
  const count = (event: string) => () => logOf(library).filter((line) => line === event).length;
  /** Replaces the whole plan. */
  function set(next: NpuPlan) {
    const lines = Object.entries({ driver: 1, ...next }).map(
      ([key, value]) => `${key} ${Number(value)}\n`,
    );
    fs.writeFileSync(`${library}.plan`, lines.join(''));
  }
  set(plan);
  return {
    library,
    set,
    /** Sessions that it compiled, loaded from an EPContext graph, or refused such a graph for. */
    compiles: count('compile'),
    reuses: count('reuse'),
    refusals: count('refusal'),
    runs: count('run'),
  };
}

import type { Child } from '../child.ts';
import type { Conditions, Engine } from '../engine.ts';
import { installLlamaCpp, startPython } from './install.ts';
import { peerEngine } from './peer.ts';

export const LLAMA_CPP = 'llama.cpp';

export interface LlamaSettings {
  readonly flashAttention: boolean;
  readonly batchSize: number;
  readonly mmap: boolean;
  /** Whether it rearranges the weights for its faster kernels as it loads, which is its default. */
  readonly repacks: boolean;
}

/**
 * Either kind of attention may be the faster. Batches of 64 to 512 tokens differ by 2% in time, with
 * AVX-512 and with AVX2, and 128 is within 8 MiB of the least memory. With mmap the file stays resident
 * beside the repacked weights, which adds to the memory and not to the speed.
 */
export const LLAMA_SETTINGS: readonly LlamaSettings[] = [true, false].map((flashAttention) => ({
  flashAttention,
  batchSize: 128,
  mmap: false,
  repacks: true,
}));

/** From the best to the least, as its system info names them. */
const INSTRUCTION_SETS = ['AVX512_VNNI', 'AVX512', 'AVX_VNNI', 'AVX2', 'MATMUL_INT8', 'DOTPROD'];

export interface Llama extends Engine {
  readonly child: Child;
  /** From before its libraries were loaded until it could take a prompt. */
  readonly loadMs: number;
  readonly weightBytes: number;
}

export async function startLlama(
  gguf: string,
  conditions: Conditions,
  settings: LlamaSettings,
): Promise<Llama> {
  const child = await startPython('llama-main.py', {
    libraries: await installLlamaCpp(),
    // Otherwise it loads the build that suits the processor best.
    variant: conditions.isHeldToAvx2 ? 'haswell' : undefined,
    ...{ gguf, ...conditions, ...settings },
  });
  const { system, ...facts } = (await child.read()) as Pick<Llama, 'loadMs' | 'weightBytes'> & {
    system: string;
  };
  const has = (feature: string): boolean => system.includes(` ${feature} = 1`);
  const set = INSTRUCTION_SETS.find(has);
  if (!set || !has('REPACK') || (conditions.isHeldToAvx2 && set !== 'AVX2')) {
    await child.close();
    throw new Error(`llama.cpp has loaded the wrong build: ${system}`);
  }
  const words = [
    set,
    settings.flashAttention ? 'flash attention' : 'plain attention',
    `batch ${settings.batchSize}`,
    ...(settings.mmap ? ['mmap'] : []),
    ...(settings.repacks ? [] : ['no repacking']),
  ];
  return { ...peerEngine(LLAMA_CPP, words.join(', '), child), child, ...facts };
}

import path from 'node:path';
import { packagePath } from '../../src/main/programs/installation.ts';
import { startChild, type Child } from '../child.ts';
import type { Conditions, Engine } from '../engine.ts';
import { installLlamaCpp } from './install.ts';
import { peerEngine } from './peer.ts';

export const LLAMA_CPP = 'llama.cpp Q4_0';

export interface LlamaSettings {
  readonly flashAttention: boolean;
  readonly batchSize: number;
  readonly useMmap: boolean;
}

/**
 * Either kind of attention may be the faster. Of batches from 64 to 2,048 tokens, 128 took the least
 * time, and within 2 MiB of the least memory. With mmap the file stays resident beside the repacked
 * weights, which adds a third to the memory and nothing to the speed.
 */
export const LLAMA_SETTINGS: readonly LlamaSettings[] = [
  { flashAttention: true, batchSize: 128, useMmap: false },
  { flashAttention: false, batchSize: 128, useMmap: false },
];

export async function startLlamaProcess(
  modelPath: string,
  conditions: Conditions,
  settings: LlamaSettings,
): Promise<Child> {
  const entry = path.join(await installLlamaCpp(), 'node-llama-cpp/dist/index.js');
  const options = JSON.stringify({ entry, modelPath, ...conditions, ...settings });
  return startChild(process.execPath, [packagePath('bench/peers/llama-main.js'), options]);
}

export async function startLlama(
  modelPath: string,
  conditions: Conditions,
  settings: LlamaSettings,
): Promise<Engine> {
  const { flashAttention, batchSize, useMmap } = settings;
  const words = [
    flashAttention ? 'flash attention' : 'plain attention',
    `batch ${batchSize}`,
    useMmap ? 'mmap' : 'no mmap',
  ];
  const child = await startLlamaProcess(modelPath, conditions, settings);
  return peerEngine(LLAMA_CPP, words.join(', '), child);
}

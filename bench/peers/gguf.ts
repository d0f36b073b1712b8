import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { packagePath } from '../../src/main/programs/installation.ts';
import { cached, recipeOf, sourceOf } from '../cache.ts';
import { installLlamaCpp, NODE_LLAMA_CPP_VERSION, runPython } from './install.ts';

const WRITER = 'bench/peers/write-gguf.py';
const FILE = 'model.gguf';

type FileType = 'Q4_0' | 'Q4_K_M';

/** Writes a checkpoint's own 16-bit weights as a GGUF file. */
export async function writeGguf(checkpoint: string, file: string): Promise<void> {
  await runPython(packagePath(WRITER), checkpoint, file);
}

/**
 * Runs llama.cpp's quantiser on all cores, and gives its seconds. It chooses each tensor's type itself,
 * and keeps a tied embedding at Q6_K, or at Q8_0 where the width is no multiple of 256.
 */
export async function quantize(source: string, target: string, type: FileType): Promise<number> {
  const words = [await installLlamaCpp(), source, target, type, String(os.availableParallelism())];
  return Number(await runPython(packagePath('bench/peers/llama-quantize.py'), ...words));
}

/** The path of a checkpoint's GGUF file. */
export async function ggufOf(checkpoint: string, type: FileType = 'Q4_0'): Promise<string> {
  const recipe = [recipeOf(checkpoint), sourceOf(WRITER), NODE_LLAMA_CPP_VERSION];
  const folder = await cached(
    `${path.basename(checkpoint)}-${type.toLowerCase()}`,
    recipe,
    async (target) => {
      const floats = path.join(target, 'floats.gguf');
      await writeGguf(checkpoint, floats);
      await quantize(floats, path.join(target, FILE), type);
      fs.rmSync(floats);
    },
  );
  return path.join(folder, FILE);
}

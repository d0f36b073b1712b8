import fs from 'node:fs';
import path from 'node:path';
import koffi from 'koffi';
import { packagePath } from '../../src/main/programs/installation.ts';
import { cached, recipeOf, sourceOf } from '../cache.ts';
import { installLlamaCpp, LLAMA_BINARIES, NODE_LLAMA_CPP_VERSION, runPython } from './install.ts';

const WRITER = 'bench/peers/write-gguf.py';
const FILE = 'model.gguf';
const PRINT_TENSOR_BYTES =
  'import gguf, sys; print(sum(int(t.n_bytes) for t in gguf.GGUFReader(sys.argv[1]).tensors))';
const LLAMA_FTYPE_MOSTLY_Q4_0 = 2;

/** `llama_model_quantize_params`, as in llama.h of the pinned release. */
const QUANTIZE_PARAMETERS = koffi.struct({
  nthread: 'int32_t',
  ftype: 'int',
  output_tensor_type: 'int',
  token_embedding_type: 'int',
  switches: koffi.array('uint8_t', 6),
  overrides: koffi.array('uintptr_t', 4),
  max_buf_size: 'size_t',
});

/**
 * Calls the function behind `llama-quantize`, so that llama.cpp itself chooses each tensor's type.
 * It keeps a tied embedding at Q6_K, or at Q8_0 where the width is no multiple of 256.
 */
async function quantize(source: string, target: string): Promise<void> {
  const modules = await installLlamaCpp();
  const folder = path.join(modules, '@node-llama-cpp', LLAMA_BINARIES, 'bins', LLAMA_BINARIES);
  const name = fs.readdirSync(folder).find((file) => file.startsWith('libllama.'));
  const library = koffi.load(path.join(folder, name ?? 'libllama.so'));
  const defaults = library.func('llama_model_quantize_default_params', QUANTIZE_PARAMETERS, []);
  const inputs = ['str', 'str', koffi.pointer(QUANTIZE_PARAMETERS)];
  const run = library.func('llama_model_quantize', 'uint32_t', inputs);
  const parameters = { ...(defaults() as object), ftype: LLAMA_FTYPE_MOSTLY_Q4_0 };
  if (run(source, target, parameters) !== 0) throw new Error(`llama.cpp can't quantise ${source}`);
}

/** The bytes of a file's tensors, without its tokenizer. */
export async function tensorBytes(gguf: string): Promise<number> {
  return Number(await runPython('-c', PRINT_TENSOR_BYTES, gguf));
}

/** The path of a checkpoint's GGUF file. */
export async function ggufOf(checkpoint: string, type: 'f32' | 'q4_0'): Promise<string> {
  const recipe = [recipeOf(checkpoint), sourceOf(WRITER), NODE_LLAMA_CPP_VERSION];
  const folder = await cached(`${path.basename(checkpoint)}-${type}`, recipe, async (target) => {
    const floats = path.join(target, type === 'f32' ? FILE : 'floats.gguf');
    await runPython(packagePath(WRITER), checkpoint, floats);
    if (type === 'f32') return;
    await quantize(floats, path.join(target, FILE));
    fs.rmSync(floats);
  });
  return path.join(folder, FILE);
}

import fs from 'node:fs';
import path from 'node:path';
import { cached, recipeOf, sourceOf } from '../cache.ts';
import type { Conditions, Engine } from '../engine.ts';
import { REQUIREMENTS, runPython, startPython } from './install.ts';
import { peerEngine } from './peer.ts';

export const GENAI = 'onnxruntime-genai';

/** Its default, and the size of most of our groups. The faster counts. */
export const GENAI_BLOCK_SIZES = [32, 128];

/** Without `prune_lm_head` it would compute logits for every token of a prompt. */
const BUILDER_OPTIONS = ['accuracy_level=4', 'prune_lm_head=true', 'hf_token=false'];

/** Adds what Transformers asks of a checkpoint and a random one lacks. */
function stageCheckpoint(checkpoint: string, folder: string): void {
  fs.mkdirSync(folder);
  for (const name of ['model.safetensors', 'tokenizer.json'])
    fs.symlinkSync(path.join(checkpoint, name), path.join(folder, name));
  const config = JSON.parse(
    fs.readFileSync(path.join(checkpoint, 'config.json'), 'utf8'),
  ) as object;
  const files = {
    'config.json': { architectures: ['LlamaForCausalLM'], ...config },
    'tokenizer_config.json': { tokenizer_class: 'PreTrainedTokenizerFast' },
  };
  for (const [name, content] of Object.entries(files))
    fs.writeFileSync(path.join(folder, name), JSON.stringify(content));
}

/** The folder that onnxruntime-genai's own model builder makes of a checkpoint, in int4. */
function genaiModelOf(checkpoint: string, blockSize: number): Promise<string> {
  const options = [`block_size=${blockSize}`, ...BUILDER_OPTIONS];
  const recipe = [recipeOf(checkpoint), sourceOf(REQUIREMENTS), options];
  return cached(`${path.basename(checkpoint)}-genai-${blockSize}`, recipe, async (folder) => {
    const source = path.join(folder, 'source');
    stageCheckpoint(checkpoint, source);
    const folders = ['-i', source, '-o', folder, '-c', path.join(source, 'cache')];
    const form = ['-p', 'int4', '-e', 'cpu', '--extra_options', ...options];
    await runPython('-m', 'onnxruntime_genai.models.builder', ...folders, ...form);
    fs.rmSync(source, { recursive: true });
  });
}

export async function startGenai(
  checkpoint: string,
  conditions: Conditions,
  blockSize: number,
): Promise<Engine> {
  const folder = await genaiModelOf(checkpoint, blockSize);
  const child = await startPython('genai-main.py', { folder, ...conditions });
  // Its runtime has no switch for the instruction set.
  const remark = conditions.isHeldToAvx2 ? ', not held to AVX2' : '';
  return peerEngine(GENAI, `blocks of ${blockSize}${remark}`, child);
}

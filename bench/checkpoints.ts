import fs from 'node:fs';
import path from 'node:path';
import { Tokenizer } from 'tokenizers';
import type { Shape } from '../src/main/models/families/random.ts';
import { cached, sourceOf } from './cache.ts';
import { writeRandomCheckpoint } from './random-checkpoint.ts';

const SMOLLM_FILES = [
  'config.json',
  'generation_config.json',
  'model.safetensors',
  'tokenizer.json',
  'tokenizer_config.json',
];
const HUB = process.env.HF_ENDPOINT ?? 'https://huggingface.co';

export type RealSize = '135M' | '1.7B';

/** The folder of a checkpoint with random weights. */
export function randomCheckpoint(name: string, shape: Shape): Promise<string> {
  const recipe = [shape, sourceOf('src/main/models/families/random.ts')];
  return cached(`random-${name}`, recipe, (folder) => writeRandomCheckpoint(folder, shape));
}

/** The folder of SmolLM2-Instruct, for the measures in which content matters. */
export function realCheckpoint(size: RealSize = '135M'): Promise<string> {
  const repository = `HuggingFaceTB/SmolLM2-${size}-Instruct`;
  return publishedFolder(`smollm2-${size.toLowerCase()}`, repository, SMOLLM_FILES);
}

/** A folder with these files of a repository. */
export function publishedFolder(
  name: string,
  repository: string,
  files: readonly string[],
): Promise<string> {
  return cached(name, [repository, files], async (folder) => {
    for (const file of files) {
      const response = await fetch(`${HUB}/${repository}/resolve/main/${file}`);
      if (!response.ok || !response.body) throw new Error(`${file}: HTTP ${response.status}`);
      fs.mkdirSync(path.dirname(path.join(folder, file)), { recursive: true });
      await fs.promises.writeFile(path.join(folder, file), response.body);
    }
  });
}

export function tokenizerOf(checkpoint: string): Tokenizer {
  return Tokenizer.fromFile(path.join(checkpoint, 'tokenizer.json'));
}

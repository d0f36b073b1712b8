import fs from 'node:fs';
import path from 'node:path';
import { realCheckpoint } from './checkpoints.ts';
import { atMost, comparePairs, type Measured } from './figures.ts';
import { secondsFor } from './import.ts';
import type { Options } from './options.ts';
import { quantize, writeGguf } from './peers/gguf.ts';
import { addModel, MODEL } from './stagecoach-engine.ts';

/** The whole `add` of SmolLM2-1.7B to int4, against llama.cpp's quantiser on its 16-bit GGUF file. */
export async function measureQuantize(folder: string, { rounds }: Options): Promise<Measured> {
  const checkpoint = await realCheckpoint('1.7B');
  const source = path.join(folder, 'source.gguf');
  // This also brings both sides' inputs into the page cache.
  await writeGguf(checkpoint, source);
  // Or our import, which waits for the disk, would wait for this file too.
  fs.appendFileSync(source, '', { flush: true });
  console.error('Measuring an import to int4');
  const [ours, theirs]: [number[], number[]] = [[], []];
  // A round takes minutes on two cores.
  while (ours.length < rounds / 3) {
    const [home, target] = [path.join(folder, 'home'), path.join(folder, 'target.gguf')];
    ours.push(secondsFor(() => addModel(home, checkpoint, MODEL)));
    theirs.push(await quantize(source, target, 'Q4_K_M'));
    for (const made of [home, target]) fs.rmSync(made, { recursive: true });
  }
  const [name, against] = ['1.7B: import to int4', "llama.cpp's quantiser to Q4_K_M"];
  const comparison = comparePairs(`${name}, s`, against, ours, theirs);
  return {
    comparisons: [comparison],
    targets: [atMost(`${name}, against ${against}`, comparison.ratio, 1)],
  };
}

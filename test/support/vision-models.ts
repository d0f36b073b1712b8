import fs from 'node:fs';
import path from 'node:path';
import { ROOT } from './folders.ts';
import { cached, referencePython } from './python.ts';

/** The folder that vision-models.py writes. */
export async function visionModels() {
  const folder = path.join(ROOT, '.cache/vision-models');
  const script = path.join(ROOT, 'test/support/vision-models.py');
  await cached(folder, script, () => referencePython(script, folder));
  return folder;
}

/** The bytes of one of its models as GGUF. */
export async function ggufWithProjector(name: string) {
  const folder = path.join(await visionModels(), `${name}-gguf`);
  const read = (file: string) => fs.readFileSync(path.join(folder, file));
  return { model: read('tiny-F32.gguf'), projector: read('mmproj-F32.gguf') };
}

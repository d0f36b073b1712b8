import fs from 'node:fs';
import path from 'node:path';
import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import type { TestContext } from 'vitest';
import { orSkip } from './available.ts';
import { ROOT } from './folders.ts';

export const SMOLLM = 'HuggingFaceTB/SmolLM2-135M-Instruct';
const HUB = process.env.HF_ENDPOINT ?? 'https://huggingface.co';

/** Skips a test, outside CI, where the hub can't be reached. */
export async function needsHub(context: TestContext) {
  await orSkip(context, async () => {
    const { ok, status } = await fetch(`${HUB}/api/models/${SMOLLM}`, {
      signal: AbortSignal.timeout(20_000),
    });
    if (!ok) throw new Error(`${HUB} answers ${status}`);
  });
}

/** A published file, as it is on the hub. It is kept in .cache for later runs. */
export async function publishedFile(repository: string, name: string) {
  const file = path.join(ROOT, '.cache/hub', repository, name);
  if (fs.existsSync(file)) return file;
  const response = await fetch(`${HUB}/${repository}/resolve/main/${name}`);
  if (!response.ok) throw new Error(`${repository}/${name}: HTTP ${response.status}`);
  fs.mkdirSync(path.dirname(file), { recursive: true });
  await pipeline(
    Readable.fromWeb(response.body as never),
    fs.createWriteStream(`${file}.${process.pid}`),
  );
  fs.renameSync(`${file}.${process.pid}`, file);
  return file;
}

import fs from 'node:fs';
import path from 'node:path';
import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { ROOT } from './folders.ts';

export const SMOLLM = 'HuggingFaceTB/SmolLM2-135M-Instruct';
const HUB = process.env.HF_ENDPOINT ?? 'https://huggingface.co';

/** Whether tests that need something should run. Under CI they always do, and fail without it. */
export function canRun(isThere: boolean) {
  return isThere || process.env.CI === 'true';
}

export const hasHub = canRun(
  await fetch(`${HUB}/api/models/${SMOLLM}`, { signal: AbortSignal.timeout(20_000) }).then(
    ({ ok }) => ok,
    () => false,
  ),
);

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

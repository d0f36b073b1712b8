import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { pipeline } from 'node:stream/promises';
import { fetch } from 'undici';
import { StagecoachError } from '../../../shared/errors.ts';
import type { Progress } from '../../../shared/status.ts';
import { withZip } from '../../models/zip.ts';
import { connectionFailure, SystemDispatcher } from '../../programs/downloads/connection.ts';
import type { PluginPackage } from './packages.ts';

const PYPI_FILES = 'https://files.pythonhosted.org';
const STALL_MS = 30_000;

export type Wheel = Omit<PluginPackage, 'processors'>;

/** Unpacks a package's library, and the files beside it, into `folder`. Nothing is written before its hash is checked. */
export async function fetchWheel(
  wheel: Wheel,
  folder: string,
  report: (progress: Progress) => void,
): Promise<void> {
  const content = await download(wheel, report);
  report({ text: `Unpacking ${wheel.title}` });
  const archive = path.join(folder, path.posix.basename(wheel.wheel));
  await fs.promises.writeFile(archive, content);
  const inside = `${path.posix.dirname(wheel.library)}/`;
  await withZip(archive, async (entries) => {
    for (const entry of entries.filter(({ name }) => name.startsWith(inside))) {
      const file = path.join(folder, entry.name.slice(inside.length));
      await fs.promises.mkdir(path.dirname(file), { recursive: true });
      await pipeline(entry.read(), fs.createWriteStream(file, { flush: true }));
    }
  });
  await fs.promises.rm(archive);
}

async function download(
  { title, wheel, bytes, sha256 }: Wheel,
  report: (progress: Progress) => void,
): Promise<Buffer> {
  const site = (process.env.STAGECOACH_PYPI_FILES ?? '').replace(/\/+$/, '') || PYPI_FILES;
  const content = Buffer.alloc(bytes);
  let doneBytes = 0;
  try {
    const dispatcher = new SystemDispatcher(STALL_MS);
    const response = await fetch(`${site}/packages/${wheel}`, { dispatcher });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    for await (const chunk of (response.body ?? []) as AsyncIterable<Uint8Array>) {
      const start = doneBytes;
      doneBytes += chunk.length;
      if (doneBytes > bytes) break;
      content.set(chunk, start);
      if (Math.floor((100 * doneBytes) / bytes) > Math.floor((100 * start) / bytes))
        report({ text: `Downloading ${title}`, done_bytes: doneBytes, total_bytes: bytes });
    }
  } catch (error) {
    throw connectionFailure(title, site, error, 'try again');
  }
  if (doneBytes === bytes && createHash('sha256').update(content).digest('hex') === sha256)
    return content;
  throw new StagecoachError(
    'download_failed',
    `What ${site} sent is not ${title}: its hash differs from the pinned one. It was not used.`,
    "A proxy or a network's login page may have answered instead. Check that, then try again.",
  );
}

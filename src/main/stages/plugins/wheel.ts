import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { pipeline } from 'node:stream/promises';
import { fetch } from 'undici';
import { codeOf, StagecoachError } from '../../../shared/errors.ts';
import type { Progress } from '../../../shared/status.ts';
import { withZip } from '../../models/zip.ts';
import { connectionFailure, SystemDispatcher } from '../../programs/downloads/connection.ts';
import type { PluginPackage } from './packages.ts';

const PYPI_FILES = 'https://files.pythonhosted.org';
const STALL_MS = 30_000;
const PARTIAL_CONTENT = 206;

export type Wheel = Omit<PluginPackage, 'processors'>;

/**
 * Unpacks a package's library, and the files beside it, into `folder`, once its hash has been checked. What has
 * arrived stays in `archive` until then, and the next try goes on from there.
 */
export async function fetchWheel(
  wheel: Wheel,
  folder: string,
  report: (progress: Progress) => void,
  archive = path.join(folder, wheel.sha256),
): Promise<void> {
  await download(wheel, archive, report);
  report({ text: `Unpacking ${wheel.title}` });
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
  wheel: Wheel,
  archive: string,
  report: (progress: Progress) => void,
): Promise<void> {
  const { title, bytes, sha256 } = wheel;
  const site = (process.env.STAGECOACH_PYPI_FILES ?? '').replace(/\/+$/, '') || PYPI_FILES;
  await fs.promises.mkdir(path.dirname(archive), { recursive: true });
  await fs.promises.appendFile(archive, '');
  const { size: heldBytes } = await fs.promises.stat(archive);
  if (heldBytes < bytes) {
    await fetchRest(site, wheel, archive, heldBytes, report).catch((error: unknown) => {
      if (codeOf(error) === 'ENOSPC') throw error;
      throw connectionFailure(title, site, error, 'try again; the download resumes');
    });
  }
  const content = await fs.promises.readFile(archive);
  if (createHash('sha256').update(content).digest('hex') === sha256) return;
  await fs.promises.rm(archive);
  // What an earlier try left may be the fault.
  if (heldBytes > 0) return download(wheel, archive, report);
  throw new StagecoachError(
    'download_failed',
    `What ${site} sent is not ${title}: its hash differs from the pinned one. It was not used.`,
    "A proxy or a network's login page may have answered instead. Check that, then try again.",
  );
}

async function fetchRest(
  site: string,
  { title, wheel, bytes }: Wheel,
  archive: string,
  heldBytes: number,
  report: (progress: Progress) => void,
): Promise<void> {
  const response = await fetch(`${site}/packages/${wheel}`, {
    dispatcher: new SystemDispatcher(STALL_MS),
    headers: heldBytes > 0 ? { range: `bytes=${heldBytes}-` } : {},
  });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  let doneBytes = response.status === PARTIAL_CONTENT ? heldBytes : 0;
  await fs.promises.truncate(archive, doneBytes);
  for await (const chunk of (response.body ?? []) as AsyncIterable<Uint8Array>) {
    const start = doneBytes;
    doneBytes += chunk.length;
    await fs.promises.appendFile(archive, chunk);
    if (doneBytes > bytes) break;
    if (Math.floor((100 * doneBytes) / bytes) > Math.floor((100 * start) / bytes))
      report({ text: `Downloading ${title}`, done_bytes: doneBytes, total_bytes: bytes });
  }
}

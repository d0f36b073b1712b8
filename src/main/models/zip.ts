import { isAscii, isUtf8 } from 'node:buffer';
import { on } from 'node:events';
import type { Readable } from 'node:stream';
import { promisify } from 'node:util';
import yauzl from 'yauzl';

export interface ZipEntry {
  /** Relative, with forward slashes, and never leading out of the archive: yauzl refuses those. */
  readonly name: string;
  /** Reading fails if the entry unpacks to more. */
  readonly bytes: number;
  open(): Promise<Readable>;
}

const openZip = promisify<string, yauzl.Options, yauzl.ZipFile>(yauzl.open);

/** Many archivers write UTF-8 names without the flag that says so. */
function nameOf(entry: yauzl.Entry): string {
  const raw = (entry as yauzl.Entry & { fileNameRaw: Buffer }).fileNameRaw;
  const name = raw.toString().replaceAll('\\', '/');
  return !isAscii(raw) && isUtf8(raw) && yauzl.validateFileName(name) === null
    ? name
    : entry.fileName;
}

/** Calls `use` with the files of a zip, which can be read until it resolves. */
export async function withZip<Result>(
  file: string,
  use: (entries: ZipEntry[]) => Promise<Result>,
): Promise<Result> {
  const zip = await openZip(file, { autoClose: false });
  try {
    const entries: ZipEntry[] = [];
    const openEntry = promisify<yauzl.Entry, Readable>(zip.openReadStream.bind(zip));
    for await (const [entry] of on(zip, 'entry', { close: ['end'] }) as AsyncIterable<
      [yauzl.Entry]
    >) {
      if (entry.fileName.endsWith('/')) continue;
      entries.push({
        name: nameOf(entry),
        bytes: entry.uncompressedSize,
        open: () => openEntry(entry),
      });
    }
    return await use(entries);
  } finally {
    zip.close();
  }
}

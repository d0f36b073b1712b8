import { isAscii, isUtf8 } from 'node:buffer';
import fs from 'node:fs';
import { crc32 } from 'node:zlib';
import yauzl from 'yauzl';
import { ignore } from '../../shared/waiting.ts';

interface ZipEntry {
  /** Relative, with forward slashes, and never leading out of the archive: yauzl refuses those. */
  readonly name: string;
  /** Reading fails if the entry unpacks to more. */
  readonly bytes: number;
  /** Fails at the end if the content is not what was packed. */
  read(): AsyncGenerator<Buffer>;
}

const MAX_ENTRIES = 20_000;
/** Each part of a name becomes a folder. */
const MAX_NAME_PARTS = 32;

/** Many archivers write UTF-8 names without the flag that says so. */
function nameOf({ fileNameRaw: raw, fileName }: yauzl.Entry): string {
  const name = raw.toString().replaceAll('\\', '/');
  return !isAscii(raw) && isUtf8(raw) && yauzl.validateFileName(name) === null ? name : fileName;
}

/** Calls `use` with the files of a zip, which can be read until it resolves. */
export async function withZip<Result>(
  file: string,
  use: (entries: ZipEntry[]) => Promise<Result>,
): Promise<Result> {
  const zip = await yauzl.openPromise(file, { autoClose: false });
  // An error of the file after the listing has ended must not crash the process.
  zip.on('error', ignore);
  try {
    if (zip.entryCount > MAX_ENTRIES)
      throw new Error(`it has ${zip.entryCount} entries, and the limit is ${MAX_ENTRIES}`);
    let unclaimedBytes = fs.statSync(file).size;
    const entries: ZipEntry[] = [];
    for await (const entry of zip.eachEntry()) {
      if (entry.fileName.endsWith('/')) continue;
      const name = nameOf(entry);
      if (name.split('/').length > MAX_NAME_PARTS)
        throw new Error(`a path in it has more than ${MAX_NAME_PARTS} parts`);
      // Entries that share their bytes could unpack to any multiple of the file's size.
      unclaimedBytes -= entry.compressedSize;
      if (unclaimedBytes < 0) throw new Error('its entries claim more bytes than it has');
      entries.push({
        name,
        bytes: entry.uncompressedSize,
        async *read() {
          let checksum = 0;
          for await (const chunk of (await zip.openReadStreamPromise(
            entry,
          )) as AsyncIterable<Buffer>) {
            checksum = crc32(chunk, checksum);
            yield chunk;
          }
          if (checksum !== entry.crc32) throw new Error(`"${name}" in it fails its checksum`);
        },
      });
    }
    return await use(entries);
  } finally {
    zip.close();
  }
}

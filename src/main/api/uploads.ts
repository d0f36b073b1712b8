import { PassThrough } from 'node:stream';
import { z } from 'zod';
import { ignore } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { Upload } from '../models/sources/upload.ts';
import { invalid, parseRequest } from './bodies.ts';

const SILENCE_MS = 60_000;
const REMEDY = 'Drop the files again.';

const partSchema = z.object({
  id: z.string(),
  name: z.string(),
  /** The size of the whole file. */
  size: z.int().nonnegative(),
  offset: z.int().nonnegative(),
  data: z.instanceof(Uint8Array),
});
type Part = z.infer<typeof partSchema>;

interface ArrivingFile {
  readonly content: PassThrough;
  readonly stored: Promise<void>;
  readonly silence: NodeJS.Timeout;
  bytes: number;
}

/** The files that pages are sending, one part per call. If a file fails, its whole upload is deleted. */
export class Uploads {
  private readonly arriving = new Map<string, ArrivingFile>();

  constructor(private readonly home: Home) {}

  /** Resolves when the next part can be taken, or the whole file is stored. */
  async take(parameters: unknown): Promise<null> {
    const part = parseRequest(partSchema, parameters, 'The upload', REMEDY);
    const { name, size, offset, data } = part;
    const key = `${part.id}/${name}`;
    const file = this.arriving.get(key) ?? (offset === 0 ? this.begin(key, part) : undefined);
    if (file?.bytes !== offset || offset + data.length > size)
      throw invalid(`The upload of "${name}" was broken off before byte ${offset}.`, REMEDY);
    file.bytes += data.length;
    file.silence.refresh();
    const written = new Promise((resolve) => file.content.write(data, resolve));
    if (file.bytes === size) file.content.end();
    await (file.bytes === size ? file.stored : Promise.race([written, file.stored]));
    return null;
  }

  async close(): Promise<void> {
    const files = [...this.arriving.values()];
    for (const { content } of files) content.destroy();
    await Promise.allSettled(files.map(({ stored }) => stored));
  }

  private begin(key: string, { id, name, size }: Part): ArrivingFile {
    const upload = new Upload(this.home, id);
    const content = new PassThrough();
    const silence = setTimeout(() => content.destroy(), SILENCE_MS);
    const stored = upload
      .receive(name, content, size)
      .catch(async (error: unknown) => {
        await upload.delete();
        throw error;
      })
      .finally(() => {
        clearTimeout(silence);
        this.arriving.delete(key);
      });
    stored.catch(ignore);
    const file = { content, stored, silence, bytes: 0 };
    this.arriving.set(key, file);
    return file;
  }
}

import fs from 'node:fs';
import path from 'node:path';
import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { UPLOAD_PREFIX } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { Home } from '../home/home.ts';
import { checkFreeSpace } from './disk-space.ts';
import { besideFile } from './import/model-files.ts';

/** Files dropped into a browser, which can't name them by their paths and so sends them. */
export class Upload {
  private readonly folder: string;

  constructor(home: Home, id: string) {
    if (!/^[\w-]{1,64}$/.test(id)) {
      throw new StagecoachError(
        'invalid_request',
        `"${id}" is no upload's id.`,
        'Use letters, digits and hyphens.',
      );
    }
    // No model is named after a folder called "tmp", or after any above it.
    this.folder = home.path('tmp', `upload-${id}`, 'tmp');
  }

  /** The upload that a source of the form `upload:ID` names. */
  static namedBy(home: Home, source: string): Upload | undefined {
    return source.startsWith(UPLOAD_PREFIX)
      ? new Upload(home, source.slice(UPLOAD_PREFIX.length))
      : undefined;
  }

  async receive(name: string, content: Readable, bytes: number): Promise<void> {
    const file = path.join(this.folder, besideFile('', name));
    await fs.promises.mkdir(path.dirname(file), { recursive: true });
    checkFreeSpace(this.folder, bytes);
    await pipeline(content, fs.createWriteStream(file));
  }

  /** The one file or folder that was dropped, or else the folder of them all. */
  source(): string {
    const [only, ...others] = fs.readdirSync(this.folder);
    return only !== undefined && others.length === 0 ? path.join(this.folder, only) : this.folder;
  }

  delete(): Promise<void> {
    return fs.promises.rm(path.dirname(this.folder), { recursive: true, force: true });
  }
}

import fs from 'node:fs';
import path from 'node:path';
import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { UPLOAD_PREFIX } from '../../../shared/bridge.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import type { Home } from '../../home/home.ts';
import { checkFreeSpace } from '../blobs.ts';
import { besideFile } from './model-files.ts';

/** Files dropped into a browser, which can't name them by their paths and so sends them. */
export class Upload {
  readonly folder: string;

  constructor(
    home: Home,
    id: string,
    /** Which of its files or folders is the model. The others then only go with it. */
    private readonly lead = '',
  ) {
    if (!/^[\w-]{1,64}$/.test(id)) {
      throw new StagecoachError(
        'invalid_request',
        `"${id}" is no upload's id.`,
        'Use letters, digits and hyphens.',
      );
    }
    // Naming skips a folder called "tmp" and all above it, so no model is named after the upload's id.
    this.folder = home.path('tmp', `upload-${id}`, 'tmp');
  }

  /** The upload that a source of the form `upload:ID` or `upload:ID/NAME` names. */
  static namedBy(home: Home, source: string): Upload | undefined {
    if (!source.startsWith(UPLOAD_PREFIX)) return undefined;
    const [id = '', ...lead] = source.slice(UPLOAD_PREFIX.length).split('/');
    return new Upload(home, id, lead.join('/'));
  }

  async receive(name: string, content: Readable, bytes: number): Promise<void> {
    const file = path.join(this.folder, besideFile('', name));
    await fs.promises.mkdir(path.dirname(file), { recursive: true });
    checkFreeSpace(this.folder, bytes);
    await pipeline(content, fs.createWriteStream(file));
  }

  /** The file or folder that was named or is the only one, or else the folder of them all. */
  source(): string {
    if (!fs.existsSync(this.folder)) {
      const message = 'The files that were sent are no longer here.';
      throw new StagecoachError('file_unreadable', message, 'Drop them again.');
    }
    if (this.lead !== '') return path.join(this.folder, besideFile('', this.lead));
    const [only, ...others] = fs.readdirSync(this.folder);
    return only !== undefined && others.length === 0 ? path.join(this.folder, only) : this.folder;
  }

  delete(): Promise<void> {
    return fs.promises.rm(path.dirname(this.folder), { recursive: true, force: true });
  }
}

// The pictures of the window's chats. Each chat has a folder of them beside its file, named by their hashes.
import fs from 'node:fs';
import path from 'node:path';
import type { NewPicture, StoredPicture } from '../../shared/conversations.ts';
import { codeOf, StagecoachError } from '../../shared/errors.ts';
import type { Home } from '../home/home.ts';
import { sha256 } from '../models/blobs.ts';
import { diskFailure, FOLDER } from './conversation-store.ts';

export function describePicture({ name, bytes }: NewPicture): StoredPicture {
  return { name, hash: sha256(bytes) };
}

export class ConversationPictures {
  constructor(private readonly home: Home) {}

  /** They are on the disk before their question is. */
  write(id: string, pictures: readonly NewPicture[]): void {
    if (pictures.length === 0) return;
    const folder = this.folderOf(id);
    try {
      fs.mkdirSync(folder, { recursive: true, mode: 0o700 });
      for (const { bytes } of pictures) {
        // An earlier turn may have the same picture, which a failed write must not cut short.
        const file = path.join(folder, sha256(bytes));
        fs.writeFileSync(`${file}.part`, bytes, { mode: 0o600, flush: true });
        fs.renameSync(`${file}.part`, file);
      }
    } catch (error) {
      throw diskFailure("The picture can't be saved", error, folder);
    }
  }

  async read(id: string, hash: string): Promise<Buffer> {
    try {
      return await fs.promises.readFile(path.join(this.folderOf(id), hash));
    } catch (error) {
      if (codeOf(error) !== 'ENOENT')
        throw diskFailure("A picture of this chat can't be read", error, this.folderOf(id));
      const message = 'A picture of this chat is no longer on this PC.';
      throw new StagecoachError('file_unreadable', message, 'Attach it again in a new chat.');
    }
  }

  delete(id: string): void {
    try {
      fs.rmSync(this.folderOf(id), { recursive: true, force: true });
    } catch (error) {
      // Where the chats' folder is a file, there are no pictures.
      if (codeOf(error) !== 'ENOTDIR')
        throw diskFailure('The chat is not deleted', error, this.folderOf(id));
    }
  }

  private folderOf(id: string): string {
    return this.home.path(`${FOLDER}/${id}`);
  }
}

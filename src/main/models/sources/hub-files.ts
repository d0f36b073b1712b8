import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { listFiles, modelInfo, type ListFileEntry } from '@huggingface/hub';
import { codeOf, StagecoachError } from '../../../shared/errors.ts';
import { checkFreeSpace, hashFile, readBytes, sha256 } from '../blobs.ts';
import {
  backoffMs,
  parseHubAddress,
  type Hub,
  type HubAddress,
  type HubHeaders,
} from './hub-requests.ts';
import type { Download } from './job.ts';
import { MAX_FILES, ModelFiles } from './model-files.ts';

/** A download is given up after this many tries in a row that brought nothing. */
const FRUITLESS_TRIES = 4;

/** A mirror may leave these fields out. The model then counts as public only if no token was sent. */
function isPublic(
  info: { private?: boolean; gated?: false | string },
  { sendsToken }: Hub,
): boolean {
  return !(info.private ?? sendsToken) && !(info.gated ?? sendsToken);
}

/** One revision of a repository. A file is downloaded when it is first opened. */
export class HubFiles extends ModelFiles {
  private readonly verified = new Set<string>();
  private base: HubFiles | undefined;

  private constructor(
    private readonly baseUrl: string,
    private readonly about: { tags: readonly string[] | undefined; isPublic: boolean },
    private readonly entries: ReadonlyMap<string, ListFileEntry>,
    private readonly folder: string,
    private readonly hub: Hub,
  ) {
    super();
    fs.mkdirSync(folder, { recursive: true });
  }

  /** `folder` keeps unfinished downloads from one attempt to the next. */
  static async connect(
    { repository, revision }: HubAddress,
    folder: string,
    hub: Hub,
  ): Promise<HubFiles> {
    const what = `"${repository}"`;
    const ask = (url: string, init: { headers?: HubHeaders }): Promise<unknown> =>
      hub.ask(url, what, init.headers);
    const client = { hubUrl: hub.url, fetch: ask as typeof fetch, revision };
    try {
      const info = await modelInfo({
        ...client,
        name: repository,
        additionalFields: ['sha', 'tags'],
      });
      const entries = new Map<string, ListFileEntry>();
      // Some mirrors list only branches. If one moves meanwhile, the files fail their hashes.
      const listing = listFiles({ ...client, repo: repository, recursive: true });
      let count = 0;
      for await (const entry of listing) {
        if (++count > MAX_FILES) {
          const message = `${what} holds more than ${MAX_FILES} files.`;
          const remedy = "Download the model's own files, and add their folder.";
          throw new StagecoachError('download_failed', message, remedy);
        }
        if (entry.type === 'file') entries.set(entry.path, entry);
      }
      const baseUrl = `${hub.url}/${repository}/resolve/${info.sha}`;
      const about = { tags: info.tags, isPublic: isPublic(info, hub) };
      return new HubFiles(baseUrl, about, entries, folder, hub);
    } catch (error) {
      throw hub.failure(what, error);
    }
  }

  list(): string[] {
    return [...this.entries.keys()].sort();
  }

  has(name: string): boolean {
    return this.entries.has(name);
  }

  sizeOf(name: string): number {
    return this.entries.get(name)?.size ?? 0;
  }

  discard(name: string): void {
    fs.rmSync(this.localPath(name), { force: true });
    this.verified.delete(name);
  }

  bytesToFetch(name: string): number {
    const held = fs.statSync(this.localPath(name), { throwIfNoEntry: false })?.size ?? 0;
    return this.sizeOf(name) - held;
  }

  folderForResults(name: string): string {
    return `${this.localPath(name)}.results`;
  }

  override async baseModel(): Promise<ModelFiles | undefined> {
    const repository = this.about.tags
      ?.map((tag) => /^base_model:quantized:(.+)$/.exec(tag)?.[1])
      .find(Boolean);
    const address = parseHubAddress(repository ?? '');
    if (address) this.base ??= await HubFiles.connect(address, this.folder, this.hub);
    return this.base;
  }

  /** What has been fetched so far, from the base model too. */
  downloaded(): Download {
    const base = this.base?.downloaded();
    const paths = this.list()
      .flatMap((name) => [this.localPath(name), this.folderForResults(name)])
      .filter((place) => fs.existsSync(place));
    return {
      isPublic: this.about.isPublic && (base?.isPublic ?? true),
      paths: [...paths, ...(base?.paths ?? [])],
    };
  }

  /** It begins the file's download, so these bytes too are checked against the hash in the end. */
  override async read(name: string, start: number, length: number): Promise<Buffer> {
    await this.fetchUpTo(name, start + length);
    return readBytes(this.localPath(name), start, length);
  }

  protected async fetch(name: string): Promise<string> {
    const file = this.localPath(name);
    if (this.verified.has(name)) return file;
    await this.fetchUpTo(name, this.sizeOf(name));
    await this.verify(name, file);
    return file;
  }

  private async fetchUpTo(name: string, end: number): Promise<void> {
    const file = this.localPath(name);
    fs.appendFileSync(file, '');
    const held = (): number => fs.statSync(file).size;
    checkFreeSpace(this.folder, end - held());
    for (let fruitless = 0; held() < end;) {
      const before = held();
      const failure = await this.download(name, file, before, end);
      fruitless = held() > before ? 0 : fruitless + 1;
      if (fruitless >= FRUITLESS_TRIES)
        throw this.hub.failure(`"${name}"`, failure ?? 'the reply was empty');
      if (failure) await sleep(backoffMs(fruitless));
    }
  }

  /** Resolves with what broke the connection, if anything did. */
  private async download(
    name: string,
    file: string,
    offset: number,
    end: number,
  ): Promise<unknown> {
    const url = `${this.baseUrl}/${name.split('/').map(encodeURIComponent).join('/')}`;
    const size = this.sizeOf(name);
    const handle = await fs.promises.open(file, 'r+');
    try {
      const headers: HubHeaders = offset > 0 ? { range: `bytes=${offset}-` } : {};
      const response = await this.hub.ask(url, `"${name}"`, headers);
      let position = response.status === 206 ? offset : 0;
      for await (const chunk of (response.body ?? []) as AsyncIterable<Uint8Array>) {
        position += (await handle.write(chunk, 0, chunk.length, position)).bytesWritten;
        if (position > size || (position >= end && end < size)) break;
        this.hub.report({ text: `Downloading ${name}`, done_bytes: position, total_bytes: size });
      }
      return undefined;
    } catch (error) {
      if (error instanceof StagecoachError || codeOf(error) === 'ENOSPC') throw error;
      return error;
    } finally {
      await handle.close();
    }
  }

  /** The hub lists a large file's SHA-256, and a small one's git object id. */
  private async verify(name: string, file: string): Promise<void> {
    const { lfs, oid } = this.entries.get(name) ?? {};
    const { size } = fs.statSync(file);
    const hash = lfs ? createHash('sha256') : createHash('sha1').update(`blob ${size}\0`);
    if ((await hashFile(file, size, hash)) !== (lfs?.oid ?? oid)) {
      this.discard(name);
      const message = `"${name}" arrived from ${this.hub.url} with another hash than the one listed.`;
      throw new StagecoachError('download_failed', message, 'Add the model again.');
    }
    this.verified.add(name);
  }

  /** Named by a hash, so that the hub can't choose a path, and a changed file is never resumed. */
  private localPath(name: string): string {
    const { lfs, oid = name } = this.entries.get(name) ?? {};
    return path.join(this.folder, sha256(Buffer.from(`${name}\0${lfs?.oid ?? oid}`)));
  }
}

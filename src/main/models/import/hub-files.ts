import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { HubApiError, listFiles, modelInfo, type ListFileEntry } from '@huggingface/hub';
import { EnvHttpProxyAgent, fetch as undiciFetch } from 'undici';
import { codeOf, messageOf, StagecoachError } from '../../../shared/errors.ts';
import type { Progress } from '../../../shared/status.ts';
import { readRange } from '../blobs.ts';
import { checkFreeSpace } from '../disk-space.ts';
import { parseHubAddress, type HubAddress } from './hub-address.ts';
import { ModelFiles } from './model-files.ts';

/** A download is given up after this many tries in a row that brought nothing. */
const FRUITLESS_TRIES = 4;
const MAX_RETRY_DELAY_MS = 60_000;

const { HF_ENDPOINT, HF_TOKEN, HF_HUB_DOWNLOAD_TIMEOUT } = process.env;
const hubUrl = (HF_ENDPOINT ?? '').replace(/\/+$/, '') || 'https://huggingface.co';
const stallMs = (Number(HF_HUB_DOWNLOAD_TIMEOUT) || 30) * 1000;
const dispatcher = new EnvHttpProxyAgent({ headersTimeout: stallMs, bodyTimeout: stallMs });

/** fetch drops the token when a redirect leaves the hub. */
function hubFetch(
  url: string,
  { headers }: { headers?: Record<string, string> } = {},
): ReturnType<typeof undiciFetch> {
  const credentials = HF_TOKEN ? { authorization: `Bearer ${HF_TOKEN}` } : {};
  return undiciFetch(url, { dispatcher, headers: { ...headers, ...credentials } });
}

function hubFailure(what: string, error: unknown): StagecoachError {
  if (error instanceof HubApiError && [401, 403, 404].includes(error.statusCode)) {
    return new StagecoachError(
      'download_failed',
      `${hubUrl} does not give out ${what} (HTTP ${error.statusCode}), and no such file is here.`,
      'Check the spelling. For a gated or private model, set HF_TOKEN to a token with access.',
    );
  }
  const cause = error instanceof Error && error.cause ? error.cause : error;
  return new StagecoachError(
    'download_failed',
    `${what} could not be fetched from ${hubUrl}: ${messageOf(cause)}.`,
    'Check the connection and HTTPS_PROXY, then add it again; the download resumes.',
  );
}

/** One revision of a repository. A file is downloaded when it is first opened. */
export class HubFiles extends ModelFiles {
  private readonly verified = new Set<string>();
  private base: HubFiles | undefined;

  private constructor(
    private readonly baseUrl: string,
    private readonly tags: readonly string[] | undefined,
    private readonly entries: ReadonlyMap<string, ListFileEntry>,
    private readonly folder: string,
    private readonly report: (progress: Progress) => void,
  ) {
    super();
    fs.mkdirSync(folder, { recursive: true });
  }

  /** `folder` keeps unfinished downloads from one attempt to the next. */
  static async connect(
    { repository, revision }: HubAddress,
    folder: string,
    report: (progress: Progress) => void,
  ): Promise<HubFiles> {
    const hub = { hubUrl, fetch: hubFetch as unknown as typeof fetch };
    try {
      const { sha, tags } = await modelInfo({
        ...hub,
        name: repository,
        revision,
        additionalFields: ['sha', 'tags'],
      });
      const entries = new Map<string, ListFileEntry>();
      for await (const entry of listFiles({
        ...hub,
        repo: repository,
        revision: sha,
        recursive: true,
      })) {
        if (entry.type === 'file') entries.set(entry.path, entry);
      }
      return new HubFiles(`${hubUrl}/${repository}/resolve/${sha}`, tags, entries, folder, report);
    } catch (error) {
      throw hubFailure(`"${repository}"`, error);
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
    return (
      this.sizeOf(name) - (fs.statSync(this.localPath(name), { throwIfNoEntry: false })?.size ?? 0)
    );
  }

  folderForResults(name: string): string {
    return `${this.localPath(name)}.results`;
  }

  override async baseModel(): Promise<ModelFiles | undefined> {
    const repository = this.tags
      ?.map((tag) => /^base_model:quantized:(.+)$/.exec(tag)?.[1])
      .find(Boolean);
    const address = parseHubAddress(repository ?? '');
    if (address) this.base ??= await HubFiles.connect(address, this.folder, this.report);
    return this.base;
  }

  discardAll(): void {
    this.base?.discardAll();
    for (const name of this.entries.keys()) {
      this.discard(name);
      fs.rmSync(this.folderForResults(name), { recursive: true, force: true });
    }
  }

  protected async fetch(name: string): Promise<string> {
    const file = this.localPath(name);
    if (this.verified.has(name)) return file;
    fs.appendFileSync(file, '');
    const held = (): number => fs.statSync(file).size;
    checkFreeSpace(this.folder, this.bytesToFetch(name));
    for (let fruitless = 0; held() < this.sizeOf(name);) {
      const before = held();
      const failure = await this.download(name, file, before);
      fruitless = held() > before ? 0 : fruitless + 1;
      if (failure?.isFinal || fruitless >= FRUITLESS_TRIES) {
        throw hubFailure(`"${name}"`, failure?.error ?? 'the reply was empty');
      }
      if (failure)
        await sleep(Math.min(failure.delayMs ?? 250 * 2 ** fruitless, MAX_RETRY_DELAY_MS));
    }
    await this.verify(name, file);
    return file;
  }

  private async download(
    name: string,
    file: string,
    offset: number,
  ): Promise<{ error: unknown; isFinal?: boolean; delayMs?: number } | undefined> {
    const url = `${this.baseUrl}/${name.split('/').map(encodeURIComponent).join('/')}`;
    const handle = await fs.promises.open(file, 'r+');
    try {
      const response = await hubFetch(url, {
        headers: offset > 0 ? { range: `bytes=${offset}-` } : {},
      });
      if (!response.ok) {
        await response.body?.cancel();
        return {
          error: new HubApiError(url, response.status, undefined, `HTTP ${response.status}`),
          isFinal: response.status < 500 && response.status !== 429,
          delayMs: Number(response.headers.get('retry-after')) * 1000 || undefined,
        };
      }
      let position = response.status === 206 ? offset : 0;
      for await (const chunk of (response.body ?? []) as AsyncIterable<Uint8Array>) {
        position += (await handle.write(chunk, 0, chunk.length, position)).bytesWritten;
        if (position > this.sizeOf(name)) break;
        this.report({
          text: `Downloading ${name}`,
          done_bytes: position,
          total_bytes: this.sizeOf(name),
        });
      }
      return undefined;
    } catch (error) {
      if (codeOf(error) === 'ENOSPC') throw error;
      return { error };
    } finally {
      await handle.close();
    }
  }

  /** The hub lists a large file's SHA-256, and a small one's git object id. */
  private async verify(name: string, file: string): Promise<void> {
    const { lfs, oid } = this.entries.get(name) ?? {};
    const { size } = fs.statSync(file);
    const hash = lfs ? createHash('sha256') : createHash('sha1').update(`blob ${size}\0`);
    for await (const chunk of readRange(file, 0, size)) hash.update(chunk);
    if (hash.digest('hex') !== (lfs?.oid ?? oid)) {
      this.discard(name);
      const message = `"${name}" arrived from ${hubUrl} with another hash than the one listed.`;
      throw new StagecoachError('download_failed', message, 'Add the model again.');
    }
    this.verified.add(name);
  }

  /** By content, so that a download resumes only into the same bytes; never by the hub's own text. */
  private localPath(name: string): string {
    const { lfs, oid = name } = this.entries.get(name) ?? {};
    return path.join(
      this.folder,
      createHash('sha256')
        .update(`${name}\0${lfs?.oid ?? oid}`)
        .digest('hex'),
    );
  }
}

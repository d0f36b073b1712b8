import fs from 'node:fs';
import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { unlessAborted } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { Blobs, isDamage } from './blobs.ts';
import type { BlobRef } from './manifest.ts';

const FILE = 'checked.json';
/** A failing disk changes a file's content and not its times. */
const TRUSTED_MS = 30 * 24 * 3600 * 1000;
const SAVE_INTERVAL_MS = 1_000;

/** What hashing a file showed, and its size and times then. */
const verdictSchema = z.object({ stamp: z.string(), at_ms: z.number(), is_sound: z.boolean() });
type Verdict = z.infer<typeof verdictSchema>;

export function modelDamaged(name: string, hash: string): StagecoachError {
  return new StagecoachError(
    'file_damaged',
    `"${name}" has a damaged or missing file, blobs/${hash}, and no member's copy could be had.`,
    'Add the model again, which mends it. If it is shared, bringing a PC that has it online does too.',
  );
}

/** A home's blobs, and which are damaged. One is hashed again only if it has changed, or monthly. */
export class CheckedBlobs extends Blobs {
  private readonly verdicts: Map<string, Verdict>;
  private readonly hashing = new Map<string, Promise<void>>();
  private isSaved = true;
  private savedAtMs = -Infinity;

  constructor(
    private readonly home: Home,
    /** Hears that a file was found damaged, or is no longer. */
    private readonly onChange: (hash: string, isSound: boolean) => void,
  ) {
    super(home.path('blobs'));
    const stored = home.readCache(FILE, z.record(z.string(), verdictSchema));
    this.verdicts = new Map(Object.entries(stored ?? {}));
  }

  /** As far as is known, without a look at the file. */
  isDamaged(hash: string): boolean {
    return this.verdicts.get(hash)?.is_sound === false;
  }

  /** Of files that should be here, those that are missing or have other content. */
  async findDamaged(files: readonly BlobRef[], signal?: AbortSignal): Promise<BlobRef[]> {
    try {
      for (const { hash } of files) {
        // A second time if it changed meanwhile. Some network drives show other times at each look.
        for (let tries = 0; tries < 2 && !this.isJudged(hash); tries++)
          await unlessAborted(this.judge(hash), signal);
      }
    } finally {
      // A peer asks for hundreds of files one by one, and each save writes every verdict.
      if (files.length > 1 || performance.now() - this.savedAtMs > SAVE_INTERVAL_MS) this.save();
    }
    return files.filter(({ hash }) => this.isDamaged(hash));
  }

  override async read(hash: string): Promise<Buffer> {
    const stamp = this.stampOf(hash);
    try {
      const bytes = await super.read(hash);
      if (this.isDamaged(hash)) this.note(hash, true, stamp);
      return bytes;
    } catch (error) {
      if (isDamage(error)) this.note(hash, false, stamp);
      throw error;
    }
  }

  /** Forgets all other files. */
  keepOnly(hashes: ReadonlySet<string>): void {
    for (const hash of this.verdicts.keys()) {
      if (hashes.has(hash)) continue;
      this.verdicts.delete(hash);
      this.isSaved = false;
    }
    this.save();
  }

  save(): void {
    if (!this.isSaved) this.home.writeCache(FILE, Object.fromEntries(this.verdicts));
    this.savedAtMs = performance.now();
    this.isSaved = true;
  }

  protected override async moveIn(file: string, hash: string): Promise<void> {
    await super.moveIn(file, hash);
    this.note(hash, true, this.stampOf(hash));
  }

  private isJudged(hash: string): boolean {
    const verdict = this.verdicts.get(hash);
    return (
      verdict?.stamp === this.stampOf(hash) && Math.abs(Date.now() - verdict.at_ms) < TRUSTED_MS
    );
  }

  /** Stages that load side by side share the work. */
  private judge(hash: string): Promise<void> {
    const stamp = this.stampOf(hash);
    const hashing =
      this.hashing.get(hash) ??
      this.isSound(hash)
        .then((isSound) => this.note(hash, isSound, stamp))
        .finally(() => this.hashing.delete(hash));
    this.hashing.set(hash, hashing);
    return hashing;
  }

  /** A verdict on a file that has been replaced meanwhile is dropped. */
  private note(hash: string, isSound: boolean, stamp: string): void {
    if (stamp !== this.stampOf(hash)) return;
    const isNews = this.isDamaged(hash) === isSound;
    this.verdicts.set(hash, { stamp, at_ms: Date.now(), is_sound: isSound });
    this.isSaved = false;
    if (isNews) this.onChange(hash, isSound);
  }

  /** A program can set a file's mtime back, but not its ctime. */
  private stampOf(hash: string): string {
    const stats = fs.statSync(this.pathOf(hash), { bigint: true, throwIfNoEntry: false });
    return stats ? [stats.size, stats.mtimeNs, stats.ctimeNs].join(' ') : 'missing';
  }
}

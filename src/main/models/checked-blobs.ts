import { createHash } from 'node:crypto';
import { EventEmitter } from 'node:events';
import fs from 'node:fs';
import { z } from 'zod';
import { StagecoachError } from '../../shared/errors.ts';
import { MIB } from '../../shared/sizes.ts';
import { unlessAborted } from '../../shared/waiting.ts';
import type { Home } from '../home/home.ts';
import { Blobs, isDamage } from './blobs.ts';
import type { BlobRef } from './manifest.ts';

const FILE = 'checked.json';
/** Hashing this much holds the event loop for a millisecond or two. */
const PIECE_BYTES = MIB;
const SAVE_INTERVAL_MS = 1_000;

/** The result of hashing a file. `stamp` is the file's size and times at that moment. */
const verdictSchema = z.object({ stamp: z.string(), at_ms: z.number(), is_sound: z.boolean() });
type Verdict = z.infer<typeof verdictSchema>;

export function modelDamaged(name: string, hash: string): StagecoachError {
  return new StagecoachError(
    'file_damaged',
    `"${name}" has a damaged or missing file, blobs/${hash}, and no member's copy could be had.`,
    'Add the model again, which mends it. If it is shared, bringing a PC that has it online does too.',
  );
}

type Pause = () => Promise<void> | undefined;

interface Events {
  /** These files are about to be used without hashing, because their sizes and times are unchanged. */
  trusted: [files: readonly BlobRef[]];
  /** `wasTrusted` is true if a later recheck found the damage, so the file may be in use already. */
  damaged: [hash: string, wasTrusted: boolean];
}

/** A home's blobs, and which are damaged. */
export class CheckedBlobs extends Blobs {
  readonly events = new EventEmitter<Events>();
  private readonly closing = new AbortController();
  /** Kept for the next file: a buffer for each would pile up to 30 MiB before they are collected. */
  private spareBuffer: Buffer | undefined;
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

  /** The time since a file was hashed: Infinity if it has changed since, 0 if it is not stored. */
  verdictAgeMs(hash: string): number {
    const verdict = this.verdicts.get(hash);
    if (!verdict) return 0;
    return this.isJudged(hash) ? Math.abs(Date.now() - verdict.at_ms) : Infinity;
  }

  /**
   * Of files that should be here, those that are missing or known to have other content. Only those
   * that have changed since they were last hashed are read.
   */
  async findDamaged(files: readonly BlobRef[], signal?: AbortSignal): Promise<BlobRef[]> {
    const trusted: BlobRef[] = [];
    try {
      for (const file of files) {
        const { hash } = file;
        let tries = 0;
        // Once more if it changed while being hashed, but no more: on some network drives it always does.
        for (; tries < 2 && !this.isJudged(hash); tries++)
          await unlessAborted(this.judge(hash), signal);
        if (tries === 0) trusted.push(file);
      }
    } finally {
      // A peer asks for hundreds of files one by one, and each save writes every verdict.
      if (files.length > 1 || performance.now() - this.savedAtMs > SAVE_INTERVAL_MS) this.save();
    }
    if (trusted.length > 0) this.events.emit('trusted', trusted);
    return files.filter(({ hash }) => this.isDamaged(hash));
  }

  /** Hashes a stored file whatever its times say. It waits for `pause` after each piece. */
  async recheck(hash: string, pause?: Pause): Promise<void> {
    if (!this.verdicts.has(hash)) return;
    const stamp = this.stampOf(hash);
    const isSound = await this.isSound(hash, pause);
    // A sweep may have deleted it meanwhile.
    if (this.verdicts.has(hash)) this.note(hash, isSound, stamp, true);
  }

  override async isSound(hash: string, pause?: Pause): Promise<boolean> {
    const buffer = this.spareBuffer ?? Buffer.allocUnsafeSlow(PIECE_BYTES);
    this.spareBuffer = undefined;
    const digest = createHash('sha256');
    let file: fs.promises.FileHandle | undefined;
    try {
      file = await fs.promises.open(this.pathOf(hash));
      for (;;) {
        this.closing.signal.throwIfAborted();
        const { bytesRead } = await file.read(buffer, 0, buffer.length);
        if (bytesRead === 0) return digest.digest('hex') === hash;
        digest.update(buffer.subarray(0, bytesRead));
        await pause?.();
      }
    } catch (error) {
      if (isDamage(error)) return false;
      throw error;
    } finally {
      this.spareBuffer = buffer;
      await file?.close();
    }
  }

  async delete(name: string): Promise<void> {
    if (this.verdicts.delete(name)) this.isSaved = false;
    await fs.promises.rm(this.pathOf(name));
  }

  /** Ends all hashing. */
  close(): void {
    this.closing.abort();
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
    return this.verdicts.get(hash)?.stamp === this.stampOf(hash);
  }

  /** Hashes a file. Stages that load at the same time share one hashing of it. */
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
  private note(hash: string, isSound: boolean, stamp: string, wasTrusted = false): void {
    if (stamp !== this.stampOf(hash)) return;
    const isNews = this.isDamaged(hash) === isSound;
    this.verdicts.set(hash, { stamp, at_ms: Date.now(), is_sound: isSound });
    this.isSaved = false;
    if (isNews) this.onChange(hash, isSound);
    if (isNews && !isSound) this.events.emit('damaged', hash, wasTrusted);
  }

  /** A program can set a file's mtime back, but not its ctime. */
  private stampOf(hash: string): string {
    const stats = fs.statSync(this.pathOf(hash), { bigint: true, throwIfNoEntry: false });
    return stats ? [stats.size, stats.mtimeNs, stats.ctimeNs].join(' ') : 'missing';
  }
}

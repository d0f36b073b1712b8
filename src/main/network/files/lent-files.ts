import fs from 'node:fs';
import { messageOf } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { parseSize } from '../../../shared/sizes.ts';
import { ignore, SerialQueue } from '../../../shared/waiting.ts';
import { diskBytes } from '../../models/blobs.ts';
import type { BlobRef } from '../../models/manifest.ts';
import type { Store } from '../../models/store.ts';
import { UNPACKED_SUFFIX, type Copy } from '../../models/weights/unpacked.ts';
import type { LocalStages } from '../../stages/local-stages.ts';
import { PeerError } from '../peer-errors.ts';

/** The files that one loan needs, whether they have arrived or not. */
interface Hold {
  readonly model: string;
  readonly files: readonly BlobRef[];
  readonly copies?: readonly Copy[];
}

/**
 * Keeps the files that are stored for peers, their unpacked copies and the graphs compiled for them
 * within `lend_disk`. A file that one of the owner's own models also has does not count.
 */
export class LentFiles {
  private readonly holds = new Set<Hold>();
  private readonly turns = new SerialQueue();

  constructor(
    private readonly store: Store,
    private readonly stages: LocalStages,
    private readonly limit: () => string,
    private readonly log: (line: string) => void,
  ) {}

  storedBytes(): number {
    return this.bytesWith(this.store.lentIds(), []) + this.compiledBytes();
  }

  /** What a new loan could store, as far as the limit and the disk itself go. */
  roomBytes(): number {
    const { bavail, bsize } = fs.statfsSync(this.store.blobs.folder);
    const mostBytes = Math.min(this.limitBytes(), bavail * bsize + this.storedBytes());
    return Math.max(Math.floor(mostBytes - this.bytesWith([], [...this.holds])), 0);
  }

  /** Whether `bytes` fit beside the files of the running loans. Other lent files can be deleted. */
  hasRoomFor(bytes: number): boolean {
    return this.bytesWith([], [...this.holds]) + bytes <= this.limitBytes();
  }

  /** Reserves space for a model's files and manifest, or throws. The returned function releases it. */
  hold(model: string, files: readonly BlobRef[]): Promise<() => Promise<void>> {
    const { store } = this;
    return this.turns.run(async () => {
      await store.models();
      const hold = { model, files: [...store.filesOf(model).slice(0, 1), ...files] };
      const holds = [...this.holds, hold];
      if (this.bytesWith([], holds) > this.limitBytes()) await this.deleteIdleCopies();
      this.checkRoom(holds);
      await this.evictFor(holds);
      // The owner's own model is not listed as lent, so that removing it really deletes its files.
      if (!store.sharedEntries().some(({ id }) => store.withEncoder(id).includes(model)))
        await store.rememberLent(model);
      const unpin = await store.pin(hold.files.map(({ hash }) => hash));
      this.holds.add(hold);
      return () => {
        unpin();
        this.holds.delete(hold);
        return this.trim();
      };
    });
  }

  /** The same for the copies that a running loan is about to unpack. */
  async holdCopies(copies: readonly Copy[]): Promise<() => void> {
    if (copies.length === 0) return ignore;
    return this.turns.run(async () => {
      await this.store.models();
      const hold = { model: '', files: [], copies };
      const holds = [...this.holds, hold];
      this.checkRoom(holds);
      await this.evictFor(holds);
      this.holds.add(hold);
      return () => void this.holds.delete(hold);
    });
  }

  /** Deletes files until they fit within the limit, except those that a loan needs. */
  trim(): Promise<void> {
    return this.turns
      .run(async () => {
        if (this.store.lentIds().length === 0 && this.compiledBytes() === 0) return;
        await this.store.models();
        await this.evictFor([...this.holds]);
      })
      .catch((error: unknown) =>
        this.log(`Peers' files could not be deleted: ${messageOf(error)}.`),
      );
  }

  private checkRoom(holds: readonly Hold[]): void {
    const [neededBytes, limitBytes] = [this.bytesWith([], holds), this.limitBytes()];
    if (neededBytes > limitBytes) throw new PeerError('disk_limit', neededBytes, limitBytes);
  }

  /** Copies that no running loan reads are quickly made again, so they keep no loan out. */
  private async deleteIdleCopies(): Promise<void> {
    const { store } = this;
    const idle = new Set(
      store.lentIds().flatMap((id) => store.filesOf(id).map(({ hash }) => hash)),
    );
    const used = [...[...this.holds].flatMap(({ files }) => files), ...this.ownFiles()];
    for (const { hash } of used) idle.delete(hash);
    // Windows refuses while a worker has the file mapped.
    for (const name of copiesAmong(fs.readdirSync(store.blobs.folder), idle))
      await store.blobs.delete(name).catch(ignore);
  }

  /** Deletes lent models first and, if that is not enough, the oldest compiled graphs. */
  private async evictFor(holds: readonly Hold[]): Promise<void> {
    const { store, stages } = this;
    const running = holds.map(({ model }) => model);
    await this.evictModels(holds, this.compiledBytes(running));
    let excessBytes =
      this.bytesWith(store.lentIds(), holds) + this.compiledBytes() - this.limitBytes();
    for (const { folder, bytes } of stages.compiled.lentGraphs()) {
      if (excessBytes <= 0) return;
      await stages.compiled.delete(folder);
      excessBytes -= bytes;
    }
  }

  private compiledBytes(ids?: readonly string[]): number {
    return sum(this.stages.compiled.lentGraphs(ids).map(({ bytes }) => bytes));
  }

  /** Deletes the models that were lent longest ago first, and unused blocks of running models last. */
  private async evictModels(holds: readonly Hold[], compiledBytes: number): Promise<void> {
    const { store } = this;
    const isHeld = (id: string): boolean => holds.some(({ model }) => model === id);
    const kept = store.lentIds().toSorted((a, b) => Number(isHeld(a)) - Number(isHeld(b)));
    const goalBytes = Math.max(this.limitBytes() - compiledBytes, this.bytesWith([], holds));
    const evicted: string[] = [];
    while (this.bytesWith(kept, holds) > goalBytes) evicted.push(...kept.splice(0, 1));
    if (evicted.length === 0) return;
    const unpin = await store.pin(holds.flatMap(({ files }) => files.map(({ hash }) => hash)));
    try {
      store.forgetLent(evicted);
      await store.sweep();
      for (const id of evicted.filter(isHeld)) await store.rememberLent(id);
      await this.stages.sweep();
    } finally {
      unpin();
    }
  }

  /** The bytes that are stored of these models, and of all files in `holds`, with their unpacked copies. */
  private bytesWith(ids: readonly string[], holds: readonly Hold[]): number {
    const { store } = this;
    // A file that has partly arrived counts in full.
    const names = ids.length + holds.length > 0 ? fs.readdirSync(store.blobs.folder) : [];
    const stored = new Set(names.map((name) => name.slice(0, 64)));
    const files = [
      ...ids.flatMap((id) => store.filesOf(id)).filter(({ hash }) => stored.has(hash)),
      ...holds.flatMap((hold) => hold.files),
    ];
    if (files.length === 0) return 0;
    const sizes = new Map<string, number>();
    for (const { hash, bytes } of files) sizes.set(hash, Math.max(sizes.get(hash) ?? 0, bytes));
    for (const { hash } of this.ownFiles()) sizes.delete(hash);
    const copies = new Map<string, number>();
    for (const name of copiesAmong(names, sizes))
      copies.set(name, fs.statSync(store.blobs.pathOf(name), { throwIfNoEntry: false })?.size ?? 0);
    for (const { name, bytes } of holds.flatMap((hold) => hold.copies ?? []))
      if (sizes.has(name.slice(0, 64))) copies.set(name, bytes);
    return sum(sizes.values()) + sum(copies.values());
  }

  private ownFiles(): BlobRef[] {
    const { store } = this;
    return store.entries().flatMap(({ id, borrowed }) => (borrowed ? [] : store.filesOf(id)));
  }

  private limitBytes(): number {
    return parseSize(this.limit(), diskBytes(this.store.blobs.folder)) ?? 0;
  }
}

function copiesAmong(names: readonly string[], hashes: Pick<Set<string>, 'has'>): string[] {
  return names.filter((name) => name.endsWith(UNPACKED_SUFFIX) && hashes.has(name.slice(0, 64)));
}

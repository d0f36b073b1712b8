import { setMaxListeners } from 'node:events';
import { asStagecoachError, codeOf, StagecoachError } from '../../../shared/errors.ts';
import { raiseHeapLimit } from '../../../shared/heap-limit.ts';
import { ignore, unlessAborted } from '../../../shared/waiting.ts';
import type { Speeds } from '../../machine/speeds.ts';
import type { AdapterWatch } from '../../models/adapter.ts';
import { checkFreeSpace } from '../../models/blobs.ts';
import { modelDamaged } from '../../models/checked-blobs.ts';
import { readBlock } from '../../models/compose.ts';
import { blobsOfBlocks, totalBytes, type BlobRef, type Model } from '../../models/manifest.ts';
import { blocksOf, filesOfPart, type BlockRange, type Part } from '../../models/part.ts';
import { checkPeerGraph } from '../../models/peer-graph.ts';
import type { Store } from '../../models/store.ts';
import type { OnlinePeer } from '../peers.ts';
import { Fetcher, type Watch } from './fetcher.ts';

/** The most peers to download from at once, since each needs a link. */
const MAX_SOURCES = 6;
/** While one file is flushed to the disk, the others keep the link busy. */
const FILES_PER_SOURCE = 8;
/** How often arrived files are recorded, which rewrites the list of models. A crash loses the rest. */
const NOTE_INTERVAL_MS = 500;

interface Source {
  readonly peer: OnlinePeer;
  readonly has: (hash: string) => boolean;
}

interface Members {
  contacted(): Promise<void>;
  survey(): Promise<OnlinePeer[]>;
}

/** The files that one call fetches. Its sources take them from `waiting` in turn. */
interface Download extends Watch {
  readonly model: Model;
  readonly waiting: Set<BlobRef>;
  /** The hashes of the files that have arrived since the store was last told, at `notedAtMs`. */
  readonly arrived: string[];
  notedAtMs: number;
  failure?: StagecoachError;
}

/** Downloads missing or damaged files of a model, from all the members that have them at once. */
export class Supply {
  /** The running downloads by hash, so that two stages which need one file fetch it once. */
  private readonly arriving = new Map<string, Promise<void>>();

  constructor(
    private readonly store: Store,
    private readonly members: () => Members,
    private readonly speeds: Speeds,
  ) {}

  /** A private model's file counts as missing: knowing a hash must not be enough to use it. */
  missing(files: readonly BlobRef[]): BlobRef[] {
    return files.filter(
      (file) => !this.store.isShareable(file.hash) || !this.store.blobs.has(file),
    );
  }

  /** A watch for fetching these files, which tells its listener how far that has come. */
  reporting(
    { name }: Model,
    files: readonly BlobRef[],
    { signal, onProgress }: AdapterWatch,
  ): Watch {
    const total = totalBytes(this.missing(files));
    let done = 0;
    const onBytes = (count: number): void => {
      done = Math.min(done + count, total);
      onProgress?.({ text: `Fetching ${name}`, done_bytes: done, total_bytes: total });
    };
    return { signal, onBytes };
  }

  /** Keeps a part's files on the disk until the returned function is called. */
  pin({ manifest }: Model, part: BlockRange): Promise<() => void> {
    return this.store.pin(filesOfPart(manifest, part).map(({ hash }) => hash));
  }

  /** Gets what a part needs, and throws unless its graphs are fit to run here. */
  async providePart(model: Model, part: Part, watch: Watch): Promise<void> {
    const blocks = blocksOf(model.manifest, part);
    // The graphs are checked first, so that no weights are fetched for a graph that is refused.
    const graphs = blocks.map(({ graph }) => graph);
    await this.provide(model, graphs, watch);
    for (const block of blocks) checkPeerGraph(await readBlock(this.store.blobs, block), block);
    await this.provide(model, filesOfPart(model.manifest, part), watch);
  }

  async provide(model: Model, files: readonly BlobRef[], watch: Watch): Promise<void> {
    const { store } = this;
    const stored = files.filter(
      ({ hash }) => store.isShareable(hash) || store.blobs.isDamaged(hash),
    );
    await store.blobs.findDamaged(stored, watch.signal);
    await this.fetch(model, this.missing(files), watch);
  }

  /** Replaces damaged files of a model that was added here. Peers are never asked for a private one. */
  async mend(model: Model, files: readonly BlobRef[], watch: Watch): Promise<void> {
    const damaged = await this.store.blobs.findDamaged(files, watch.signal);
    if (damaged[0] && model.isPrivate) throw modelDamaged(model.name, damaged[0].hash);
    await this.fetch(model, damaged, watch);
  }

  private async fetch(model: Model, missing: readonly BlobRef[], watch: Watch): Promise<void> {
    const { store, speeds } = this;
    if (missing.length === 0) return;
    checkFreeSpace(store.blobs.folder, totalBytes(missing));
    setMaxListeners(0, watch.signal);
    const download: Download = {
      ...watch,
      model,
      waiting: new Set(missing),
      arrived: [],
      notedAtMs: 0,
    };
    const unpin = await store.pin(missing.map(({ hash }) => hash));
    const startMs = performance.now();
    const restoreHeapLimit = raiseHeapLimit();
    try {
      let sources = await this.sourcesOf(model);
      // A host that has just started waits for the others only if it needs them.
      if (!missing.every(({ hash }) => sources.some(({ has }) => has(hash)))) {
        await unlessAborted(this.members().contacted(), watch.signal);
        sources = await this.sourcesOf(model);
      }
      while (download.waiting.size > 0) {
        const useful = sources.filter(({ has }) =>
          [...download.waiting].some(({ hash }) => has(hash)),
        );
        if (useful.length === 0) {
          const damaged = [...download.waiting].find(({ hash }) => store.blobs.isDamaged(hash));
          throw damaged ? modelDamaged(model.name, damaged.hash) : unavailable(download);
        }
        const drawn = useful.slice(0, MAX_SOURCES);
        const results = await Promise.allSettled(
          drawn.map((source) => this.drain(source, download)),
        );
        const ownFailure = results.find((result) => result.status === 'rejected');
        if (ownFailure) throw ownFailure.reason;
        // Sources that have not failed stay, to take over the files of those that have.
        const failed = drawn.filter((_, index) => !(results[index] as { value: boolean }).value);
        sources = sources.filter((source) => !failed.includes(source));
      }
      speeds.note('network', totalBytes(missing), 1, (performance.now() - startMs) / 1000);
    } finally {
      // The note comes last, since it fails on a full disk. No sweep can run between these calls.
      unpin();
      restoreHeapLimit();
      store.noteFetched(download.arrived);
    }
  }

  private async sourcesOf({ id, manifest }: Model): Promise<Source[]> {
    const ofBlocks = new Set(blobsOfBlocks(manifest.blocks).map(({ hash }) => hash));
    const peers = (await this.members().survey()).toSorted(
      (a, b) => Number(a.isBanned) - Number(b.isBanned) || a.rttMs - b.rttMs,
    );
    return peers.flatMap((peer) => {
      const holding = peer.advert.models.find((model) => model.id === id);
      if (!holding) return [];
      const blocks = holding.blocks.flatMap(([start, end]) => manifest.blocks.slice(start, end));
      const stored = new Set(blobsOfBlocks(blocks).map(({ hash }) => hash));
      return { peer, has: (hash: string) => stored.has(hash) || !ofBlocks.has(hash) };
    });
  }

  /** Fetches waiting files from one source. False if the source failed; throws if this host did. */
  private async drain({ peer, has }: Source, download: Download): Promise<boolean> {
    const { waiting, signal } = download;
    let isSound = true;
    const noteFailure = (error: unknown): void => {
      signal.throwIfAborted();
      const failure = asStagecoachError(error);
      if (failure.code === 'lease_refused' || failure.code === 'disk_full') throw failure;
      if (codeOf(failure) === 'peer_failed') peer.blame(failure);
      download.failure ??= failure;
      isSound = false;
    };
    const link = await unlessAborted(peer.link(), signal).catch(noteFailure);
    if (!link) return false;
    const fetcher = new Fetcher(link, download.model.id);
    const takeFiles = async (): Promise<void> => {
      for (const file of waiting) {
        if (!isSound) return;
        if (!has(file.hash)) continue;
        waiting.delete(file);
        await this.receive(fetcher, file, download).catch((error: unknown) => {
          waiting.add(file);
          noteFailure(error);
        });
      }
    };
    const lanes = await Promise.allSettled(Array.from({ length: FILES_PER_SOURCE }, takeFiles));
    for (const lane of lanes) if (lane.status === 'rejected') throw lane.reason;
    return isSound;
  }

  private async receive(fetcher: Fetcher, file: BlobRef, download: Download): Promise<void> {
    for (let other; (other = this.arriving.get(file.hash));) {
      const hasArrived = other.then(() => true, ignore);
      if (await unlessAborted(hasArrived, download.signal))
        return void download.arrived.push(file.hash);
    }
    const stored = fetcher
      .store(this.store.blobs, file, download)
      .finally(() => this.arriving.delete(file.hash));
    this.arriving.set(file.hash, stored);
    await stored;
    download.arrived.push(file.hash);
    if (performance.now() - download.notedAtMs < NOTE_INTERVAL_MS) return;
    download.notedAtMs = performance.now();
    this.store.noteFetched(download.arrived.splice(0));
  }
}

function unavailable({ model, waiting, failure }: Download): StagecoachError {
  return new StagecoachError(
    'download_failed',
    `${waiting.size} files of "${model.name}" could not be had from any member. ${failure?.message ?? ''}`.trim(),
    failure?.code === 'forbidden' ? failure.remedy : 'Bring a PC that has the model online.',
  );
}

import { setMaxListeners } from 'node:events';
import v8 from 'node:v8';
import { asStagecoachError, codeOf, StagecoachError } from '../../../shared/errors.ts';
import { ignore, unlessAborted } from '../../../shared/waiting.ts';
import type { Speeds } from '../../machine/speeds.ts';
import { modelDamaged } from '../../models/checked-blobs.ts';
import { readBlock } from '../../models/compose.ts';
import { checkFreeSpace } from '../../models/disk-space.ts';
import { blobsOfBlocks, totalBytes, type BlobRef, type Model } from '../../models/manifest.ts';
import { blocksOf, filesOfPart, type Part } from '../../models/part.ts';
import { checkPeerGraph } from '../../models/peer-graph.ts';
import type { Store } from '../../models/store.ts';
import type { OnlinePeer } from '../peers.ts';
import { Fetcher, type Watch } from './fetcher.ts';

let transfers = 0;

/** Each costs a link. */
const MAX_SOURCES = 6;
/** While one file is flushed to the disk, the others keep the link busy. */
const FILES_PER_SOURCE = 8;
/** What a crash can lose of a transfer. Each note rewrites the list of models. */
const NOTE_INTERVAL_MS = 500;

interface Source {
  readonly peer: OnlinePeer;
  readonly has: (hash: string) => boolean;
}

interface Members {
  contacted(): Promise<void>;
  survey(): Promise<OnlinePeer[]>;
}

/** One call's files, as its sources take them in turn. */
interface Order extends Watch {
  readonly model: Model;
  readonly waiting: Set<BlobRef>;
  /** Those that the store has yet to hear of, since `notedAtMs`. */
  readonly arrived: string[];
  notedAtMs: number;
  failure?: StagecoachError;
}

/** Brings peers' models' files, and copies of damaged ones, from all the members that have them. */
export class Supply {
  /** By hash: two stages may need the same file. */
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

  /** Keeps a part's files on the disk until the returned function is called. */
  pin({ manifest }: Model, part: Part): Promise<() => void> {
    return this.store.pin(filesOfPart(manifest, part).map(({ hash }) => hash));
  }

  /** Gets what a part needs, and throws unless its graphs are fit to run here. */
  async providePart(model: Model, part: Part, watch: Watch): Promise<void> {
    const blocks = blocksOf(model.manifest, part);
    // The graphs first, so that a refused one costs no weights.
    await this.provide(
      model,
      blocks.map(({ graph }) => graph),
      watch,
    );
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

  /** Checks files of a model that was added here. No peer is asked for those of a private one. */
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
    const order: Order = { ...watch, model, waiting: new Set(missing), arrived: [], notedAtMs: 0 };
    const unpin = await store.pin(missing.map(({ hash }) => hash));
    const startMs = performance.now();
    const undoRoomy = makeHeapRoomy();
    try {
      let sources = await this.sourcesOf(model);
      // A host that has just started waits for the others only if it needs them.
      if (!missing.every(({ hash }) => sources.some(({ has }) => has(hash)))) {
        await unlessAborted(this.members().contacted(), watch.signal);
        sources = await this.sourcesOf(model);
      }
      while (order.waiting.size > 0) {
        const useful = sources.filter(({ has }) =>
          [...order.waiting].some(({ hash }) => has(hash)),
        );
        if (useful.length === 0) {
          const damaged = [...order.waiting].find(({ hash }) => store.blobs.isDamaged(hash));
          throw damaged ? modelDamaged(model.name, damaged.hash) : unavailable(order);
        }
        const drawn = useful.slice(0, MAX_SOURCES);
        const results = await Promise.allSettled(drawn.map((source) => this.drain(source, order)));
        const ownFailure = results.find((result) => result.status === 'rejected');
        if (ownFailure) throw ownFailure.reason;
        // One that has not failed may yet be needed for what another gave back.
        const failed = drawn.filter((_, index) => !(results[index] as { value: boolean }).value);
        sources = sources.filter((source) => !failed.includes(source));
      }
      speeds.note('network', totalBytes(missing), 1, (performance.now() - startMs) / 1000);
    } finally {
      // In this order, since the note fails on a full disk. No sweep can come between them.
      unpin();
      undoRoomy();
      store.noteFetched(order.arrived);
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

  /** Takes waiting files from one source. False if that failed; throws if this host did. */
  private async drain({ peer, has }: Source, order: Order): Promise<boolean> {
    const { waiting, signal } = order;
    let isSound = true;
    const noteFailure = (error: unknown): void => {
      signal.throwIfAborted();
      const failure = asStagecoachError(error);
      if (failure.code === 'lease_refused' || failure.code === 'disk_full') throw failure;
      if (codeOf(failure) === 'peer_failed') peer.blame(failure);
      order.failure ??= failure;
      isSound = false;
    };
    const link = await unlessAborted(peer.link(), signal).catch(noteFailure);
    if (!link) return false;
    const fetcher = new Fetcher(link, order.model.id);
    const takeFiles = async (): Promise<void> => {
      for (const file of waiting) {
        if (!isSound) return;
        if (!has(file.hash)) continue;
        waiting.delete(file);
        await this.receive(fetcher, file, order).catch((error: unknown) => {
          waiting.add(file);
          noteFailure(error);
        });
      }
    };
    const lanes = await Promise.allSettled(Array.from({ length: FILES_PER_SOURCE }, takeFiles));
    for (const lane of lanes) if (lane.status === 'rejected') throw lane.reason;
    return isSound;
  }

  private async receive(fetcher: Fetcher, file: BlobRef, order: Order): Promise<void> {
    for (let other; (other = this.arriving.get(file.hash));) {
      const hasArrived = await unlessAborted(
        other.then(() => true, ignore),
        order.signal,
      );
      if (hasArrived) return void order.arrived.push(file.hash);
    }
    const stored = fetcher
      .store(this.store.blobs, file, order)
      .finally(() => this.arriving.delete(file.hash));
    this.arriving.set(file.hash, stored);
    await stored;
    order.arrived.push(file.hash);
    if (performance.now() - order.notedAtMs < NOTE_INTERVAL_MS) return;
    order.notedAtMs = performance.now();
    this.store.noteFetched(order.arrived.splice(0));
  }
}

function unavailable({ model, waiting, failure }: Order): StagecoachError {
  return new StagecoachError(
    'download_failed',
    `${waiting.size} files of "${model.name}" could not be had from any member. ${failure?.message ?? ''}`.trim(),
    failure?.code === 'forbidden' ? failure.remedy : 'Bring a PC that has the model online.',
  );
}

/**
 * V8 counts a transfer's dead buffers against a small heap's limit, and so marks the whole heap after
 * every 15 MiB: half of a receiver's time. This lifts the limit, by about 50 MiB, until it is undone.
 */
function makeHeapRoomy(): () => void {
  if (transfers++ === 0) v8.setFlagsFromString('--heap-growing-percent=400');
  return () => {
    if (--transfers === 0) v8.setFlagsFromString('--heap-growing-percent=0');
  };
}

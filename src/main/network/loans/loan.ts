import { asStagecoachError, type StagecoachError } from '../../../shared/errors.ts';
import { onAbort } from '../../../shared/waiting.ts';
import type { Blobs } from '../../models/blobs.ts';
import { readBlock } from '../../models/compose.ts';
import { blobsOfBlocks, totalBytes, type BlobRef, type Model } from '../../models/manifest.ts';
import { blocksOf, namedStageOf, type Part } from '../../models/part.ts';
import { checkPeerGraph } from '../../models/peer-graph.ts';
import type { LocalStage } from '../../stages/local-stage.ts';
import type { Berth } from '../../stages/stage.ts';
import type { LentFiles } from '../files/lent-files.ts';
import type { Fetcher } from '../files/transfer.ts';

interface Supply {
  readonly fetcher: Fetcher;
  readonly blobs: Blobs;
  readonly files: LentFiles;
}

/** A stage that this host runs for peers: fetched, checked, loaded, and shared by their leases. */
export class Loan {
  stage: LocalStage | undefined;
  fetchedBytes = 0;
  neededBytes = 0;
  leases = 0;
  /** Resolves once its files may be fetched and stored here. */
  readonly accepted: Promise<void>;
  private readonly ending = new AbortController();
  private readonly prepared: Promise<void>;
  private releaseFiles: (() => Promise<void>) | undefined;
  private calls = 0;
  private lastUsedMs = 0;

  constructor(
    readonly model: Model,
    readonly part: Part,
    readonly berth: Berth<LocalStage>,
    private readonly supply: Supply,
  ) {
    this.accepted = this.accept();
    this.prepared = this.accepted
      .then(() => this.prepare())
      .catch((error: unknown) => this.ending.abort(asStagecoachError(error)));
  }

  /** Aborts with the reason that the stage could not start, or has stopped. */
  get ended(): AbortSignal {
    return this.ending.signal;
  }

  get unusedMs(): number {
    return this.stage && this.calls === 0 ? performance.now() - this.lastUsedMs : 0;
  }

  /** Runs a requester's call. Its seconds leave out the wait behind other requesters' calls. */
  async use<Result>(call: () => Promise<Result>): Promise<{ result: Result; seconds: number }> {
    const startMs = performance.now();
    this.calls += 1;
    try {
      const result = await call();
      return { result, seconds: (performance.now() - Math.max(startMs, this.lastUsedMs)) / 1000 };
    } finally {
      this.calls -= 1;
      this.lastUsedMs = performance.now();
    }
  }

  async close(reason: StagecoachError): Promise<void> {
    this.ending.abort(reason);
    await Promise.all([this.berth.close(), this.prepared]);
    await this.releaseFiles?.();
  }

  private files(): BlobRef[] {
    const { manifest } = this.model;
    const { example_inputs: inputs, example_outputs: outputs } =
      namedStageOf(manifest, this.part) ?? {};
    return [
      ...blobsOfBlocks(blocksOf(manifest, this.part)),
      ...[inputs ?? [], outputs ?? []].flat(),
    ];
  }

  private async accept(): Promise<void> {
    const { fetcher, blobs, files } = this.supply;
    this.neededBytes = totalBytes(this.files().filter((blob) => !blobs.has(blob)));
    if (this.neededBytes > 0) await fetcher.checkAllowed();
    this.releaseFiles = await files.hold(this.model.id, this.files());
  }

  private async prepare(): Promise<void> {
    const { fetcher, blobs } = this.supply;
    const blocks = blocksOf(this.model.manifest, this.part);
    const fetchMissing = async (files: readonly BlobRef[]): Promise<void> => {
      for (const blob of files) {
        if (blobs.has(blob)) continue;
        await fetcher.fetch(
          this.model.id,
          blob,
          this.ended,
          (count) => (this.fetchedBytes += count),
        );
      }
    };
    // The graphs first, so that a refused one costs no weights.
    await fetchMissing(blocks.map(({ graph }) => graph));
    for (const block of blocks) checkPeerGraph(await readBlock(blobs, block), block);
    await fetchMissing(this.files());
    this.ended.throwIfAborted();
    const stage = await this.berth.open();
    onAbort(stage.ended, () => void stage.failure.then((reason) => this.ending.abort(reason)));
    this.stage = stage;
    this.lastUsedMs = performance.now();
  }
}

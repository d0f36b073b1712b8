import { asStagecoachError, type StagecoachError } from '../../shared/errors.ts';
import { onAbort } from '../../shared/waiting.ts';
import { readBlock } from '../models/compose.ts';
import { checkFreeSpace } from '../models/disk-space.ts';
import { blobsOfBlocks, totalBytes, type BlobRef, type Model } from '../models/manifest.ts';
import { blocksOf, namedStageOf, type Part } from '../models/part.ts';
import { checkPeerGraph } from '../models/peer-graph.ts';
import type { LocalStage } from '../stages/local-stage.ts';
import type { Berth } from '../stages/stage.ts';
import { fetchBlob, type Fetch } from './transfer.ts';

/** A stage that this host runs for peers: fetched, checked, loaded, and shared by their leases. */
export class Loan {
  stage: LocalStage | undefined;
  fetchedBytes = 0;
  neededBytes = 0;
  leases = 0;
  lastUsedMs = performance.now();
  private readonly ending = new AbortController();
  private readonly prepared: Promise<void>;

  constructor(
    readonly model: Model,
    readonly part: Part,
    readonly berth: Berth<LocalStage>,
    fetch: Omit<Fetch, 'signal'>,
  ) {
    this.prepared = this.prepare({ ...fetch, signal: this.ended }).catch((error: unknown) => {
      this.ending.abort(asStagecoachError(error));
    });
  }

  /** Aborts with the reason that the stage could not start, or has stopped. */
  get ended(): AbortSignal {
    return this.ending.signal;
  }

  async close(reason: StagecoachError): Promise<void> {
    this.ending.abort(reason);
    await Promise.all([this.berth.close(), this.prepared]);
  }

  private async prepare(fetch: Fetch): Promise<void> {
    const blocks = blocksOf(this.model.manifest, this.part);
    const { example_inputs: inputs, example_outputs: outputs } =
      namedStageOf(this.model.manifest, this.part) ?? {};
    const files = [...blobsOfBlocks(blocks), ...[inputs ?? [], outputs ?? []].flat()];
    this.neededBytes = totalBytes(files.filter((blob) => !fetch.blobs.has(blob)));
    checkFreeSpace(fetch.blobs.folder, this.neededBytes);
    const fetchMissing = async (blobs: readonly BlobRef[]): Promise<void> => {
      for (const blob of blobs) {
        if (!fetch.blobs.has(blob))
          await fetchBlob(fetch, blob, (count) => (this.fetchedBytes += count));
      }
    };
    // The graphs first, so that a refused one costs no weights.
    await fetchMissing(blocks.map(({ graph }) => graph));
    for (const block of blocks) checkPeerGraph(await readBlock(fetch.blobs, block), block);
    await fetchMissing(files);
    const stage = await this.berth.open();
    onAbort(stage.ended, () => void stage.failure.then((reason) => this.ending.abort(reason)));
    this.stage = stage;
  }
}

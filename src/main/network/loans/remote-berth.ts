import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { z } from 'zod';
import { asStagecoachError, codeOf, StagecoachError } from '../../../shared/errors.ts';
import { FrameStream } from '../../../shared/protocol/frame-stream.ts';
import type { Progress } from '../../../shared/status.ts';
import { ignore, onAbort, settlesWithin, unlessAborted } from '../../../shared/waiting.ts';
import type { Blobs } from '../../models/blobs.ts';
import { readBlock } from '../../models/compose.ts';
import type { Model } from '../../models/manifest.ts';
import { blocksOf, type Part } from '../../models/part.ts';
import { checkPeerGraph, checkPeerManifest } from '../../models/peer-graph.ts';
import type { Berth, Stage } from '../../stages/stage.ts';
import { WORKER_WAITS } from '../../stages/worker.ts';
import type { Link } from '../links/links.ts';
import { END_LEASE, LEASE, LEASE_LIFETIME_MS, MAX_PEER_TENSOR_BYTES, RENEW } from '../methods.ts';
import { peerFailed, printable } from '../peer-errors.ts';
import type { OnlinePeer } from '../peers.ts';
import { RemoteStage } from './remote-stage.ts';

/** Punching a hole can take longer. It goes on, for a later plan. */
const DIAL_WAIT_MS = 8_000;
const LOADING_POLL_MS = 100;
const RENEW_INTERVAL_MS = LEASE_LIFETIME_MS / 10;
const REFRESH_WAIT_MS = 1_000;

type Ready = Extract<z.output<typeof RENEW.reply>, { state: 'ready' }>;

export interface Requester {
  readonly report: (progress: Progress) => void;
  readonly isKept: () => boolean;
  /** With them, a refused graph is checked here too, since the lender does not say what is wrong. */
  readonly blobs?: Blobs;
}

/** A lease on a peer's stage, from the requester's side. */
export class RemoteBerth implements Berth {
  readonly wantsInputs = false;
  readonly reservations = [];
  private readonly lease = randomUUID();
  private readonly closing = new AbortController();
  private granted: Promise<Link> | undefined;
  private link: Link | undefined;
  private opening: Promise<Stage> | undefined;

  constructor(
    private readonly lender: OnlinePeer,
    private readonly model: Model,
    private readonly part: Part,
    private readonly requester: Requester,
  ) {}

  /** Asks for the lease. The peer then fetches and loads the stage. */
  request(): Promise<Link> {
    return (this.granted ??= this.ask().catch((error: unknown) => this.refused(error)));
  }

  open(): Promise<Stage> {
    return (this.opening ??= this.request().then(async (link) => {
      const ready = await this.whenReady(link).catch((error: unknown) => this.refused(error));
      return this.connect(link, ready);
    }));
  }

  async close(): Promise<void> {
    this.closing.abort(
      new StagecoachError('stage_closed', 'The model was unloaded.', 'Try again.'),
    );
    await this.link?.control.request(END_LEASE, { lease: this.lease }).catch(ignore);
  }

  private async ask(): Promise<Link> {
    const { lease, model, part, closing } = this;
    const dialled = unlessAborted(this.lender.link(), closing.signal);
    if (!(await settlesWithin(dialled, DIAL_WAIT_MS))) throw peerFailed('No link comes about.');
    const link = await dialled;
    this.link = link;
    link.usedAtMs = performance.now();
    link.control.watchers += 1;
    onAbort(closing.signal, () => (link.control.watchers -= 1));
    const granted = link.control.request(LEASE, { lease, model: model.id, name: model.name, part });
    // The peer knows a lease only once it has the manifest, so an earlier end found nothing.
    granted.then(() => (closing.signal.aborted ? this.close() : undefined)).catch(ignore);
    await unlessAborted(granted, closing.signal);
    // The route's other peers may take longer to agree than a lease lives.
    const timer = setInterval(() => {
      if (this.opening || closing.signal.aborted) clearInterval(timer);
      else this.renew(link).catch(ignore);
    }, RENEW_INTERVAL_MS).unref();
    return link;
  }

  private renew(link: Link): Promise<z.output<typeof RENEW.reply>> {
    link.usedAtMs = performance.now();
    return link.control.request(RENEW, { lease: this.lease, kept: this.requester.isKept() });
  }

  private async whenReady(link: Link): Promise<Ready> {
    const { signal } = this.closing;
    const { name } = this.lender.advert;
    let last = { fetchedBytes: -1, atMs: 0 };
    for (;;) {
      const reply = await unlessAborted(this.renew(link), signal);
      if (reply.state === 'ready') return reply;
      const { fetched_bytes: done, total_bytes: total } = reply;
      if (done > last.fetchedBytes) last = { fetchedBytes: done, atMs: performance.now() };
      if (performance.now() - last.atMs > WORKER_WAITS.helloMs + WORKER_WAITS.callMs)
        throw peerFailed('It makes no progress loading its stage.');
      this.requester.report(
        done < total
          ? { text: `Sending weights to ${name}`, done_bytes: done, total_bytes: total }
          : { text: `Loading on ${name}` },
      );
      await sleep(LOADING_POLL_MS, undefined, { signal });
    }
  }

  private connect(link: Link, first: Ready): Stage {
    const frames = new FrameStream(link.control.openLeaseStream(this.lease), MAX_PEER_TENSOR_BYTES);
    let { figures } = first;
    let renewing: Promise<void> | undefined;
    const keepAlive = (): Promise<void> =>
      (renewing ??= this.renew(link)
        .then((reply) => void (figures = reply.state === 'ready' ? reply.figures : figures))
        .catch((error: unknown) => frames.close(asStagecoachError(error)))
        .finally(() => (renewing = undefined)));
    const timer = setInterval(() => void keepAlive(), RENEW_INTERVAL_MS);
    const failure = new Promise<unknown>((resolve) => {
      onAbort(frames.ended, () => {
        clearInterval(timer);
        const reason = frames.ended.reason as unknown;
        // A closed stream says nothing, but an ended lease knows why it ended.
        const isKnown = this.closing.signal.aborted || codeOf(reason) !== 'stage_closed';
        resolve(
          isKnown
            ? reason
            : this.renew(link).then(
                () => reason,
                (why: unknown) => why,
              ),
        );
      });
    }).then((reason) => this.fromPeer(reason));
    onAbort(this.closing.signal, () => frames.close(this.closing.signal.reason as StagecoachError));
    const { lender, model, part, lease } = this;
    return new RemoteStage({
      ...{ lender, model, part, lease, link, frames, failure },
      isQuantized: first.quantization !== 'none',
      figures: () => figures,
      refresh: () => settlesWithin(keepAlive(), REFRESH_WAIT_MS).then(ignore),
      fromPeer: (error) => this.fromPeer(error),
    });
  }

  private async refused(error: unknown): Promise<never> {
    const own =
      codeOf(error) === 'graph_refused'
        ? await this.checkGraph().catch((why: unknown) => why)
        : null;
    throw this.fromPeer(codeOf(own) === 'graph_refused' ? own : error);
  }

  private async checkGraph(): Promise<void> {
    const { blobs } = this.requester;
    for (const block of blocksOf(checkPeerManifest(this.model.manifest), this.part))
      if (blobs) checkPeerGraph(await readBlock(blobs, block), block);
  }

  private fromPeer(thrown: unknown): StagecoachError {
    const { code, message, remedy } = printable(asStagecoachError(thrown));
    return new StagecoachError(
      code,
      `On the peer "${this.lender.advert.name}": ${message}`,
      remedy,
    );
  }
}

import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { asStagecoachError, codeOf, StagecoachError } from '../../../shared/errors.ts';
import { Caller } from '../../../shared/protocol/caller.ts';
import { FrameStream } from '../../../shared/protocol/frame-stream.ts';
import { callsOver } from '../../../shared/protocol/stage-calls.ts';
import type { Progress, StageFigures } from '../../../shared/status.ts';
import { ignore, onAbort, settlesWithin, unlessAborted } from '../../../shared/waiting.ts';
import type { Model } from '../../models/manifest.ts';
import type { Part } from '../../models/part.ts';
import { stageStatus, type Berth, type Stage } from '../../stages/stage.ts';
import { WORKER_WAITS } from '../../stages/worker.ts';
import type { Connection } from '../links/connection.ts';
import { END_LEASE, LEASE, LEASE_LIFETIME_MS, MAX_PEER_TENSOR_BYTES, RENEW } from '../methods.ts';
import type { OnlinePeer } from '../peers.ts';
import { workOf } from './work-book.ts';

const LOADING_POLL_MS = 100;
const RENEW_INTERVAL_MS = LEASE_LIFETIME_MS / 10;
const REFRESH_WAIT_MS = 1_000;

/** A lease on a peer's stage, from the requester's side. */
export class RemoteBerth implements Berth {
  readonly wantsInputs = false;
  private readonly lease = randomUUID();
  private readonly closing = new AbortController();
  private opening: Promise<Stage> | undefined;
  private readonly control: Connection;
  private readonly peer: { readonly id: string; readonly name: string };

  constructor(
    private readonly lender: OnlinePeer,
    private readonly model: Model,
    private readonly part: Part,
    private readonly report: (progress: Progress) => void,
  ) {
    this.control = lender.link.control;
    this.peer = { id: lender.id, name: lender.advert.name };
  }

  /** Asks for the lease. The peer then fetches and loads the stage. */
  async request(): Promise<void> {
    const { lease, model, part } = this;
    await this.control
      .request(LEASE, { lease, model: model.id, name: model.name, part })
      .catch((error: unknown) => {
        throw this.fromPeer(error);
      });
  }

  open(): Promise<Stage> {
    this.opening ??= this.whenReady().then(
      (figures) => this.connect(figures),
      (error: unknown) => Promise.reject(this.fromPeer(error)),
    );
    return this.opening;
  }

  async close(): Promise<void> {
    this.closing.abort(
      new StagecoachError('stage_closed', 'The model was unloaded.', 'Try again.'),
    );
    await this.control.request(END_LEASE, { lease: this.lease }).catch(ignore);
  }

  private async whenReady(): Promise<StageFigures> {
    const { signal } = this.closing;
    let last = { fetchedBytes: -1, atMs: 0 };
    for (;;) {
      const reply = await unlessAborted(this.control.request(RENEW, { lease: this.lease }), signal);
      if (reply.state === 'ready') return reply.figures;
      const { fetched_bytes: done, total_bytes: total } = reply;
      if (done > last.fetchedBytes) last = { fetchedBytes: done, atMs: performance.now() };
      if (performance.now() - last.atMs > WORKER_WAITS.helloMs + WORKER_WAITS.callMs) {
        throw new StagecoachError(
          'peer_failed',
          'It makes no progress loading its stage.',
          'Try again.',
        );
      }
      const { name } = this.peer;
      this.report(
        done < total
          ? { text: `Sending weights to ${name}`, done_bytes: done, total_bytes: total }
          : { text: `Loading on ${name}` },
      );
      await sleep(LOADING_POLL_MS, undefined, { signal });
    }
  }

  private connect(first: StageFigures): Stage {
    const { control, lease } = this;
    const frames = new FrameStream(control.openLeaseStream(lease), MAX_PEER_TENSOR_BYTES);
    const caller = new Caller(frames, 2, WORKER_WAITS.callMs);
    let figures = first;
    const renew = async (): Promise<void> => {
      const reply = await control.request(RENEW, { lease });
      if (reply.state === 'ready') figures = reply.figures;
    };
    let renewing: Promise<void> | undefined;
    const keepAlive = (): Promise<void> =>
      (renewing ??= renew()
        .catch((error: unknown) => frames.close(asStagecoachError(error)))
        .finally(() => (renewing = undefined)));
    const timer = setInterval(() => void keepAlive(), RENEW_INTERVAL_MS);
    const failure = new Promise<unknown>((resolve) => {
      onAbort(frames.ended, () => {
        clearInterval(timer);
        // A closed stream says nothing, but an ended lease knows why it ended.
        const isKnown =
          this.closing.signal.aborted || codeOf(frames.ended.reason) === 'lease_refused';
        const asked = isKnown ? Promise.resolve() : renew();
        resolve(
          asked.then(
            () => frames.ended.reason as unknown,
            (reason: unknown) => reason,
          ),
        );
      });
    }).then((reason) => this.fromPeer(reason));
    onAbort(this.closing.signal, () => frames.close(this.closing.signal.reason as StagecoachError));

    const calls = callsOver(async (request, signal) => {
      const startMs = performance.now();
      try {
        const reply = await caller.call(request, signal);
        if (request.op === 'run') {
          const waited = (performance.now() - startMs) / 1000;
          const seconds = z.number().min(0).max(waited).catch(waited).parse(reply.body.run_s);
          this.lender.countUsed(workOf(request, seconds));
        }
        return reply;
      } catch (error) {
        signal?.throwIfAborted();
        throw frames.ended.aborted ? await failure : this.fromPeer(error);
      }
    });
    return {
      ...calls,
      ended: frames.ended,
      failure,
      status: () => stageStatus(this.model, this.part, figures, this.peer),
      refresh: () => settlesWithin(keepAlive(), REFRESH_WAIT_MS).then(ignore),
    };
  }

  private fromPeer(thrown: unknown): StagecoachError {
    const { code, message, remedy } = asStagecoachError(thrown);
    const printable = (text: string): string => text.slice(0, 4000).replace(/[^\P{Cc}\n]/gu, ' ');
    return new StagecoachError(
      code,
      `On the peer "${this.peer.name}": ${printable(message)}`,
      printable(remedy),
    );
  }
}

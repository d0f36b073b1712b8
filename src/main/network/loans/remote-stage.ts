import { randomUUID } from 'node:crypto';
import { z } from 'zod';
import { findHanded, type StateRange } from '../../../shared/decoder/hand-over.ts';
import { isKv } from '../../../shared/decoder/state.ts';
import type { Step, StepResult } from '../../../shared/decoder/step.ts';
import {
  asStagecoachError,
  codeOf,
  messageOf,
  StagecoachError,
  type ErrorCode,
} from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { Caller, type Request } from '../../../shared/protocol/caller.ts';
import { FrameStream } from '../../../shared/protocol/frame-stream.ts';
import type { Frame } from '../../../shared/protocol/frame.ts';
import { callsOver } from '../../../shared/protocol/stage-calls.ts';
import type { Progress, StageFigures } from '../../../shared/status.ts';
import { valuesOf } from '../../../shared/tensor-values.ts';
import { describeTensor, type Tensor } from '../../../shared/tensor.ts';
import {
  ignore,
  onAbort,
  SerialQueue,
  settlesWithin,
  unlessAborted,
} from '../../../shared/waiting.ts';
import { isQuantized } from '../../models/quantized-blocks.ts';
import type { Adapter } from '../../models/adapter.ts';
import type { Blobs } from '../../models/blobs.ts';
import { readBlock } from '../../models/compose.ts';
import type { Model } from '../../models/manifest.ts';
import { blocksOf, describePart, type Part } from '../../models/part.ts';
import { checkPeerGraph, checkPeerManifest } from '../../models/peer-graph.ts';
import { timed, type Call } from '../../stages/run-times.ts';
import { Stage, unloaded } from '../../stages/stage.ts';
import { WORKER_WAITS } from '../../stages/worker.ts';
import type { Link } from '../links/links.ts';
import {
  ADD_ADAPTER,
  CHAIN_FROM,
  CHAIN_TO,
  DROP_ADAPTER,
  END_LEASE,
  LEASE,
  MAX_PEER_TENSOR_BYTES,
  RENEW,
  RENEW_INTERVAL_MS,
  WAIT_FOR_SLOT,
} from '../methods.ts';
import { fromPeer, PeerError, peerFailed, printable, type Reason } from '../peer-errors.ts';
import type { OnlinePeer } from '../peers.ts';
import { digestOf, narrow, widen, type RunOptions, type WireActivations } from './activations.ts';
import { forwardFailed } from './forwarding.ts';
import { workOf } from './work-book.ts';

/** Punching a hole through two routers can take longer. The dial then goes on, for a later plan. */
const DIAL_WAIT_MS = 8_000;
const REFRESH_WAIT_MS = 1_000;
/** The errors that end a graph's stage. Its other errors may be due to one request's inputs. */
const FATAL_CODES = [
  'worker_failed',
  'stage_closed',
  'device_lost',
  'lease_refused',
  'file_damaged',
];
/** The losses that a peer is blamed for. It is no fault that its owner came back, or that it lacks memory. */
const FAULTS = [
  'peer_failed',
  'worker_failed',
  'bad_frame',
  'stage_closed',
  'runtime_error',
  'file_damaged',
];
const NO_ROOM: readonly Reason[] = ['memory_limit', 'no_spare_memory'];
/** On a better link, converting activations to float16 takes about as long as it saves. */
const SLOW = { rttMs: 5, bytesPerS: 25e6 };
/** Pings of a good link differ by this much. */
const JITTER_MS = 5;

const secondsSchema = z.number().nonnegative().catch(Infinity);

function isFinite(tensor: Tensor): boolean {
  const values = valuesOf(tensor);
  if (!(values instanceof Float32Array)) return true;
  // A callback would take several times as long over a chunk's state.
  for (let index = values.length; index-- > 0;) if (!Number.isFinite(values[index])) return false;
  return true;
}

export interface Requester {
  readonly report: (progress: Progress) => void;
  readonly isKept: () => boolean;
  /** A lender does not say why it refuses a graph. With the files, this host can find that out itself. */
  readonly blobs?: Blobs;
}

/** A stage's results, and its activations exactly as they came over the link. */
export interface Delivery {
  readonly results: StepResult[];
  readonly received: WireActivations;
}

/** A stage on a peer. This is the requester's side of a lease: it asks for it, renews it, and sends the steps. */
export class RemoteStage extends Stage {
  readonly wantsInputs = false;
  readonly reservations = [];
  /** How often it did not get the activations that the lender before it was to forward. */
  forwardFailures = 0;
  /** Whether the lender had no room for it, perhaps because our kernels don't take it there after all. */
  mayLackKernels = false;
  private readonly lease = randomUUID();
  private readonly calls = callsOver((request, signal) => this.counted(request, signal));
  /** One sequence at a time waits at the lender, since a link allows only so many open requests. */
  private readonly slotWaits = new SerialQueue();
  private granted: Promise<void> | undefined;
  private dialled: Link | undefined;
  private lastFigures: StageFigures | undefined;
  private renewing: Promise<unknown> | undefined;
  private send: Call = () => Promise.reject(new RangeError('The stage is not loaded'));
  private isQuantized = false;
  private isSlow: boolean;

  constructor(
    private readonly lender: OnlinePeer,
    model: Model,
    part: Part,
    private readonly requester: Requester,
  ) {
    const { id, advert, isRelayed, rttMs } = lender;
    super(model, part, { id, name: advert.name });
    const bytesPerS = advert.network_bytes_per_s ?? Infinity;
    this.isSlow = isRelayed || rttMs >= SLOW.rttMs || bytesPerS < SLOW.bytesPerS;
  }

  private get link(): Link {
    if (!this.dialled) throw new RangeError('The stage has no link');
    return this.dialled;
  }

  /** Asks for the lease. The peer then fetches and loads the stage. A refusal ends the stage. */
  request(): Promise<void> {
    return (this.granted ??= this.askForLease().catch(async (error: unknown) => {
      throw await this.fail(error);
    }));
  }

  run(inputs: readonly Tensor[], signal?: AbortSignal): Promise<readonly Tensor[]> {
    return this.watched(this.calls.run(inputs, signal), signal);
  }

  claim(sequence: string, position?: number): Promise<number> {
    return this.watched(this.calls.claim(sequence, position), undefined, 'no_free_slot');
  }

  waitForSlot(sequence: string, signal: AbortSignal): Promise<boolean> {
    const request = { lease: this.lease, sequence };
    const turn = this.slotWaits.run(async () => {
      // The sequences behind this one can't get their turn before it, so it asks until it has its own.
      while (
        !signal.aborted &&
        (await this.link.control.request(WAIT_FOR_SLOT, request)).is_waiting
      );
      return true;
    });
    return this.watched(unlessAborted(turn, signal), signal);
  }

  async step(steps: readonly Step[], epoch: number, signal?: AbortSignal): Promise<StepResult[]> {
    return (await this.submit(steps, epoch, {}, signal)()).results;
  }

  release(sequence: string, keeps?: boolean): Promise<void> {
    return this.watched(this.calls.release(sequence, keeps));
  }

  readState(range: StateRange, signal?: AbortSignal): Promise<readonly Tensor[]> {
    const reading = this.calls
      .readState(range, signal)
      .then((tensors) => this.checkState(range, tensors));
    return this.watched(reading, signal, 'no_free_slot');
  }

  writeState(range: StateRange, tensors: readonly Tensor[]): Promise<void> {
    return this.watched(this.calls.writeState(range, tensors), undefined, 'no_free_slot');
  }

  figures(): StageFigures {
    if (!this.lastFigures) throw new RangeError('The stage is not loaded');
    return this.lastFigures;
  }

  async refresh(): Promise<void> {
    await settlesWithin(this.keepAlive(), REFRESH_WAIT_MS);
  }

  /** Has its results go straight to the next stage. False where the way through this host is shorter. */
  async chainTo(next: RemoteStage): Promise<boolean> {
    const { lender, lease, link } = this;
    await next.link.control.request(CHAIN_FROM, { lease: next.lease, peer: lender.id });
    const way = { lease, peer: next.lender.id, next_lease: next.lease };
    const { rtt_ms: rttMs } = await link.control.request(CHAIN_TO, way);
    this.isSlow ||= rttMs >= SLOW.rttMs;
    return rttMs <= 2 * (lender.rttMs + next.lender.rttMs + JITTER_MS);
  }

  /**
   * Sends steps now, and returns a function that waits for their results. In a chain, that function
   * takes this host's copy of the forwarded inputs, so that no peer is blamed for another's bad ones.
   */
  submit(
    steps: readonly Step[],
    epoch: number,
    chain: Pick<RunOptions, 'awaits' | 'forwards'>,
    signal?: AbortSignal,
  ): (forwarded?: WireActivations) => Promise<Delivery> {
    // Float16 keeps 11 bits, and a quantised model's weights have 8 at most.
    const narrows = this.isSlow && this.isQuantized;
    let received: WireActivations = { tensors: [] };
    let digest: unknown;
    const calls = callsOver(async ({ tensors: own = [], ...request }) => {
      const { tensors, narrowed } = narrows ? narrow(own) : { tensors: own, narrowed: undefined };
      const body = { ...request.body, ...chain, narrowed, narrow: narrows || undefined };
      const reply = await this.counted({ ...request, body, tensors }, signal);
      received = { tensors: reply.tensors, narrowed: reply.body.narrowed === true };
      digest = reply.body.digest;
      return { ...reply, tensors: widen(received) };
    });
    const answered = calls.step(steps, epoch);
    answered.catch(ignore);
    const excuse = (chain.awaits ?? chain.forwards) ? 'forward_failed' : undefined;
    return (forwarded) => {
      const expected = forwarded && digestOf(forwarded);
      const checked = answered.then((results) => {
        if (expected && digest !== expected)
          throw forwardFailed('What it computed on is not what this host was sent.');
        results.forEach((result, index) => this.checkResult(result, at(steps, index).length));
        return { results, received };
      });
      return this.watched(checked, signal, excuse);
    };
  }

  protected async load(): Promise<void> {
    await this.request();
    await this.untilReady();
    const { model, part, peer, ended } = this;
    const stream = this.link.control.openLeaseStream(this.lease);
    const frames = new FrameStream(stream, MAX_PEER_TENSOR_BYTES);
    const caller = new Caller(frames, 2, WORKER_WAITS.callMs, fromPeer);
    const stage = describePart(model.manifest, part);
    const site = { model: model.name, stage, device: this.figures().device, peer };
    this.send = timed(site, (request, signal) => caller.call(request, signal));
    onAbort(frames.ended, () => void this.fail(frames.ended.reason));
    onAbort(ended, () => frames.close(unloaded()));
  }

  protected async unload(): Promise<void> {
    await this.dialled?.control.request(END_LEASE, { lease: this.lease }).catch(ignore);
  }

  /** A lender that knows no adapters refuses this, so it is never sent a step that names one. */
  protected async loadAdapter(
    adapter: Adapter,
    onProgress: (progress: Progress) => void,
  ): Promise<() => Promise<void>> {
    const { control } = this.link;
    const asked = { lease: this.lease, adapter: adapter.id, name: adapter.name };
    const unload = async (): Promise<void> => {
      await control.request(DROP_ADAPTER, asked);
    };
    try {
      for (let last = { fetchedBytes: -1, atMs: 0 }; ;) {
        const reply = await unlessAborted(control.request(ADD_ADAPTER, asked), this.ended);
        if (reply.is_ready) return unload;
        const { fetched_bytes: done, total_bytes: total } = reply;
        if (done > last.fetchedBytes) last = { fetchedBytes: done, atMs: performance.now() };
        if (performance.now() - last.atMs > WORKER_WAITS.callMs)
          throw peerFailed('It makes no progress loading an adapter.');
        const text = `Sending ${adapter.name} to ${this.lender.advert.name}`;
        onProgress(done < total ? { text, done_bytes: done, total_bytes: total } : { text });
      }
    } catch (error) {
      unload().catch(ignore);
      // A refusal leaves the stage as it is. If the lease is over, a renewal ends the stage with the reason.
      await this.keepAlive();
      throw this.ended.aborted ? await this.failure : this.onPeer(error);
    }
  }

  protected override fail(thrown: unknown): Promise<StagecoachError> {
    if (this.ended.aborted) return this.failure;
    this.mayLackKernels =
      thrown instanceof PeerError &&
      NO_ROOM.includes(thrown.reason) &&
      this.lender.advert.devices.some((offer) => offer.with_kernels) &&
      isQuantized(this.model.manifest, this.part);
    const explained = this.causeOf(thrown).then((cause) => {
      const error = this.onPeer(cause);
      if (FAULTS.includes(error.code)) this.lender.blame(error);
      return error;
    });
    return this.end(explained);
  }

  private async askForLease(): Promise<void> {
    const { lease, model, part, ended } = this;
    const dialling = unlessAborted(this.lender.link(), ended);
    if (!(await settlesWithin(dialling, DIAL_WAIT_MS))) throw peerFailed('No link comes about.');
    const link = (this.dialled = await dialling);
    link.usedAtMs = performance.now();
    link.control.watchers += 1;
    onAbort(ended, () => (link.control.watchers -= 1));
    const asked = { lease, model: model.id, name: model.name, part };
    const granted = link.control.request(LEASE, {
      ...asked,
      for_adapters: model.forAdapters && true,
    });
    // The peer knows of a lease only once it has the manifest. An `end_lease` before that found nothing.
    granted.then(() => (ended.aborted ? this.unload() : undefined)).catch(ignore);
    await unlessAborted(granted, ended);
    const timer = setInterval(() => void this.keepAlive(), RENEW_INTERVAL_MS).unref();
    onAbort(ended, () => clearInterval(timer));
  }

  /** Reports the lender's progress. The lender holds each reply back until there is some. */
  private async untilReady(): Promise<void> {
    const { name } = this.lender.advert;
    let last = { fetchedBytes: -1, atMs: 0 };
    for (;;) {
      const reply = await unlessAborted(this.renew(last.fetchedBytes), this.ended);
      if (reply.state === 'ready') return;
      const { fetched_bytes: done, total_bytes: total } = reply;
      if (done > last.fetchedBytes) last = { fetchedBytes: done, atMs: performance.now() };
      if (performance.now() - last.atMs > WORKER_WAITS.helloMs + WORKER_WAITS.callMs)
        throw peerFailed('It makes no progress loading its stage.');
      this.requester.report(
        done < total
          ? { text: `Sending weights to ${name}`, done_bytes: done, total_bytes: total }
          : { text: `Loading on ${name}` },
      );
    }
  }

  private keepAlive(): Promise<unknown> {
    return (this.renewing ??= this.renew()
      .catch((error: unknown) => void this.fail(error))
      .finally(() => (this.renewing = undefined)));
  }

  private async renew(seenBytes = -1): Promise<z.output<typeof RENEW.reply>> {
    const { link, lease, requester } = this;
    link.usedAtMs = performance.now();
    const seen = seenBytes >= 0 && { seen_bytes: seenBytes };
    const reply = await link.control.request(RENEW, { lease, kept: requester.isKept(), ...seen });
    if (reply.state === 'loading') return reply;
    this.lastFigures = reply.figures;
    this.isQuantized = reply.quantization !== 'none';
    return reply;
  }

  private async counted(request: Request, signal?: AbortSignal): Promise<Frame> {
    const startMs = performance.now();
    const reply = await this.send(request, signal);
    if (request.op === 'run') {
      const waited = (performance.now() - startMs) / 1000;
      const seconds = Math.min(secondsSchema.parse(reply.body.run_s), waited);
      this.lender.countUsed(workOf(request, seconds));
    }
    return reply;
  }

  /** Throws unless a peer's result could be right. Otherwise the next stage would take the blame. */
  private checkResult({ tensors }: StepResult, length: number): void {
    for (const name of this.layout?.outputs ?? []) {
      const tensor = tensors.find((candidate) => candidate.name === name);
      if (!tensor) throw peerFailed(`Its result lacks "${name}".`);
      if (!this.isWellFormed(tensor, length))
        throw peerFailed(`Its result "${name}" is ${describeTensor(tensor)}.`);
      if (!isFinite(tensor)) throw peerFailed(`Its result "${name}" is not finite.`);
    }
  }

  /** The same for its state. Returns just the tensors that belong to its layers. */
  private checkState({ length, recurrent }: StateRange, tensors: readonly Tensor[]): Tensor[] {
    const wanted = (this.layout?.state ?? []).filter((tensor) => isKv(tensor) || recurrent);
    try {
      const found = wanted.map((tensor) => findHanded(tensors, tensor, length));
      const odd = found.find((tensor) => !isFinite(tensor));
      if (odd) throw new RangeError(`Its state "${odd.name}" is not finite.`);
      return found;
    } catch (error) {
      throw peerFailed(messageOf(error));
    }
  }

  /** Ends the stage if a call fails in a way that a sound stage would not. `excuse` is a code that it may give. */
  private watched<Result>(
    call: Promise<Result>,
    signal?: AbortSignal,
    excuse?: ErrorCode,
  ): Promise<Result> {
    return call.catch(async (thrown: unknown) => {
      signal?.throwIfAborted();
      const { code } = asStagecoachError(thrown);
      // The requester makes a decoder's steps itself, so a sound stage takes every one.
      const isFatal = this.layout ? code !== excuse : FATAL_CODES.includes(code);
      throw isFatal || this.ended.aborted ? await this.fail(thrown) : this.onPeer(thrown);
    });
  }

  /** Finds out more about the two errors that say too little. */
  private async causeOf(error: unknown): Promise<unknown> {
    const { model, part, requester } = this;
    try {
      // A closed stream gives no reason, but renewing an ended lease fails with the reason.
      if (codeOf(error) === 'stage_closed' && this.isLoaded) await this.renew();
      if (codeOf(error) === 'graph_refused' && requester.blobs)
        for (const block of blocksOf(checkPeerManifest(model.manifest), part))
          checkPeerGraph(await readBlock(requester.blobs, block), block);
      return error;
    } catch (cause) {
      return codeOf(error) === 'stage_closed' || codeOf(cause) === 'graph_refused' ? cause : error;
    }
  }

  private onPeer(thrown: unknown): StagecoachError {
    const { code, message, remedy } = printable(asStagecoachError(thrown));
    const where = `On the peer "${this.lender.advert.name}"`;
    return new StagecoachError(code, `${where}: ${message}`, remedy);
  }
}

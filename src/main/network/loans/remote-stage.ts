import { z } from 'zod';
import type { DecoderLayout } from '../../../shared/decoder/layout.ts';
import type { Step, StepResult } from '../../../shared/decoder/step.ts';
import { asStagecoachError, type ErrorCode, type StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { Caller, type Request } from '../../../shared/protocol/caller.ts';
import type { FrameStream } from '../../../shared/protocol/frame-stream.ts';
import type { Frame } from '../../../shared/protocol/frame.ts';
import { callsOver, type StageCalls } from '../../../shared/protocol/stage-calls.ts';
import type { StageFigures, StageStatus } from '../../../shared/status.ts';
import { valuesOf } from '../../../shared/tensor-values.ts';
import { describeTensor, type Tensor, type TensorInfo } from '../../../shared/tensor.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { Model } from '../../models/manifest.ts';
import { describePart, layoutOf, portsOf, type Part } from '../../models/part.ts';
import { timed, type Call } from '../../stages/run-times.ts';
import { stageStatus, type Stage } from '../../stages/stage.ts';
import { WORKER_WAITS } from '../../stages/worker.ts';
import type { Link } from '../links/links.ts';
import { CHAIN_FROM, CHAIN_TO } from '../methods.ts';
import { fromPeer, peerFailed } from '../peer-errors.ts';
import type { OnlinePeer } from '../peers.ts';
import { forwardFailed } from './forwarding.ts';
import { digestOf, narrow, widen, type Carriage, type Parcel } from './parcel.ts';
import { workOf } from './work-book.ts';

/** A graph's other errors may be those of its inputs, and leave its stage as it was. */
const FATAL_CODES = [
  'worker_failed',
  'stage_closed',
  'device_lost',
  'lease_refused',
  'file_damaged',
];
/** On a better link, halving a hidden state takes about as long as it saves. */
const SLOW = { rttMs: 5, bytesPerS: 25e6 };
/** Pings of a good link differ by this much. */
const JITTER_MS = 5;

const secondsSchema = z.number().nonnegative().catch(Infinity);

export interface RemoteStageParts {
  readonly lender: OnlinePeer;
  readonly model: Model;
  readonly part: Part;
  readonly lease: string;
  readonly link: Link;
  readonly frames: FrameStream;
  readonly failure: Promise<StagecoachError>;
  readonly isQuantized: boolean;
  readonly figures: () => StageFigures;
  readonly refresh: () => Promise<void>;
  readonly fromPeer: (error: unknown) => StagecoachError;
}

/** A stage's results, and the same as they came over the link. */
export interface Delivery {
  readonly results: StepResult[];
  readonly parcel: Parcel;
}

/** A peer's stage, through the frames of a lease. */
export class RemoteStage implements Stage {
  readonly ended: AbortSignal;
  readonly failure: Promise<StagecoachError>;
  readonly refresh: () => Promise<void>;
  private readonly peer: StageStatus['peer'];
  private readonly layout: DecoderLayout | undefined;
  private readonly outputs: readonly TensorInfo[];
  private readonly send: Call;
  private readonly calls: StageCalls;
  private isSlow: boolean;

  constructor(private readonly parts: RemoteStageParts) {
    const { lender, model, part, frames } = parts;
    const { advert, isRelayed, rttMs } = lender;
    this.ended = frames.ended;
    this.failure = parts.failure;
    this.refresh = parts.refresh;
    this.peer = { id: lender.id, name: advert.name };
    this.layout = layoutOf(model.manifest, part);
    this.outputs = portsOf(model.manifest, part).outputs;
    this.isSlow =
      isRelayed || rttMs >= SLOW.rttMs || (advert.network_bytes_per_s ?? Infinity) < SLOW.bytesPerS;
    const caller = new Caller(frames, 2, WORKER_WAITS.callMs, fromPeer);
    const stage = describePart(model.manifest, part);
    const site = { model: model.name, stage, device: parts.figures().device, peer: this.peer };
    this.send = timed(site, (request, signal) => caller.call(request, signal));
    this.calls = callsOver((request, signal) => this.counted(request, signal));
  }

  status(): StageStatus {
    const { model, part, figures } = this.parts;
    return stageStatus(model, part, figures(), this.peer);
  }

  run(inputs: readonly Tensor[], signal?: AbortSignal): Promise<readonly Tensor[]> {
    return this.watched(this.calls.run(inputs, signal), signal);
  }

  claim(sequence: string, position?: number): Promise<number> {
    return this.watched(this.calls.claim(sequence, position), undefined, 'no_free_slot');
  }

  release(sequence: string, keeps?: boolean): Promise<void> {
    return this.watched(this.calls.release(sequence, keeps));
  }

  async step(steps: readonly Step[], epoch: number, signal?: AbortSignal): Promise<StepResult[]> {
    return (await this.submit(steps, epoch, {}, signal)()).results;
  }

  /** Has its results go straight to the next stage. False where the way through this host is shorter. */
  async chainTo({ parts: next }: RemoteStage): Promise<boolean> {
    const { lender, lease, link } = this.parts;
    await next.link.control.request(CHAIN_FROM, { lease: next.lease, peer: lender.id });
    const way = { lease, peer: next.lender.id, next_lease: next.lease };
    const { rtt_ms: rttMs } = await link.control.request(CHAIN_TO, way);
    this.isSlow ||= rttMs >= SLOW.rttMs;
    return rttMs <= 2 * (lender.rttMs + next.lender.rttMs + JITTER_MS);
  }

  /**
   * Sends steps now. What it returns gives their results, and takes the parcel that they awaited:
   * a stage is judged only by inputs that this host has seen and passed.
   */
  submit(
    steps: readonly Step[],
    epoch: number,
    carriage: Pick<Carriage, 'awaits' | 'forwards'>,
    signal?: AbortSignal,
  ): (awaited?: Parcel) => Promise<Delivery> {
    // Float16 keeps 11 bits, and a quantised model's weights have 8 at most.
    const narrows = this.isSlow && this.parts.isQuantized;
    let parcel: Parcel = { tensors: [] };
    let digest: unknown;
    const calls = callsOver(async ({ tensors: own = [], ...request }) => {
      const { tensors, narrowed } = narrows ? narrow(own) : { tensors: own, narrowed: undefined };
      const body = { ...request.body, ...carriage, narrowed, narrow: narrows || undefined };
      const reply = await this.counted({ ...request, body, tensors }, signal);
      parcel = { tensors: reply.tensors, narrowed: reply.body.narrowed === true };
      digest = reply.body.digest;
      return { ...reply, tensors: widen(parcel) };
    });
    const answered = calls.step(steps, epoch);
    answered.catch(ignore);
    return (awaited) => {
      const checked = answered.then((results) => {
        const { manifest } = this.parts.model;
        if (awaited && digest !== digestOf(awaited))
          throw forwardFailed('What it computed on is not what this host was sent.');
        if (this.layout && manifest.kind === 'language')
          checkResults(this.layout, this.outputs, manifest.hidden_size, steps, results);
        return { results, parcel };
      });
      return this.watched(
        checked,
        signal,
        (carriage.awaits ?? carriage.forwards) ? 'forward_failed' : undefined,
      );
    };
  }

  private async counted(request: Request, signal?: AbortSignal): Promise<Frame> {
    const startMs = performance.now();
    const reply = await this.send(request, signal);
    if (request.op === 'run') {
      const waited = (performance.now() - startMs) / 1000;
      const seconds = Math.min(secondsSchema.parse(reply.body.run_s), waited);
      this.parts.lender.countUsed(workOf(request, seconds));
    }
    return reply;
  }

  private watched<Result>(
    call: Promise<Result>,
    signal?: AbortSignal,
    excuse?: ErrorCode,
  ): Promise<Result> {
    return call.catch(async (thrown: unknown) => {
      signal?.throwIfAborted();
      const error = asStagecoachError(thrown);
      // The requester makes a decoder's steps itself, so a sound stage takes every one.
      if (this.layout ? error.code !== excuse : FATAL_CODES.includes(error.code))
        this.parts.frames.close(error);
      throw this.ended.aborted ? await this.failure : this.parts.fromPeer(error);
    });
  }
}

/** Throws unless a peer's hidden states could be right. Else the next stage would take the blame. */
function checkResults(
  { outputs }: DecoderLayout,
  ports: readonly TensorInfo[],
  hiddenSize: number,
  steps: readonly Step[],
  results: readonly StepResult[],
): void {
  results.forEach(({ tensors }, index) => {
    for (const name of outputs) {
      const tensor = tensors.find((candidate) => candidate.name === name);
      if (!tensor) throw peerFailed(`Its result lacks "${name}".`);
      const dtype = ports.find((port) => port.name === name)?.dtype ?? tensor.dtype;
      if (
        tensor.dtype !== dtype ||
        tensor.shape.join() !== `1,${at(steps, index).length},${hiddenSize}`
      )
        throw peerFailed(`Its result "${name}" is ${describeTensor(tensor)}.`);
      const values = valuesOf(tensor);
      if (values instanceof Float32Array && values.some((value) => !Number.isFinite(value)))
        throw peerFailed(`Its result "${name}" is not finite.`);
    }
  });
}

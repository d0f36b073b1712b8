import { randomUUID } from 'node:crypto';
import type { Duplex } from 'node:stream';
import { findHanded } from '../../../shared/decoder/hand-over.ts';
import { isKv } from '../../../shared/decoder/state.ts';
import { invalidStep } from '../../../shared/decoder/step.ts';
import { messageOf, type StagecoachError } from '../../../shared/errors.ts';
import { raiseHeapLimit } from '../../../shared/heap-limit.ts';
import type { Work } from '../../../shared/lending.ts';
import { FrameStream } from '../../../shared/protocol/frame-stream.ts';
import type { Frame } from '../../../shared/protocol/frame.ts';
import { parseBody } from '../../../shared/protocol/messages.ts';
import { Responder, type Reply } from '../../../shared/protocol/responder.ts';
import { answerCall, type StageCalls } from '../../../shared/protocol/stage-calls.ts';
import { describeTensor } from '../../../shared/tensor.ts';
import { ignore, onAbort } from '../../../shared/waiting.ts';
import { MOST_SLOTS } from '../../models/part.ts';
import { mostStepTokensOf } from '../../stages/stage.ts';
import { LEASE_LIFETIME_MS, MAX_PEER_TENSOR_BYTES } from '../methods.ts';
import { toPeer } from '../peer-errors.ts';
import { digestOf, narrow, runOptionsSchema, widen } from './activations.ts';
import { forwardFailed, type Inbox, type Outlet } from './forwarding.ts';
import { LentAdapters } from './lent-adapters.ts';
import type { Loan } from './loan.ts';
import { workOf } from './work-book.ts';

/** Counts the sequences that have a slot or wait for one. An honest route has one for each of its slots. */
const MAX_SEQUENCES = 2 * MOST_SLOTS;

/** One requester's use of a loan. Its sequences are its own, and end with it. */
export class Lease {
  inbox: Inbox | undefined;
  outlet: Outlet | undefined;
  outletsAsked = 0;
  readonly adapters: LentAdapters;
  readonly expiry: NodeJS.Timeout;
  private readonly ending = new AbortController();
  private readonly prefix = `${randomUUID()}/`;
  private readonly sequences = new Set<string>();
  /** Finished sequences whose state the stage may still have, the oldest first. */
  private readonly kept = new Set<string>();

  constructor(
    readonly loan: Loan,

    private readonly count: (work: Work) => void,
    onExpiry: () => void,
  ) {
    this.expiry = setTimeout(onExpiry, LEASE_LIFETIME_MS);
    this.adapters = new LentAdapters(loan.stage, this.ended);
    loan.leases += 1;
    const stopListening = onAbort(loan.ended, () => this.end(loan.ended.reason as StagecoachError));
    onAbort(this.ended, stopListening);
  }

  get ended(): AbortSignal {
    return this.ending.signal;
  }

  /** Answers the requester's frames from the stage. The peer never reaches the worker's socket. */
  serve(stream: Duplex, onFailure: (error: StagecoachError) => void): void {
    const frames = new FrameStream(stream, MAX_PEER_TENSOR_BYTES);
    const calls = this.guardedCalls();
    // A graph's inputs are large, and are garbage at once.
    if (!this.loan.stage.layout) onAbort(frames.ended, raiseHeapLimit());
    const tell = (error: StagecoachError): Frame['body'] => (onFailure(error), toPeer(error));
    new Responder(frames, (request, signal) => this.answer(calls, request, signal), tell);
    onAbort(this.ended, () => {
      const reason = this.ended.reason as StagecoachError;
      // The reason goes along now, because a PC that goes to sleep can't be asked for it later.
      void frames.send({ version: 1, op: 'err', body: toPeer(reason), tensors: [] });
      frames.close(reason);
    });
  }

  waitForSlot(sequence: string): Promise<boolean> {
    return this.loan.stage.waitForSlot(this.prefix + sequence, this.ended);
  }

  /** The loan ends with its last lease. */
  async close(reason: StagecoachError): Promise<void> {
    clearTimeout(this.expiry);
    const wasLast = !this.ended.aborted && this.loan.leases === 1;
    this.end(reason);
    if (wasLast) await this.loan.close(reason);
  }

  private end(reason: StagecoachError): void {
    if (this.ended.aborted) return;
    this.ending.abort(reason);
    this.loan.leases -= 1;
    for (const sequence of [...this.sequences, ...this.kept])
      this.loan.stage.release(sequence).catch(ignore);
  }

  private async answer(calls: StageCalls, request: Frame, signal: AbortSignal): Promise<Reply> {
    if (request.op !== 'run') return answerCall(calls, request, signal);
    const options = parseBody(runOptionsSchema, request);
    const { awaits, forwards } = options;
    const { inbox, outlet } = this;
    if ((awaits && !inbox) || (forwards && !outlet))
      throw forwardFailed('The lease is in no chain.');
    const forwarded = awaits ? await inbox?.take(awaits, signal) : undefined;
    // What static state is computed from comes from the requester, in a chain too.
    const own = widen({ tensors: request.tensors, narrowed: options.narrowed });
    const tensors = forwarded ? [...own, ...widen(forwarded)] : own;
    const running = this.loan.use(() => answerCall(calls, { ...request, tensors }, signal));
    // This hashes while the worker computes.
    const digest = forwarded && digestOf(forwarded);
    const { result, seconds } = await running.catch((error: unknown) => {
      // What the other lender forwarded may be at fault, and this one must not be blamed for it.
      throw forwarded && !this.loan.stage.ended.aborted ? forwardFailed(messageOf(error)) : error;
    });
    const results = result.tensors ?? [];
    const sent = options.narrow ? narrow(results) : { tensors: results };
    if (forwards) outlet?.send(forwards, sent);
    this.count(workOf(request, seconds));
    const body = { ...result.body, run_s: seconds, narrowed: sent.narrowed, digest };
    return { tensors: sent.tensors, body };
  }

  /** The stage, as this lease may use it. Its sequences get names that no other lease can reach. */
  private guardedCalls(): StageCalls {
    const { sequences, kept, prefix } = this;
    const { stage, model } = this.loan;
    return {
      run: (inputs, signal) => {
        if (stage.layout) throw invalidStep('This stage takes only steps.');
        return stage.run(inputs, signal);
      },
      claim: (sequence, position) => {
        const name = prefix + sequence;
        if (!sequences.has(name) && sequences.size >= MAX_SEQUENCES)
          throw invalidStep(`A lease may have ${MAX_SEQUENCES} sequences.`);
        sequences.add(name);
        kept.delete(name);
        return stage.claim(name, position);
      },
      step: (steps, epoch, signal) => {
        for (const { length, tensors, adapter } of steps) {
          if (adapter !== undefined && !this.adapters.has(adapter))
            throw invalidStep('A step names an adapter that its lease has not added.');
          // The stage's reservation and its windows are sized for steps of this length.
          if (length > mostStepTokensOf(model.manifest))
            throw invalidStep(`A step has ${length} tokens.`);
          const odd = tensors.find((tensor) => !stage.isWellFormed(tensor, length));
          if (odd) throw invalidStep(`A step of ${length} tokens brings ${describeTensor(odd)}.`);
        }
        const renamed = steps.map((step) => ({ ...step, sequence: prefix + step.sequence }));
        return stage.step(renamed, epoch, signal);
      },
      release: (sequence, keeps) => {
        const name = prefix + sequence;
        const wasHeld = sequences.delete(name) || kept.delete(name);
        if (wasHeld && keeps) kept.add(name);
        for (const old of [...kept].slice(0, -stage.part.slots)) {
          kept.delete(old);
          stage.release(old).catch(ignore);
        }
        return stage.release(name, keeps);
      },
      readState: (range) => stage.readState({ ...range, sequence: prefix + range.sequence }),
      writeState: (range, tensors) => {
        // Only what the stage keeps reaches its worker, whose memory is limited.
        const wanted = (stage.layout?.state ?? []).filter((one) => isKv(one) || range.recurrent);
        const own = wanted.map((tensor) => findHanded(tensors, tensor, range.length));
        return stage.writeState({ ...range, sequence: prefix + range.sequence }, own);
      },
    };
  }
}

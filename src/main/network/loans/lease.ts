import { randomUUID } from 'node:crypto';
import type { Duplex } from 'node:stream';
import { invalidStep } from '../../../shared/decoder/step.ts';
import { messageOf, StagecoachError } from '../../../shared/errors.ts';
import type { Work } from '../../../shared/lending.ts';
import { FrameStream } from '../../../shared/protocol/frame-stream.ts';
import type { Frame } from '../../../shared/protocol/frame.ts';
import { parseBody } from '../../../shared/protocol/messages.ts';
import { Responder, type Reply } from '../../../shared/protocol/responder.ts';
import { answerCall, type StageCalls } from '../../../shared/protocol/stage-calls.ts';
import { describeTensor } from '../../../shared/tensor.ts';
import { ignore, onAbort } from '../../../shared/waiting.ts';
import { MAX_PEER_TENSOR_BYTES } from '../methods.ts';
import { toPeer } from '../peer-errors.ts';
import { forwardFailed, type Inbox, type Outlet } from './forwarding.ts';
import type { Loan } from './loan.ts';
import { carriageSchema, digestOf, narrow, widen } from './parcel.ts';
import { workOf } from './work-book.ts';

/** One requester's use of a loan. Its sequences are its own, and end with it. */
export class Lease {
  inbox: Inbox | undefined;
  outlet: Outlet | undefined;
  private readonly ending = new AbortController();
  private readonly prefix = randomUUID();
  private readonly sequences = new Set<string>();
  /** Finished ones that the stage may still have, the oldest first. */
  private readonly kept = new Set<string>();

  constructor(
    readonly loan: Loan,
    private readonly requester: string,
    private readonly count: (work: Work) => void,
    private readonly onFailure: (error: StagecoachError) => void,
  ) {
    loan.leases += 1;
    const stopListening = onAbort(loan.ended, () => this.end(loan.ended.reason as StagecoachError));
    onAbort(this.ended, stopListening);
  }

  get ended(): AbortSignal {
    return this.ending.signal;
  }

  /** Answers the requester's frames from the stage. The peer never reaches the worker's socket. */
  serve(stream: Duplex, stage: StageCalls): void {
    const frames = new FrameStream(stream, MAX_PEER_TENSOR_BYTES);
    const calls = this.ownSequencesOf(stage);
    new Responder(
      frames,
      (request, signal) => this.answer(calls, request, signal),
      (error) => {
        this.onFailure(error);
        return toPeer(error);
      },
    );
    onAbort(this.ended, () => {
      const reason = this.ended.reason as StagecoachError;
      // A last word, because a PC that goes to sleep may not be there to be asked.
      void frames.send({ version: 1, op: 'err', body: toPeer(reason), tensors: [] });
      frames.close(reason);
    });
  }

  end(reason: StagecoachError): void {
    if (this.ended.aborted) return;
    this.ending.abort(reason);
    this.loan.leases -= 1;
    for (const sequence of [...this.sequences, ...this.kept])
      this.loan.stage?.release(sequence).catch(ignore);
  }

  private async answer(calls: StageCalls, request: Frame, signal: AbortSignal): Promise<Reply> {
    if (request.op !== 'run') return answerCall(calls, request, signal);
    const carriage = parseBody(carriageSchema, request);
    const { awaits, forwards } = carriage;
    const { inbox, outlet } = this;
    if ((awaits && !inbox) || (forwards && !outlet))
      throw forwardFailed('The lease is in no chain.');
    const handed = awaits ? await inbox?.take(awaits, signal) : undefined;
    const tensors = widen(handed ?? { tensors: request.tensors, narrowed: carriage.narrowed });
    const { result, seconds } = await this.loan
      .use(() => answerCall(calls, { ...request, tensors }, signal))
      .catch((error: unknown) => {
        // What another lender handed over may be at fault.
        throw handed && !this.loan.stage?.ended.aborted ? forwardFailed(messageOf(error)) : error;
      });
    const results = result.tensors ?? [];
    const parcel = carriage.narrow ? narrow(results) : { tensors: results };
    if (forwards) outlet?.send(forwards, parcel);
    this.count(workOf(request, seconds));
    const facts = { run_s: seconds, narrowed: parcel.narrowed, digest: handed && digestOf(handed) };
    return { tensors: parcel.tensors, body: { ...result.body, ...facts } };
  }

  private ownSequencesOf(stage: StageCalls): StageCalls {
    const own = (sequence: string): string => `${this.prefix}/${sequence}`;
    return {
      run: (inputs, signal) => {
        if (this.loan.model.manifest.kind !== 'language') return stage.run(inputs, signal);
        throw new StagecoachError(
          'invalid_request',
          'This stage takes only steps.',
          'See docs/protocol.md.',
        );
      },
      claim: async (sequence, position) => {
        const { turns } = this.loan;
        if (this.sequences.has(own(sequence))) return stage.claim(own(sequence), position);
        if (!turns.isNext(this.requester, performance.now()))
          throw new StagecoachError('no_free_slot', 'Another member is next.', 'Wait for a slot.');
        this.sequences.add(own(sequence));
        const length = await stage.claim(own(sequence), position).catch((error: unknown) => {
          this.sequences.delete(own(sequence));
          throw error;
        });
        this.kept.delete(own(sequence));
        turns.served(this.requester);
        return length;
      },
      step: (steps, epoch, signal) => {
        for (const { length, tensors } of steps) {
          const odd = tensors.find(({ shape }) => shape[0] !== 1 || shape[1] !== length);
          if (odd) throw invalidStep(`A step of ${length} tokens brings ${describeTensor(odd)}.`);
        }
        const owned = steps.map((step) => ({ ...step, sequence: own(step.sequence) }));
        return stage.step(owned, epoch, signal);
      },
      release: (sequence, keeps) => {
        const { sequences, kept } = this;
        const wasHeld = sequences.delete(own(sequence)) || kept.delete(own(sequence));
        if (wasHeld && keeps) kept.add(own(sequence));
        for (const old of [...kept].slice(0, -this.loan.part.slots)) {
          kept.delete(old);
          stage.release(old).catch(ignore);
        }
        return stage.release(own(sequence), keeps);
      },
    };
  }
}

import { randomUUID } from 'node:crypto';
import type { Duplex } from 'node:stream';
import { StagecoachError } from '../../shared/errors.ts';
import { FrameStream } from '../../shared/protocol/frame-stream.ts';
import { Responder } from '../../shared/protocol/responder.ts';
import { answerCall, type StageCalls } from '../../shared/protocol/stage-calls.ts';
import { ignore, onAbort } from '../../shared/waiting.ts';
import type { Loan } from './loan.ts';
import { MAX_PEER_TENSOR_BYTES } from './methods.ts';

/** One requester's use of a loan. Its sequences are its own, and end with it. */
export class Lease {
  private readonly ending = new AbortController();
  private readonly prefix = randomUUID();
  private readonly sequences = new Set<string>();

  constructor(readonly loan: Loan) {
    loan.leases += 1;
  }

  get ended(): AbortSignal {
    return this.ending.signal;
  }

  /** Answers the requester's frames from the stage. The peer never reaches the worker's socket. */
  serve(stream: Duplex, stage: StageCalls): void {
    const frames = new FrameStream(stream, MAX_PEER_TENSOR_BYTES);
    const calls = this.ownSequencesOf(stage);
    new Responder(frames, (request, signal) => answerCall(calls, request, signal));
    onAbort(this.ended, () => frames.close(this.ended.reason as StagecoachError));
  }

  end(reason: StagecoachError): void {
    if (this.ended.aborted) return;
    this.ending.abort(reason);
    this.loan.leases -= 1;
    for (const sequence of this.sequences) this.loan.stage?.release(sequence).catch(ignore);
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
      claim: async (sequence) => {
        this.sequences.add(own(sequence));
        await stage.claim(own(sequence)).catch((error: unknown) => {
          this.sequences.delete(own(sequence));
          throw error;
        });
      },
      step: (steps, epoch, signal) =>
        stage.step(
          steps.map((step) => ({ ...step, sequence: own(step.sequence) })),
          epoch,
          signal,
        ),
      release: (sequence) => {
        this.sequences.delete(own(sequence));
        return stage.release(own(sequence));
      },
    };
  }
}

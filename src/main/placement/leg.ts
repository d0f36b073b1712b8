import { asStagecoachError, type StagecoachError } from '../../shared/errors.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { Part } from '../models/part.ts';
import { RemoteBerth } from '../network/loans/remote-berth.ts';
import type { OnlinePeer } from '../network/peers.ts';
import type { Berth, Stage } from '../stages/stage.ts';

/** What is a peer's own doing. That its owner came back, or that it had no room, is not. */
const FAULTS = [
  'peer_failed',
  'worker_failed',
  'bad_frame',
  'stage_closed',
  'runtime_error',
  'file_damaged',
];

/** One part of a model at its place. It can outlive a route, and go on in the one that mends it. */
export class Leg {
  stage: Stage | undefined;
  /** Set as soon as its stage has ended or failed to load. The reason can take a moment. */
  loss: Promise<StagecoachError> | undefined;
  /** How often it did not get what the lender before it was to hand over. */
  forwardFailures = 0;
  private readonly losing = new AbortController();
  private closed: Promise<void> | undefined;

  constructor(
    readonly part: Part,
    readonly berth: Berth,
    /** Undefined for this host. */
    readonly peer?: OnlinePeer,
  ) {}

  get lost(): AbortSignal {
    return this.losing.signal;
  }

  /** Asks a peer for its lease. A refusal is the leg's loss. */
  async secure(): Promise<void> {
    if (!(this.berth instanceof RemoteBerth)) return;
    await this.berth
      .request()
      .catch((error: unknown) => this.lose(Promise.resolve(asStagecoachError(error))));
  }

  /** Loads the stage, if it wasn't yet. */
  async open(inputs?: readonly Tensor[]): Promise<Stage> {
    if (this.stage) return this.stage;
    try {
      const stage = await this.berth.open(inputs);
      this.stage = stage;
      onAbort(stage.ended, () => void this.lose(stage.failure));
      return stage;
    } catch (error) {
      throw await this.lose(Promise.resolve(asStagecoachError(error)));
    }
  }

  lose(reason: Promise<StagecoachError>): Promise<StagecoachError> {
    if (this.loss) return this.loss;
    const suspect = this.closed ? undefined : this.peer;
    this.loss = reason.then((error) => {
      if (FAULTS.includes(error.code)) suspect?.blame(error);
      return error;
    });
    this.losing.abort();
    return this.loss;
  }

  close(): Promise<void> {
    // The berth ends its stage at once, and by then this must count as closed.
    return (this.closed ??= Promise.resolve().then(() => this.berth.close()));
  }
}

import type { StagecoachError } from '../../shared/errors.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import type { StageFigures, StageStatus } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Model } from '../models/manifest.ts';
import { describePart, layersOf, type Part } from '../models/part.ts';

/** A loaded part of a model, in a worker here or on a peer. */
export interface Stage extends StageCalls {
  /** Aborts as soon as the stage can run no more. */
  readonly ended: AbortSignal;
  /** Resolves soon after, with the whole reason. */
  readonly failure: Promise<StagecoachError>;
  status(): StageStatus;
  /** Brings the status up to date, as far as that is quickly possible. */
  refresh(): Promise<void>;
}

/** Room for a stage, here or on a peer, that is held until it is closed. */
export interface Berth<Kind extends Stage = Stage> {
  /** Whether to wait with `open` for the first request's inputs. */
  readonly wantsInputs: boolean;
  /** What it holds of this host's memory. */
  readonly reservations: readonly Reservation[];
  /** Loads the stage. Further calls give the same one. */
  open(inputs?: readonly Tensor[]): Promise<Kind>;
  /** Unloads the stage, or stops loading it, and gives the room back. */
  close(): Promise<void>;
}

export function stageStatus(
  { name, manifest }: Model,
  part: Part,
  figures: StageFigures,
  peer: StageStatus['peer'],
): StageStatus {
  return {
    ...figures,
    model: name,
    name: describePart(manifest, part),
    layers: layersOf(manifest, part),
    peer,
    lent: false,
  };
}

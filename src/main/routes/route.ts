import { asStagecoachError, type StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { StageStatus } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Model } from '../models/manifest.ts';
import type { Part } from '../models/part.ts';
import { LocalBerth } from '../stages/local-berth.ts';
import type { Berth, Stage } from '../stages/stage.ts';

export interface Leg {
  readonly part: Part;
  readonly berth: Berth;
}

/** The stages that together cover a model. It breaks as a whole when any of them ends. */
export class Route {
  /** Once the route is broken: why its first stage ended. The others fail because it is closed. */
  cause: Promise<StagecoachError> | undefined;
  private readonly breaking = new AbortController();
  private readonly opened = new Map<Leg, Stage>();

  constructor(
    readonly model: Model,
    readonly legs: readonly Leg[],
    /** Higher than that of any earlier route of this host. */
    readonly epoch: number,
  ) {}

  /** Aborts when a stage has ended or failed to load. The route must then be closed. */
  get broken(): AbortSignal {
    return this.breaking.signal;
  }

  /** Those of its stages on this host. */
  get reservations(): Reservation[] {
    return this.legs.flatMap(({ berth }) =>
      berth instanceof LocalBerth ? berth.reservations : [],
    );
  }

  /** The stage of a leg, loaded now if it wasn't yet. */
  async stage(index: number, inputs?: readonly Tensor[]): Promise<Stage> {
    const leg = at(this.legs, index);
    const known = this.opened.get(leg);
    if (known) return known;
    try {
      const stage = await leg.berth.open(inputs);
      this.opened.set(leg, stage);
      onAbort(stage.ended, () => void this.break(stage.failure));
      return stage;
    } catch (error) {
      throw await this.break(Promise.resolve(asStagecoachError(error)));
    }
  }

  /** Loads the stages side by side; unless `all`, not those that wait for a request's inputs. */
  async load(all: boolean): Promise<void> {
    await Promise.all(
      this.legs.flatMap(({ berth }, index) =>
        all || !berth.wantsInputs ? [this.stage(index)] : [],
      ),
    );
  }

  status(): StageStatus[] {
    return this.legs.flatMap((leg) => this.opened.get(leg)?.status() ?? []);
  }

  async freshStatus(): Promise<StageStatus[]> {
    await Promise.all([...this.opened.values()].map((stage) => stage.refresh()));
    return this.status();
  }

  async close(): Promise<void> {
    await Promise.all(this.legs.map(({ berth }) => berth.close()));
  }

  break(cause: Promise<StagecoachError>): Promise<StagecoachError> {
    this.cause ??= cause;
    this.breaking.abort();
    return this.cause;
  }
}

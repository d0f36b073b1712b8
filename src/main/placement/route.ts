import { setMaxListeners } from 'node:events';
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import type { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { StageStatus } from '../../shared/status.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import type { Model } from '../models/manifest.ts';
import { layoutOf } from '../models/part.ts';
import type { Stage } from '../stages/stage.ts';
import type { Leg } from './leg.ts';

export interface RouteStage {
  readonly stage: Stage;
  readonly layout: DecoderLayout;
  readonly leg: Leg;
}

/** The stages that together cover a model. It breaks when any of them ends. */
export class Route {
  /** Once the route is broken: why. */
  cause: Promise<StagecoachError> | undefined;
  /** Whether it broke on peers: by losing a stage that another can replace, or a link between two. */
  isMendable = false;
  private readonly breaking = new AbortController();

  constructor(
    readonly model: Model,
    readonly legs: readonly Leg[],
    /** Higher than that of any earlier route of this host. */
    readonly epoch: number,
  ) {
    setMaxListeners(0, this.broken);
    for (const leg of legs) {
      const stopListening = onAbort(
        leg.lost,
        () => leg.loss && void this.break(leg.loss, leg.peer !== undefined),
      );
      onAbort(this.broken, stopListening);
    }
  }

  get broken(): AbortSignal {
    return this.breaking.signal;
  }

  /** Those of its stages on this host. */
  get reservations(): Reservation[] {
    return this.legs.flatMap(({ berth }) => berth.reservations);
  }

  /** The stage of a leg, loaded now if it wasn't yet. */
  async stage(index: number, inputs?: readonly Tensor[]): Promise<Stage> {
    try {
      return await at(this.legs, index).open(inputs);
    } catch (error) {
      throw (await this.cause) ?? error;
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

  /** Those of its loaded stages that take steps. */
  decoders(): RouteStage[] {
    return this.legs.flatMap((leg) => {
      const layout = layoutOf(this.model.manifest, leg.part);
      return leg.stage && layout ? { stage: leg.stage, layout, leg } : [];
    });
  }

  status(): StageStatus[] {
    return this.legs.flatMap(({ stage, loss }) => (stage && !loss ? stage.status() : []));
  }

  async freshStatus(): Promise<StageStatus[]> {
    await Promise.all(this.legs.flatMap(({ stage }) => stage?.refresh() ?? []));
    return this.status();
  }

  async close(): Promise<void> {
    await Promise.all(this.legs.map((leg) => leg.close()));
  }

  break(cause: Promise<StagecoachError>, isMendable = false): Promise<StagecoachError> {
    if (!this.cause) this.isMendable = isMendable;
    this.cause ??= cause;
    this.breaking.abort();
    return this.cause;
  }
}

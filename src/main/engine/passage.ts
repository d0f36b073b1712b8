import { TOKEN_MASK, type Step, type StepResult } from '../../shared/decoder/step.ts';
import { asStagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { findTensor, type Tensor } from '../../shared/tensor.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { Parcel } from '../network/loans/parcel.ts';
import { RemoteStage } from '../network/loans/remote-stage.ts';
import type { TensorLog } from '../placement/activation-log.ts';
import type { Route } from '../placement/route.ts';
import type { RouteHop } from './chains.ts';

/** What a step asks of the head. No other stage is told. */
export type HeadOrder = Pick<
  Step,
  'sampling' | 'draft' | 'multiStep' | 'scoring' | 'hidden_state'
> & {
  readonly mask?: Uint8Array;
};

/** A step, and where to log what goes to peers and comes from them. */
export interface Passage extends Pick<Step, 'sequence' | 'position' | 'length' | 'tensors'> {
  readonly order: HeadOrder | undefined;
  readonly log: TensorLog;
}

let lastParcel = 0;

/** Steps on their way from the embedding to the head. */
export class Trip {
  /** For each step, the tensors that the stages so far have made. */
  private readonly known: Tensor[][];

  constructor(
    private readonly route: Route,
    private readonly passages: readonly Passage[],
    private readonly signal?: AbortSignal,
  ) {
    this.known = passages.map(({ tensors }) => [...tensors]);
  }

  /** Resolves with the last stage's result for each step. */
  async through(chains: readonly (readonly RouteHop[])[]): Promise<StepResult[]> {
    const { route, passages, signal } = this;
    let results: StepResult[] = [];
    for (const chain of chains) {
      const hop = at(chain, 0);
      const isOnlyHead = hop.layout.logits !== null && hop.layout.state.length === 0;
      if (isOnlyHead && passages.every(({ order }) => !order)) break;
      if (chain.length > 1) await this.alongChain(chain);
      else results = this.take(hop, await hop.stage.step(this.stepsFor(hop), route.epoch, signal));
    }
    return results;
  }

  /** All of its stages get their steps at once. Each but the first then waits for its inputs. */
  private async alongChain(chain: readonly RouteHop[]): Promise<void> {
    const { route } = this;
    route.broken.throwIfAborted();
    const number = ++lastParcel;
    const givingUp = new AbortController();
    // The next route empties the lenders' inboxes, and a run that waited there would hold all up.
    const stops = [this.signal, route.broken].map((signal) =>
      onAbort(signal, () => givingUp.abort(signal?.reason)),
    );
    const stopListening = (): void => stops.forEach((stop) => stop());
    const deliveries = chain.map((hop, index) => {
      if (!(hop.stage instanceof RemoteStage)) throw new RangeError('Only peers form a chain');
      const awaits = index > 0 ? number : undefined;
      const forwards = index < chain.length - 1 ? number : undefined;
      const steps = this.stepsFor(hop, index > 0 ? [] : undefined);
      return hop.stage.submit(steps, route.epoch, { awaits, forwards }, givingUp.signal);
    });
    let parcel: Parcel | undefined;
    for (const [index, hop] of chain.entries()) {
      try {
        const delivery = await at(deliveries, index)(parcel);
        this.take(hop, delivery.results);
        parcel = delivery.parcel;
      } catch (thrown) {
        stopListening();
        givingUp.abort();
        const error = asStagecoachError(thrown);
        if (error.code === 'forward_failed' && !route.broken.aborted) {
          at(chain, Math.max(index, 1)).leg.forwardFailures += 1;
          void route.break(Promise.resolve(error), true);
        }
        throw thrown;
      }
    }
    stopListening();
  }

  /** A stage is sent what its graph reads and no more: peers see no tokens, masks or settings. */
  private stepsFor({ layout }: RouteHop, inputs = layout.inputs): Step[] {
    return this.passages.map(({ sequence, position, length, order }, index) => {
      const tensors = inputs.map((name) => findTensor(at(this.known, index), name));
      const step = { sequence, position, length, tensors };
      return layout.logits === null ? step : withOrder(step, order);
    });
  }

  private take({ layout, leg }: RouteHop, results: StepResult[]): StepResult[] {
    this.passages.forEach(({ position, log }, index) => {
      const known = at(this.known, index);
      known.push(...layout.outputs.map((name) => findTensor(at(results, index).tensors, name)));
      for (const name of leg.peer ? [...layout.inputs, ...layout.outputs] : [])
        log.write(position, findTensor(known, name));
    });
    return results;
  }
}

function withOrder(step: Step, { mask, ...order }: HeadOrder = {}): Step {
  const masks = mask
    ? [{ name: TOKEN_MASK, dtype: 'uint8' as const, shape: [mask.length], data: mask }]
    : [];
  return { ...step, ...order, tensors: [...step.tensors, ...masks] };
}

import { isRecurrent, isWindowed } from '../../shared/decoder/state.ts';
import { TOKEN_MASK, type Step, type StepResult } from '../../shared/decoder/step.ts';
import { asStagecoachError, codeOf, StagecoachError } from '../../shared/errors.ts';
import { isInstructionSet } from '../../shared/kernels.ts';
import { at } from '../../shared/lists.ts';
import { tensorOf } from '../../shared/tensor-values.ts';
import { findTensor, type Tensor } from '../../shared/tensor.ts';
import { ignore, onAbort, settlesWithin } from '../../shared/waiting.ts';
import { adapterIdFor, type Adapter } from '../models/adapter.ts';
import type { LanguageManifest } from '../models/manifest.ts';
import { bytesAcross } from '../models/part.ts';
import { isQuantized } from '../models/quantized-blocks.ts';
import { secondTokenShare } from '../models/reads.ts';
import type { WireActivations } from '../network/loans/activations.ts';
import { RemoteStage } from '../network/loans/remote-stage.ts';
import { MAX_FORWARD_BYTES } from '../network/methods.ts';
import { replay } from '../placement/activation-log.ts';
import { withPictures } from '../placement/picture-spans.ts';
import type { Route } from '../placement/route.ts';
import { chunkTokensOf, mostStepTokensOf, takesSteps, type DecoderStage } from '../stages/stage.ts';
import { isOfPicture, type History } from './prefix-cache.ts';
import type { HeadOrder } from './sampler.ts';

/** A generation waits for this. Lenders that take longer to link are not chained on this route. */
const LINK_WAIT_MS = 1_000;
/** One failed forward is forgiven, since the two lenders' link may have been lost while nothing ran. */
const MOST_FORWARD_FAILURES = 2;

/** All that the scheduler needs to know of a route. */
export interface RouteShape {
  readonly slots: number;
  readonly context: number;
  /** The most tokens of one step. */
  readonly chunkTokens: number;
  /** How many stages it has. */
  readonly depth: number;
  /** On how many devices its layers lie. */
  readonly lanes: number;
  /** Whether a stage has state that can go back only to a snapshot. */
  readonly isRecurrent: boolean;
  /** Whether every stage can go back to any position, and so need not be asked. */
  readonly rewindsFreely: boolean;
  /** Whether a token's results are the same whatever else its step holds, as with our own kernels. */
  readonly isBatchInvariant: boolean;
  /** Whether several sequences' steps of several tokens share one run. */
  readonly packs: boolean;
  /** What a step's second token reads of further experts, as a share of what the first one reads. */
  readonly expertShare: number;
}

/** One sequence's step, for the whole route. */
export interface RouteStep extends Pick<Step, 'position' | 'length' | 'snapshot'> {
  readonly history: History;
  /** Tokens; or activations, which skip the stages before the one that reads them. */
  readonly input: number[] | Tensor;
  readonly order: HeadOrder | undefined;
  readonly adapter?: Adapter;
}

/** A step under way, with the tensors that the stages so far have made of it. */
interface Passing extends RouteStep {
  readonly known: Tensor[];
}

let lastForward = 0;

/** Runs steps on a route's stages. Nothing above it knows which are local, remote or newly repaired. */
export class Executor {
  readonly shape: RouteShape;
  private readonly stages: readonly DecoderStage[];

  private constructor(
    readonly route: Route,
    private readonly manifest: LanguageManifest,
    /** The stages in groups. Within a group, each lender hands its results straight to the next. */
    private readonly chains: readonly (readonly DecoderStage[])[],
  ) {
    this.stages = chains.flat();
    const stateful = this.stages.filter(({ layout }) => layout.state.length > 0);
    const devices = stateful.map(
      (stage) => `${stage.peer?.id ?? ''}/${stage.status().device_name}`,
    );
    const state = stateful.flatMap(({ layout }) => layout.state);
    const { slots, context } = at(this.stages, 0).layout;
    const isRecurrentRoute = state.some(isRecurrent);
    // Most embeddings only look rows up, and so need no kernel.
    const computing = this.stages.filter(
      ({ layout, part }) => layout.state.length > 0 || layout.logits || isQuantized(manifest, part),
    );
    // A graph that can't batch has attention that isn't ours, or looks at where a step ends.
    const isBatchInvariant =
      manifest.batches && computing.every((stage) => isInstructionSet(stage.status().kernels));
    this.shape = {
      ...{ slots, context, chunkTokens: chunkTokensOf(manifest) },
      depth: this.stages.length,
      lanes: Math.max(new Set(devices).size, 1),
      isRecurrent: isRecurrentRoute,
      isBatchInvariant,
      expertShare: secondTokenShare(manifest.blocks),
      packs: isBatchInvariant && !isRecurrentRoute,
      rewindsFreely: state.every((tensor) => !isRecurrent(tensor) && !isWindowed(tensor)),
    };
  }

  static async of(route: Route, manifest: LanguageManifest): Promise<Executor> {
    await route.load(true);
    const stages = route.stages.filter(takesSteps);
    const isChained = await Promise.all(
      stages.map((stage, index) => chain(manifest, stages[index - 1], stage)),
    );
    const chains: DecoderStage[][] = [];
    stages.forEach((stage, index) =>
      isChained[index] ? chains.at(-1)?.push(stage) : chains.push([stage]),
    );
    return new Executor(route, manifest, chains);
  }

  /** Takes a slot on every stage. Resolves with the latest position from which all of them can go on. */
  async align({ name, tokens }: History, signal: AbortSignal): Promise<number> {
    for (let position = tokens.length; ;) {
      const least = Math.min(position, ...(await this.claim(name, position, signal)));
      if (least === position || least === 0 || this.shape.rewindsFreely) return least;
      position = least;
    }
  }

  /**
   * For a sequence from the route before: takes a slot on every stage, and brings those that lack its
   * state up to date. A stage that has it runs again only if a later one needs what was not logged.
   */
  async repair(
    { name, tokens, log }: History,
    signal: AbortSignal,
    adapter?: Adapter,
  ): Promise<number> {
    const { length } = tokens;
    const starts = await this.claim(name, length, signal);
    if (length > 0) log.write(0, this.tensorOf(tokens));
    const wantedFrom = new Map<string, number>();
    for (const [index, stage] of [...this.stages.entries()].reverse()) {
      const { layout } = stage;
      const wanted = Math.min(...layout.outputs.map((output) => wantedFrom.get(output) ?? length));
      if (wanted < at(starts, index))
        starts[index] = layout.state.length > 0 ? await stage.claim(name, wanted) : wanted;
      for (const input of layout.inputs.filter((tensor) => !log.has(tensor, length)))
        wantedFrom.set(input, Math.min(at(starts, index), wantedFrom.get(input) ?? length));
    }
    const { epoch } = this.route;
    await replay(this.stages, log, { sequence: name, starts, length, epoch, adapter, signal });
    return length;
  }

  /** Each stage takes its calls in order, so the next claim need not wait for this to resolve. */
  async release({ name }: History, keeps: boolean): Promise<void> {
    await Promise.allSettled(this.stages.map((stage) => stage.release(name, keeps)));
  }

  /** Runs steps through the stages together. Resolves with the last stage's result for each. */
  async execute(steps: readonly RouteStep[], signal?: AbortSignal): Promise<StepResult[]> {
    const batch = steps.map((step) => ({ ...step, known: [this.tensorOf(step.input)] }));
    const entry = at(at(batch, 0).known, 0).name;
    const first = this.chains.findIndex((stages) => at(stages, 0).layout.inputs.includes(entry));
    let results: StepResult[] = [];
    for (const stages of this.chains.slice(first)) {
      const next = at(stages, 0);
      const isOnlyHead = next.layout.logits !== null && next.layout.state.length === 0;
      // Only the head may choose tokens, whatever a peer says.
      if (isOnlyHead && batch.every(({ order }) => !order))
        return results.map(({ tensors }) => ({ token: null, tensors }));
      results =
        stages.length > 1
          ? await this.alongChain(stages, batch, signal)
          : take(next, batch, await next.step(stepsFor(next, batch), this.route.epoch, signal));
    }
    if (batch.every(({ order }, index) => isAnswered(order, at(results, index)))) return results;
    const message = 'The head gave no token, or no log-probabilities.';
    throw new StagecoachError('runtime_error', message, 'Add the model again.');
  }

  /**
   * Resolves with each stage's answer to a claim. While a stage that others share is full, the sequence
   * waits in its queue and holds only the slots before it, so that two requesters never wait for each other.
   */
  private async claim(name: string, position: number, signal: AbortSignal): Promise<number[]> {
    const { stages } = this;
    for (;;) {
      const answers = await Promise.allSettled(stages.map((stage) => stage.claim(name, position)));
      const reaches: number[] = [];
      for (const [index, answer] of answers.entries()) {
        if (answer.status === 'rejected' && codeOf(answer.reason) !== 'no_free_slot')
          throw answer.reason;
        if (answer.status === 'fulfilled' && reaches.length === index)
          reaches.push(
            at(stages, index).layout.state.length > 0 ? Math.min(answer.value, position) : position,
          );
      }
      if (reaches.length === stages.length) return reaches;
      const full = at(stages, reaches.length);
      const leave = (stage: DecoderStage): void => void stage.release(name, true).catch(ignore);
      stages.slice(reaches.length + 1).forEach(leave);
      await full.waitForSlot(name, signal).catch((error: unknown) => {
        leave(full);
        throw error;
      });
    }
  }

  /** All stages of a chain get their steps at once. Each but the first then waits for its inputs. */
  private async alongChain(
    stages: readonly DecoderStage[],
    batch: readonly Passing[],
    signal: AbortSignal | undefined,
  ): Promise<StepResult[]> {
    const { route } = this;
    route.broken.throwIfAborted();
    const number = ++lastForward;
    const givingUp = new AbortController();
    // The next route empties the lenders' inboxes, and a run that waited there would hold all up.
    const stops = [signal, route.broken].map((cause) =>
      onAbort(cause, () => givingUp.abort(cause?.reason)),
    );
    const deliveries = stages.map((next, index) => {
      if (!(next instanceof RemoteStage)) throw new RangeError('Only peers form a chain');
      const awaits = index > 0 ? number : undefined;
      const forwards = index < stages.length - 1 ? number : undefined;
      const steps = stepsFor(next, batch, index > 0 ? [] : undefined);
      return next.submit(steps, route.epoch, { awaits, forwards }, givingUp.signal);
    });
    let [index, results]: [number, StepResult[]] = [0, []];
    try {
      for (let received: WireActivations | undefined; index < stages.length; index++) {
        ({ results, received } = await at(deliveries, index)(received));
        take(at(stages, index), batch, results);
      }
      return results;
    } catch (thrown) {
      givingUp.abort();
      const error = asStagecoachError(thrown);
      if (error.code === 'forward_failed' && !route.broken.aborted) {
        const receiver = stages[Math.max(index, 1)];
        if (receiver instanceof RemoteStage) receiver.forwardFailures += 1;
        void route.break(Promise.resolve(error), true);
      }
      throw thrown;
    } finally {
      for (const stop of stops) stop();
    }
  }

  tensorOf(input: RouteStep['input']): Tensor {
    if (!Array.isArray(input)) return input;
    const { name, dtype } = this.manifest.token_input;
    const filler = this.manifest.pictures?.filler ?? 0;
    const tokens = input.map((token) => (isOfPicture(token) ? filler : token));
    return tensorOf(name, dtype, [1, input.length], tokens);
  }
}

/** Has one lender hand its results straight to the next, if that can be done. */
async function chain(
  manifest: LanguageManifest,
  before: DecoderStage | undefined,
  stage: DecoderStage,
): Promise<boolean> {
  if (!(before instanceof RemoteStage && stage instanceof RemoteStage)) return false;
  const isEnough = stage.layout.inputs.every((name) => before.layout.outputs.includes(name));
  const fits =
    mostStepTokensOf(manifest) * bytesAcross(manifest, stage.part.start) <= MAX_FORWARD_BYTES;
  if (!isEnough || !fits || stage.forwardFailures >= MOST_FORWARD_FAILURES) return false;
  const chained = before.chainTo(stage).catch(() => false);
  return (await settlesWithin(chained, LINK_WAIT_MS)) && chained;
}

/** A stage is sent what its graph reads and no more: peers see no tokens, masks or settings. */
function stepsFor(
  stage: DecoderStage,
  batch: readonly Passing[],
  inputs = stage.layout.inputs,
): Step[] {
  const { layout, part } = stage;
  const takesSnapshots = layout.state.some((tensor) => isRecurrent(tensor) || isWindowed(tensor));
  return batch.map(({ history, position, length, known, ...asked }): Step => {
    const tensors = inputs.map((name) => findTensor(known, name));
    tensors.push(...history.log.encodedFor(layout, position));
    const snapshot = takesSnapshots ? asked.snapshot : undefined;
    const { mask, ...order } = layout.logits === null ? {} : (asked.order ?? {});
    if (mask) tensors.push({ name: TOKEN_MASK, dtype: 'uint8', shape: [mask.length], data: mask });
    const long = history.log.isLong || undefined;
    const adapter = adapterIdFor(asked.adapter, part);
    const step = { sequence: history.name, position, length, adapter, long, snapshot, tensors };
    return withPictures({ ...step, ...order }, stage, history.log.pictures);
  });
}

/** Notes a stage's results. What goes to a peer and comes from it is logged, for repairs and spot checks. */
function take(
  { layout, peer, perToken }: DecoderStage,
  batch: readonly Passing[],
  results: StepResult[],
): StepResult[] {
  batch.forEach(({ position, history, known }, index) => {
    known.push(...layout.outputs.map((name) => findTensor(at(results, index).tensors, name)));
    for (const name of peer ? [...layout.inputs, ...layout.outputs] : [])
      if (perToken.has(name)) history.log.write(position, findTensor(known, name));
  });
  return results;
}

function isAnswered(order: HeadOrder | undefined, { token, scores = [] }: StepResult): boolean {
  if (order?.sampling) return token !== null;
  return scores.length === (order?.scoring?.targets.length ?? 0);
}

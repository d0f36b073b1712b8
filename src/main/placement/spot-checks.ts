import { randomInt, randomUUID } from 'node:crypto';
import { EventEmitter } from 'node:events';
import { encodedOf, isKv } from '../../shared/decoder/state.ts';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { seededTensor } from '../../shared/seeded.ts';
import type { Settings } from '../../shared/settings.ts';
import { tensorOf, valuesOf } from '../../shared/tensor-values.ts';
import { elementCount, findTensor, type Tensor } from '../../shared/tensor.ts';
import { ignore, unlessAborted } from '../../shared/waiting.ts';
import { adapterIdFor, type Adapter } from '../models/adapter.ts';
import { isDecoderModel, type LanguageManifest, type Model } from '../models/manifest.ts';
import { blocksOf, describePart, type Part } from '../models/part.ts';
import { hasExperts } from '../models/reads.ts';
import type { Network } from '../network/network.ts';
import type { OnlinePeer } from '../network/peers.ts';
import type { LocalStages } from '../stages/local-stages.ts';
import { takesSteps, type DecoderStage, type Stage } from '../stages/stage.ts';
import { ActivationLog, replay } from './activation-log.ts';
import { holdAdapter, needsWith } from './adapters.ts';
import { CHECKED_TOKENS } from './demand.ts';
import type { Holder, Placer } from './placer.ts';
import { largest } from './plan/capacity.ts';
import type { Route, StateCheck } from './route.ts';

/** Honest results of a quantised model are off by 0.03, since decode steps round differently from a prompt. */
export const SPOT_TOLERANCE = 0.3;
/**
 * Most adapters change a result by less than the tolerance. So a result that is off by more than
 * `least` is compared with the bare base's too, and fails if it is this many times nearer to that.
 */
const BARE_BASE = { least: 0.02, nearer: 3 };
/** The share of tokens that must agree. A few are so sensitive that rounding alone takes them far. */
const AGREEING_SHARE = 0.9;
/** Where two PCs round differently, a router's near ties send more tokens to another expert. */
const AGREEING_WITH_EXPERTS = 0.7;
const MOST_LAYERS_AT_ONCE = 8;
const MADE_UP_TOKENS = 64;

export interface SpotChecksParts {
  readonly placer: Placer;
  readonly stages: LocalStages;
  readonly network: Network;
  readonly settings: () => Settings;
  readonly log: (line: string) => void;
}

type PeerStage = DecoderStage & { readonly peer: object };

/** What went into a peer's stage and came out of it, for a sequence's first `length` tokens. */
interface Sample {
  readonly stage: PeerStage;
  readonly log: ActivationLog;
  readonly length: number;
}

/** Who computes a sample again: this host, or another member that has added the model. */
type Verifier = 'here' | 'sharer';

interface Check {
  readonly model: Model<LanguageManifest>;
  readonly adapter: Adapter | undefined;
  readonly route: Route;
  readonly stopping: AbortController;
  /** The stage that computes for the check now. */
  verifying?: Stage;
  done?: Promise<void>;
}

/** How far most tokens are off: as a share of the right result, or of its distance from the input if that is less. */
export function spotDeviation(
  input: Tensor,
  claimed: Tensor,
  right: Tensor,
  share = AGREEING_SHARE,
): number {
  const [before, got, wanted] = [valuesOf(input), valuesOf(claimed), valuesOf(right)];
  const tokens = right.shape[1] ?? 1;
  const size = wanted.length / tokens;
  const deviations = Array.from({ length: tokens }, (_, token) => {
    let [error, norm, change] = [0, 0, 0];
    for (let index = token * size; index < (token + 1) * size; index++) {
      const value = Number(wanted[index]);
      error += (Number(got[index]) - value) ** 2;
      norm += value ** 2;
      change += (value - Number(before[index] ?? 0)) ** 2;
    }
    return error === 0 ? 0 : Math.sqrt(error / Math.min(norm, change));
  });
  return at(
    deviations.sort((a, b) => a - b),
    Math.ceil(share * tokens) - 1,
  );
}

/** The same for state that was handed over: for each head of each token, and for recurrent state as a whole. */
function stateDeviation(claimed: Tensor, right: Tensor, isKeys: boolean, share: number): number {
  const shape = [1, isKeys ? elementCount(right.shape.slice(0, -1)) : 1];
  const nothing = { ...right, data: new Uint8Array() };
  return spotDeviation(nothing, claimed, { ...right, shape }, share);
}

function agreeingShareOf({ model, part }: Stage): number {
  return hasExperts(blocksOf(model.manifest, part)) ? AGREEING_WITH_EXPERTS : AGREEING_SHARE;
}

/** Sends random tokens along the route as far as a stage, and logs what crosses each cut. */
async function madeUpSample(check: Check, stage: PeerStage): Promise<Sample> {
  const { model, route, adapter } = check;
  const { signal } = check.stopping;
  const stages = route.stages.slice(0, route.stages.indexOf(stage) + 1).filter(takesSteps);
  const length = Math.min(MADE_UP_TOKENS, stage.part.context);
  const tokens = Array.from({ length }, () => randomInt(model.manifest.vocabulary_size));
  const { name, dtype } = model.manifest.token_input;
  const [sequence, log] = [randomUUID(), new ActivationLog()];
  log.write(0, tensorOf(name, dtype, [1, length], tokens));
  const encoded = encodedOf(stage.layout.state);
  log.encoded = encoded && seededTensor(encoded.name, encoded.dtype, encoded.shape, -1, 1);
  const release = await holdAdapter(stages, adapter, { signal });
  try {
    for (const each of stages) await each.claim(sequence);
    await replay(stages, log, { sequence, length, epoch: route.epoch, adapter, signal });
    return { stage, log, length };
  } finally {
    await Promise.allSettled(stages.map((each) => each.release(sequence)));
    release();
  }
}

const keyOf = ({ peer, model, part }: PeerStage, adapter: Adapter | undefined): string =>
  [peer.id, model.id, part.start, part.end, adapterIdFor(adapter, part)].join('/');

/** Computes some of what peers returned a second time, in the background, and drops peers that were wrong. */
export class SpotChecks {
  readonly events = new EventEmitter<{ dropped: [peerId: string, reason: StagecoachError] }>();
  /** The stages that have passed a check. Any other is checked at its next sequence. */
  private readonly checked = new Set<string>();
  private running: Check | undefined;

  constructor(private readonly parts: SpotChecksParts) {
    // Each running batch listens.
    this.events.setMaxListeners(0);
  }

  /** Called with each finished sequence. A sequence that ends during a check is not checked. */
  consider(route: Route, whole: ActivationLog, tokens: number, adapter?: Adapter): void {
    const { model, broken } = route;
    const length = Math.min(tokens, CHECKED_TOKENS);
    if (
      this.running ||
      !this.isDue(false) ||
      length === 0 ||
      broken.aborted ||
      !isDecoderModel(model)
    )
      return;
    const due = route.stages
      .filter((stage): stage is PeerStage => takesSteps(stage) && stage.peer !== null)
      .filter(({ layout, perToken }) =>
        [...layout.inputs, ...layout.outputs].every(
          (name) => !perToken.has(name) || whole.has(name, length),
        ),
      )
      .filter((stage) => this.isDue(this.checked.has(keyOf(stage, adapter))));
    if (due.length === 0) return;
    // The log is copied, because the next request may write over the sequence.
    const log = whole.head(length);
    const check: Check = { model, adapter, route, stopping: new AbortController() };
    const samples = due.map((stage) => ({ stage, log, length }));
    this.running = check;
    check.done = this.judge(check, samples)
      .catch((error: unknown) => {
        if (!check.stopping.signal.aborted)
          this.parts.log(`A spot check was given up. ${messageOf(error)}`);
      })
      .then(() => (this.running = undefined));
  }

  /** Whether to check a stage's result. One that has not passed yet always is, unless checks are off. */
  isDue(hasPassed: boolean): boolean {
    const share = this.parts.settings().spot_check / 100;
    return share > 0 && (!hasPassed || Math.random() < share);
  }

  /** For one prefill route. Only its state is used, so that is what is compared, and not its activations. */
  stateCheck(): StateCheck {
    let hasPassed = false;
    return {
      isDue: () => this.isDue(hasPassed),
      compare: async (stage, claimed, right, signal) => {
        const keys = new Set(stage.layout?.state.filter(isKv).map(({ past }) => past));
        const share = agreeingShareOf(stage);
        const deviations = claimed.map((tensor) =>
          stateDeviation(tensor, findTensor(right, tensor.name), keys.has(tensor.name), share),
        );
        const deviation = Math.max(...deviations);
        if (deviation > SPOT_TOLERANCE) {
          await this.convict(stage, deviation, signal);
          const message = "A peer's state for a prompt differs from this PC's.";
          throw new StagecoachError('spot_check_failed', message, 'Ask again.');
        }
        if (stage.peer && !hasPassed) this.notePassed(stage.peer.id);
        hasPassed = true;
      },
    };
  }

  notePassed(peerId: string): void {
    this.parts.network.standing.notePassedCheck(peerId);
  }

  /** Drops the peer of a stage that was wrong, unless the damage is in this host's own copy. */
  async convict(stage: Stage, deviation: number, signal: AbortSignal): Promise<void> {
    const { model, part, peer } = stage;
    if (peer && (await this.parts.placer.isSound(model, part, signal)))
      this.drop({ model, part, peer }, deviation);
  }

  /** Resolves when the check that runs has ended. */
  async settled(): Promise<void> {
    await this.running?.done;
  }

  /** Ends the check that runs, if it is of this model or none is named. Resolves when its memory is back. */
  async stop(model?: Model): Promise<void> {
    const check = this.running;
    if (!check || (model && model.id !== check.model.id)) return;
    check.stopping.abort();
    await check.done;
  }

  /** Tells the owner that a lender has itself found its copy of a model damaged. */
  reportDamage(model: Model): void {
    this.tell(`A member that ran a part of "${model.name}" found a damaged file in its copy`);
  }

  holder(): Holder {
    return { reservations: this.running?.verifying?.reservations ?? [], unload: () => this.stop() };
  }

  private async judge(check: Check, samples: readonly Sample[]): Promise<void> {
    for (const sample of samples) {
      const { stage } = sample;
      const deviation = await this.deviationOf(check, sample);
      if (deviation === undefined) continue;
      if (deviation > SPOT_TOLERANCE) return this.convict(stage, deviation, check.stopping.signal);
      this.checked.add(keyOf(stage, check.adapter));
      this.notePassed(stage.peer.id);
    }
  }

  /** Undefined if nobody can compute the stage a second time. */
  private async deviationOf(check: Check, logged: Sample): Promise<number | undefined> {
    const { stage } = logged;
    const { part, layout, perToken } = stage;
    const { stored } = this.parts.placer.capacities({ model: check.model, peers: [] }).here;
    if (stored.some(([start, end]) => start <= part.start && part.end <= end)) {
      // The log has no sizes, so a stage that reads some is checked on made-up tokens.
      const isLogged = layout.inputs.every((name) => perToken.has(name));
      return this.measure(check, isLogged ? logged : await madeUpSample(check, stage), 'here');
    }
    // Layers are not fetched only for a check, so another member computes them. It gets made-up tokens,
    // since it must see nothing of the owner's text. No peer is dropped on that member's word alone.
    if ((await this.sharersFor(stage)).length === 0) return undefined;
    const sample = await madeUpSample(check, stage);
    const reported = await this.measure(check, sample, 'sharer');
    return (reported ?? 0) > SPOT_TOLERANCE ? this.measure(check, sample, 'here') : reported;
  }

  /** The other lenders that have added the model. They are asked afresh, since a check uses their memory. */
  private async sharersFor({ model, peer }: PeerStage): Promise<OnlinePeer[]> {
    return (await this.parts.network.survey()).filter(
      ({ id, advert }) =>
        id !== peer.id &&
        advert.contributing &&
        advert.models.some((held) => held.id === model.id && held.is_added),
    );
  }

  /** Undefined if the verifier lacks the memory for even one layer. */
  private async measure(
    check: Check,
    sample: Sample,
    verifier: Verifier,
  ): Promise<number | undefined> {
    const deviation = await this.compare(check, sample, verifier, check.adapter);
    const isAdapted = adapterIdFor(check.adapter, sample.stage.part) !== undefined;
    if (!isAdapted || !deviation || deviation <= BARE_BASE.least || deviation > SPOT_TOLERANCE)
      return deviation;
    const fromBare = await this.compare(check, sample, verifier, undefined);
    return BARE_BASE.nearer * (fromBare ?? Infinity) < deviation ? Infinity : deviation;
  }

  /** How far the peer's result is from the verifier's. */
  private async compare(
    check: Check,
    { stage, log, length }: Sample,
    verifier: Verifier,
    adapter: Adapter | undefined,
  ): Promise<number | undefined> {
    const { signal } = check.stopping;
    const { inputs, outputs } = stage.layout;
    const own = log.head(length, inputs);
    // The stage is on a peer because it doesn't fit here, so it is computed a few layers at a time.
    for (let { start } = stage.part; start < stage.part.end;) {
      signal.throwIfAborted();
      const next = (check.verifying = await this.reserveFrom(start, stage, verifier, adapter));
      if (!next || !takesSteps(next)) return undefined;
      try {
        await unlessAborted(next.open(), signal);
        // The stage is closed below, and the adapter goes with it.
        await holdAdapter([next], adapter, { signal });
        await next.claim('check');
        await replay([next], own, { sequence: 'check', length, epoch: 0, adapter, signal });
      } finally {
        await next.close();
      }
      start = next.part.end;
    }
    const read = (from: ActivationLog, names: readonly string[]): Tensor[] =>
      names.filter((name) => stage.perToken.has(name)).map((name) => from.read(name, 0, length));
    const share = agreeingShareOf(stage);
    const entering = read(own, inputs);
    const deviations = read(own, outputs).flatMap((right) => {
      // The peer could hand back unchanged any tensor of this size that enters the stage.
      const alike = entering.filter(({ data }) => data.length === right.data.length);
      const zeros = { ...right, data: new Uint8Array(right.data.length) };
      return (alike.length > 0 ? alike : [zeros]).map((input) =>
        spotDeviation(input, log.read(right.name, 0, length), right, share),
      );
    });
    return Math.max(...deviations);
  }

  /** A stage for as many of the suspect's layers, from block `start` on, as the verifier has memory for. */
  private async reserveFrom(
    start: number,
    suspect: PeerStage,
    verifier: Verifier,
    adapter: Adapter | undefined,
  ): Promise<Stage | undefined> {
    const { placer, stages } = this.parts;
    const model = { ...suspect.model, forAdapters: adapter && needsWith(adapter) };
    const situation = { model, peers: verifier === 'sharer' ? await this.sharersFor(suspect) : [] };
    const { here, peers } = placer.capacities(situation);
    const context = Math.min(suspect.part.context, CHECKED_TOKENS);
    const partOf = (count: number): Part => ({ start, end: start + count, context, slots: 1 });
    for (const { peer, maxLayers, shortfall } of verifier === 'sharer' ? peers : [here]) {
      const most = Math.min(
        suspect.part.end - start,
        MOST_LAYERS_AT_ONCE,
        peer ? maxLayers : Infinity,
      );
      const part = partOf(largest(most, (count) => !shortfall([partOf(count)])));
      if (part.end === start) continue;
      const requester = { report: ignore, isKept: () => false };
      return peer
        ? placer.stagesFor(situation, [{ part, peer }], requester)[0]
        : placer.supplied(
            stages.reserveInBackground(model, part, `a check of ${suspect.peer.name}`),
          );
    }
    return undefined;
  }

  private drop(
    { model, part, peer }: Pick<PeerStage, 'model' | 'part' | 'peer'>,
    deviation: number,
  ): void {
    const how = deviation < Infinity ? `by ${Math.round(100 * deviation)}%` : 'wholly';
    const error = new StagecoachError(
      'spot_check_failed',
      `The peer "${peer.name}" computed ${describePart(model.manifest, part)} of "${model.name}" wrongly: ` +
        `its results are off ${how}, and ${100 * SPOT_TOLERANCE}% is allowed. It has been dropped.`,
      'Ask again: answers that went through it may be wrong.',
    );
    this.parts.network.standing.drop(peer.id, error.message);
    this.parts.log(error.describe());
    this.tell(`The peer "${peer.name}" was dropped for computing "${model.name}" wrongly`);
    this.events.emit('dropped', peer.id, error);
  }

  /** The answers in doubt have been sent already, so the owner gets a notice and not only a line in the log. */
  private tell(finding: string): void {
    const today = new Date().toLocaleDateString();
    this.parts.network.home.notices.add(
      `${finding} on ${today}, so that model's answers before that may be wrong.`,
    );
  }
}

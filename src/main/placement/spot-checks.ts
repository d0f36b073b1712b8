import { randomInt, randomUUID } from 'node:crypto';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import type { Settings } from '../../shared/settings.ts';
import { tensorOf, valuesOf } from '../../shared/tensor-values.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { ignore, unlessAborted } from '../../shared/waiting.ts';
import type { LanguageManifest, Model } from '../models/manifest.ts';
import { describePart, layoutOf, type Part } from '../models/part.ts';
import { RemoteBerth } from '../network/loans/remote-berth.ts';
import type { Network } from '../network/network.ts';
import type { OnlinePeer } from '../network/peers.ts';
import type { LocalStages } from '../stages/local-stages.ts';
import type { Berth } from '../stages/stage.ts';
import { ActivationLog } from './activation-log.ts';
import type { Holder } from './builder.ts';
import { CHECKED_TOKENS } from './demand.ts';
import type { Placer } from './placer.ts';
import { largest } from './plan/capacity.ts';
import { chunkTokensOf, replay } from './replay.ts';
import type { Route } from './route.ts';

/** Honest results of a quantised model are off by 0.03: steps of one token round unlike a prompt's. */
export const SPOT_TOLERANCE = 0.3;
/** A few tokens are so sensitive that rounding alone takes them far. */
const AGREEING_SHARE = 0.9;
const MOST_LAYERS_AT_ONCE = 8;
const MADE_UP_TOKENS = 64;

export interface SpotChecksParts {
  readonly placer: Placer;
  readonly stages: LocalStages;
  readonly network: Network;
  readonly settings: () => Settings;
  readonly log: (line: string) => void;
}

/** What one peer did for one sequence. */
interface Sample {
  readonly peer: OnlinePeer;
  readonly part: Part;
  readonly log: ActivationLog;
  readonly length: number;
}

/** Who computes it again: this host, or another member that has added the model. */
type Witness = 'here' | 'sharer';

interface Check {
  readonly model: Model<LanguageManifest>;
  readonly stopping: AbortController;
  berth?: Berth;
  done?: Promise<void>;
}

/** How far most tokens are off, as a share of the right result or of what the stage changes, if less. */
export function spotDeviation(input: Tensor, claimed: Tensor, right: Tensor): number {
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
    Math.ceil(AGREEING_SHARE * tokens) - 1,
  );
}

/** Sends random tokens along a route as far as a part, and resolves with what crossed each cut. */
async function runMadeUpTokens(
  { model: { manifest }, stopping: { signal } }: Check,
  route: Route,
  part: Part,
  length: number,
): Promise<ActivationLog> {
  const hops = route.decoders().filter(({ leg }) => leg.part.start <= part.start);
  const tokens = Array.from({ length }, () => randomInt(manifest.vocabulary_size));
  const { name, dtype } = manifest.token_input;
  const [sequence, log] = [randomUUID(), new ActivationLog()];
  log.write(0, tensorOf(name, dtype, [1, length], tokens));
  try {
    for (const { stage } of hops) await stage.claim(sequence);
    const { epoch } = route;
    await replay(hops, log, {
      sequence,
      length,
      chunkTokens: chunkTokensOf(manifest),
      epoch,
      signal,
    });
    return log;
  } finally {
    await Promise.allSettled(hops.map(({ stage }) => stage.release(sequence)));
  }
}

/** Computes some of what peers returned a second time, in the background, and drops those that were wrong. */
export class SpotChecks {
  onDrop: (peerId: string, reason: StagecoachError) => void = ignore;
  /** The stages that have had their first check, which every one gets. */
  private readonly checked = new Set<string>();
  private running: Check | undefined;

  constructor(private readonly parts: SpotChecksParts) {}

  /** Takes a finished sequence. One that ends during a check is passed over. */
  consider(route: Route, whole: ActivationLog, tokens: number): void {
    const { manifest } = route.model;
    const share = this.parts.settings().spot_check / 100;
    const length = Math.min(tokens, CHECKED_TOKENS);
    if (
      this.running ||
      share === 0 ||
      length === 0 ||
      route.broken.aborted ||
      manifest.kind !== 'language'
    )
      return;
    const due = route.decoders().flatMap(({ leg: { peer, part }, layout: { inputs, outputs } }) => {
      const key = `${peer?.id ?? ''}/${route.model.id}/${part.start}/${part.end}`;
      const isLogged = [...inputs, ...outputs].every((name) => whole.has(name, length));
      const isDrawn = !this.checked.has(key) || Math.random() < share;
      return peer && isLogged && isDrawn ? { peer, part, key } : [];
    });
    if (due.length === 0) return;
    // The next request may write over the sequence.
    const log = whole.head(length);
    const check: Check = { model: { ...route.model, manifest }, stopping: new AbortController() };
    const checkAll = async (): Promise<void> => {
      for (const { peer, part, key } of due) {
        const sample = { peer, part, log, length };
        const isStored = this.parts.placer
          .capacities({ model: route.model, peers: [] })
          .here.stored.some(([start, end]) => start <= part.start && part.end <= end);
        const deviation = isStored
          ? await this.measure(check, sample, 'here')
          : await this.measureWithSharer(check, route, sample);
        if (deviation === undefined) continue;
        if (deviation > SPOT_TOLERANCE) {
          // The damage may be in this host's own copy.
          if (await this.parts.placer.isSound(route.model, part, check.stopping.signal))
            this.drop(check, sample, deviation);
          return;
        }
        this.checked.add(key);
        this.parts.network.standing.notePassedCheck(peer.id);
      }
    };
    this.running = check;
    check.done = checkAll()
      .catch((error: unknown) => {
        if (!check.stopping.signal.aborted)
          this.parts.log(`A spot check was given up. ${messageOf(error)}`);
      })
      .then(() => (this.running = undefined));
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
    return { reservations: this.running?.berth?.reservations ?? [], unload: () => this.stop() };
  }

  /**
   * A peer's layers are not fetched for a check, so another member computes them. It must see
   * nothing of the owner's text, and gets a made-up one. Nobody is dropped on its word alone.
   */
  private async measureWithSharer(
    check: Check,
    route: Route,
    { peer, part }: Sample,
  ): Promise<number | undefined> {
    if ((await this.sharersOf(check.model, peer)).length === 0) return undefined;
    const length = Math.min(MADE_UP_TOKENS, part.context);
    const log = await runMadeUpTokens(check, route, part, length);
    const sample = { peer, part, log, length };
    const hearsay = await this.measure(check, sample, 'sharer');
    return hearsay !== undefined && hearsay > SPOT_TOLERANCE
      ? this.measure(check, sample, 'here')
      : hearsay;
  }

  /** The other members that have added a model. Asked afresh, since each part of a check changes their room. */
  private async sharersOf(model: Model, suspect: OnlinePeer): Promise<OnlinePeer[]> {
    return (await this.parts.network.survey()).filter(
      ({ id, advert }) =>
        id !== suspect.id &&
        advert.contributing &&
        advert.models.some((held) => held.id === model.id && held.is_added),
    );
  }

  /** Undefined if there is no room to compute it. */
  private async measure(
    check: Check,
    { peer, part, log, length }: Sample,
    where: Witness,
  ): Promise<number | undefined> {
    const { manifest } = check.model;
    const { signal } = check.stopping;
    const { inputs = [], outputs = [] } = layoutOf(manifest, part) ?? {};
    const own = new ActivationLog();
    for (const name of inputs) own.write(0, log.read(name, 0, length));
    // The stage is on a peer because it doesn't fit here, so it is computed a few layers at a time.
    for (let { start } = part; start < part.end;) {
      signal.throwIfAborted();
      const rest = { start, end: Math.min(part.end, start + MOST_LAYERS_AT_ONCE), slots: 1 };
      const witness = await this.witnessFor(
        check.model,
        { ...rest, context: Math.min(part.context, CHECKED_TOKENS) },
        peer,
        where,
      );
      const layout = witness && layoutOf(manifest, witness.part);
      if (!witness || !layout) return undefined;
      check.berth = witness.berth;
      try {
        const stage = await unlessAborted(witness.berth.open(), signal);
        await stage.claim('check');
        const chunkTokens = chunkTokensOf(manifest);
        await replay([{ stage, layout }], own, {
          sequence: 'check',
          length,
          chunkTokens,
          epoch: 0,
          signal,
        });
      } finally {
        await witness.berth.close();
      }
      start = witness.part.end;
    }
    const input = own.read(at(inputs, 0), 0, length);
    return Math.max(
      ...outputs.map((name) =>
        spotDeviation(input, log.read(name, 0, length), own.read(name, 0, length)),
      ),
    );
  }

  private async witnessFor(
    model: Model,
    wanted: Part,
    suspect: OnlinePeer,
    where: Witness,
  ): Promise<{ part: Part; berth: Berth } | undefined> {
    const { placer, stages } = this.parts;
    const sharers = where === 'sharer' ? await this.sharersOf(model, suspect) : [];
    const { here, peers } = placer.capacities({ model, peers: sharers });
    for (const room of where === 'sharer' ? peers : [here]) {
      const partOf = (count: number): Part => ({ ...wanted, end: wanted.start + count });
      const most = Math.min(
        wanted.end - wanted.start,
        room.peer === null ? Infinity : room.maxLayers,
      );
      const part = partOf(largest(most, (count) => !room.shortfall([partOf(count)])));
      const sharer = sharers.find(({ id }) => id === room.peer);
      if (part.end === part.start) continue;
      const berth = sharer
        ? new RemoteBerth(sharer, model, part, { report: ignore, isKept: () => false })
        : placer.supplied(
            stages.reserveAside(model, part, `a check of ${suspect.advert.name}`),
            model,
            part,
            ignore,
          );
      return { part, berth };
    }
    return undefined;
  }

  private drop({ model }: Check, { peer, part }: Sample, deviation: number): void {
    const how = deviation < Infinity ? `by ${Math.round(100 * deviation)}%` : 'wholly';
    const error = new StagecoachError(
      'spot_check_failed',
      `The peer "${peer.advert.name}" computed ${describePart(model.manifest, part)} of "${model.name}" wrongly: ` +
        `its results are off ${how}, and ${100 * SPOT_TOLERANCE}% is allowed. It has been dropped.`,
      'Ask again: answers that went through it may be wrong.',
    );
    this.parts.network.standing.drop(peer.id, error.message);
    this.parts.log(error.describe());
    this.tell(`The peer "${peer.advert.name}" was dropped for computing "${model.name}" wrongly`);
    this.onDrop(peer.id, error);
  }

  /** Answers have been sent by the time that they come into doubt, so this must not be missed. */
  private tell(finding: string): void {
    const today = new Date().toLocaleDateString();
    this.parts.network.home.notices.add(
      `${finding} on ${today}, so that model's answers before that may be wrong.`,
    );
  }
}

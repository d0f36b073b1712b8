import { at } from '../src/shared/lists.ts';
import type { Contestant, Timing, Trial } from './engine.ts';
import { atLeast, comparePairs, joinFigures, type Comparison, type Measured } from './figures.ts';
import { untilChildrenRest } from './process-tree.ts';

/** Settings that fall below this share of their peer's best need run no further round. */
const KEPT_SHARE = 0.8;
/** An idle host takes less of a core than this. The system counts processor time in ticks. */
const IDLE_SHARE = 0.02;
const TWO_TICKS_MS = 20;
const MOST_TRIES = 4;

/** A figure of a trial, of which more is better. Undefined if the trial says nothing of it. */
export type Rate = (timing: Timing, trial: Trial) => number | undefined;

/** Trials that Stagecoach and its peers run in turn, so that whatever else slows the machine slows all. */
export class Contest {
  private readonly rounds: { trial: Trial; timings: Map<Contestant, Timing> }[] = [];

  constructor(
    private readonly ours: Contestant,
    private readonly peers: readonly Contestant[],
  ) {}

  /** Ours runs next to the first two peers, and every other round runs backwards. */
  async run(trial: Trial, peers = this.peers): Promise<void> {
    const order = peers
      .filter(({ forgetsPrompts }) => trial.cachedTokens === 0 || !forgetsPrompts)
      .toSpliced(1, 0, this.ours);
    if (this.rounds.length % 2 === 1) order.reverse();
    const timings = new Map<Contestant, Timing>();
    for (const contestant of order) timings.set(contestant, await this.time(contestant, trial));
    this.rounds.push({ trial, timings });
  }

  /** With one of a peer's settings, over the trials that it ran. */
  compareWith(peer: Contestant, name: string, rate: Rate): Comparison {
    const shared = this.rounds.filter(({ timings }) => timings.has(peer));
    const figuresOf = (contestant: Contestant): number[] =>
      shared.flatMap(({ trial, timings }) => {
        const timing = timings.get(contestant);
        return (timing && rate(timing, trial)) ?? [];
      });
    const against = `${peer.name} (${peer.settings})`;
    return comparePairs(name, against, figuresOf(this.ours), figuresOf(peer));
  }

  /** For each peer, the settings against which we do worst. */
  strongest(rate: Rate): Contestant[] {
    return [...new Set(this.peers.map(({ name }) => name))].map((name) => {
      const settings = this.peers.filter((peer) => peer.name === name);
      const ratios = settings.map((peer) => this.ratioTo(peer, rate));
      return at(settings, ratios.indexOf(Math.min(...ratios)));
    });
  }

  /** The settings that may still turn out to be their peer's strongest. */
  contenders(rate: Rate): Contestant[] {
    const leaders = this.strongest(rate);
    return this.peers.filter((peer) =>
      leaders.some(
        (leader) =>
          leader.name === peer.name &&
          this.ratioTo(leader, rate) >= KEPT_SHARE * this.ratioTo(peer, rate),
      ),
    );
  }

  /** Against each peer's strongest settings. `targets` has the least ratio for some peers, by name. */
  figures(name: string, rate: Rate, targets: Readonly<Record<string, number>>): Measured {
    return joinFigures(
      this.strongest(rate).map((peer) => {
        const comparison = this.compareWith(peer, `${name}, tok/s`, rate);
        const target = targets[peer.name];
        return {
          comparisons: [comparison],
          targets: target
            ? [atLeast(`${name}, against ${peer.name}`, comparison.ratio, target)]
            : [],
        };
      }),
    );
  }

  /** Our host checks the weights for damage some time after a load. A peer that this slowed runs again. */
  private async time(contestant: Contestant, trial: Trial): Promise<Timing> {
    const hostMs = (): number => 1000 * (this.ours.cpuSeconds?.() ?? 0);
    for (let tries = 0; tries < MOST_TRIES; tries++) {
      await untilChildrenRest();
      const beforeMs = hostMs();
      const timing = await contestant.generate(trial);
      const idleMs = IDLE_SHARE * timing.lastTokenMs + TWO_TICKS_MS;
      if (contestant === this.ours || hostMs() - beforeMs <= idleMs) return timing;
    }
    throw new Error(`Our host keeps computing while ${contestant.name} runs`);
  }

  private ratioTo(peer: Contestant, rate: Rate): number {
    return this.compareWith(peer, '', rate).ratio;
  }
}

import { fastestPlan, ownOffer } from '../src/main/placement/plan/layers.ts';
import { headOf, offersOf } from '../src/main/placement/plan/offers.ts';
import type { Lender } from '../src/main/placement/plan/peer-capacity.ts';
import { planRoute } from '../src/main/placement/plan/plan.ts';
import { at } from '../src/shared/lists.ts';
import { seededRandom } from '../src/shared/seeded.ts';
import { GIB, KIB } from '../src/shared/sizes.ts';
import { atLeast, atMost, type Measured } from './figures.ts';
import {
  bestSeconds,
  between,
  capacitiesFor,
  CONTEXT,
  outline,
  randomAdvert,
  type LanguageModel,
  type Random,
} from './made-up-hosts.ts';
import { Swarm } from './swarm.ts';

/** About 200 of these are online at a time. */
const HOSTS = 220;
const SETTLE_S = 60;
const MEASURED_S = 90;
const SMALL_CASES = 200;
const DEMAND = { context: CONTEXT, slots: [4, 3, 2, 1], stages: 1 };

/** How many times as long as the best one a random small network's route takes. Undefined if there is none. */
export function excessOfSmallCase(random: Random): number | undefined {
  const model = outline(random() < 0.5 ? 'Qwen3-14B' : 'Qwen3-32B');
  const lenders = Array.from({ length: 3 + Math.floor(11 * random()) }, (_, index) => ({
    id: String(index),
    advert: randomAdvert(random, model),
    rttMs: between(random, 0.5, 80),
    isRelayed: random() < 0.1,
  }));
  const own = { ...randomAdvert(random, model), free_bytes: between(random, 4 * GIB, 12 * GIB) };
  const { here, peers } = capacitiesFor(model, own, lenders);
  const [{ manifest }, sizing] = [model, { context: CONTEXT, slots: 1 }];
  const offers = [ownOffer(manifest, DEMAND, here, sizing), ...offersOf(manifest, peers, sizing)];
  const best = bestSeconds(headOf(manifest), offers);
  const planned = fastestPlan(manifest, DEMAND, here, peers, sizing)?.seconds ?? Infinity;
  return best === Infinity ? undefined : planned / best;
}

/** Runs the network, and keeps one host's view of it for each second. */
function simulate(
  model: LanguageModel,
  random: Random,
): { views: Lender[][]; leastKnown: number; mostLinks: number; mostBytes: number } {
  const swarm = new Swarm(HOSTS, model, random);
  const views: Lender[][] = [];
  let leastKnown = 1;
  for (let second = -SETTLE_S; second < MEASURED_S; second++) {
    if (second === 0) for (const host of swarm.hosts) host.bytes = 0;
    swarm.tick();
    if (second < 0) continue;
    const { online } = swarm;
    const settled = online.filter(({ links }) => links.size > 1);
    const view = swarm.viewOf(at(settled, Math.floor(random() * settled.length)));
    const known = view.filter(({ id }) => online.some((one) => one.id === id));
    leastKnown = Math.min(leastKnown, known.length / (online.length - 1));
    views.push(view);
  }
  return {
    views,
    leastKnown,
    mostLinks: Math.max(...swarm.hosts.map((host) => host.mostLinks)),
    mostBytes: Math.max(...swarm.hosts.map(({ bytes }) => bytes)),
  };
}

export function measurePlanning(): Promise<Measured> {
  const random = seededRandom('planning');
  const model = outline('Qwen3-32B');
  const { views, leastKnown, mostLinks, mostBytes } = simulate(model, random);
  const excesses = Array.from({ length: SMALL_CASES }, () => excessOfSmallCase(random) ?? 1);
  // Afterwards, or each plan would pay for collecting the garbage of 200 hosts.
  const [firstMs = 0, ...laterMs] = views.map((view) => {
    const own = { ...randomAdvert(random, model), free_bytes: 6 * GIB };
    const startMs = performance.now();
    const { here, peers } = capacitiesFor(model, own, view);
    planRoute(model, DEMAND, here, peers);
    return performance.now() - startMs;
  });
  console.error(
    `The first plan took ${firstMs.toFixed(0)} ms; the median ${at(
      laterMs.toSorted((a, b) => a - b),
      laterMs.length >> 1,
    ).toFixed(0)} ms.`,
  );
  return Promise.resolve({
    comparisons: [],
    targets: [
      atMost('The slowest plan among 200 hosts, ms', Math.max(...laterMs), 50),
      atMost('The worst plan of a small network, against the best', Math.max(...excesses), 1.1),
      atMost('The most links of a host', mostLinks, 31),
      atMost('The most adverts of a host, in and out, KiB/s', mostBytes / MEASURED_S / KIB, 20),
      atLeast('The least share of online hosts that a requester knew', leastKnown, 0.9),
    ],
  });
}

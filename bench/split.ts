import path from 'node:path';
import { sum } from '../src/shared/lists.ts';
import { randomCheckpoint, realCheckpoint } from './checkpoints.ts';
import { newPrompt } from './engine.ts';
import { atLeast, atMost, compare, joinFigures, spreadOf, type Measured } from './figures.ts';
import { startNetwork, type Network, type NetworkPlan } from './network.ts';
import type { Options } from './options.ts';
import { owning, type Own } from './owned.ts';
import { PROMPTS } from './prompts.ts';
import { SMOLLM2_1700M, SMOLLM2_360M } from './random-checkpoint.ts';
import { cold, msPerToken, type Answer, type Server } from './server.ts';
import { addModel, complete } from './stagecoach-engine.ts';

const [RANDOM, REAL] = ['random', 'real'];
const HALF = SMOLLM2_360M.num_hidden_layers / 2;
const TWO_LENDERS = { requesterLayers: 0, lenderLayers: [HALF, HALF] };
const ROUND_TRIP_MS = 20;
const NEW_TOKENS = 65;
const MOST_ANSWER_TOKENS = 160;

type Start = (own: Own, name: string, plan: Omit<NetworkPlan, 'threads'>) => Promise<Network>;

/** Each network's requester is a copy of the folder's home `template`. */
function starterIn(folder: string, threads: number): Start {
  return (own, name, plan) =>
    startNetwork(own, path.join(folder, 'template'), path.join(folder, name), { ...plan, threads });
}

function onLenders(count: number, answer: Answer): Answer {
  const lenders = new Set(answer.route.flatMap(({ peer }) => peer?.id ?? []));
  if (lenders.size !== count) throw new Error(`Unexpected route: ${JSON.stringify(answer.route)}`);
  return answer;
}

/** The milliseconds for a token on each of two routes, which take turns. */
async function timeInTurn(
  routes: readonly { requester: Server; lenders: number }[],
  rounds: number,
): Promise<number[][]> {
  const times = routes.map((): number[] => []);
  for (const { requester } of routes) await complete(requester, RANDOM, newPrompt(16), 16);
  for (let round = 0; round < rounds; round++) {
    for (const [index, { requester, lenders }] of routes.entries()) {
      const answer = cold(await complete(requester, RANDOM, newPrompt(16), NEW_TOKENS));
      times[index]?.push(msPerToken(onLenders(lenders, answer)));
    }
  }
  return times;
}

async function measureTwoHosts(
  own: Own,
  start: Start,
  [label, layers]: [string, number],
  rounds: number,
): Promise<Measured> {
  const two = await start(own, 'two', { requesterLayers: layers / 2, lenderLayers: [layers / 2] });
  const one = await start(own, 'one', { requesterLayers: layers, lenderLayers: [] });
  const routes = [
    { ...two, lenders: 1 },
    { ...one, lenders: 0 },
  ];
  const [split = [], whole = []] = (await timeInTurn(routes, rounds)).map((times) =>
    times.map((ms) => 1000 / ms),
  );
  const name = `${label}: two hosts on loopback`;
  const comparison = compare(`${name}, tok/s`, 'one host', split, whole);
  return {
    comparisons: [comparison],
    targets: [atLeast(`${name}, against one`, comparison.ratio, 0.85)],
  };
}

async function measureLatency(far: Network, near: Network, rounds: number): Promise<Measured> {
  const routes = [far, near].map((network) => ({ ...network, lenders: 2 }));
  const [delayed = [], direct = []] = await timeInTurn(routes, rounds);
  // A host's estimate falls at once to its fastest ping, so one link without the delay would show.
  const pings = spreadOf(await far.pingsMs());
  if (pings.min < ROUND_TRIP_MS) throw new Error(`A link has a round trip of ${pings.min} ms`);
  const name = `360M: two lenders at ${ROUND_TRIP_MS} ms`;
  const comparison = compare(
    `${name}, ms for a token`,
    'the same route without delay',
    delayed,
    direct,
  );
  const addedMs = comparison.stagecoach.median - comparison.baseline.median;
  return {
    comparisons: [comparison],
    targets: [atMost(`${name}, ms added to a token`, addedMs, 33)],
    facts: [
      { name: 'The shortest ping of a delayed link, ms', value: pings.min },
      { name: 'The longest ping of a delayed link, ms', value: pings.max },
    ],
  };
}

/** The tokens after the first, for each second, over all the answers. */
function rateOf(answers: readonly Answer[]): number {
  const tokens = sum(answers.map(({ usage }) => usage.completion_tokens - 1));
  return (1000 * tokens) / sum(answers.map(({ decodeMs }) => decodeMs));
}

async function measureSpeculation({ requester }: Network, rounds: number): Promise<Measured> {
  const chat = async (content: string, fields: object): Promise<Answer> => {
    const messages = [{ role: 'user', content }];
    const body = { model: REAL, messages, max_tokens: MOST_ANSWER_TOKENS, ...fields };
    return onLenders(2, await requester.ask(body));
  };
  await chat('Hello', { max_tokens: 16 });
  const results: Measured[] = [];
  for (const [kind, prompts] of Object.entries(PROMPTS)) {
    console.error(`Measuring speculation on ${kind}`);
    const runs = prompts.map((prompt) => ({ prompt, on: [] as Answer[], off: [] as Answer[] }));
    // A pass takes half a minute. Only open chat's target is so near 1 that noise could decide it.
    const passes = kind === 'open chat' ? rounds : Math.ceil(rounds / 3);
    for (let pass = 0; pass < passes; pass++) {
      for (const { prompt, on, off } of runs) {
        // In this order, so that no drafter has seen the answer before.
        on.push(await chat(prompt, {}));
        off.push(await chat(prompt, { speculation: false }));
      }
    }
    const name = `135M: speculation over two lenders at ${ROUND_TRIP_MS} ms, ${kind}`;
    const comparisons = runs.map(({ on, off }, index) => {
      const each = (answers: Answer[]): number[] => answers.map((answer) => rateOf([answer]));
      return compare(`${name} ${index + 1}, tok/s`, 'without', each(on), each(off));
    });
    const gain = rateOf(runs.flatMap(({ on }) => on)) / rateOf(runs.flatMap(({ off }) => off));
    const worstGain = Math.min(...comparisons.map(({ ratio }) => ratio));
    const target =
      kind === 'open chat'
        ? atLeast(`${name}, the worst prompt against without`, worstGain, 0.95)
        : atLeast(`${name}, against without`, gain, 1.8);
    results.push({ comparisons, targets: [target] });
  }
  return joinFigures(results);
}

/** What a split costs on loopback and over slow links, and what speculation wins back. */
export async function measureSplit(
  folder: string,
  { rounds, threads }: Options,
): Promise<Measured> {
  const template = path.join(folder, 'template');
  addModel(template, await randomCheckpoint('360m', SMOLLM2_360M), RANDOM);
  addModel(template, await realCheckpoint(), REAL);
  const start = starterIn(folder, threads);

  console.error('Measuring two hosts');
  const twoHosts = await owning((own) => measureTwoHosts(own, start, ['360M', 2 * HALF], rounds));
  const large = path.join(folder, 'large');
  addModel(path.join(large, 'template'), await randomCheckpoint('1.7b', SMOLLM2_1700M), RANDOM);
  const twoLargeHosts = await owning((own) =>
    measureTwoHosts(
      own,
      starterIn(large, threads),
      ['1.7B', SMOLLM2_1700M.num_hidden_layers],
      rounds,
    ),
  );
  console.error('Measuring two lenders');
  return owning(async (own) => {
    const far = await start(own, 'far', { ...TWO_LENDERS, roundTripMs: ROUND_TRIP_MS });
    const latency = await owning(async (ownBriefly) => {
      const near = await start(ownBriefly, 'near', { ...TWO_LENDERS, roundTripMs: 0 });
      return measureLatency(far, near, rounds);
    });
    return joinFigures([twoHosts, twoLargeHosts, latency, await measureSpeculation(far, rounds)]);
  });
}

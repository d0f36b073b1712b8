// Seeded requests of every kind run side by side. Each must get the answer that it gets alone and cold.
import { setTimeout as sleep } from 'node:timers/promises';
import { afterEach, expect, test, vi } from 'vitest';
import { Drafter } from '../../src/main/engine/drafter.ts';
import { COMPLETION } from '../../src/main/tasks/completion.ts';
import { parseGenerationRequest } from '../../src/main/tasks/text/request.ts';
import { folderWith } from '../support/folders.ts';
import { hostIn } from '../support/host-process.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { deviation } from '../support/meshnet.ts';
import { addressOf, eventually } from '../support/network.ts';
import { REFERENCE } from '../support/reference.ts';
import { HYBRIDS, seededRandom, tinyCheckpoint, WINDOWED } from '../support/tiny-checkpoint.ts';

/** For a wider run, set these variables. */
const [SEED, CASES] = [Number(process.env.MIX_SEED ?? 1), Number(process.env.MIX_CASES ?? 18)];
const [CONTEXT, END_TOKEN] = [420, 257];
const LETTERS = [...Buffer.from('abcdefghijklmnopqrstuvwxyz')];
const MODELS = { ...HYBRIDS, windowed: WINDOWED['a window in the upper layers, with heads of 8'] };

let random = seededRandom(SEED);
afterEach(() => {
  vi.restoreAllMocks();
  random = seededRandom(SEED);
});

const below = (limit: number) => Math.floor(random() * limit);
const oneOf = <Item>(items: Item[]) => items[below(items.length)];
const someTokens = (count: number) =>
  Array.from({ length: count }, () => (below(20) === 0 ? END_TOKEN : below(256)));
const figuresOf = (hosts: TestHost[]) =>
  hosts.flatMap(({ host }) => host.stages.list().map((stage) => stage.figures()));

async function hostWith(model: string, flags: object) {
  const host = await openHost({ context: CONTEXT, parallel: 3, threads: 1, ...flags });
  const source = folderWith(tinyCheckpoint(MODELS[model]), 'tiny');
  await host.call('add', { source, quantize: 'none', private: false });
  return host;
}

function ask({ host }: TestHost, body: object, listener = {}) {
  const request = parseGenerationRequest({ model: 'tiny', temperature: 0, ...body });
  const { signal } = new AbortController();
  return host.generator.answer(request, { task: COMPLETION, client: 'a', signal, ...listener });
}

/** Prompts that repeat, continue or edit the text before, with their plain answers up to the first near tie. */
async function drawCases(host: TestHost) {
  const cases = [];
  while (cases.length < CASES) {
    const { prompt: last = [], text = [] } = cases.at(-1) ?? {};
    const prompt = oneOf([
      last,
      [...text, END_TOKEN, ...someTokens(below(30))],
      [...text.slice(0, below(text.length)), ...someTokens(1 + below(9))],
      someTokens(oneOf([1, 2, 3, 40, 257, 275, CONTEXT - 9])),
    ]);
    if (prompt.length === 0 || prompt.length >= CONTEXT) continue;
    const body = {
      ...{ input_ids: prompt, ignore_eos: true, max_tokens: 1 + below(24) },
      ...oneOf([{}, {}, {}, {}, {}, { regex: '[a-z]{9}' }]),
    };
    const plain = { ...body, cache_prompt: false, logprobs: 2, token_ids_logprob: LETTERS };
    const [{ ids, logprobs }] = (await ask(host, plain)).choices;
    const tie = logprobs.findIndex((entry) => {
      const allowed = body.regex ? entry.token_ids_logprobs : entry.top_logprobs;
      const [best, second] = allowed.map(({ logprob }) => logprob).sort((a, b) => b - a);
      return best - second <= 0.01;
    });
    if (tie > 0) body.max_tokens = tie;
    const answer = ids.slice(0, body.max_tokens);
    if (tie !== 0) cases.push({ body, prompt, answer, text: [...prompt, ...answer] });
  }
  return cases;
}

/** Has every draft follow a known answer, with a wrong token here and there. */
function draftFromAll(cases) {
  vi.spyOn(Drafter.prototype, 'propose').mockImplementation(function (this: unknown, most) {
    const { tokens } = this as { tokens: number[] };
    const known = cases.find(({ text }) => tokens.every((token, index) => token === text[index]));
    const right = known?.text.slice(tokens.length).slice(0, Math.min(most, 6)) ?? [];
    return right.map((token: number, index: number) => token ^ Number((token + index) % 5 === 0));
  });
}

/** Adds a random manner of asking. It is drawn before anything runs, so that timing can't change it. */
function withManner({ body, answer }) {
  const letters = answer.filter((token: number) => token > 32 && token < 127);
  const stopToken = below(3) === 0 ? oneOf<number>(letters) : undefined;
  const fields = oneOf([{}, {}, {}, { n: 2 }, { cache_salt: 'b' }, { echo: true, logprobs: 0 }]);
  return {
    body: { ...body, ...fields, stop: stopToken && String.fromCharCode(stopToken) },
    expected: stopToken ? answer.slice(0, answer.indexOf(stopToken) + 1) : answer,
    client: oneOf(['reads', 'reads', 'reads', 'reads', 'is slow', 'leaves', 'leaves early']),
    patience: 1 + below(6),
  };
}

/** Checks the answer, unless the client has left. */
async function check(host: TestHost, { body, expected, client, patience }, onGrowth: () => void) {
  const leaving = new AbortController();
  if (client === 'leaves early') setTimeout(() => leaving.abort(), 3 * patience);
  let growthsLeft = patience;
  const listener = {
    signal: leaving.signal,
    async onGrowth() {
      onGrowth();
      if (client === 'is slow') await sleep(5);
      if (client === 'leaves' && --growthsLeft === 0) leaving.abort();
    },
  };
  const result = await ask(host, body, listener).catch((error: unknown) => {
    if (!leaving.signal.aborted) throw error;
  });
  const label = JSON.stringify({ ...body, input_ids: body.input_ids.length, client });
  for (const { ids } of result?.choices ?? []) expect(ids, label).toEqual(expected);
  return result ?? [];
}

/** Runs the cases in bursts, first in peace, and then again while workers of the `victims` are killed. */
async function checkAll(requesters: TestHost[], victims: TestHost[]) {
  const cases = await drawCases(requesters[0]);
  draftFromAll(cases);
  const results = [];
  for (const isKilling of [false, true]) {
    const requests = cases.map(withManner);
    for (let [start, burst] = [0, 0]; start < cases.length; burst++) {
      let growthsToKill = isKilling && burst % 2 === 0 ? 1 + below(5) : Infinity;
      const victim = below(6);
      const onGrowth = () => {
        const workers = --growthsToKill === 0 ? figuresOf(victims) : [];
        if (workers.length > 0) process.kill(workers[victim % workers.length].pid, 'SIGKILL');
      };
      const clients = Array.from({ length: oneOf([1, 1, 2, 4]) }, async (_, index) => {
        for (const one of requests.slice(start, (start += 3)))
          results.push(await check(requesters[index % requesters.length], one, onGrowth));
      });
      await Promise.all(clients);
    }
  }
  const total = (name: string) => results.flat().reduce((sum, result) => sum + result[name], 0);
  expect(total('cached_tokens')).toBeGreaterThan(0);
  expect(total('accepted_tokens')).toBeGreaterThan(0);
  expect(total('guessed_tokens')).toBeGreaterThan(total('accepted_tokens'));
  const held = () => figuresOf([...requesters, ...victims]).filter((one) => one.active_sequences);
  await eventually(held).toEqual([]);
  for (const { host } of requesters) expect(host.engine.running).toBe(0);
}

test.each([
  ['lfm2', 1],
  ['qwen3_5', 3],
  ['windowed', 2],
])('mixed requests get their plain answers from %s on %i workers', async (model, stages) => {
  const host = await hostWith(model, { stages });
  await checkAll([host], [host]);
});

test('so do those of two requesters that fill the same two lenders', async () => {
  const flags = { context: CONTEXT, max_layers: 0, parallel: 2, threads: 1 };
  const a = await hostWith('qwen3_5', flags);
  const b = await openLender(a, { ...flags, name: 'b', contribute: 'never' });
  const lenders = [
    await openLender(a, { name: 'x', max_layers: 3, threads: 1 }),
    await openLender(a, { name: 'y', max_layers: 3, threads: 1 }),
  ];
  await checkAll([a, b], lenders);
});

test.each(['qwen3_5', 'lfm2'])(
  "%s gives transformers' tokens if the only lender's host is killed during the answer",
  async (model) => {
    const [, , { prompt_ids, output_ids }] = REFERENCE.hybrids[model];
    const a = await hostWith(model, { max_layers: 2, speculation: false });
    const { invite } = await a.call('network_create', {});
    const lender = await hostIn({ enter: [] } as never, {
      ...{ discovery: 'off', peer_host: '127.0.0.1', peer_port: 0, peer: [addressOf(a)] },
      ...{ contribute: 'always', name: 'lender', threads: 1 },
    });
    await lender.call('network_join', { invite });
    const { stages } = await a.call('load', { model: 'tiny' });
    expect(stages.map(({ peer }) => peer?.name)).toContain('lender');

    // From now on, the requester may hold the lender's layers itself.
    Object.assign(a.host.settings.current, { max_layers: null });
    let growths = 0;
    const onGrowth = () => (++growths === 5 ? lender.kill() : undefined);
    const body = { input_ids: prompt_ids, max_tokens: 24, ignore_eos: true };
    const { choices, route } = await ask(a, body, { onGrowth });
    expect(choices[0].ids).toEqual(output_ids);
    expect(route.filter(({ peer }) => peer)).toEqual([]);
  },
);

test.each(['qwen3_5', 'windowed'])(
  "a cancelled call adds nothing to a session of %s's shard",
  async (model) => {
    const host = await hostWith(model, { context: 1000 });
    await host.call('config_set', { key: 'shard', value: 'tiny:0-5' });
    const { shard } = await host.host.shard.load();
    const width = shard.model.manifest.hidden_size;
    const hidden = Float32Array.from({ length: 1000 * width }, () => random() - 0.5);
    const forward = (from: number, to: number, signal = new AbortController().signal) => {
      const session = { client: 'a', name: 's', starts: from === 0 };
      return shard.forward(session, hidden.slice(from * width, to * width), (out) => out, signal);
    };
    const whole = await forward(0, 1000);
    const goOn = async (from: number, to: number) =>
      expect(
        deviation(await forward(from, to), whole.slice(from * width, to * width)),
      ).toBeLessThan(1e-3);
    /** The client leaves once the layers have taken in the call's first chunk. */
    const cancel = async (from: number, to: number) => {
      const leaving = new AbortController();
      const layers = host.host.stages.list().find(({ layout }) => layout!.state.length > 0)!;
      const step = layers.step.bind(layers);
      vi.spyOn(layers, 'step').mockImplementationOnce((...parameters) =>
        step(...parameters).finally(() => leaving.abort()),
      );
      await expect(forward(from, to, leaving.signal)).rejects.toThrow('aborted');
    };

    await goOn(0, 300);
    await cancel(300, 340);
    // These clients leave before their turn.
    for (const from of [300, 0])
      await expect(forward(from, 310, AbortSignal.abort())).rejects.toThrow('aborted');
    await goOn(300, 301);
    await cancel(301, 1000);
    // A window has moved too far by now.
    if (model === 'windowed') await expect(goOn(301, 302)).rejects.toThrow("can't go back");
    else await goOn(301, 302);
  },
);

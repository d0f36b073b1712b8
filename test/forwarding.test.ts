import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { narrow, widen } from '../src/main/network/loans/activations.ts';
import { Forwarding, Inbox } from '../src/main/network/loans/forwarding.ts';
import { Peers } from '../src/main/network/peers.ts';
import { onRunTime, type RunTime } from '../src/main/stages/run-times.ts';
import { numbersOf, tensorOf } from '../src/shared/tensor-values.ts';
import type { Tensor } from '../src/shared/tensor.ts';
import { openLender, type TestHost } from './support/host.ts';
import {
  answer,
  blamesAt,
  eventually,
  givenTokens,
  meddle,
  overTwoLenders,
} from './support/network.ts';
import { LONG, REFERENCE, SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const WIDTH = 64;

/** From now on, the runs that the requester asks of a lender. */
function runsOn({ host }: TestHost) {
  const runs: RunTime[] = [];
  onTestFinished(onRunTime((run) => run.site.peer?.name === host.name && runs.push(run)));
  return runs;
}

/** Has hosts see each other at this ping, whatever else the machine is doing. */
function pingsOf(rttMs: number) {
  const { online } = Peers.prototype;
  vi.spyOn(Peers.prototype, 'online').mockImplementation(function (this: Peers) {
    return online.call(this).map((peer) => ({ ...peer, rttMs }));
  });
  onTestFinished(() => void vi.restoreAllMocks());
}

async function chained(quantize = 'none') {
  pingsOf(500);
  const route = await overTwoLenders({}, quantize);
  const { first, second } = route;
  const online = () => first.host.network.online().find(({ id }) => id === second.host.network.id);
  await expect.poll(online, { timeout: 30_000 }).toBeDefined();
  return { ...route, link: await online()!.link() };
}

describe('two lenders in a row', () => {
  test('hand over hidden states themselves, and work on two batches at once', async () => {
    const { a, first, second } = await chained();
    const [ofFirst, ofSecond] = [runsOn(first), runsOn(second)];
    const cases = [LONG, ...REFERENCE.tiny.llama];
    expect(
      await Promise.all(cases.map(({ prompt_ids }) => a.greedy('tiny', prompt_ids, 24))),
    ).toEqual(cases.map(({ output_ids }) => output_ids));
    expect(ofSecond).toHaveLength(ofFirst.length);
    expect(new Set(ofSecond.map(({ sentBytes }) => sentBytes))).toEqual(new Set([0]));
    // A float32 model's states stay float32, however slow the link.
    expect(ofFirst.every(({ sentBytes, tokens }) => sentBytes === 4 * WIDTH * tokens)).toBe(true);
    const batches = ofSecond.filter(({ tokens, sequences }) => tokens === sequences);
    expect(Math.max(...batches.map(({ sequences }) => sequences))).toBe(2);
    expect(batches.some((run, index) => run.sentMs < batches[index - 1]?.answeredMs)).toBe(true);
  });

  test('go on when their own link is lost, and neither is blamed', async () => {
    const { a, first, second, link } = await chained();
    const [blames, runs] = [blamesAt(a), runsOn(second)];
    meddle(first, (_, count) => {
      if (count !== 6) return;
      const refusal = new Error('cut off');
      vi.spyOn(Inbox.prototype, 'put').mockImplementation(() => {
        throw refusal;
      });
      link.control.close();
    });
    expect(await answer(a)).toEqual(SHORT.output_ids);
    expect([runs[0].sentBytes, runs.at(-1)!.sentBytes]).toEqual([0, 4 * WIDTH]);
    expect(blames()).toEqual([]);
  });

  test('are repaired while chunks wait at the second', async () => {
    const { a, first, second } = await chained();
    await openLender(a, { name: 'stand-in', max_layers: 3 });
    const opened = vi.spyOn(Forwarding.prototype, 'openInbox');
    const longer = [...LONG.prompt_ids, ...LONG.output_ids.slice(0, 8)];
    let other: Promise<unknown> | undefined;
    meddle(second, async (_, count) => {
      if (count > 1) return;
      await eventually(() => givenTokens(first)).toBe(longer.length);
      await first.call('pause', { minutes: 5 });
      other = answer(a);
      await eventually(() => opened.mock.calls.length).toBe(2);
    });
    expect(await a.greedy('tiny', longer, 16)).toEqual(LONG.output_ids.slice(8));
    expect(await other).toEqual(SHORT.output_ids);
  });

  test.each([
    ['other numbers', ({ data }: Tensor) => ({ data: data.map((byte) => byte ^ 1) })],
    ['another shape', ({ shape }: Tensor) => ({ shape: [1, 2 * shape[1], WIDTH / 2] })],
  ])('are unchained if the first hands on %s than it shows the requester', async (_, change) => {
    const { a, second } = await chained();
    const [blames, runs] = [blamesAt(a), runsOn(second)];
    const { put } = Inbox.prototype;
    vi.spyOn(Inbox.prototype, 'put').mockImplementation(function (
      this: Inbox,
      number,
      activations,
      link,
    ) {
      const tensors = activations.tensors.map((one) => ({ ...one, ...change(one) }));
      put.call(this, number, { tensors }, link);
    });
    expect(await answer(a)).toEqual(SHORT.output_ids);
    expect(runs.at(-1)!.sentBytes).toBe(4 * WIDTH);
    expect(blames()).toEqual([]);
  });

  test("send a quantised model's states as float16 over slow links", async () => {
    const { a, first, second } = await chained('int8');
    const [ofFirst, ofSecond] = [runsOn(first), runsOn(second)];
    const scores = async () => {
      const body = {
        input_ids: LONG.prompt_ids.slice(0, 64),
        echo: true,
        max_tokens: 0,
        logprobs: 0,
      };
      const { choices } = await (await a.post('/v1/completions', body)).json();
      return choices[0].logprobs.token_logprobs.slice(1) as number[];
    };
    const narrowed = await scores();
    const bytes = 2 * WIDTH * 16;
    expect([ofFirst[0], ofSecond[0]]).toMatchObject([
      { sentBytes: bytes, answerBytes: bytes },
      { sentBytes: 0, answerBytes: bytes },
    ]);
    await a.call('unload', { model: 'tiny' });
    Object.assign(a.host.settings.current, { max_layers: null });
    const whole = await scores();
    expect(ofFirst).toHaveLength(4);
    await a.call('add', { source: tinyLlama(), name: 'tiny', quantize: 'none' });
    const exact = await scores();
    const errorOf = (some: number[]) => Math.hypot(...some.map((one, index) => one - exact[index]));
    expect(errorOf(narrowed)).toBeLessThan(1.25 * errorOf(whole));
  });
});

test('states stay float32 where float16 would overflow', () => {
  const of = (value: number) => [tensorOf('x', 'float32', [1, 2], [1 / 3, value])];
  expect(widen(narrow(of(-60_000))).map(numbersOf)).toEqual([[0.333251953125, -60_000]]);
  expect(narrow(of(70_000))).toEqual({ tensors: of(70_000) });
});

test('an inbox drops the activations of cancelled runs, and holds only so many', async () => {
  const [inbox, { signal }] = [new Inbox('sender'), new AbortController()];
  const activations = { tensors: [] };
  for (let number = 1; number <= 400; number++) {
    inbox.put(number, activations, undefined);
    if (number === 200) expect(await inbox.take(200, signal)).toBe(activations);
  }
  const waiting = inbox.take(1000, signal);
  for (let number = 1001; number <= 1257; number++) inbox.put(number, activations, undefined);
  await expect(waiting).rejects.toMatchObject({ code: 'forward_failed' });
});

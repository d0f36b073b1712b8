import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { SPOT_TOLERANCE, spotDeviation } from '../src/main/placement/spot-checks.ts';
import { LocalStage } from '../src/main/stages/local-stage.ts';
import { seededTensor } from '../src/shared/seeded.ts';
import { tensorOf, valuesOf } from '../src/shared/tensor-values.ts';
import { folderWith } from './support/folders.ts';
import { slowGraph, slowInputs } from './support/graphs.ts';
import { openHost, openLender, type TestHost } from './support/host.ts';
import {
  addressOf,
  answer,
  blamesAt,
  eventually,
  givenTokens,
  killWorker,
  meddle,
  overTwoLenders,
  requester,
} from './support/network.ts';
import { LONG, REFERENCE, SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const bansAt = ({ host }: TestHost) =>
  Object.fromEntries(host.network.peers().map(({ name, ban }) => [name, ban !== null]));

function killInFirstLoad({ host }: TestHost) {
  const reserve = host.stages.reserve.bind(host.stages);
  return vi.spyOn(host.stages, 'reserve').mockImplementationOnce((...parameters) => {
    const [stage] = reserve(...parameters);
    const open = stage.open.bind(stage);
    stage.open = async () => {
      await open();
      process.kill(stage.figures().pid, 'SIGKILL');
      throw await stage.failure;
    };
    return [stage];
  });
}

describe('a lost stage', () => {
  test('is rebuilt alone, from the log, on as many peers as it takes', async () => {
    const { a, first, second, stages } = await overTwoLenders();
    const standIns = [
      await openLender(a, { name: 'p', max_layers: 2 }),
      await openLender(a, { name: 'q', max_layers: 2 }),
    ];
    const blames = blamesAt(a);
    meddle(second, (_, count) => count === 10 && killWorker(second));
    expect(await answer(a)).toEqual(SHORT.output_ids);

    const fed = SHORT.prompt_ids.length + 23;
    // The step that was under way passes twice.
    expect(givenTokens(first)).toBeLessThanOrEqual(fed + 1);
    expect(standIns.map(givenTokens)).toEqual([fed, fed]);
    const after = (await a.status()).routes[0].stages.map(({ pid }) => pid);
    expect([after[0], after[1], after[4]]).toEqual([stages[0].pid, stages[1].pid, stages[3].pid]);
    expect(blames()).toEqual([[second.host.name, expect.stringMatching(/worker died/)]]);
  });

  test("changes no bit of a quantised model's log-probabilities", async () => {
    const ask = async ({ post }: TestHost) => {
      const body = { input_ids: SHORT.prompt_ids, max_tokens: 24, ignore_eos: true };
      const response = await post('/generate', { ...body, temperature: 1, seed: 5, logprobs: 1 });
      return (await response.json()).choices[0].logprobs.token_logprobs;
    };
    const alone = await ask(await requester({ max_layers: null }, 'int4'));
    expect(alone).toHaveLength(24);

    const a = await requester({}, 'int4');
    const b = await openLender(a);
    await a.call('load', { model: 'tiny' });
    const blames = blamesAt(a);
    meddle(b, (_, count) => count === 10 && killWorker(b));
    expect(await ask(a)).toEqual(alone);
    expect(blames()).toEqual([['lender', expect.stringMatching(/worker died/)]]);
  });

  test('in the middle of a prompt is taken over by this host, for every request at once', async () => {
    const { a, first } = await overTwoLenders();
    Object.assign(a.host.settings.current, { max_layers: 3 });
    const blames = blamesAt(a);
    meddle(first, (_, count) => count === 2 && first.call('pause', { minutes: 5 }));
    const cases = [LONG, ...REFERENCE.tiny.llama, LONG, SHORT];
    expect(
      await Promise.all(cases.map(({ prompt_ids }) => a.greedy('tiny', prompt_ids, 24))),
    ).toEqual(cases.map(({ output_ids }) => output_ids));
    expect((await a.status()).routes[0].stages.map(({ peer }) => peer !== null)).toEqual([
      false,
      false,
      true,
      false,
    ]);
    expect(blames()).toEqual([]);
    expect((await a.status()).stages.map((stage) => stage.active_sequences)).toEqual([0, 0, 0]);
  });

  test('goes back to the peer that lost it if there is no other, and so does one with an impossible result', async () => {
    const a = await requester();
    const b = await openLender(a);
    await a.call('load', { model: 'tiny' });
    const blames = blamesAt(a);
    meddle(b, (results, count) => count === 7 && results[0].tensors[0].data.fill(0xff));
    expect(await answer(a)).toEqual(SHORT.output_ids);
    expect(blames()).toEqual([['lender', expect.stringMatching(/not finite/)]]);
  });

  test('goes back to that peer too if its worker dies during the first load', async () => {
    const a = await requester();
    const b = await openLender(a);
    const blames = blamesAt(a);
    killInFirstLoad(b);
    expect(await answer(a)).toEqual(SHORT.output_ids);
    expect(blames()).toEqual([['lender', expect.stringMatching(/worker died/)]]);
  });

  test('ends a stream with an error event if no route is left, and the next request finds the peer again', async () => {
    const a = await requester();
    const b = await openLender(a);
    await a.call('load', { model: 'tiny' });
    let closed: Promise<void> | undefined;
    meddle(b, (_, count) => void (count === 10 && (closed = b.close())));
    const body = { input_ids: SHORT.prompt_ids, ignore_eos: true, stream: true };
    const events = await (await a.post('/v1/completions', body)).text();
    expect(events).toMatch(/"error".*On the peer .*lender.* no other route.* of memory is missing/);
    expect(a.host.ledger.reservedBytes).toBe(0);

    await closed;
    await openHost({ contribute: 'always', peer: [addressOf(a)] }, { home: b.home });
    expect(await answer(a)).toEqual(SHORT.output_ids);
  });
});

describe('a killed worker of this host', () => {
  /** Kills the host's first worker at its fifth step, and so many of those that follow it. */
  function killWorkers({ host }: TestHost, times: number) {
    const step = LocalStage.prototype.step;
    const steps = new Map<LocalStage, number>();
    const killed: number[] = [];
    const spy = vi.spyOn(LocalStage.prototype, 'step').mockImplementation(function (
      this: LocalStage,
      ...parameters
    ) {
      steps.set(this, (steps.get(this) ?? 0) + 1);
      if (this === host.stages.list()[0] && steps.get(this) === 5 && killed.length < times) {
        killed.push(this.figures().pid);
        process.kill(this.figures().pid, 'SIGKILL');
      }
      return step.apply(this, parameters);
    });
    onTestFinished(() => spy.mockRestore());
    return killed;
  }

  test('is only a pause for every answer on it, also on a route through a peer', async () => {
    const a = await requester();
    await openLender(a);
    const blames = blamesAt(a);
    const killed = killWorkers(a, 2);
    expect(await Promise.all([answer(a), a.greedy('tiny', LONG.prompt_ids, 24)])).toEqual([
      SHORT.output_ids,
      LONG.output_ids,
    ]);
    expect(killed).toHaveLength(2);
    expect(blames()).toEqual([]);
  });

  test('ends the answer if it keeps dying, and leaves no memory reserved', async () => {
    const a = await requester({ max_layers: null });
    const killed = killWorkers(a, 4);
    await expect(a.greedy('tiny', SHORT.prompt_ids, 200)).rejects.toThrow(
      /The worker \d+.*SIGKILL/,
    );
    expect(killed).toHaveLength(4);
    await eventually(() => a.host.ledger.reservedBytes).toBe(0);
    expect(await answer(a)).toEqual(SHORT.output_ids);
  });

  test('is started again if it dies in the first load', async () => {
    const a = await requester({ max_layers: null });
    const reservations = killInFirstLoad(a);
    expect(await answer(a)).toEqual(SHORT.output_ids);
    expect(reservations).toHaveBeenCalledTimes(2);
  });

  test('has a graph run again', async () => {
    const a = await openHost();
    await a.call('add', { source: folderWith({ 'm.onnx': slowGraph() }), name: 'slow' });
    await a.call('load', { model: 'slow' });
    const [stage] = a.host.stages.list();
    const run = stage.run.bind(stage);
    stage.run = (...parameters) => (killWorker(a), run(...parameters));
    const { outputs, stages } = await a.call('run', { model: 'slow', inputs: slowInputs(3) });
    expect([...valuesOf(outputs[0])]).toEqual([3]);
    expect(stages[0].pid).not.toBe(stage.figures().pid);
  });
});

describe('a spot check', () => {
  function addNoise(peer: TestHost) {
    meddle(peer, (results, count) => {
      const [{ dtype, shape, data }] = results[0].tensors;
      data.set(seededTensor(String(count), dtype, shape, -1, 1).data);
    });
  }

  test('drops the peer that returns noise, and not the honest one after it', async () => {
    const { a, first, second } = await overTwoLenders();
    await openLender(a, { name: 'stand-in', max_layers: 3 });
    Object.assign(a.host.settings.current, { spot_check: 1 });
    addNoise(first);
    expect(await answer(a)).not.toEqual(SHORT.output_ids);
    const standingOf = ({ host }: TestHost) =>
      a.host.network.peers().find(({ id }) => id === host.network.id)!;
    await eventually(() => standingOf(first).ban).toMatchObject({
      dropped: true,
      reason: expect.stringMatching(/layers 0–2 of "tiny" wrongly/),
    });

    expect(await answer(a)).toEqual(SHORT.output_ids);
    await eventually(() => standingOf(second)).toMatchObject({ ban: null, checks_passed: 1 });
    await second.close();
    await expect(answer(a)).rejects.toThrow(/no place/);
    await a.call('network_pardon', { peer: first.host.name });
    expect(await answer(a)).toEqual(SHORT.output_ids);
    await a.call('unload', { model: 'tiny' });
    expect(a.host.ledger.reservedBytes).toBe(0);
  });

  test("of a peer's model is computed by the member that shares it, on made-up tokens, and then here", async () => {
    const sharer = await requester({ name: 'sharer', contribute: 'never', max_layers: 4 });
    const cheat = await openLender(sharer, { name: 'cheat' });
    const user = await openLender(sharer, {
      name: 'user',
      contribute: 'never',
      max_layers: 0,
      spot_check: 100,
    });
    await eventually(() => user.lenders()).toHaveLength(1);
    await user.call('load', { model: 'tiny' });
    await sharer.call('config_set', { key: 'contribute', value: 'always' });
    addNoise(cheat);
    await user.lenders();
    await answer(user);
    await eventually(() => bansAt(user)).toEqual({ sharer: false, cheat: true });
    // Not the length of the user's sequence.
    expect(givenTokens(sharer) % 64).toBe(0);
    expect(givenTokens(sharer)).toBeGreaterThan(0);
    const model = await user.host.store.model('tiny');
    expect(user.host.library.supply.missing(model.manifest.blocks[3].weights)).toEqual([]);
  });

  test('that fails ends the other routes through that peer too', async () => {
    const a = await requester({ spot_check: 1 });
    await a.call('add', { source: tinyLlama(), name: 'other', private: false });
    const b = await openLender(a);
    await a.call('load', { model: 'tiny' });
    addNoise(b);
    await a.call('load', { model: 'other' });
    await answer(a);
    await eventually(() => a.status()).toMatchObject({
      routes: [],
      peers: [{ ban: { dropped: true } }],
    });
  });

  test('sees through a peer that skips its layers, and forgives a rare token', () => {
    const rows = (value: (token: number) => number) =>
      tensorOf(
        '',
        'float32',
        [1, 20, 1],
        Array.from({ length: 20 }, (_, token) => value(token)),
      );
    const [input, right] = [rows(() => 100), rows(() => 101)];
    expect(spotDeviation(input, input, right)).toBeGreaterThan(SPOT_TOLERANCE);
    expect(
      spotDeviation(
        input,
        rows((token) => (token === 3 ? 0 : 101.125)),
        right,
      ),
    ).toBe(0.125);
  });
});

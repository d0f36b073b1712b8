// Models whose state can't simply be cut back: recurrent layers, and windows.
import { afterAll, afterEach, describe, expect, test, vi } from 'vitest';
import { CLI } from './support/cli.ts';
import { draftFrom } from './support/drafts.ts';
import { folderWith } from './support/folders.ts';
import { openHost, openLender, startHost, type TestHost } from './support/host.ts';
import { eventually, givenTokens, killWorker, meddle } from './support/network.ts';
import { REFERENCE } from './support/reference.ts';
import { HYBRIDS, tinyCheckpoint, WINDOWED } from './support/tiny-checkpoint.ts';

afterEach(() => void vi.restoreAllMocks());

type Known = (typeof REFERENCE.hybrids)[string][number];
const GREEDY = { temperature: 0, ignore_eos: true, speculation: false };

async function add(host: TestHost, checkpoint: object) {
  const source = folderWith(tinyCheckpoint(checkpoint), 'tiny');
  await host.call('add', { source, quantize: 'none', private: false });
  return host;
}

/** Goes on from a case's prompt and some of its answer, as transformers did. */
async function goOn(
  host: TestHost,
  { prompt_ids, output_ids }: Known,
  from = 0,
  to = 24,
  fields = {},
) {
  const input_ids = [...prompt_ids, ...output_ids.slice(0, from)];
  const result = await host.call('chat', {
    ...GREEDY,
    input_ids,
    max_tokens: to - from,
    ...fields,
  });
  expect(result.output_ids).toEqual(output_ids.slice(from, to));
  return result;
}

const complete = async (host: TestHost, body: object) =>
  (await host.post('/v1/completions', { ...GREEDY, ...body })).json();

describe.each(['qwen3_5', 'lfm2'] as const)('%s', (family) => {
  const cases = REFERENCE.hybrids[family];
  const [short, medium, long] = cases;

  describe.each([1, 3])('on %i workers', async (stages) => {
    const host = await add(await startHost({ stages, parallel: 3 }), HYBRIDS[family]);
    afterAll(host.close);

    test("gives transformers' tokens, and goes on from its own state", async () => {
      for (const known of cases) expect((await goOn(host, known, 0, 8)).route).toHaveLength(stages);
      expect((await goOn(host, long, 12, 24)).cached_tokens).toBe(300 + 7);
      // The same prompt again starts from the snapshot at its end.
      expect((await goOn(host, long, 12, 24)).cached_tokens).toBe(312 - 2);
      // Before that, there is nothing to go back to.
      expect((await goOn(host, long, 0, 4)).cached_tokens).toBe(0);
    });

    test('a batch runs over a cached sequence, and leaves its state whole', async () => {
      for (const known of cases) await goOn(host, known, 0, 4);
      const [stage] = host.host.stages.list();
      const steps = vi.spyOn(stage, 'step');
      // Whichever slot is in the middle, one of these pairs lies around it.
      for (const [index, resting] of cases.entries()) {
        const from = 5 + 6 * index;
        await Promise.all(
          cases.flatMap((known) => (known === resting ? [] : goOn(host, known, from, from + 5))),
        );
        expect((await goOn(host, resting, from, from + 5)).cached_tokens).toBe(
          resting.prompt_ids.length + from - 2,
        );
      }
      expect(steps.mock.calls.map(([batch]) => batch.length)).toContain(2);
    });

    test('a second turn reports cached tokens, and has the text of a cold one', async () => {
      const ask = (messages: object[], fields = {}) =>
        host.call('chat', { ...GREEDY, messages, max_tokens: 16, ...fields });
      const first = [
        { role: 'system', content: 'Be brief.' },
        { role: 'user', content: 'Where does the coach go?' },
      ];
      const { prompt_tokens: firstLength } = await ask(first);
      // A template may write the last turn otherwise than it was generated, as with thoughts.
      const second = [
        ...first,
        { role: 'system', content: 'North.' },
        { role: 'user', content: 'When?' },
      ];
      const edited = second.with(3, { role: 'user', content: 'Why?' });
      const third = [
        ...edited,
        { role: 'assistant', content: 'Mail.' },
        { role: 'user', content: 'Oh?' },
      ];
      const cached: number[] = [];
      const warm = [];
      for (const messages of [second, edited, third]) warm.push(await ask(messages));
      for (const [index, messages] of [second, edited, third].entries()) {
        expect((await ask(messages, { cache_prompt: false })).output_ids).toEqual(
          warm[index].output_ids,
        );
        cached.push(warm[index].cached_tokens);
      }
      const endOfTurn = firstLength - '\n<assistant\n'.length;
      expect(cached).toEqual([endOfTurn, endOfTurn, warm[1].prompt_tokens - 2]);
    });

    test('a turn goes on from the one before, even if a long answer is left out', async () => {
      const first = [{ role: 'user', content: 'What is the fare to the coast?' }];
      const ask = (messages: object[], max_tokens: number) =>
        host.call('chat', { ...GREEDY, messages, max_tokens });
      const { prompt_tokens: length } = await ask(first, 100);
      const second = [
        ...first,
        { role: 'assistant', content: 'Two.' },
        { role: 'user', content: 'Oh?' },
      ];
      expect((await ask(second, 1)).cached_tokens).toBe(length - 2);
    });

    test('each of n choices, and one after a scored prompt, starts from the prompt', async () => {
      const body = { input_ids: long.prompt_ids, max_tokens: 24, n: 3 };
      for (const fields of [{}, { echo: true, logprobs: 0 }]) {
        const { choices } = await complete(host, { ...body, ...fields });
        expect(choices.map(({ output_ids }) => output_ids)).toEqual(Array(3).fill(long.output_ids));
      }
    });

    test('a rejected draft leaves no trace', async () => {
      draftFrom(medium.output_ids);
      const result = await goOn(host, medium, 0, 24, { speculation: true });
      expect(result.accepted_tokens).toBeGreaterThan(8);
      expect(result.guessed_tokens).toBeGreaterThan(result.accepted_tokens);
    });
  });

  test('over peers, it passes a spot check, and survives a killed lender in the midst of drafts', async () => {
    const a = await add(await openHost({ max_layers: 0, spot_check: 100 }), HYBRIDS[family]);
    const lenders = [
      await openLender(a, { name: 'x', max_layers: 3 }),
      await openLender(a, { name: 'y', max_layers: 3 }),
    ];
    const { route } = await goOn(a, long, 0, 4);
    await eventually(() =>
      a.host.network.peers().map(({ ban, checks_passed }) => [ban, checks_passed]),
    ).toEqual([
      [null, 1],
      [null, 1],
    ]);
    const [first, second] = route[1].peer!.name === 'x' ? lenders : lenders.toReversed();

    await openLender(a, { name: 'stand-in', max_layers: 3 });
    draftFrom(long.output_ids.slice(4));
    meddle(second, (_, count) => count === 4 && killWorker(second));
    const result = await goOn(a, long, 4, 24, { speculation: true });
    expect(result.route.map(({ peer }) => peer?.name)).toContain('stand-in');
    expect(result.cached_tokens).toBe(304 - 2);
    // The lender that stayed has not read the prompt again.
    expect(givenTokens(first)).toBeLessThan(400);
  });

  test('a worker of protocol 1 runs it, with the state in the host', async () => {
    const host = await add(
      await openHost({ worker: process.execPath, worker_arg: [CLI, 'worker'] }),
      HYBRIDS[family],
    );
    draftFrom(short.output_ids);
    await goOn(host, short, 0, 24, { speculation: true });
    await goOn(host, medium, 0, 8);
    expect((await goOn(host, medium, 10, 24)).cached_tokens).toBe(40 + 7);
  });
});

describe.each(Object.keys(WINDOWED))('%s', async (name) => {
  const cases = REFERENCE.windowed[name];
  const [short, medium, long] = cases;
  const host = await add(await startHost({ parallel: 3 }), WINDOWED[name]);
  afterAll(host.close);

  test("gives transformers' tokens long after the start has been dropped, also in a batch", async () => {
    await Promise.all(cases.map((known) => goOn(host, known)));
  });

  test('goes back within what it holds, and otherwise starts anew', async () => {
    await goOn(host, long);
    expect((await goOn(host, long, 0, 4)).cached_tokens).toBe(698);
    const branch = { ...GREEDY, input_ids: long.prompt_ids.slice(0, 400), max_tokens: 8 };
    const warm = await host.call('chat', branch);
    expect(warm.cached_tokens).toBe(0);
    expect(warm.output_ids).toEqual(
      (await host.call('chat', { ...branch, cache_prompt: false })).output_ids,
    );
  });

  test('takes back a draft that made the window move', async () => {
    // The buffer holds 280 tokens, which this answer passes.
    draftFrom(medium.output_ids);
    const result = await goOn(host, medium, 0, 24, { speculation: true });
    expect(result.guessed_tokens).toBeGreaterThan(result.accepted_tokens);
    await goOn(host, short);
  });
});

// Prompts that are read by other workers than those that make the tokens.
import fs from 'node:fs';
import { afterEach, describe, expect, test, vi } from 'vitest';
import { orSkip } from '../support/available.ts';
import { listOf, runBatch } from '../support/batches.ts';
import { folderWith } from '../support/folders.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { eventually, givenTokens, killWorker } from '../support/network.ts';
import { LONG, MEDIUM, REFERENCE, SHORT } from '../support/reference.ts';
import { HYBRIDS, tinyCheckpoint, WINDOWED } from '../support/tiny-checkpoint.ts';
import { virtualNpu } from '../support/virtual-npu.ts';

afterEach(() => void vi.restoreAllMocks());

const VULKAN_DRIVER = '/usr/lib/chromium/vk_swiftshader_icd.json';
const WINDOW = 'a window in every layer';
/** Each with transformers' answers to a short, a medium and a long prompt. */
const MODELS = {
  llama: { checkpoint: {}, cases: REFERENCE.tiny.llama },
  qwen3_5: { checkpoint: HYBRIDS.qwen3_5, cases: REFERENCE.hybrids.qwen3_5 },
  lfm2: { checkpoint: HYBRIDS.lfm2, cases: REFERENCE.hybrids.lfm2 },
  mistral: { checkpoint: WINDOWED[WINDOW], cases: REFERENCE.windowed[WINDOW] },
};

async function hostWith(family: keyof typeof MODELS, flags: object, quantize = 'none') {
  const host = await openHost({ context: 800, parallel: 2, speculation: false, ...flags });
  const source = folderWith(tinyCheckpoint(MODELS[family].checkpoint));
  await host.call('add', { source, name: 'm', quantize, private: false });
  return host;
}

/** Goes on from a case's prompt and some of its answer, as transformers did. */
async function goOn(host: TestHost, { prompt_ids, output_ids }, from = 0, to = 12) {
  const input_ids = [...prompt_ids, ...output_ids.slice(0, from)];
  const request = {
    model: 'm',
    input_ids,
    max_tokens: to - from,
    temperature: 0,
    ignore_eos: true,
  };
  const result = await host.call('chat', request);
  expect(result.output_ids).toEqual(output_ids.slice(from, to));
  return result;
}

const stageOf = ({ host }: TestHost, role: string) =>
  host.stages.list().find((stage) => stage.role === role)!;
const placesOf = async ({ status }: TestHost) =>
  (await status()).routes[0].stages.map((one) => `${one.role} ${one.peer?.name ?? one.device}`);

/** From now on, the position and the length of each step that a stage computes. */
function stepsOf(stage) {
  const { mock } = vi.spyOn(stage, 'step');
  return () => mock.calls.flatMap(([steps]) => steps.map((one) => [one.position, one.length]));
}

/** Has something happen once a stage's method has been called so many times. */
function atCall(stage, method: string, count: number, event: () => unknown) {
  const original = stage[method].bind(stage);
  stage[method] = async (...parameters) => {
    const happening = --count === 0 && event();
    // A step that waited would be overtaken by the read of its state.
    if (happening instanceof Promise) await happening;
    return original(...parameters);
  };
}

/** The prompt is read apart, and so is the next turn, for which the first one's answer is copied back. */
async function expectTwoTurns(host: TestHost, known, places: string[]) {
  await host.call('load', { model: 'm' });
  expect([...new Set(await placesOf(host))]).toEqual(places);
  const [read, decoded] = ['prefill', 'decode'].map((role) => stepsOf(stageOf(host, role)));
  const { length } = known.prompt_ids;
  await goOn(host, known, 0, 4);
  expect(decoded()[0]).toEqual([length - 2, 2]);
  expect((await goOn(host, known, 12, 16)).cached_tokens).toBe(length + 3);
  expect(read().at(-1)).toEqual([length + 3, 7]);
  expect(await placesOf(host)).toContain(places[1]);
}

describe.each(['llama', 'qwen3_5'] as const)("%s gives transformers' tokens", (family) => {
  const [, medium, long] = MODELS[family].cases;

  test.for([
    ['npu', 'cpu'],
    ['cpu', 'npu'],
  ])('with the prompt on the %s and the answer on the %s', async ([prefill, decode], context) => {
    const { library } = await orSkip(context, () => virtualNpu());
    const flags = { provider_library: [library], prefill_device: prefill, device: decode };
    const host = await hostWith(family, flags);
    await expectTwoTurns(host, long, [`decode ${decode}`, `prefill ${prefill}`]);
  });

  test.for([
    ['gpu', 'cpu'],
    ['cpu', 'gpu'],
  ])('with the prompt on the %s and the answer on the %s', async ([prefill, decode], context) => {
    await orSkip(context, () => fs.accessSync(VULKAN_DRIVER));
    vi.stubEnv('VK_ICD_FILENAMES', VULKAN_DRIVER);
    vi.stubEnv('LD_LIBRARY_PATH', '/usr/lib/chromium');
    const host = await hostWith(family, { prefill_device: prefill, device: decode, context: 128 });
    await expectTwoTurns(host, medium, [`decode ${decode}`, `prefill ${prefill}`]);
  });
});

describe('separate workers', () => {
  test.each(['llama', 'lfm2', 'mistral'] as const)(
    'read the prompts of %s, also several at once and in several stages',
    async (family) => {
      const host = await hostWith(family, { prefill_workers: 'separate', stages: 2 });
      const { cases } = MODELS[family];
      await expectTwoTurns(host, cases[2], ['decode cpu', 'prefill cpu']);
      await Promise.all(cases.map((known) => goOn(host, known)));
      // This turn starts within the text that the prefill stages hold.
      await goOn(host, cases[2], 20, 24);
      await goOn(host, cases[2], 14, 18);
      expect(await placesOf(host)).toHaveLength(4);
    },
  );

  test("change no number with our kernels, and don't exist by default", async () => {
    const host = await hostWith('qwen3_5', {}, 'int8');
    const body = {
      model: 'm',
      prompt: LONG.prompt_ids,
      max_tokens: 8,
      temperature: 0,
      logprobs: 1,
    };
    const ask = async () => (await (await host.post('/v1/completions', body)).json()).choices;
    const shared = await ask();
    expect(await placesOf(host)).toEqual(['both cpu']);
    await host.call('config_set', { key: 'prefill_workers', value: 'separate' });
    expect(await ask()).toEqual(shared);
    expect(stageOf(host, 'prefill').figures().runs).toBeGreaterThan(1);
    await host.call('unload', { model: 'm' });
    expect(host.host.ledger.reservedBytes).toBe(0);
  });

  test('compute the next chunk while one is handed over, and let an answer run meanwhile', async () => {
    const host = await hostWith('llama', { prefill_workers: 'separate' });
    await goOn(host, SHORT, 0, 2);
    const [prefill, decode] = [stageOf(host, 'prefill'), stageOf(host, 'decode')];
    const { runs } = prefill.figures();
    atCall(decode, 'writeState', 1, async () => {
      await eventually(() => prefill.figures().runs).toBe(runs + 2);
      await goOn(host, SHORT, 2, 12);
    });
    await goOn(host, LONG);
    expect(await placesOf(host)).toContain('prefill cpu');
  });

  test('go on to the next prompt when one is cancelled', async () => {
    const host = await hostWith('lfm2', { prefill_workers: 'separate' });
    const [, medium, long] = MODELS.lfm2.cases;
    await host.call('load', { model: 'm' });
    const prefill = stageOf(host, 'prefill');
    const cancelling = new AbortController();
    atCall(prefill, 'step', 2, () => cancelling.abort());
    const body = { model: 'm', prompt: long.prompt_ids };
    await expect(
      host.post('/v1/completions', body, { signal: cancelling.signal }),
    ).rejects.toThrow();
    await goOn(host, medium);
    await goOn(host, long);
    expect(stageOf(host, 'prefill')).toBe(prefill);
  });

  test.each(['prefill', 'decode'])('survive the loss of the %s worker', async (role) => {
    const host = await hostWith('qwen3_5', { prefill_workers: 'separate' });
    const [short, , long] = MODELS.qwen3_5.cases;
    await host.call('load', { model: 'm' });
    const lost = stageOf(host, role);
    atCall(stageOf(host, 'decode'), 'writeState', 1, () => process.kill(lost.figures().pid, 9));
    await goOn(host, long);
    expect(lost.ended.aborted).toBe(true);
    await eventually(async () => {
      await goOn(host, short, 0, 2);
      return placesOf(host);
    }).toEqual(['decode cpu', 'prefill cpu']);
    await goOn(host, long, 12, 16);
  });

  test('get their memory before the slots do, and are refused where there is none', async () => {
    const host = await hostWith('llama', { prefill_workers: 'separate', parallel: 1 });
    await host.call('load', { model: 'm' });
    const { reservedBytes } = host.host.ledger;
    await host.call('unload', { model: 'm' });
    await host.call('config_set', { key: 'memory', value: Math.floor(0.7 * reservedBytes) });
    await expect(goOn(host, SHORT)).rejects.toMatchObject({
      code: 'budget_exceeds_device',
      remedy: expect.stringContaining('--prefill-workers shared'),
    });
    expect(host.host.ledger.reservedBytes).toBe(0);
  });
});

test('a device that is named for prompts is that type or nothing', async () => {
  const host = await hostWith('llama', { prefill_device: 'npu' });
  await expect(goOn(host, SHORT)).rejects.toMatchObject({
    code: 'no_runnable_device',
    remedy: expect.stringMatching(/^(?!.*\(--device\)).*--prefill-device auto/),
  });
  await host.call('config_set', { key: 'prefill_device', value: 'cpu' });
  await goOn(host, SHORT);
  expect(await placesOf(host)).toEqual(['both cpu']);
});

test('auto times prompts and decoding apart, and splits only where a prompt gains', async (context) => {
  const { library } = await orSkip(context, () => virtualNpu({ run_delay_ms: 5 }));
  const host = await hostWith('llama', { provider_library: [library] });
  const { findings } = host.host.stages;
  const noted = vi.spyOn(findings, 'note');
  const timed = () => noted.mock.calls.filter(([, { times }]) => times);
  await goOn(host, MEDIUM);
  await eventually(() => timed().length).toBeGreaterThanOrEqual(2);
  await goOn(host, MEDIUM);
  expect(await placesOf(host)).toEqual(['both cpu']);
  const [subject, { times }] = timed().find(([{ deviceId }]) => !deviceId.startsWith('cpu'))!;
  expect(times).toMatchObject({ prompt_tokens: expect.toSatisfy((count) => count >= 200) });
  expect(times.hand_over_ms).toBeGreaterThan(0);

  // As if the NPU had read its prompt in no time.
  for (const [other, news] of timed())
    findings.note(other, { times: { ...news.times, prefill_ms: other === subject ? 0 : 10 } });
  await goOn(host, SHORT);
  await eventually(() => placesOf(host)).toEqual(['decode cpu', 'prefill npu']);
  const read = stepsOf(stageOf(host, 'prefill'));
  await goOn(host, SHORT, 2, 4);
  expect(read()).toEqual([]);
  await goOn(host, LONG);
  expect(read()).toHaveLength(2);

  // It yields its memory, as the owner has not asked for it.
  await host.call('config_set', { key: 'memory', value: host.host.ledger.reservedBytes - 1 });
  expect(await placesOf(host)).toEqual(['both cpu']);
});

describe('a peer that is fast only at prompts', () => {
  /** Has a host measure itself at so many bytes a second. */
  const rate = ({ host }: TestHost, rates: object) =>
    vi
      .spyOn(host.stages.speeds, 'of')
      .mockImplementation((what) => ({ ...rates, network: 1e9 })[what.split(' ')[0]]);

  async function withPeer(flags: object, family: keyof typeof MODELS = 'qwen3_5') {
    const a = await hostWith(family, { offload: 'when-faster', ...flags });
    const peer = await openLender(a);
    rate(a, { decode: 1e10, prefill: 1e7 });
    rate(peer, { decode: 1e4, prefill: 1e12 });
    await eventually(async () => (await a.lenders())[0]?.advert.devices).toMatchObject([
      { prefill_bytes_per_s: 1e12 },
    ]);
    await a.call('load', { model: 'm' });
    return { a, peer, cases: MODELS[family].cases };
  }
  const untilSplit = (a: TestHost) =>
    eventually(() => placesOf(a)).toEqual(['decode cpu', 'prefill cpu', 'prefill lender']);

  test('reads long prompts, until the model is made private', async () => {
    const { a, peer, cases } = await withPeer({ spot_check: 100 });
    await untilSplit(a);
    await goOn(a, cases[0]);
    expect(givenTokens(peer)).toBe(0);
    await goOn(a, cases[2]);
    expect(givenTokens(peer)).toBe(298);
    expect(await placesOf(a)).toContain('prefill lender');

    await a.call('share', { model: 'm', private: true });
    await goOn(a, cases[2]);
    expect([await placesOf(a), givenTokens(peer)]).toEqual([['both cpu'], 298]);
    await eventually(() => peer.host.stages.list()).toEqual([]);
  });

  test('gets nothing of a batch that stays on this PC', async () => {
    const { a, peer } = await withPeer({});
    await untilSplit(a);
    const request = { model: 'm', parameters: { max_tokens: 2 }, share: false };
    const batch = await runBatch(a, [listOf('one word, '.repeat(40))], request);
    expect([batch.done, batch.failed, givenTokens(peer)]).toEqual([1, 0, 0]);
    const messages = [{ role: 'user', content: 'two more, '.repeat(40) }];
    await a.call('chat', { model: 'm', messages, max_tokens: 2 });
    expect(givenTokens(peer)).toBeGreaterThan(0);
  });

  test('gets nothing by default', async () => {
    const { a, peer, cases } = await withPeer({ offload: 'when-needed' });
    await goOn(a, cases[2]);
    expect(peer.host.ledger.reservations).toEqual([]);
    expect(await placesOf(a)).toEqual(['both cpu']);
  });

  test('may be lost in the middle of a prompt', async () => {
    const { a, peer, cases } = await withPeer({});
    await untilSplit(a);
    const decoded = stepsOf(stageOf(a, 'decode'));
    atCall(peer.host.stages.list()[0], 'step', 2, () => killWorker(peer));
    await goOn(a, cases[2]);
    // What it had handed over is not computed again.
    expect(decoded()[0][0]).toBeGreaterThan(0);
    expect(decoded()[0][0]).toBeLessThan(298);
  });

  test('is dropped if its state is wrong, though its activations are right', async () => {
    const { a, peer } = await withPeer({ spot_check: 1 }, 'llama');
    await untilSplit(a);
    const [stage] = peer.host.stages.list();
    const readState = stage.readState.bind(stage);
    stage.readState = async (range) => {
      const tensors = await readState(range);
      tensors.at(-1)!.data.fill(0);
      return tensors;
    };
    await expect(goOn(a, LONG)).rejects.toMatchObject({ code: 'spot_check_failed' });
    expect((await a.status()).notices[0].text).toMatch(/"lender" was dropped/);
    expect((await goOn(a, LONG)).cached_tokens).toBe(0);
    expect(await placesOf(a)).toEqual(['both cpu']);
  });
});

import fs from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { describeStatus } from '../src/main/cli/reports.ts';
import { inlineTensor } from '../src/main/models/nodes.ts';
import { RemoteStage } from '../src/main/network/loans/remote-stage.ts';
import { UploadLimit } from '../src/main/network/files/upload-limit.ts';
import { sum } from '../src/shared/lists.ts';
import { GIB, KIB, MIB } from '../src/shared/sizes.ts';
import { failure, isAlive, json } from './support/cli.ts';
import { folderWith, newFolder, SAMPLE } from './support/folders.ts';
import { dense, randomTensor, slowGraph, slowInputs, X } from './support/graphs.ts';
import { openHost, openLender, type TestHost } from './support/host.ts';
import { requester } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const eventually = (read: () => unknown) => expect.poll(read, { timeout: 30_000 });
const set = (host: TestHost, key: string, value: unknown) =>
  host.call('config_set', { key, value });
const refused = (reason: RegExp) => ({
  code: 'lease_refused',
  message: expect.stringMatching(reason),
});
const storedBytes = ({ home }: TestHost) =>
  sum(fs.readdirSync(home.path('blobs')).map((name) => fs.statSync(home.path('blobs', name)).size));

async function change({ host, pc }: TestHost, state: Partial<TestHost['pc']>) {
  Object.assign(pc, state);
  await host.lending.enforce();
}

/** Lets time pass on a host's clock, in steps that are too short to be a sleep. */
async function pass(host: TestHost, seconds: number) {
  for (let passed = 0; passed < seconds; passed += 10)
    await change(host, { clockAheadMs: host.pc.clockAheadMs + 10_000 });
}

/** Adds a graph with 16 KiB of weights of its own. */
function addDense(host: TestHost, name: string) {
  const graph = dense(inlineTensor(randomTensor('w', [64, 64], name.charCodeAt(0))));
  return host.call('add', { source: folderWith({ 'm.onnx': graph }), name, private: false });
}

/** A lease on the only lender, without the routes, which would hide a refusal by planning again. */
async function lease({ host, lenders }: TestHost, name: string, blocks?: [number, number]) {
  const [lender] = await lenders();
  const model = await host.store.model(name);
  const [start, end] = blocks ?? [0, model.manifest.blocks.length];
  const stage = new RemoteStage(
    lender,
    model,
    { start, end, context: 64, slots: 1 },
    { report() {}, isKept: () => false },
  );
  await stage.request();
  return stage;
}

describe('handing over', () => {
  test("the owner's return ends a run in flight with the reason, and the owner's own model stays", async () => {
    const a = await openHost();
    const b = await openLender(a, { contribute: 'idle' });
    await a.call('add', {
      source: folderWith({ 'm.onnx': slowGraph() }),
      name: 'slow',
      private: false,
    });
    expect(await a.lenders()).toEqual([]);
    await change(b, { idleSeconds: 600 });
    await addDense(b, 'own');
    const [stage, own] = await Promise.all([
      lease(a, 'slow').then((stage) => stage.open()),
      b.call('run', { model: 'own', inputs: [X] }),
    ]);
    const endless = stage.run(slowInputs(2 ** 50));
    await stage.refresh();

    b.pc.idleSeconds = 0;
    await expect(endless).rejects.toMatchObject(refused(/On the peer "lender".*in use/));
    expect(await a.lenders()).toEqual([]);
    await expect(stage.run(slowInputs(1))).rejects.toMatchObject(refused(/in use/));
    await eventually(() => b.status()).toMatchObject({
      contributing: false,
      stages: [{ model: 'own', pid: own.stages[0].pid }],
      memory: { reservations: [expect.anything()] },
    });
    expect(isAlive(stage.status().pid)).toBe(false);
  });

  test('sleep, a shortage of memory, a pause, disuse and leaving each end a loan, and say so', async () => {
    const a = await openHost();
    const b = await openLender(a, { unload_after: 0 });
    await addDense(a, 'm');
    const ends = async (cause: () => unknown, reason: RegExp, goesOnLending = false) => {
      const stage = await (await lease(a, 'm')).open();
      await cause();
      expect(await stage.failure).toMatchObject(refused(reason));
      expect(await a.lenders()).toHaveLength(goesOnLending ? 1 : 0);
      await eventually(() => b.host.ledger.reservedBytes).toBe(0);
      await pass(b, 70);
    };
    await ends(() => b.pc.sleepListeners.forEach((listener) => listener()), /sleep/);
    await ends(() => (b.pc.clockAheadMs += 3_600_000), /sleep/);
    await ends(async () => {
      await change(b, { availableBytes: 100 * MIB });
      await change(b, { availableBytes: 8 * GIB });
    }, /short of memory/);
    await ends(() => b.call('pause', { minutes: 1 }), /paused lending/);
    const unloadAfter = (minutes: number) =>
      Object.assign(b.host.settings.current, { unload_after: minutes });
    await ends(() => unloadAfter(0.001), /without use/, true);
    unloadAfter(0);
    await ends(() => b.call('network_leave', {}), /left/);
  });
});

describe('a lender', () => {
  test("ends a loan for the owner's own model, if that frees enough memory", async () => {
    const a = await openHost();
    const b = await openLender(a);
    await addDense(a, 'm');
    await addDense(b, 'own');
    await b.call('add', { source: SAMPLE });
    const stage = await (await lease(a, 'm')).open();
    await set(b, 'memory', b.host.ledger.reservedBytes + MIB);

    await expect(b.call('load', { model: 'find-edges' })).rejects.toMatchObject({
      code: 'budget_exceeds_device',
    });
    expect((await b.status()).stages).toMatchObject([{ lent: true }]);
    await b.call('run', { model: 'own', inputs: [X] });
    expect(await stage.failure).toMatchObject(refused(/owner took the memory back/));
    expect((await b.status()).stages).toMatchObject([{ model: 'own' }]);
  });

  test('that is already ending a loan waits for its memory before it uses that', async () => {
    const a = await requester();
    const b = await openLender(a);
    await a.call('load', { model: 'tiny' });
    const { ledger, lending } = b.host;
    const [reservation] = ledger.reservations;
    void lending.lender.endAll('in_use');
    await reservation.recall!();
    expect(ledger.reservedBytes).toBe(0);
  });

  test('offers and grants no more than the system can spare', async () => {
    const a = await openHost();
    const b = await openLender(a);
    await addDense(a, 'm');
    await change(b, { availableBytes: GIB + 128 * MIB });
    expect(await a.lenders()).toMatchObject([{ advert: { free_bytes: 128 * MIB } }]);
    await change(b, { availableBytes: GIB });
    await expect(lease(a, 'm')).rejects.toMatchObject(refused(/needs .* can spare 0 B/));
    expect(b.host.ledger.reservedBytes).toBe(0);
    expect(storedBytes(b)).toBe(0);
  });

  test('keeps within its disk limit, and on a metered connection runs only what it has', async () => {
    const a = await openHost();
    const b = await openLender(a, { lend_disk: '40KiB' });
    const ids: Record<string, string> = {};
    for (const name of 'xyz') ids[name] = (await addDense(a, name)).id;
    const stored = () =>
      [...'xyz'].filter((name) => fs.existsSync(b.home.path('blobs', ids[name])));
    for (const name of 'xyx') {
      const stage = await lease(a, name);
      await stage.open();
      await stage.close();
    }
    const z = await lease(a, 'z');
    await z.open();
    expect(stored()).toEqual(['x', 'z']);
    expect(b.host.lending.status().disk_bytes).toBe(storedBytes(b));

    b.pc.isMetered = true;
    await pass(b, 10);
    await expect(lease(a, 'y')).rejects.toMatchObject(refused(/metered/));
    const x = await lease(a, 'x');
    b.pc.isMetered = false;
    await pass(b, 10);
    await expect(lease(a, 'y')).rejects.toMatchObject(
      refused(/would store 5\d\.\d KiB.*its limit is 40.0 KiB \(40960 bytes\)/),
    );
    expect(stored()).toEqual(['x', 'z']);

    await x.close();
    await set(b, 'lend_disk', '1KiB');
    expect(stored()).toEqual(['z']);
    await z.close();
    expect(storedBytes(b)).toBe(0);
  });

  test('counts unpacked copies against its disk limit', async () => {
    const a = await openHost();
    const b = await openLender(a, { kernels: 'runtime' });
    await a.call('add', { source: tinyLlama(), quantize: 'int4', private: false });
    const copies = () =>
      fs.readdirSync(b.home.path('blobs')).filter((name) => name.endsWith('.unpacked'));
    const first = await lease(a, 'tiny', [1, 3]);
    await first.open();
    expect(copies()).not.toEqual([]);
    const bytes = storedBytes(b);
    expect(b.host.lending.status().disk_bytes).toBe(bytes);
    await first.close();

    // The copies that no loan reads give way to a third layer, and there is no room for new ones.
    await set(b, 'lend_disk', String(bytes));
    const second = await lease(a, 'tiny', [1, 4]);
    await expect(second.open()).rejects.toMatchObject(refused(/would store/));
    expect(copies()).toEqual([]);
    await second.close();

    // Either of two loans has room for its copies, but not both.
    await set(b, 'lend_disk', String(bytes - 1));
    await eventually(() => b.host.lending.lender.files.roomBytes()).toBe(bytes - 1);
    const loans = [await lease(a, 'tiny', [1, 2]), await lease(a, 'tiny', [2, 3])];
    const opened = await Promise.allSettled(loans.map((loan) => loan.open()));
    expect(opened.map(({ status }) => status).sort()).toEqual(['fulfilled', 'rejected']);
    expect(storedBytes(b)).toBeLessThan(bytes);
  });

  test('polls nothing outside a network, and stays awake only by consent, on mains, while available', async () => {
    const b = await openHost({ keep_awake: true });
    await b.host.lending.enforce();
    const isPolling = async () => {
      const before = b.pc.readings;
      await sleep(600);
      return b.pc.readings > before || b.pc.sleepListeners.size > 0;
    };
    expect([await isPolling(), b.pc.vigils]).toEqual([false, 0]);
    await b.call('network_create', {});
    expect([await isPolling(), b.pc.vigils]).toEqual([true, 1]);
    expect(b.host.lending.status()).toMatchObject({ keeps_awake: true, sees_input: true });
    for (const [stop, undo] of [
      [() => change(b, { idleSeconds: undefined }), () => change(b, { idleSeconds: 0 })],
      [() => set(b, 'keep_awake', false), () => set(b, 'keep_awake', true)],
      [() => set(b, 'contribute', 'never'), () => set(b, 'contribute', 'always')],
      [() => change(b, { isOnBattery: true }), () => change(b, { isOnBattery: false })],
      [() => b.call('pause', { minutes: 5 }), () => b.call('pause', { minutes: 0 })],
      [() => b.call('network_leave', {}), () => b.call('network_create', {})],
    ]) {
      await stop();
      expect([b.pc.vigils, b.host.lending.status().keeps_awake]).toEqual([0, false]);
      await undo();
      expect(b.pc.vigils).toBe(1);
    }
    await b.close();
    expect([await isPolling(), b.pc.vigils]).toEqual([false, 0]);
  });
});

describe('with a language model', () => {
  test("a generation outlasts a lender's owner returning, on a second lender, token for token", async () => {
    const a = await openHost({ max_layers: 0, speculation: false });
    await a.call('add', { source: tinyLlama(), quantize: 'none', private: false });
    const first = await openLender(a, { contribute: 'idle' });
    await change(first, { idleSeconds: 600 });
    await eventually(() => a.lenders()).toHaveLength(1);
    await a.call('load', { model: 'tiny' });
    const second = await openLender(a, { name: 'second' });

    // The owner returns while the tenth step is in the lender's worker.
    const [stage] = first.host.stages.list();
    const step = stage.step.bind(stage);
    let steps = 0;
    stage.step = async (...parameters) => {
      const results = step(...parameters);
      if (++steps === 10) await Promise.allSettled([results, change(first, { idleSeconds: 0 })]);
      return results;
    };
    expect(await a.greedy('tiny', SHORT.prompt_ids, 24)).toEqual(SHORT.output_ids);
    expect(steps).toBe(10);
    expect(first.host.stages.list()).toEqual([]);
    expect(second.host.lending.status().given.tokens).toBe(SHORT.prompt_ids.length + 23);
  });

  test('both sides count the same work for each other, and keep it and a pause over a restart', async () => {
    const a = await openHost({ max_layers: 2, lend_upload: '2MiB', speculation: false });
    await a.call('add', { source: tinyLlama(), quantize: 'none', private: false });
    const b = await openLender(a);
    expect(await a.greedy('tiny', SHORT.prompt_ids, 24)).toEqual(SHORT.output_ids);
    const { given, used, tokens_per_s: rate } = b.host.lending.status();
    // The last token is never fed back.
    expect(given).toMatchObject({ tokens: SHORT.prompt_ids.length + 23, runs: 24 });
    expect(Math.min(given.compute_s, rate)).toBeGreaterThan(0);
    expect(used.runs).toBe(0);
    expect(a.host.lending.status().peers).toEqual({
      [b.host.network.id]: { given: used, used: given },
    });
    expect(describeStatus(await b.status())).toMatch(`Given     ${given.tokens} tokens, 24 runs`);

    const pause = await b.call('pause', { minutes: 30 });
    await b.close();
    const again = await openHost({ contribute: 'always' }, { home: b.home });
    expect(again.host.lending.status()).toMatchObject({
      ...pause,
      given,
      disk_bytes: storedBytes(b),
    });
    expect(again.host.lending.verdict().reason).toMatch(/paused/);

    // Other layers of the same model take the place of the stored ones.
    await again.call('pause', { minutes: 0 });
    const limitBytes = storedBytes(b);
    await set(again, 'lend_disk', String(limitBytes));
    await set(again, 'peer', [a.host.network.status()!.address]);
    await eventually(() => a.lenders()).toHaveLength(1);
    await (await lease(a, 'tiny', [1, 2])).open();
    expect(storedBytes(b)).toBeLessThan(limitBytes / 2);
  });
});

describe('the upload limit', () => {
  test('holds all peers together to the rate, in small pieces, and follows a change', async () => {
    vi.useFakeTimers();
    onTestFinished(() => void vi.useRealTimers());
    let [limit, sentBytes] = ['100KiB' as string | null, 0];
    const upload = new UploadLimit(() => limit);
    const stop = new AbortController();
    const peer = async () => {
      for (;;) {
        const { pieceBytes } = upload;
        await upload.pass(pieceBytes, stop.signal);
        sentBytes += pieceBytes;
      }
    };
    const peers = Promise.allSettled([peer(), peer()]);
    expect(upload.pieceBytes).toBe(10 * KIB);
    await vi.advanceTimersByTimeAsync(10_050);
    expect(sentBytes).toBe(1000 * KIB);
    limit = '0';
    await vi.advanceTimersByTimeAsync(100);
    expect(await peers).toMatchObject([{ reason: { code: 'forbidden' } }, { status: 'rejected' }]);
  });

  test('applies to the weights that a host serves', async () => {
    const a = await openHost({ lend_upload: '0' });
    await openLender(a);
    await addDense(a, 'm');
    await expect(lease(a, 'm')).rejects.toThrow(/upload limit is 0/);
  });
});

test('`pause` lasts an hour unless told otherwise, and `resume` ends it', async () => {
  const home = newFolder();
  const startMs = Date.now();
  const untilMs = Date.parse((await json(home, 'pause')).paused_until) - 3_600_000;
  expect(untilMs >= startMs && untilMs <= Date.now()).toBe(true);
  expect(await failure(home, 'pause', '99999')).toMatchObject({ code: 'invalid_request' });
  expect(await json(home, 'resume')).toEqual({ paused_until: null });
});

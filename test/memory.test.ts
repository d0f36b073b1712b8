import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { GIB, MIB, parseSize } from '../src/shared/sizes.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { isAlive, json, stagecoach } from './support/cli.ts';
import { folderWith, SAMPLE } from './support/folders.ts';
import { dense, makeNode, onnx, plain, slowGraph, X } from './support/graphs.ts';
import { openHost, openLender, startHost, type TestHost } from './support/host.ts';

test.each([
  ['8GiB', 8 * GIB],
  ['8 GB', 8e9],
  ['512m', 512 * MIB],
  ['1,5 gib', 1.5 * GIB],
  ['50%', 500],
  ['4096', 4096],
  ['1,024 MB', undefined],
  ['150%', undefined],
  ['lots', undefined],
])('the size %s is %s bytes', (text, bytes) => {
  expect(parseSize(text, 1000)).toBe(bytes);
});

test('memory is reserved before a worker starts, and returned after it is gone', async () => {
  const { call, status, host } = await openHost();
  await call('add', { source: SAMPLE });
  const loading = call('load', { model: 'find-edges' });
  await expect.poll(() => host.ledger.reservations, { interval: 1 }).toHaveLength(4);
  expect(host.stages.list()).toEqual([]);
  const { stages } = await loading;
  const { reservations } = (await status()).memory;
  stages.forEach((stage, index) =>
    expect(stage.peak_rss_bytes).toBeLessThan(reservations[index].bytes),
  );
  await call('unload', { model: 'find-edges' });
  expect(stages.filter(({ pid }) => isAlive(pid))).toEqual([]);
  expect((await status()).memory).toMatchObject({ reserved_bytes: 0, reservations: [] });
});

test('a model that does not fit is refused whole, with the bytes needed and the bytes free', async () => {
  const { call, status } = await openHost({ memory: '400m' });
  await call('add', { source: SAMPLE });
  const error = await call('load', { model: 'find-edges' }).catch((thrown) => thrown);
  expect(error.code).toBe('budget_exceeds_device');
  const [needed, free] = [...error.message.matchAll(/\((\d+) bytes\)/g)].map((match) =>
    Number(match[1]),
  );
  expect(free).toBe(400 * MIB);
  expect(await status()).toMatchObject({ stages: [], memory: { reserved_bytes: 0 } });

  await call('config_set', { key: 'memory', value: needed });
  await call('load', { model: 'find-edges' });
  expect((await status()).memory.reserved_bytes).toBe(needed);
});

test('an unused model makes way for another, a kept one does not, and a lower limit unloads', async () => {
  const { call, status } = await openHost();
  const loaded = async () => (await status()).stages.map(({ model }) => model);
  for (const name of ['a', 'b'])
    await call('add', { source: folderWith({ 'm.onnx': dense() }), name });
  await call('load', { model: 'a' });
  const { reserved_bytes: one } = (await status()).memory;
  await call('config_set', { key: 'cpu_memory', value: Math.round(1.5 * one) });
  await call('load', { model: 'b', keep: true });
  expect(await loaded()).toEqual(['b']);
  await expect(call('load', { model: 'a' })).rejects.toMatchObject({
    code: 'budget_exceeds_device',
    remedy: expect.stringContaining('--cpu-memory'),
  });
  await call('config_set', { key: 'memory', value: '50m' });
  expect(await status()).toMatchObject({
    stages: [],
    memory: { capacity_bytes: 50 * MIB, reserved_bytes: 0 },
  });
});

test('a lower limit takes what is lent first, as its preview says, and a reservation can be released', async () => {
  const requester = await openHost({ memory: '1m' });
  const { call, status, home } = await openLender(requester);
  await requester.call('add', {
    source: folderWith({ 'm.onnx': dense() }),
    name: 'theirs',
    private: false,
  });
  await call('add', { source: folderWith({ 'm.onnx': slowGraph() }), name: 'mine' });
  await call('load', { model: 'mine', keep: true });
  await requester.call('run', { model: 'theirs', inputs: [X] });
  const change = { key: 'memory', value: (await status()).memory.reserved_bytes - MIB } as const;
  expect((await call('limit_preview', change)).unloads).toMatchObject([
    { model: 'theirs', lent: true },
  ]);
  expect((await status()).stages).toHaveLength(2);
  await call('config_set', change);
  const { reservations } = await json(home.folder, 'memory');
  expect(reservations).toMatchObject([{ model: 'mine', measured_bytes: expect.any(Number) }]);
  const [{ id, items, bytes }] = reservations;
  expect(Object.values<number>(items).reduce((a, b) => a + b)).toBe(bytes);
  expect((await stagecoach(home.folder, ['memory', 'release', id.slice(0, 8)])).stdout).toBe(
    'Released mine: graph.\n',
  );
  expect(await status()).toMatchObject({ stages: [], models: [{ kept: false }] });
});

test('a route that must go lets its running request finish', async () => {
  const { call, host, status } = await openHost();
  await call('add', { source: folderWith({ 'm.onnx': dense() }), name: 'a' });
  let lowered;
  const outputs = await host.routes.use(
    await host.store.model('a'),
    { signal: new AbortController().signal },
    async (route) => {
      lowered = call('config_set', { key: 'memory', value: '1m' });
      await expect.poll(() => host.routes.has('a')).toBe(false);
      return (await route.stages[0].open()).run([X]);
    },
  );
  expect(outputs).toHaveLength(1);
  await lowered;
  expect((await status()).memory.reserved_bytes).toBe(0);
});

test('a model that goes unused is unloaded, unless it is kept', async () => {
  vi.useFakeTimers({ toFake: ['setInterval', 'clearInterval', 'performance'] });
  onTestFinished(() => void vi.useRealTimers());
  const { call, host } = await openHost({ unload_after: 2 }, { waits: { silenceMs: 10 ** 9 } });
  for (const name of ['a', 'b']) {
    await call('add', { source: folderWith({ 'm.onnx': dense() }), name });
    await call('load', { model: name, keep: name === 'b' });
  }
  const loadedAfter = async (ms: number) => {
    await vi.advanceTimersByTimeAsync(ms);
    return host.routes.status().map(({ model }) => model);
  };
  expect(await loadedAfter(100_000)).toEqual(['a', 'b']);
  expect(await loadedAfter(60_000)).toEqual(['b']);
});

describe('a worker that outgrows its reservation', () => {
  const grower = onnx({ count: ['int64', [1]] }, { total: ['float32', [1]] }, [
    makeNode('ConstantOfShape', ['count'], ['zeros']),
    makeNode('ReduceSum', ['zeros'], ['total']),
  ]);
  const run = ({ call }: TestHost, mib: number) =>
    call('run', { model: 'grower', inputs: [tensorOf('count', 'int64', [1], [(mib * MIB) / 4])] });
  async function withGrower() {
    const host = await openHost();
    await host.call('add', { source: folderWith({ 'm.onnx': grower }, 'grower') });
    await run(host, 1);
    return host;
  }

  test('gets more, and its peak corrects the next reservation', async () => {
    const host = await withGrower();
    const { stages } = await run(host, 400);
    expect(stages[0].rss_bytes).toBeGreaterThan(400 * MIB);
    expect((await host.status()).memory.reserved_bytes).toBeGreaterThan(stages[0].rss_bytes);
    await host.call('unload', { model: 'grower' });
    await host.call('load', { model: 'grower' });
    expect((await host.status()).memory.reserved_bytes).toBeGreaterThanOrEqual(
      stages[0].peak_rss_bytes,
    );
  });

  test('takes the memory of a loan, if that is enough', async () => {
    const requester = await openHost({ memory: '1m' });
    // No measuring by the clock: caught at 500 MiB on its way to 700, a worker would end the loan.
    const waits = { silenceMs: 10 ** 9 };
    const owner = await openLender(requester, { memory: '650m' }, { waits });
    await requester.call('add', {
      source: folderWith({ 'm.onnx': dense() }),
      name: 'theirs',
      private: false,
    });
    await owner.call('add', { source: folderWith({ 'm.onnx': grower }, 'grower') });
    const [{ pid }] = (await run(owner, 1)).stages;
    await requester.call('run', { model: 'theirs', inputs: [X] });
    const [loan] = owner.host.lending.lender.list();
    const reservations = async () => (await owner.status()).memory.reservations;

    await run(owner, 700).catch((error) => expect(error.code).toBe('budget_exceeds_device'));
    await expect.poll(reservations).toMatchObject([{ model: 'theirs' }]);
    expect([isAlive(pid), loan.ended.aborted]).toEqual([false, false]);

    const [grown] = (await run(owner, 450)).stages;
    await expect
      .poll(reservations)
      .toMatchObject([{ model: 'grower', bytes: expect.toSatisfy((bytes) => bytes > 450 * MIB) }]);
    expect(loan.ended.reason).toMatchObject({ code: 'lease_refused' });
    expect(owner.host.lending.lender.list()).toEqual([]);
    expect((await run(owner, 1)).stages).toMatchObject([{ pid: grown.pid }]);
  });

  test('is retired if the ledger has no more, and small inputs still run', async () => {
    const host = await withGrower();
    await host.call('config_set', { key: 'memory', value: '350m' });
    const [{ pid }] = (await host.status()).stages;
    await run(host, 400).catch((error) => expect(error.message).toMatch(/outgrew its reservation/));
    await expect.poll(async () => (await host.status()).memory.reserved_bytes).toBe(0);
    expect(isAlive(pid)).toBe(false);
    expect(plain((await run(host, 1)).outputs)[0].values).toEqual([0]);
  });
});

test('a kept model is loaded again after a restart', async () => {
  const first = await startHost();
  await first.call('add', { source: folderWith({ 'm.onnx': dense() }), name: 'a' });
  await first.call('load', { model: 'a', keep: true });
  await first.close();
  const { status } = await openHost({}, { home: first.home });
  await expect
    .poll(async () => (await status()).stages, { timeout: 30_000 })
    .toMatchObject([{ model: 'a' }]);
});

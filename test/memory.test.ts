import fc from 'fast-check';
import { expect, test } from 'vitest';
import { Ledger, type Reservation } from '../src/main/machine/ledger.ts';
import { GIB, MIB, parseSize } from '../src/shared/sizes.ts';
import { isAlive } from './support/cli.ts';
import { folderWith, SAMPLE } from './support/folders.ts';
import { dense } from './support/graphs.ts';
import { openHost, openLender, startHost } from './support/host.ts';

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

test('no order of reserving and releasing overcommits the ledger or loses a byte', () => {
  const action = fc.oneof(fc.array(fc.nat(60), { maxLength: 3 }), fc.nat());
  fc.assert(
    fc.property(fc.array(action), (actions) => {
      const ledger = new Ledger(100);
      const granted: { reservation: Reservation; bytes: number }[] = [];
      for (const step of actions) {
        const held = granted.reduce((total, { bytes }) => total + bytes, 0);
        expect(ledger.reservedBytes).toBe(held);
        if (typeof step === 'number') {
          // Sometimes for the second time.
          const entry = granted[step % granted.length];
          entry?.reservation.release();
          if (entry) entry.bytes = 0;
          continue;
        }
        const reserve = () =>
          ledger.reserve(
            'it',
            step.map((bytes) => ({ owner: 'test', bytes })),
          );
        if (held + step.reduce((a, b) => a + b, 0) > 100)
          expect(reserve).toThrow(`(${100 - held} bytes) is free`);
        else
          granted.push(
            ...reserve().map((reservation, index) => ({ reservation, bytes: step[index] })),
          );
      }
    }),
    { seed: 1 },
  );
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
  const { call, status } = await openHost({ memory: '300m' });
  const loaded = async () => (await status()).stages.map(({ model }) => model);
  for (const name of ['a', 'b'])
    await call('add', { source: folderWith({ 'm.onnx': dense() }), name });
  await call('load', { model: 'a' });
  await call('load', { model: 'b', keep: true });
  expect(await loaded()).toEqual(['b']);
  await expect(call('load', { model: 'a' })).rejects.toMatchObject({
    code: 'budget_exceeds_device',
  });
  await call('config_set', { key: 'memory', value: '100m' });
  expect(await status()).toMatchObject({
    stages: [],
    memory: { capacity_bytes: 100 * MIB, reserved_bytes: 0 },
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

test('the catalogue says what fits this PC, and what fits with the peers that lend', async () => {
  const a = await openHost({ memory: '1GiB', context: 512 });
  const fits = async () =>
    Object.fromEntries((await a.call('catalogue', {})).map((entry) => [entry.name, entry.fits]));
  expect(await fits()).toMatchObject({
    'SmolLM2-360M-Instruct': 'this_pc',
    'Qwen3-1.7B': 'nowhere',
  });
  await a.call('config_set', { key: 'memory', value: '2400m' });
  await openLender(a, { memory: '3GiB' });
  expect(await fits()).toMatchObject({
    'Qwen3-0.6B': 'this_pc',
    'Qwen3-4B': 'network',
    'Qwen3-32B': 'nowhere',
  });
});

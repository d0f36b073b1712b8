import { expect, test, vi } from 'vitest';
import { openLender, type TestHost } from './support/host.ts';
import { answer, eventually, givenTokens, requester } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

/** Has a host measure itself at so many bytes a second, whatever it runs. */
function rate({ host }: TestHost, bytesPerS: number) {
  vi.spyOn(host.stages.speeds, 'of').mockImplementation((what) =>
    what === 'network' ? 1e9 : bytesPerS,
  );
}

const usesPeer = async (host: TestHost) =>
  (await host.call('load', { model: 'tiny' })).stages.some(({ peer }) => peer !== null);

test('a member that claims to be fast gets nothing of a model that fits here, until the owner says so', async () => {
  const a = await requester({ max_layers: null, parallel: 1 });
  const fast = await openLender(a);
  rate(a, 1e4);
  rate(fast, 1e15);
  await eventually(async () => (await a.lenders())[0]?.advert.devices).toMatchObject([
    { decode_bytes_per_s: 1e15 },
  ]);
  expect(await answer(a)).toEqual(SHORT.output_ids);
  expect(givenTokens(fast)).toBe(0);

  // Nor when another model that nobody uses stands in its way.
  const reservedBytes = a.host.ledger.reservedBytes;
  await a.call('unload', { model: 'tiny' });
  await a.call('config_set', { key: 'memory', value: Math.ceil(reservedBytes * 3.5) });
  const source = tinyLlama();
  for (const name of ['b', 'c', 'd']) {
    await a.call('add', { source, name, quantize: 'int8' });
    await a.call('load', { model: name });
  }
  const shared = vi.spyOn(a.host.placer, 'legsFor');
  expect(await usesPeer(a)).toBe(false);
  expect(shared.mock.calls[0][0].shunned).toEqual(new Set([fast.host.network.id]));
  expect((await a.status()).routes.map(({ model }) => model)).toEqual(['c', 'd', 'tiny']);

  await a.call('config_set', { key: 'offload', value: 'when-faster' });
  expect(await usesPeer(a)).toBe(true);
});

test("a peer's model that fits here runs here too", async () => {
  const sharer = await requester({ max_layers: null, contribute: 'always' });
  const user = await openLender(sharer, { contribute: 'never' });
  await sharer.call('load', { model: 'tiny' });
  rate(user, 1e4);
  rate(sharer, 1e15);
  await eventually(async () => (await user.lenders())[0]?.advert.devices).toMatchObject([
    { decode_bytes_per_s: 1e15 },
  ]);
  expect(await answer(user)).toEqual(SHORT.output_ids);
  expect(givenTokens(sharer)).toBe(0);
});

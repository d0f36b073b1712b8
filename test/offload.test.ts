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
  const { reservedBytes } = a.host.ledger;
  await a.call('unload', { model: 'tiny' });
  await a.call('add', { source: tinyLlama(), name: 'other', quantize: 'int8' });
  await a.call('load', { model: 'other' });
  // Room for the embedding and the head beside it, and not for the layers.
  const room = vi.spyOn(a.host.stages, 'shortfall');
  room.mockImplementation((_model, parts, released) =>
    a.host.routes.has('other') &&
    released.length === 0 &&
    parts.some(({ start, end }) => end - start > 1)
      ? { neededBytes: reservedBytes, freeBytes: 0 }
      : undefined,
  );
  expect(await usesPeer(a)).toBe(false);
  expect(a.host.routes.has('other')).toBe(false);
  room.mockRestore();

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

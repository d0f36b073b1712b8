import fs from 'node:fs';
import { expect, test, vi } from 'vitest';
import { openLender, type TestHost } from './support/host.ts';
import { answer, eventually, meddle, requester } from './support/network.ts';
import { SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const noticesAt = ({ home }: TestHost) => home.notices.list().map(({ text }) => text);

/** The largest weight of each layer. */
async function weightsAt({ host }: TestHost) {
  const { manifest } = await host.store.model('tiny');
  return manifest.blocks
    .slice(1, -1)
    .map(({ weights }) => weights.toSorted((a, b) => b.bytes - a.bytes)[0].hash);
}

function zero({ home }: TestHost, hash: string) {
  const file = home.path('blobs', hash);
  fs.writeFileSync(file, Buffer.alloc(fs.statSync(file).size), { flag: 'r+' });
}

test("a lender's damage ends the running answer, and the owner's own gets no lender dropped", async () => {
  const a = await requester({ max_layers: 0, spot_check: 0 });
  // Only a spot check is to find the owner's damage, and no timer before it.
  a.host.store.blobs.events.removeAllListeners('trusted');
  vi.spyOn(a.host.damage, 'tend').mockReturnValue();
  const b = await openLender(a);
  await a.call('load', { model: 'tiny' });
  const weights = await weightsAt(a);
  meddle(b, async (_, count) => {
    if (count !== 5) return;
    zero(b, weights[1]);
    await b.host.store.blobs.recheck(weights[1]);
  });
  await expect(answer(a)).rejects.toMatchObject({
    code: 'file_damaged',
    message: expect.stringMatching(/On the peer.*may be wrong/),
  });
  expect(noticesAt(a)).toEqual([expect.stringMatching(/"tiny" found a damaged file in its copy/)]);
  expect(await answer(a)).toEqual(SHORT.output_ids);

  // A failing disk leaves the times alone, so no load notices it.
  vi.spyOn(a.host.store.blobs, 'findDamaged').mockResolvedValue([]);
  for (const hash of weights) zero(a, hash);
  a.host.settings.set('spot_check', 100);
  const drop = vi.spyOn(a.host.network.standing, 'drop');
  const isSound = vi.spyOn(a.host.placer, 'isSound');
  expect(await answer(a)).toEqual(SHORT.output_ids);
  await eventually(() => noticesAt(a).at(-1)).toMatch(/^A file of "tiny" was found damaged/);
  expect(isSound).toHaveBeenCalled();
  expect(drop).not.toHaveBeenCalled();
});

test("a request that waited while its name changed models ends none of the new model's", async () => {
  const a = await requester({ max_layers: null });
  const { store, routes } = a.host;
  const options = { signal: new AbortController().signal };
  const old = await store.model('tiny');
  await a.call('rename', { model: 'tiny', name: 'old' });
  await a.call('add', { source: tinyLlama(), quantize: 'int8', name: 'tiny' });
  let late: Promise<string> | undefined;
  await routes.use(await store.model('tiny'), options, async (route) => {
    late = routes.use(old, options, async ({ model }) => model.id);
    await route.freshStatus();
    expect(route.broken.aborted).toBe(false);
  });
  expect(await late).toBe(old.id);

  await a.call('remove', { model: 'old' });
  await expect(routes.use(old, options, async () => 0)).rejects.toThrow(/removed or replaced/);
});

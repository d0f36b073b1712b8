// Adapters across peers. full/lent-adapters.test.ts has lenders that cheat or refuse.
import fs from 'node:fs';
import { expect, test } from 'vitest';
import { addAdapter, expectAllAtOnce, expectAnswer } from './support/adapter-checks.ts';
import { openLender } from './support/host.ts';
import { answer, blamesAt, eventually, killWorker, meddle, requester } from './support/network.ts';
import { SHORT } from './support/reference.ts';

test("over two hosts, adapters give PEFT's tokens unless they are private, and outlast a lost worker", async () => {
  const a = await requester({ parallel: 8 });
  const b = await openLender(a);
  await addAdapter(a, 'plain');
  await addAdapter(a, 'patterned');
  const { id, manifest } = await a.host.store.model('plain');
  const isAtLender = (hash: string) => fs.existsSync(b.home.path('blobs', hash));
  const layersAtLender = () =>
    manifest.blocks.slice(1, -1).map(({ weights }) => isAtLender(weights[0].hash));

  expect(await answer(a)).toEqual(SHORT.output_ids);
  const [{ pid }] = (await b.status()).stages;
  await expect(expectAnswer(a, 'plain')).rejects.toMatchObject({
    remedy: expect.stringMatching(/"plain" is private/),
  });
  expect([isAtLender(id), ...layersAtLender()]).not.toContain(true);

  for (const model of ['plain', 'patterned']) await a.call('share', { model, private: false });
  const reservedBytes = b.host.ledger.reservedBytes;
  await expectAllAtOnce(a);
  const { layers } = (await a.status()).routes[0].stages.find(({ peer }) => peer)!;
  expect(layersAtLender()).toEqual(
    [0, 1, 2, 3, 4, 5].map((layer) => layers![0] <= layer && layer < layers![1]),
  );
  expect((await b.status()).stages).toMatchObject([{ pid }]);
  expect(b.host.ledger.reservedBytes).toBeGreaterThan(reservedBytes);
  await eventually(async () => (await a.lenders())[0].advert.loaded[0].adapters).toContain(id);

  const blames = blamesAt(a);
  meddle(b, (_, count) => count === 5 && killWorker(b));
  await expectAnswer(a, 'plain');
  expect(blames()).toEqual([['lender', expect.stringMatching(/worker died/)]]);

  await a.call('share', { model: 'plain', private: true });
  await expect(expectAnswer(a, 'plain')).rejects.toThrow();
  await expectAnswer(a, 'patterned');
});

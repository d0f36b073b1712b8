// One checkpoint of each family, in float32. full/families.test.ts has the others, and all other checks.
import { afterAll, test } from 'vitest';
import { allCheckpoints, expectTokens } from './support/family-checks.ts';
import { folderWith } from './support/folders.ts';
import { startHost } from './support/host.ts';
import { tinyCheckpoint } from './support/tiny-checkpoint.ts';

const host = await startHost();
afterAll(host.close);

const checkpoints = (await allCheckpoints()).filter(({ isInBaseSuite }) => isInBaseSuite);

test.each(checkpoints)("$title gives transformers' tokens", async (checkpoint) => {
  const source = folderWith(tinyCheckpoint(checkpoint));
  await host.call('add', { source, name: 'tiny', quantize: 'none' });
  await expectTokens(host, 'tiny', checkpoint.recorded);
});

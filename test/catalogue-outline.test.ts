import { expect, test } from 'vitest';
import { readCatalogue } from '../src/main/models/catalogue.ts';

test('the event loop gets a turn for each model that the catalogue outlines', async () => {
  let turns = 0;
  let next: NodeJS.Immediate;
  const count = () => {
    turns++;
    next = setImmediate(count);
  };
  next = setImmediate(count);
  const offers = await readCatalogue();
  clearImmediate(next);
  expect(offers.length).toBeGreaterThan(0);
  expect(turns).toBeGreaterThanOrEqual(offers.length);
  expect(await readCatalogue()).toBe(offers);
});

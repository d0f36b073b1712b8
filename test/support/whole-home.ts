import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { expect } from 'vitest';

const hashOf = (file: string) => createHash('sha256').update(fs.readFileSync(file)).digest('hex');

/** Reads a home without the product's help: its own models are whole, and there is no debris. */
export function expectWhole(home: string) {
  const blob = (name: string) => path.join(home, 'blobs', name);
  const { models, fetched } = JSON.parse(fs.readFileSync(path.join(home, 'models.json'), 'utf8'));
  const [needed, resumable] = [new Set<string>(fetched), new Set<string>()];
  for (const { id, borrowed } of models) {
    needed.add(id);
    for (const hash of fs.readFileSync(blob(id), 'utf8').match(/[0-9a-f]{64}/g)!) {
      if (borrowed) resumable.add(`${hash}.part`);
      else needed.add(hash);
    }
  }
  const stored = fs.readdirSync(blob('')).filter((name) => !resumable.has(name));
  expect(stored.sort(), home).toEqual([...needed].sort());
  expect(
    stored.map((name) => hashOf(blob(name))),
    home,
  ).toEqual(stored);
  const debris = fs
    .readdirSync(home, { recursive: true, encoding: 'utf8' })
    .filter((name) => /^tmp.|\.tmp$/.test(name) && !name.startsWith('downloads'));
  expect(debris, home).toEqual([]);
}

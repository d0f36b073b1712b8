import fs from 'node:fs';
import path from 'node:path';
import { expect } from 'vitest';
import { importModel } from '../../src/main/models/sources/import-model.ts';
import type { ImportRequest } from '../../src/main/models/sources/job.ts';
import { expectTokens } from './family-checks.ts';
import { folderWith, newFolder, ROOT } from './folders.ts';
import type { TestHost } from './host.ts';
import { REFERENCE } from './reference.ts';
import { ADAPTERS, tinyAdapter } from './tiny-adapter.ts';

/** What PEFT made of each of `ADAPTERS`. */
export const PEFT: Record<keyof typeof ADAPTERS, Parameters<typeof expectTokens>[2]> = JSON.parse(
  fs.readFileSync(path.join(ROOT, 'test/fixtures/families/adapters.json'), 'utf8'),
);

/** Imports into a host's store from this process, which is much quicker than `add`. */
export async function addHere(
  { host: { store } }: TestHost,
  source: string,
  { name, ...options }: Partial<ImportRequest> & { name: string },
) {
  const stagingFolder = newFolder();
  const folders = { stagingFolder, downloadFolder: stagingFolder, storeFolder: store.blobs.folder };
  const { id } = await importModel({ source, ...folders, ...options }, () => {});
  for (const hash of fs.readdirSync(path.join(stagingFolder, 'blobs')))
    await store.blobs.write([fs.readFileSync(path.join(stagingFolder, 'blobs', hash))]);
  await store.manifest(id);
  store.put({
    name,
    id,
    private: true,
    borrowed: false,
    kept: false,
    pins: {},
    added_at: new Date().toISOString(),
  });
  return { id, name, aliases: [] };
}

export const addAdapter = ({ call }: TestHost, name: keyof typeof ADAPTERS, more = {}) =>
  call('add', { source: folderWith(tinyAdapter(ADAPTERS[name]), name), base: 'tiny', ...more });

export async function expectAnswer({ greedy }: TestHost, name: keyof typeof ADAPTERS) {
  const [{ prompt_ids, output_ids }] = PEFT[name].answers;
  expect(await greedy(name, prompt_ids, output_ids.length)).toEqual(output_ids);
}

/** Asks two adapters and their base at once. */
export async function expectAllAtOnce(host: TestHost) {
  const recorded = {
    plain: PEFT.plain,
    tiny: { answers: REFERENCE.tiny.llama },
    patterned: PEFT.patterned,
  };
  await Promise.all(
    Object.entries(recorded).map(([name, { answers }]) =>
      expectTokens(host, name, {
        answers: answers.slice(0, name === 'tiny' ? 1 : 3),
        logprobs: [],
      }),
    ),
  );
}

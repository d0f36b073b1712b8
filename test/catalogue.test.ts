import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { afterAll, afterEach, expect, test, vi } from 'vitest';
import { activityOf } from '../src/main/machine/speeds.ts';
import { readCatalogue } from '../src/main/models/catalogue/catalogue.ts';
import { blobsOf, totalBytes, type Manifest } from '../src/main/models/manifest.ts';
import { outlineOf } from '../src/main/models/outline.ts';
import { parseHubAddress } from '../src/main/models/sources/hub-requests.ts';
import { sum } from '../src/shared/lists.ts';
import { GIB } from '../src/shared/sizes.ts';
import { folderWith } from './support/folders.ts';
import { openHost, openLender, startHost } from './support/host.ts';
import { importHere } from './support/import-here.ts';
import { tinyCheckpoint } from './support/tiny-checkpoint.ts';
import { ggufFile, tinyGgufContents } from './support/tiny-gguf.ts';

const host = await startHost();
afterAll(host.close);
afterEach(() => void vi.restoreAllMocks());
const offers = await readCatalogue();

/** The entries by their titles, on a PC of this size that gives half of its RAM to models. */
async function catalogueOn(ramGib: number, diskGib = 500, { call } = host) {
  vi.spyOn(os, 'totalmem').mockReturnValue(ramGib * GIB);
  vi.spyOn(fs, 'statfsSync').mockReturnValue({
    bavail: diskGib,
    blocks: 1000,
    bsize: GIB,
  } as never);
  return Object.fromEntries((await call('catalogue', {})).map((entry) => [entry.title, entry]));
}

async function startersOn(...pc: Parameters<typeof catalogueOn>) {
  return Object.values(await catalogueOn(...pc)).flatMap((one) => (one.starter ? one.title : []));
}

test("the entries' settings give the numbers of weights that are published for them", () => {
  expect(Object.fromEntries(offers.map((one) => [one.title, one.parameters]))).toMatchObject({
    'SmolLM2 1.7B': 1_711_376_384,
    'LFM2.5 1.2B': 1_170_340_608,
    'SmolLM3 3B': 3_075_098_624,
    'Llama 3.2 3B': 3_212_749_824,
    'Granite 4.1 3B': 3_402_836_480,
    'Qwen3 4B 2507': 4_022_468_096,
    'Llama 3.1 8B': 8_030_261_248,
    'Granite 4.1 8B': 8_791_592_960,
    'Mistral Nemo 12B': 12_247_782_400,
    'Qwen3 Coder 30B-A3B': 30_532_122_624,
    'Qwen3.6 35B-A3B': 34_660_610_688,
    'Llama 3.3 70B': 70_553_706_496,
  });
});

test("each entry is an address on the hub, and a GGUF file's outline is about as large as the file", () => {
  for (const { source, download_bytes: bytes, manifest, has_been_run: hasBeenRun } of offers) {
    const { quant } = parseHubAddress(source)!;
    expect(hasBeenRun, source).toBe(source.includes('SmolLM2'));
    // The rotary tables come on top, and they depend on the context and not on the weights.
    const rotary = blobsOf(manifest).filter(({ hash }) => /cos|sin(?!k)/.test(hash));
    const weightBytes = totalBytes(blobsOf(manifest)) - totalBytes(rotary);
    if (quant) expect(weightBytes / bytes, source).toBeCloseTo(1, 1);
  }
});

test('the outline of a GGUF file is what importing it makes', async () => {
  const contents = tinyGgufContents({ isQuantized: true });
  const file = ggufFile(contents);
  const { manifest } = await importHere(path.join(folderWith({ 'a.gguf': file }), 'a.gguf'));
  const outline = outlineOf(tinyCheckpoint()['config.json'], { quant: 'Q8_0', bytes: file.length });
  const sizesOf = ({ blocks }: Manifest) =>
    blocks.map((block) => [sum(block.weights.map(({ bytes }) => bytes)), block.read_bytes]);
  expect(sizesOf(outline.manifest)).toEqual(sizesOf(manifest));
});

test('experts take room for all of them, and time for the chosen ones', async () => {
  const entries = await catalogueOn(64);
  const [sparse, dense] = [entries['Qwen3.6 35B-A3B'], entries['Qwen3.6 27B']];
  expect(sparse.memory_bytes).toBeGreaterThan(dense.memory_bytes);
  // A token reads 3 of 35 billion weights, against all 27.
  expect(sparse.tokens_per_s! / dense.tokens_per_s!).toBeGreaterThan(4);
  expect(sparse.tokens_per_s! / dense.tokens_per_s!).toBeLessThan(9);
  expect(entries['gpt-oss 120B']).toMatchObject({ fits: 'nowhere', tokens_per_s: null });
});

test('the starter grows with the memory, as far as the disk allows', async () => {
  expect(await startersOn(0.5)).toEqual(['SmolLM2 135M']);
  expect(await startersOn(8)).toEqual(['Qwen3.5 2B']);
  expect(await startersOn(16)).toEqual(['Qwen3.5 4B']);
  expect(await startersOn(64)).toEqual(['Qwen3.6 35B-A3B']);
  expect(await startersOn(64, 20)).toEqual(['Qwen3.5 4B']);
});

test("measured rates replace the guess, and a slow PC's starter is a smaller model", async () => {
  const own = await openHost();
  const { speeds, hardware } = own.host.stages;
  const measure = (bytesPerS: number) => {
    const kernels = hardware.kernels.choose(own.host.settings.current);
    speeds.note(activityOf('decode', 'cpu', kernels), bytesPerS, 1000, 1000);
  };
  expect((await catalogueOn(24, 500, own))['Qwen3.5 9B'].speed_measured).toBe(false);
  measure(80e9);
  // Of its 5.7 GB, a token leaves out most of the embedding's 0.6.
  expect((await catalogueOn(24, 500, own))['Qwen3.5 9B']).toMatchObject({
    tokens_per_s: expect.closeTo(80 / 5.1, 0),
    speed_measured: true,
    starter: true,
  });
  measure(10e9);
  expect(await startersOn(24, 500, own)).toEqual(['Qwen3.5 0.8B']);
});

test('what is too large for this PC fits with a peer, as long as that lends', async () => {
  const own = await openHost({ memory: '8GiB' });
  expect((await catalogueOn(32, 500, own))['gpt-oss 20B'].fits).toBe('nowhere');
  const lender = await openLender(own, { memory: '8GiB' });
  await expect.poll(own.lenders).toHaveLength(1);
  expect(await catalogueOn(32, 500, own)).toMatchObject({
    'Qwen3.5 4B': { fits: 'this_pc', starter: true },
    'gpt-oss 20B': { fits: 'network', tokens_per_s: expect.any(Number) },
    'Qwen3.6 35B-A3B': { fits: 'nowhere' },
  });
  await lender.call('pause', { minutes: 5 });
  await expect.poll(own.lenders).toHaveLength(0);
  expect((await catalogueOn(32, 500, own))['gpt-oss 20B'].fits).toBe('nowhere');
});

test("a copy of an entry's file counts as added, also under a new name", async () => {
  const name = 'Qwen3.5-4B-Q4_K_M';
  const file = ggufFile(tinyGgufContents({ config: { num_hidden_layers: 1 } }));
  const source = path.join(folderWith({ [`${name}.gguf`]: file }), `${name}.gguf`);
  await host.call('add', { source });
  await host.call('rename', { model: name, name: 'Qwen3.5-9B-Q4_K_M' });
  const added = Object.values(await catalogueOn(16)).filter((entry) => entry.added);
  expect(added).toMatchObject([{ title: 'Qwen3.5 4B', added: 'Qwen3.5-9B-Q4_K_M' }]);
});

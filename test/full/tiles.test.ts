// A GGUF file with matrices of every type, on each kind of device, against the same values in float32.
import fs from 'node:fs';
import { expect, test, vi } from 'vitest';
import { instructionSet } from '../../src/shared/kernel-library.ts';
import { sum } from '../../src/shared/lists.ts';
import { orSkip } from '../support/available.ts';
import { openHost, startHost, type TestHost } from '../support/host.ts';
import { mixedGguf } from '../support/tiled-matrix.ts';
import { virtualNpu } from '../support/virtual-npu.ts';

const VULKAN_DRIVER = '/usr/lib/chromium/vk_swiftshader_icd.json';
const SMALL = { context: 64, parallel: 1 };
const source = mixedGguf();

async function logprobsOn({ call, post }: TestHost, quantize?: 'none'): Promise<number[]> {
  await call('add', { source, name: 'm', quantize });
  const input_ids = Array.from({ length: 40 }, (_, index) => (index * index * 7 + 11) % 256);
  const body = { model: 'm', input_ids, max_tokens: 2, temperature: 0, echo: true, logprobs: 0 };
  const reply = await (await post('/generate', body)).json();
  expect(reply.error).toBeUndefined();
  return reply.choices[0].logprobs.token_logprobs.slice(1, input_ids.length);
}

const reference = await startHost(SMALL);
const exact = await logprobsOn(reference, 'none').finally(reference.close);
const errorOf = (found: number[]) =>
  sum(found.map((value, index) => Math.abs(value - exact[index]))) / exact.length;
const unpackedIn = ({ home }: TestHost) =>
  fs.readdirSync(home.path('blobs')).filter((name) => name.endsWith('.unpacked'));

test('our kernels read the stored files, and give the same bits in one stage and in three', async () => {
  const [whole, split] = [await openHost(SMALL), await openHost({ ...SMALL, stages: 3 })];
  const found = await logprobsOn(whole);
  expect(errorOf(found)).toBeLessThan(0.1);
  expect(await logprobsOn(split)).toEqual(found);
  expect((await whole.status()).stages).toMatchObject([{ kernels: instructionSet() }]);
  expect(unpackedIn(whole)).toEqual([]);
});

test("the runtime's kernels get unpacked copies, which go with the model", async () => {
  const host = await openHost({ ...SMALL, kernels: 'runtime' });
  expect(errorOf(await logprobsOn(host))).toBeLessThan(0.1);
  const unpacked = unpackedIn(host);
  expect(unpacked.length).toBeGreaterThan(15);
  await host.host.store.sweep();
  expect(unpackedIn(host)).toEqual(unpacked);
  await host.call('remove', { model: 'm' });
  expect(unpackedIn(host)).toEqual([]);
});

test('WebGPU runs its products', async (context) => {
  await orSkip(context, () => fs.accessSync(VULKAN_DRIVER));
  vi.stubEnv('VK_ICD_FILENAMES', VULKAN_DRIVER);
  vi.stubEnv('LD_LIBRARY_PATH', '/usr/lib/chromium');
  const host = await openHost({ ...SMALL, device: 'gpu' });
  expect(errorOf(await logprobsOn(host))).toBeLessThan(0.01);
  const [stage] = (await host.status()).stages;
  expect(stage).toMatchObject({ device: 'gpu', verified: 'cpu' });
  expect(stage.rewrites).toContain('unpacked tiles');
  expect(Object.keys(stage.fallback_ops!).join()).not.toMatch(/MatMul/);
});

test('an NPU gets it with fixed shapes', async (context) => {
  await orSkip(context, () => virtualNpu());
  const host = await openHost({
    ...SMALL,
    provider_library: [virtualNpu({}).library],
    device: 'cpu',
  });
  await logprobsOn(host);
  const [{ name: stage }] = (await host.status()).stages;
  // The virtual NPU has no MatMulNBits, so it takes only the products with floats.
  await host.call('pin', { model: 'm', stage, device: 'npu', min_fraction_on_target: 0 });
  expect(errorOf(await logprobsOn(host))).toBeLessThan(0.01);
  expect((await host.status()).stages).toMatchObject([{ device: 'npu', verified: 'cpu' }]);
});

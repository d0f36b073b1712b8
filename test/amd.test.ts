// What AMD's NPUs are given. Its provider exists only for Windows and its own hardware, so none runs here.
import fs from 'node:fs';
import path from 'node:path';
import { afterAll, expect, onTestFinished, test, vi } from 'vitest';
import { composeFor } from '../src/main/models/lower/for-device.ts';
import { toleranceOf } from '../src/main/stages/gate.ts';
import { deviceOf } from '../src/shared/devices.ts';
import { PROVIDERS } from '../src/shared/protocol/providers.ts';
import { amdOptionsFor } from '../src/worker/runtime/amd.ts';
import { folderWith, newFolder } from './support/folders.ts';
import { dense } from './support/graphs.ts';
import { homeWithTiny, startHost } from './support/host.ts';

const amd = (pciId: string) => ({
  ...deviceOf(PROVIDERS.find(({ ep }) => ep === 'vitisai')!),
  id: `vitisai-plugin:npu:1022:${pciId}`,
  plugin: { path: path.join(newFolder(), 'onnxruntime_vitisai_ep.dll'), version: null },
});
const [PHOENIX, STRIX] = [amd('1502'), amd('17f0')];

const { host, call, close } = await startHost({}, { home: await homeWithTiny() });
afterAll(close);
const [{ name: decoder }] = host.store.entries();
await call('add', { source: folderWith({ 'model.onnx': dense() }), name: 'graph' });

async function stageOf(name: string) {
  const { manifest } = await host.store.model(name);
  return [manifest, { start: 0, end: manifest.blocks.length, context: 64, slots: 1 }] as const;
}
const compose = async (name: string, device) =>
  composeFor(host.store.blobs, ...(await stageOf(name)), device, { x: [2, 64] });

test("Strix gets a float32 graph with fixed shapes, and the gate allows for bfloat16's rounding", async () => {
  expect(await compose('graph', STRIX)).toMatchObject({ rewrites: ['fixed shapes'] });
  const stage = await stageOf('graph');
  expect([STRIX, PHOENIX].map((device) => toleranceOf(...stage, device))).toEqual([0.05, 0.01]);
});

test('Phoenix refuses it, and names the command that quantises it', async () => {
  await expect(compose('graph', PHOENIX)).rejects.toMatchObject({
    code: 'weight_format_unsupported',
    remedy: expect.stringContaining('stagecoach quantize'),
  });
});

test('neither gets a language model, which that command would not help', async () => {
  for (const device of [PHOENIX, STRIX]) {
    await expect(compose(decoder, device)).rejects.toMatchObject({
      code: 'weight_format_unsupported',
      remedy: 'Let it run on the CPU or the GPU.',
    });
  }
});

test('only Phoenix gets the older compiler, and its firmware if that is installed', () => {
  const installation = newFolder();
  vi.stubEnv('RYZEN_AI_INSTALLATION_PATH', installation);
  onTestFinished(() => void vi.unstubAllEnvs());
  expect(amdOptionsFor(PHOENIX)).toEqual({ target: 'X1' });
  const xclbin = path.join(installation, 'voe-4.0-win_amd64/xclbins/phoenix/4x4.xclbin');
  fs.mkdirSync(path.dirname(xclbin), { recursive: true });
  fs.writeFileSync(xclbin, '');
  expect(amdOptionsFor(PHOENIX)).toEqual({ target: 'X1', xclbin });
  expect(amdOptionsFor(STRIX, '/compiled/entry/0.onnx')).toEqual({ cache_dir: '/compiled/entry' });
  expect(amdOptionsFor({ ...PHOENIX, ep: 'qnn' }, '/compiled/entry/0.onnx')).toEqual({});
});

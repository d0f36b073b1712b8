// The doctor's tests of real size, on the CPU and the virtual NPU.
import fs from 'node:fs';
import path from 'node:path';
import { beforeEach, expect, onTestFinished, test, vi } from 'vitest';
import { totalOf } from '../../src/shared/memory.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { orSkip } from '../support/available.ts';
import { json, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { dense } from '../support/graphs.ts';
import { homeWithTiny, openHost } from '../support/host.ts';
import { virtualNpu } from '../support/virtual-npu.ts';

beforeEach(async (context) => void (await orSkip(context, () => virtualNpu())));

const positive = expect.toSatisfy((value) => value > 0 && Number.isFinite(value));
const TIMED = {
  passed: true,
  load_ms: positive,
  prompt_tokens: positive,
  prefill_tokens_per_s: positive,
  decode_tokens_per_s: positive,
};

test("a layer of real size is timed at the owner's context, and the report is saved", async () => {
  const [home, file] = [newFolder(), path.join(newFolder(), 'my report.txt')];
  const report = await json(home, 'doctor', '--context', '3000', '--output', file);
  const [layer] = report.devices[0].real_size;
  expect(layer).toMatchObject({ model: 'layer', context: 3000, ...TIMED });
  // Its 50 million weights take 24 MiB even at 4 bits.
  expect(layer.peak_rss_bytes).toBeGreaterThan(
    report.devices[0].checks[1].peak_rss_bytes + 20 * MIB,
  );
  const saved = fs.readFileSync(file, 'utf8');
  expect(saved).toMatch(
    /layer +passed.*\n +prefill [\d,.]+ tok\/s.*decode [\d,.]+ tok\/s, context 3000/,
  );
  expect(saved).toBe(fs.readFileSync(path.join(home, 'doctor.txt'), 'utf8'));
  expect(fs.readdirSync(path.join(home, 'blobs'))).toEqual([]);
});

test('a stored model is timed on each device, and its next load uses what was compiled', async () => {
  const npu = virtualNpu();
  const flags = { provider_library: [npu.library], context: 512, parallel: 1 };
  const { call, home } = await openHost(flags, { home: await homeWithTiny() });
  const file = path.join(newFolder(), 'report.json');
  const report = await json(home.folder, 'doctor', '--model', 'tiny', '--output', file);
  const whole = {
    model: 'stored',
    stage: expect.stringMatching(/embedding.*head/),
    context: 512,
    ...TIMED,
  };
  expect(report).toMatchObject({
    model: 'tiny',
    devices: [
      { type: 'cpu', real_size: [whole] },
      { type: 'npu', real_size: [{ ...whole, error: expect.toSatisfy((error) => error < 0.01) }] },
    ],
  });
  expect(JSON.parse(fs.readFileSync(file, 'utf8'))).toEqual(report);

  const compiles = npu.compiles();
  await call('pin', { model: 'tiny', stage: '', device: 'npu' });
  expect((await call('load', { model: 'tiny' })).stages).toMatchObject([{ device: 'npu' }]);
  expect(npu.compiles()).toBe(compiles);
});

test('a model that is too large for a device has one layer tested, and a graph is run', async () => {
  const { call, host } = await openHost(
    { context: 512, parallel: 1 },
    { home: await homeWithTiny() },
  );
  await call('add', { source: folderWith({ 'm.onnx': dense() }, 'm') });
  expect((await call('doctor', { model: 'm' })).devices[0].real_size).toMatchObject([
    { stage: 'graph', passed: true, run_ms: positive, decode_tokens_per_s: null },
  ]);

  const model = await host.store.model('tiny');
  const part = { start: 0, end: model.manifest.blocks.length, context: 512, slots: 1 };
  const [charge] = host.stages.specFor(model, part).claim().options;
  await call('config_set', { key: 'memory', value: totalOf(charge.items) - 1 });
  expect((await call('doctor', { model: 'tiny' })).devices[0].real_size).toMatchObject([
    { tested: false, refusal: { code: 'budget_exceeds_device' } },
    { stage: 'layers 0–0', ...TIMED },
  ]);
});

test('a lone layer passes the gate and is timed on an accelerator too', async () => {
  const flags = { provider_library: [virtualNpu().library], context: 512, parallel: 1 };
  const { call, host } = await openHost(flags, { home: await homeWithTiny() });
  const npu = (await call('devices', {})).devices.find(({ type }) => type === 'npu')!;
  const model = await host.store.model('tiny');
  const part = { start: 0, end: model.manifest.blocks.length, context: 512, slots: 1 };
  const { items } = host.stages.specFor(model, part).chargeOn(npu);
  await call('config_set', { key: 'npu_memory', value: totalOf(items) - 1 });
  expect((await call('doctor', { model: 'tiny' })).devices[1].real_size).toMatchObject([
    { tested: false },
    { stage: 'layers 0–0', error: expect.toSatisfy((error) => error < 0.01), ...TIMED },
  ]);
});

test('a device that fails the small decoder is spared the real layer', async () => {
  const { call } = await openHost({
    provider_library: [virtualNpu({ decline: true }).library],
  });
  const [, npu] = (await call('doctor', {})).devices;
  expect(npu.real_size).toMatchObject([
    { tested: false, refusal: { remedy: expect.stringContaining('--model') } },
  ]);
});

test('a self-test goes on without its caller, runs once for two clicks, and its report stays', async () => {
  const npu = virtualNpu();
  const { call, status } = await openHost({ provider_library: [npu.library] });
  await call('add', { source: folderWith({ 'm.onnx': dense() }, 'm') });
  const start = (model: string) => call('job_start', { command: 'doctor', model });
  const jobs = () => expect.poll(async () => (await status()).jobs, { timeout: 90_000 });
  await start('nothing');
  await jobs().toMatchObject([{ id: 'doctor', error: { code: 'model_not_found' } }]);
  await Promise.all([start('m'), start('nothing')]);
  await jobs().toEqual([]);
  expect(await call('doctor_report', {})).toMatchObject({ model: 'm' });
});

test("a report that is saved as JSON doesn't name the user's folder", async () => {
  const { library } = virtualNpu({ decline: true });
  vi.stubEnv('HOME', path.dirname(library));
  onTestFinished(() => void vi.unstubAllEnvs());
  const [home, file] = [newFolder(), path.join(newFolder(), 'report.json')];
  await json(home, 'add', folderWith({ 'm.onnx': dense() }, 'm'));
  await json(home, 'doctor', '--model', 'm', '--provider-library', library, '--output', file);
  expect(JSON.parse(fs.readFileSync(file, 'utf8')).devices[1].plugin.path).toBe('~/virtual-npu.so');
});

test.each([
  [['--model', 'nothing'], /no model "nothing"/i],
  [['--output', '.'], /can't be saved/],
  [['--output', path.join('no such folder', 'report.txt')], /can't be saved/],
])('doctor %j is refused before any test', async (words, message) => {
  const { code, stderr } = await stagecoach(newFolder(), ['doctor', ...words]);
  expect([code, stderr]).toEqual([1, expect.stringMatching(message)]);
  expect(stderr).not.toContain('Looking for devices');
});

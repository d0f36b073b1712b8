// The vendors' own plugins for Linux. Qualcomm's has the NPU's compiler and a slow simulator of it.
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { expect, test, type TestContext } from 'vitest';
import { orSkip } from '../support/available.ts';
import { folderWith } from '../support/folders.ts';
import { dense, stockOutputs, X } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { LEFT_IN_A_LAYER, xEliteOptions } from '../support/qualcomm.ts';
import { vendorPlugin } from '../support/vendor-plugins.ts';

async function withQnn(context: TestContext) {
  const library = await orSkip(context, () => vendorPlugin('qnn'));
  return openHost({
    provider_library: [library],
    provider_option: Object.entries(xEliteOptions(library)).map((pair) => pair.join('=')),
  });
}

test("Qualcomm's NPU takes our float16 decoder but for attention, with the CPU's numbers", async (context) => {
  const { call } = await withQnn(context);
  const { checks } = (await call('doctor', {})).devices.find(({ ep }) => ep === 'qnn')!;
  expect(checks).toMatchObject([
    { model: 'graph', passed: true, fraction_on_target: 1 },
    { model: 'decoder', passed: true },
  ]);
  expect(Object.keys(checks[1].fallback_ops).sort()).toEqual(Object.keys(LEFT_IN_A_LAYER).sort());
  expect(checks[1].error).toBeLessThan(0.02);
});

test("a graph with a free dimension runs on Qualcomm's NPU, and again from what was compiled", async (context) => {
  const { call, home } = await withQnn(context);
  const simulator = (await call('devices', {})).devices.find(({ ep }) => ep === 'qnn')!;
  await call('config_set', { key: 'adapter', value: simulator.id });
  await call('config_set', { key: 'device', value: simulator.type });
  await call('add', { source: folderWith({ 'm.onnx': dense() }, 'm') });
  const compiled = [];
  for (let round = 0; round < 2; round++) {
    const { outputs, stages } = await call('run', { model: 'm', inputs: [X] });
    expect(difference(outputs, await stockOutputs(dense(), [X]))).toBeLessThan(0.01);
    expect(stages).toMatchObject([
      {
        provider: 'QNNExecutionProvider',
        fraction_on_target: 1,
        rewrites: expect.arrayContaining(['fixed shapes']),
      },
    ]);
    const folder = home.path('compiled');
    const graph = fs
      .readdirSync(folder, { recursive: true, encoding: 'utf8' })
      .find((file) => file.endsWith('.onnx'))!;
    compiled.push(fs.statSync(path.join(folder, graph)).mtimeMs);
    await call('unload', { model: 'm' });
  }
  expect(compiled[1]).toBe(compiled[0]);
});

test("Intel's plugin loads, and lists a device only on Intel's hardware", async (context) => {
  const library = await orSkip(context, () => vendorPlugin('openvino'));
  const { call } = await openHost({ provider_library: [library] });
  const { devices, problems } = await call('doctor', {});
  if (os.cpus()[0].model.includes('Intel')) {
    const { checks } = devices.find(({ ep }) => ep === 'openvino')!;
    expect(checks).toMatchObject([{ passed: true }, { passed: true }]);
  } else {
    expect(problems).toMatchObject([
      { code: 'no_runnable_device', message: 'The provider loads, but finds no device.' },
    ]);
  }
});

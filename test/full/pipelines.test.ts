// Published pipelines with real weights, on real compilers, from the hub and in the window.
import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { loadRequestSchema } from '../../src/shared/protocol/messages.ts';
import { Providers } from '../../src/worker/providers.ts';
import { Runtime } from '../../src/worker/runtime/library.ts';
import { openSession } from '../../src/worker/runtime/open-session.ts';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { stagecoach } from '../support/cli.ts';
import { folderWith, newFolder, ROOT } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { startHub } from '../support/hub-server.ts';
import { operate } from '../support/page.ts';
import {
  editedGraph,
  FORMS,
  intelFiles,
  LAYER_GRAPHS,
  pipelineFiles,
  qualcommFiles,
} from '../support/pipelines.ts';
import { exported, python } from '../support/python.ts';
import { xEliteOptions } from '../support/qualcomm.ts';
import { vendorPlugin } from '../support/vendor-plugins.ts';
import { VIRTUAL_NPU_PROVIDER, virtualNpu } from '../support/virtual-npu.ts';

const { answers: ANSWERS } = FORMS.olive;
const { library: NPU } = virtualNpu();
const runtime = new Runtime();
const providers = new Providers(runtime);

/** A pipeline's folder, in which a plugin has compiled the layers' graphs. */
async function compiledBy(library: string, files = pipelineFiles(), options = {}) {
  const [device] = await providers.devicesOf({ path: library, version: null });
  const request = loadRequestSchema.parse({ provider_options: options });
  const [source, folder] = [folderWith(files), folderWith(files, 'compiled')];
  for (const name of LAYER_GRAPHS) {
    const compileTo = path.join(folder, name);
    fs.rmSync(compileTo);
    (await openSession(runtime, path.join(source, name), { device, request, compileTo })).release();
  }
  return folder;
}

test("SmolLM2 as a pipeline gives genai's tokens", async (context) => {
  const source = path.join(newFolder(), 'smol');
  await orSkip(context, async () => {
    const whole = path.join(await exported('genai'), 'cpu_and_mobile/cpu-fp32');
    await python(path.join(ROOT, 'test/support/split-pipeline.py'), whole, source);
  });
  const { call, greedy, status } = await openHost();
  await call('add', { source });
  const answers = JSON.parse(fs.readFileSync(path.join(source, 'answers.txt'), 'utf8'));
  expect(answers[1].prompt_ids.length).toBeGreaterThan(128);
  for (const { prompt_ids: prompt, output_ids: ids } of answers) {
    expect(ids.length).toBeGreaterThan(5);
    expect(await greedy('smol', prompt, ids.length)).toEqual(ids);
  }
  const messages = [{ role: 'user', content: answers[0].question }];
  expect(await call('chat', { model: 'smol', messages })).toMatchObject({ text: answers[0].text });
  const { stages, memory } = await status();
  expect(stages[0].peak_rss_bytes).toBeLessThan(memory.reserved_bytes);
});

test('an uncompiled pipeline runs on an NPU, checked against the CPU', async () => {
  const { call, greedy, status } = await openHost({ provider_library: [NPU], device: 'npu' });
  await call('add', { source: folderWith(pipelineFiles(), 'm') });
  for (const { prompt_ids: prompt, output_ids: ids } of ANSWERS)
    expect(await greedy('m', prompt, 12)).toEqual(ids);
  expect((await status()).stages).toMatchObject([{ device: 'npu', verified: 'cpu' }]);
});

test('a precompiled one goes to its device unasked, and is checked against itself', async () => {
  const { call, greedy, status } = await openHost({ provider_library: [NPU] });
  const added = await call('add', { source: await compiledBy(NPU) });
  expect(added.compiled_for).toEqual([{ provider: VIRTUAL_NPU_PROVIDER }]);
  for (const { prompt_ids: prompt, output_ids: ids } of ANSWERS)
    expect(await greedy('compiled', prompt, 12)).toEqual(ids);
  expect((await status()).stages).toMatchObject([
    { device: 'npu', verified: 'itself', refusals: [] },
  ]);
  await call('config_set', { key: 'device', value: 'cpu' });
  await expect(greedy('compiled', [1], 1)).rejects.toThrow(/may use only the CPU/);
  await call('config_set', { key: 'device', value: 'auto' });

  const filled = (files, names: string[], byte: number) => {
    for (const name of names) {
      files[name] = editedGraph(files[name], ({ graph }) =>
        graph.initializer.find((weight) => /^[vh]/.test(weight.name)).rawData.fill(byte),
      );
    }
    return files;
  };
  for (const [files, cause] of [
    [filled(pipelineFiles(), ['iterator_1.onnx'], 0), /is off by/],
    [filled(pipelineFiles(), ['context_1.onnx', 'iterator_1.onnx'], 0xff), /not numbers/],
    [filled(pipelineFiles(), ['lm_head.onnx'], 0), /all the same/],
  ]) {
    await call('add', { source: await compiledBy(NPU, files), name: 'broken' });
    await expect(greedy('broken', [1], 1)).rejects.toMatchObject({
      code: 'numeric_gate_failed',
      message: expect.stringMatching(cause),
    });
  }
});

test("what Qualcomm's compiler makes of it gives genai's tokens on the simulator", async (context) => {
  const library = await orSkip(context, () => vendorPlugin('qnn'));
  const options = xEliteOptions(library);
  const source = await compiledBy(library, pipelineFiles(), options);
  expect(fs.readdirSync(source).filter((name) => name.endsWith('.bin'))).toHaveLength(4);
  const { call, greedy, status } = await openHost({
    provider_library: [library],
    provider_option: Object.entries(options).map((pair) => pair.join('=')),
  });
  await call('add', { source });
  const { prompt_ids: prompt, output_ids: ids } = ANSWERS[2];
  expect(await greedy('compiled', prompt, 12)).toEqual(ids);
  expect((await status()).stages).toMatchObject([
    { provider: 'QNNExecutionProvider', verified: 'itself' },
  ]);
});

test("Intel's form gives genai's tokens on OpenVINO's plugin, which keeps the cache", async (context) => {
  const library = await orSkip(context, () => vendorPlugin('openvino'));
  await orSkip(context, async () => execFileSync('qemu-x86_64', ['--version']));
  // The plugin lists a device only on Intel's processors, so the workers run on an emulated one.
  const node = process.execPath;
  const emulated = `case "$*" in *worker/main.js*) exec qemu-x86_64 -cpu Haswell-v4 '${node}' "$@";; esac`;
  const wrapper = path.join(
    folderWith({ node: `#!/bin/sh\n${emulated}\nexec '${node}' "$@"\n` }),
    'node',
  );
  fs.chmodSync(wrapper, 0o755);
  process.execPath = wrapper;
  onTestFinished(() => void (process.execPath = node));
  const { call, greedy, status } = await openHost({
    provider_library: [library],
    adapter: 'openvino',
  });
  const added = await call('add', { source: folderWith(intelFiles(), 'intel') });
  expect(added.compiled_for).toEqual([{ provider: 'OpenVINOExecutionProvider', device: 'npu' }]);
  const { answers } = FORMS.free;
  const together = answers.map(({ prompt_ids: prompt }) => greedy('intel', prompt, 12));
  expect(await Promise.all(together)).toEqual(answers.map(({ output_ids: ids }) => ids));
  // The first goes back in the provider's text, and the second goes on from its end.
  const { prompt_ids: prompt, output_ids: ids } = answers.at(-1);
  expect(await greedy('intel', [...prompt, ...ids.slice(0, 2)], 1)).toEqual([ids[2]]);
  expect(await greedy('intel', [...prompt, ...ids.slice(0, 9)], 3)).toEqual(ids.slice(9));
  expect((await status()).stages).toMatchObject([
    { provider: 'OpenVINOExecutionProvider', verified: 'itself' },
  ]);
});

test("the hub's copy is refused before its weights come, unless this PC has the device", async () => {
  const asBytes = (files: object) =>
    Object.fromEntries(
      Object.entries(files).map(([name, one]) => [
        name,
        typeof one === 'string' ? Buffer.from(one) : one,
      ]),
    );
  const foreign = await startHub(asBytes(qualcommFiles()));
  expect((await foreign.add()).error.message).toMatch(/compiled for Qualcomm's NPU, and no such/);
  expect(foreign.downloads.filter((name) => /\.(onnx|bin)/.test(name))).toEqual(['context_0.onnx']);

  const folder = await compiledBy(NPU);
  const names = fs.readdirSync(folder);
  const hub = await startHub(
    Object.fromEntries(names.map((name) => [name, fs.readFileSync(path.join(folder, name))])),
  );
  await stagecoach(hub.home, ['config', 'set', 'provider-library', NPU]);
  expect(await hub.add()).toMatchObject({ name: 'net', private: true });
  expect((await stagecoach(hub.home, ['models'])).stdout).toContain(
    'only for the device of Virtual',
  );
});

test('the window takes its folder, and shows what it is bound to', async (context) => {
  const browser = await orSkip(context, launchChromium);
  onTestFinished(() => browser.close());
  const { url, home } = await openHost({ first_start: false });
  const ui = await operate(await browser.newPage());
  await ui.page.goto(`${url}/#token=${home.identity().owner_token}`);
  await ui.open('Models');
  await ui.heading('Models').waitFor();
  await ui.drop(folderWith(qualcommFiles(), 'snapdragon'));
  await ui.heading('snapdragon').waitFor();
  await ui.page.getByText("Only for Qualcomm's NPU").waitFor();
  await ui.page.getByText(/can't run here now/).waitFor();
  await ui.button('Load').click();
  await ui.expectText(ui.page.getByRole('alert')).toMatch(/no such device.*GGUF/s);
});

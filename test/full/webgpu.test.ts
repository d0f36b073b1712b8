// WebGPU on software Vulkan: the SwiftShader that comes with Chromium.
import fs from 'node:fs';
import { beforeEach, expect, test, vi } from 'vitest';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { orSkip } from '../support/available.ts';
import { folderWith } from '../support/folders.ts';
import { makeNode, onnx, randomTensor, stockOutputs } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { askAbout, pictureOf, tinySeer } from '../support/picture-chats.ts';
import { quarters } from '../support/pictures.ts';
import { MEDIUM, REFERENCE, SHORT } from '../support/reference.ts';
import { HYBRIDS, tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { tinyLlama } from '../support/tiny-llama.ts';
import { inputsOf, statelessFiles } from '../support/tiny-stateless.ts';

const DRIVER = '/usr/lib/chromium/vk_swiftshader_icd.json';

beforeEach(async (context) => {
  await orSkip(context, () => fs.accessSync(DRIVER));
  vi.stubEnv('VK_ICD_FILENAMES', DRIVER);
  vi.stubEnv('LD_LIBRARY_PATH', '/usr/lib/chromium');
});

test("a language model with its middle stage on WebGPU gives transformers' tokens", async () => {
  const { call, greedy, status } = await openHost({ stages: 3, context: 64, parallel: 1 });
  await call('add', { source: tinyLlama(), quantize: 'none' });
  await call('load', { model: 'tiny' });
  await call('pin', { model: 'tiny', stage: 'layers 2-3', device: 'gpu' });
  expect(await greedy('tiny', SHORT.prompt_ids, 24)).toEqual(SHORT.output_ids);
  // A chunk of this prompt is too long for software Vulkan's fused attention.
  expect(await greedy('tiny', MEDIUM.prompt_ids, 8)).toEqual(MEDIUM.output_ids.slice(0, 8));
  expect((await status()).stages).toMatchObject([
    { device: 'cpu' },
    {
      device: 'gpu',
      provider: 'WebGpuExecutionProvider',
      weight_fraction_on_target: 1,
      verified: 'cpu',
    },
    { device: 'cpu' },
  ]);
});

test.each(['qwen3_5', 'lfm2'] as const)(
  "%s gives transformers' tokens on WebGPU",
  async (variant) => {
    const { call, greedy, status } = await openHost({ device: 'gpu', context: 64, parallel: 1 });
    const source = folderWith(tinyCheckpoint(HYBRIDS[variant]));
    await call('add', { source, name: 'm', quantize: 'none' });
    const [{ prompt_ids: prompt, output_ids: answer }] = REFERENCE.hybrids[variant];
    expect(await greedy('m', prompt, answer.length)).toEqual(answer);
    const [stage] = (await status()).stages;
    expect(stage).toMatchObject({ device: 'gpu', verified: 'cpu' });
    expect(Object.keys(stage.fallback_ops!).join()).not.toMatch(/Attention|Conv/);
  },
);

test('a vision tower on WebGPU, beside layers on the CPU, gives the same answer', async () => {
  const host = await openHost();
  await host.call('add', { source: tinySeer(), quantize: 'none' });
  const chat = [[pictureOf(await quarters().png().toBuffer()), 'What?']];
  const onCpu = await askAbout(host, chat);
  await host.call('pin', { model: 'tiny', stage: 'encoder', device: 'gpu' });
  // Another user shares neither the tower's output nor the prefix cache.
  const onGpu = await askAbout(host, chat, { user: 'another' });
  expect((await host.status()).stages.map(({ device }) => device).sort()).toEqual(['cpu', 'gpu']);
  expect(onGpu.logprobs).toEqual(onCpu.logprobs.map((value) => expect.closeTo(value, 2)));
});

test("doctor's int4 decoder gives the CPU's numbers on WebGPU", async () => {
  const { call } = await openHost({});
  const { checks } = (await call('doctor', {})).devices.find(({ ep }) => ep === 'webgpu')!;
  expect(checks[1]).toMatchObject({ model: 'decoder', passed: true });
  expect(checks[1].fallback_ops).not.toHaveProperty('MatMulNBits');
});

test("a vision model gives the CPU's results, and shows the operator that WebGPU lacks", async () => {
  const nodes = [
    makeNode('Conv', ['pixels', 'kernel'], ['features'], { kernel_shape: [3n, 3n] }),
    makeNode('MaxPool', ['features'], ['pooled'], { kernel_shape: [2n, 2n], strides: [2n, 2n] }),
    makeNode('Det', ['pooled'], ['summary']),
    makeNode('MatMul', ['summary', 'classes'], ['logits']),
  ];
  const weights = [randomTensor('kernel', [32, 3, 3, 3]), randomTensor('classes', [32, 10])];
  const graph = onnx(
    { pixels: ['float32', [1, 3, 8, 8]] },
    { logits: ['float32', [1, 10]] },
    nodes,
    weights.map(inlineTensor),
  );
  const { call } = await openHost({ device: 'gpu' });
  await call('add', { source: folderWith({ 'm.onnx': graph }, 'vision') });
  const inputs = [randomTensor('pixels', [1, 3, 8, 8])];
  const { outputs, stages } = await call('run', { model: 'vision', inputs });
  expect(difference(outputs, await stockOutputs(graph, inputs))).toBeLessThan(1e-4);
  expect(stages).toMatchObject([
    {
      device: 'gpu',
      // With two Transposes that the runtime adds, as WebGPU wants the channels last.
      node_counts: { WebGpuExecutionProvider: 5, CPUExecutionProvider: 1 },
      fraction_on_target: 5 / 6,
      weight_fraction_on_target: 1,
      fallback_ops: { Det: 1 },
    },
  ]);
});

test('encoders give the same outputs on WebGPU as on the CPU', async () => {
  const { call } = await openHost();
  for (const model of ['bert-sequence', 'vit-classes']) {
    await call('add', { source: folderWith(statelessFiles(model)), name: model });
    const runOn = async (device: string) => {
      await call('config_set', { key: 'device', value: device });
      const { outputs, stages } = await call('run', { model, inputs: inputsOf(model) });
      expect(stages).toMatchObject([{ device }]);
      return outputs;
    };
    expect(difference(await runOn('gpu'), await runOn('cpu')), model).toBeLessThan(1e-3);
  }
});

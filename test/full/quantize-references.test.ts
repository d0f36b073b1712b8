// Quantised copies against ONNX Runtime's own quantiser, and on Qualcomm's compiler and simulator.
import fs from 'node:fs';
import path from 'node:path';
import { expect, test, type TestContext } from 'vitest';
import { numbersIn } from '../../src/main/models/lower/edit.ts';
import { readTensorFile } from '../../src/main/models/tensor-files.ts';
import { readModelFile } from '../../src/shared/onnx/model-file.ts';
import { orSkip } from '../support/available.ts';
import { PICTURE, SENTENCES, smallCnn, stackOf, storedGraph } from '../support/calibration.ts';
import { folderWith, newFolder, ROOT } from '../support/folders.ts';
import { stockOutputs } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';
import { needsHub } from '../support/hub-models.ts';
import { difference } from '../support/in-stages.ts';
import { python } from '../support/python.ts';
import { xEliteOptions } from '../support/qualcomm.ts';
import { vendorPlugin } from '../support/vendor-plugins.ts';

const REFERENCE = path.join(ROOT, 'test/support/quantize-reference.py');

/** For each node that computes: its operator, and the type, scale and zero point of each of its inputs. */
function formOf({ node, initializer }) {
  const constant = (name: string) => initializer.find((tensor) => tensor.name === name);
  const gridOf = (name: string) => {
    const maker = node.find(({ output }) => output.includes(name));
    if (maker?.opType !== 'DequantizeLinear') return [];
    const [scale, zero] = maker.input.slice(1).map(constant);
    return [[zero.dataType, numbersIn(scale)![0].toPrecision(4), numbersIn(zero)![0]]];
  };
  return node
    .filter(({ opType }) => !opType.endsWith('uantizeLinear'))
    .map(({ opType, input }) => [opType, ...input.flatMap(gridOf)]);
}

test("a8w8 has the nodes and the grids that ONNX Runtime's quantiser gives, and no larger an error", async (context) => {
  const source = path.join(folderWith({ 'model.onnx': smallCnn() }), 'model.onnx');
  const [examples, theirs] = [stackOf(32, PICTURE), path.join(newFolder(), 'qdq.onnx')];
  const error = await orSkip(context, () => python(REFERENCE, source, examples, '8', theirs));
  const host = await openHost({ device: 'cpu' });
  await host.call('add', { source, name: 'cnn' });
  const report = await host.call('quantize', { model: 'cnn', examples: [examples] });
  expect(formOf(await storedGraph(host, report.name))).toEqual(formOf(readModelFile(theirs).graph));
  expect(report.error / Number(error)).toBeGreaterThan(0.5);
  expect(report.error / Number(error)).toBeLessThan(1.1);
});

async function onSimulator(context: TestContext) {
  const library = await orSkip(context, () => vendorPlugin('qnn'));
  const options = Object.entries(xEliteOptions(library)).map((pair) => pair.join('='));
  return openHost({
    provider_library: [library],
    provider_option: options,
    device: 'cpu',
    adapter: 'qnn',
  });
}

test("a graph that overflows float16 on Qualcomm's NPU passes its gate once it is quantised", async (context) => {
  const { call } = await onSimulator(context);
  await call('add', { source: folderWith({ 'model.onnx': smallCnn() }), name: 'cnn' });
  const examples = stackOf(16, PICTURE, 100_000);
  const [{ data }] = await readTensorFile(examples, {});
  const row = data.subarray(0, data.length / 16);
  const inputs = [{ name: 'x', dtype: 'float32' as const, shape: [1, ...PICTURE], data: row }];
  await expect(call('run', { model: 'cnn', inputs })).rejects.toMatchObject({
    code: 'numeric_gate_failed',
    remedy: expect.stringContaining('stagecoach quantize'),
  });
  for (const format of ['a8w8', 'a16w8'] as const) {
    const { name, npus } = await call('quantize', { model: 'cnn', examples: [examples], format });
    expect(npus).toMatchObject([{ refusal: null, passed: true, weight_fraction_on_target: 1 }]);
    const { outputs, stages } = await call('run', { model: name, inputs });
    expect(stages).toMatchObject([{ provider: 'QNNExecutionProvider', verified: 'cpu' }]);
    expect(difference(outputs, await stockOutputs(smallCnn(), inputs))).toBeLessThan(0.04);
  }
});

test("MiniLM, quantised from sentences, embeds on Qualcomm's NPU as the original does on the CPU", async (context) => {
  await needsHub(context);
  const { call } = await onSimulator(context);
  await call('add', { source: 'Xenova/all-MiniLM-L6-v2/onnx/model.onnx', name: 'minilm' });
  const list = path.join(newFolder(), 'sentences.txt');
  fs.writeFileSync(list, SENTENCES.join('\n'));
  const report = await call('quantize', { model: 'minilm', examples: [list] });
  expect(report).toMatchObject({ format: 'a16w8', npus: [{ refusal: null, passed: true }] });
  expect(report.npus[0].weight_fraction_on_target).toBeGreaterThan(0.95);
  const inputs = ['A cat sleeps on the warm roof'];
  const [rounded] = (await call('embed', { model: report.name, inputs })).embeddings;
  const cpu = await openHost({ device: 'cpu' });
  await cpu.call('add', { source: 'Xenova/all-MiniLM-L6-v2/onnx/model.onnx', name: 'minilm' });
  const [right] = (await cpu.call('embed', { model: 'minilm', inputs })).embeddings;
  const dot = (a: number[], b: number[]) =>
    a.reduce((sum, value, index) => sum + value * b[index], 0);
  const cosine = dot(rounded, right) / Math.sqrt(dot(rounded, rounded) * dot(right, right));
  expect(cosine).toBeGreaterThan(0.97);
});

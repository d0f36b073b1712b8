import { spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import OpenAI, { toFile } from 'openai';
import { expect, onTestFinished, test } from 'vitest';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { valuesOf } from '../../src/shared/tensor-values.ts';
import { orSkip } from '../support/available.ts';
import { linesOf, newOutput, onRuns } from '../support/batches.ts';
import { CLI, json, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { dense, randomTensor, stockOutputs } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';
import { eventually } from '../support/network.ts';
import { colourClassifier, plainPicture } from '../support/pictures.ts';
import { virtualNpu } from '../support/virtual-npu.ts';

test('the command goes on after a kill, and tells a script that peers see the inputs', async () => {
  const home = newFolder();
  await json(home, 'add', folderWith(colourClassifier()), '--name', 'colours', '--no-private');
  await json(home, 'network', 'create', '--discovery', 'off');
  const colours = ['red', 'green', 'blue'];
  const pictures = await Promise.all(
    colours.map((colour) => plainPicture(colour).png().toBuffer()),
  );
  const names = Array.from({ length: 300 }, (_, index) => `${String(index).padStart(3, '0')}.png`);
  const folder = folderWith({
    ...Object.fromEntries(names.map((name, index) => [name, pictures[index % 3]])),
    '100.png': 'no picture',
  });
  const output = newOutput();
  const words = ['batch', 'colours', folder, '--output', output, '--parameter', 'top_k=1'];
  const child = spawn(process.execPath, [CLI, ...words, '--home', home]);
  const closed = once(child, 'close');
  onTestFinished(() => void child.kill('SIGKILL'));
  let log = '';
  child.stderr.on('data', (piece) => (log += piece));
  await expect
    .poll(() => fs.existsSync(output) && linesOf(output).length > 0, {
      interval: 5,
      timeout: 60_000,
    })
    .toBe(true);
  child.kill('SIGKILL');
  await closed;
  expect(log).toMatch(/see the inputs.*--no-share/);
  expect(linesOf(output).length).toBeLessThan(300);

  const { code, stdout, stderr } = await stagecoach(home, words);
  expect([code, stdout]).toEqual([0, expect.stringMatching(/^300 of 300 done, 1 failed/)]);
  expect(stderr).toMatch(/has \d+ of the results already[^]*failed is ".*100\.png"/);
  expect(stderr).not.toMatch(/see the inputs/);
  expect(
    linesOf(output).map(({ input, result }) => [path.basename(input), result?.[0].label]),
  ).toEqual(names.map((name, index) => [name, index === 100 ? undefined : colours[index % 3]]));
  expect(await json(home, 'batches')).toMatchObject([{ state: 'done', output }]);
});

test("a batch is spread over this PC's devices", async (context) => {
  const npu = await orSkip(context, () => virtualNpu());
  const a = await openHost({ provider_library: [npu.library] });
  const graph = dense(inlineTensor(randomTensor('w', [64, 64])));
  await a.call('add', { source: folderWith({ 'm.onnx': graph }), name: 'dense' });
  const x = randomTensor('x', [1, 64]);
  const body = {
    inputs: [{ name: 'x', datatype: 'FP32', shape: x.shape, data: [...valuesOf(x)] }],
  };
  const lines = Array.from({ length: 200 }, (_, index) =>
    JSON.stringify({ custom_id: `${index}`, body }),
  );
  const devices = () => a.host.batches.summaries()[0].shares.map(({ device }) => device);
  onRuns(a, () => sleep(devices().length < 2 ? 500 : 0));

  const client = new OpenAI({ baseURL: `${a.url}/v1`, apiKey: 'unused' });
  const file = await client.files.create({
    file: await toFile(Buffer.from(lines.join('\n'))),
    purpose: 'batch',
  });
  const { id } = await client.batches.create({
    input_file_id: file.id,
    endpoint: '/v2/models/dense/infer' as '/v1/embeddings',
    completion_window: '24h',
  });
  const { output, failed } = await a.call('batch_wait', { id });
  expect([failed, ...devices().sort()]).toEqual([0, 'cpu', 'npu']);
  const [y] = await stockOutputs(graph, [x]);
  for (const { result } of linesOf(output))
    expect(result.body.outputs[0].data).toEqual(
      [...valuesOf(y)].map((value) => expect.closeTo(Number(value), 4)),
    );

  // The replica makes way for the next model.
  const { reservedBytes } = a.host.ledger;
  expect(a.host.stages.list()).toHaveLength(2);
  await a.host.routes.makeWay(
    (released) => released.length > 0 || a.host.ledger.reservedBytes < reservedBytes,
  );
  await eventually(() => a.host.stages.list()).toHaveLength(1);
  expect(a.host.routes.has('dense')).toBe(true);
});

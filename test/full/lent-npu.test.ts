// A lender's limits, where a provider compiles its graphs.
import fs from 'node:fs';
import path from 'node:path';
import { beforeEach, expect, test } from 'vitest';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { sum } from '../../src/shared/lists.ts';
import { KIB } from '../../src/shared/sizes.ts';
import { orSkip } from '../support/available.ts';
import { folderWith } from '../support/folders.ts';
import { dense, randomTensor, stockOutputs } from '../support/graphs.ts';
import { openHost, openLender } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { eventually } from '../support/network.ts';
import { virtualNpu, type NpuPlan } from '../support/virtual-npu.ts';

beforeEach(async (context) => void (await orSkip(context, () => virtualNpu())));

async function lentNpu(plan: NpuPlan, flags: object) {
  const npu = virtualNpu(plan);
  const a = await openHost({ memory: '1m' });
  const b = await openLender(a, { device: 'npu', provider_library: [npu.library], ...flags });
  await eventually(() => a.host.network.peers()[0]?.devices).toHaveLength(2);
  const run = async (name: string, rows: number) => {
    const graph = dense(inlineTensor(randomTensor('w', [64, 64], name.charCodeAt(0))));
    const source = folderWith({ 'm.onnx': graph });
    if (!a.host.store.has(name)) await a.call('add', { source, name, private: false });
    const inputs = [randomTensor('x', [rows, 64])];
    const { outputs, stages } = await a.call('run', { model: name, inputs });
    expect(difference(outputs, await stockOutputs(graph, inputs))).toBeLessThan(1e-5);
    return stages[0];
  };
  const bytesIn = (folder: string) =>
    sum(
      fs
        .readdirSync(b.home.path(folder), { recursive: true, withFileTypes: true })
        .filter((entry) => entry.isFile())
        .map((entry) => fs.statSync(path.join(entry.parentPath, entry.name)).size),
    );
  return { a, b, npu, run, bytesIn };
}

test('what is compiled for peers counts in `lend_disk`, and goes with its model', async () => {
  const { a, b, npu, run, bytesIn } = await lentNpu({}, { lend_disk: '75KiB' });
  for (const rows of [1, 2, 3]) {
    expect(await run('x', rows)).toMatchObject({ device: 'npu' });
    expect(bytesIn('compiled')).toBeGreaterThan(16 * KIB);
    const storedBytes = bytesIn('blobs') + bytesIn('compiled');
    expect(b.host.lending.status().disk_bytes).toBeGreaterThanOrEqual(storedBytes);
    expect(storedBytes).toBeLessThanOrEqual(75 * KIB);
  }
  expect(npu.compiles()).toBe(3);
  await a.call('unload', { model: 'x' });
  await b.call('config_set', { key: 'lend_disk', value: '0' });
  await eventually(() => bytesIn('blobs') + bytesIn('compiled')).toBe(0);

  await b.call('config_set', { key: 'lend_disk', value: '20KiB' });
  expect(await run('y', 1)).toMatchObject({ device: 'npu' });
  expect(bytesIn('compiled')).toBe(0);
});

test('a compile that takes more memory than was guessed gets it, and gives it back', async () => {
  const { b, run } = await lentNpu({ compile_mib: 2800 }, {});
  expect(await run('x', 1)).toMatchObject({ device: 'npu' });
  const { pid } = b.host.stages.list()[0].figures();
  const [, limit] = /data size\s+(\d+)/.exec(fs.readFileSync(`/proc/${pid}/limits`, 'utf8'))!;
  expect(Number(limit)).toBeLessThan(900 * 2 ** 20);
});

test('a compile that takes too long ends', async () => {
  const { run } = await lentNpu({ compile_delay_ms: 100_000 }, { lend_run_seconds: 5 });
  await expect(run('x', 1)).rejects.toThrow(/took over 5 s/);
});

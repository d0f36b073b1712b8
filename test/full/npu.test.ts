// The host's side of an NPU, against a plugin provider that declares a virtual one.
import fs from 'node:fs';
import path from 'node:path';
import { zipSync } from 'fflate';
import { beforeEach, describe, expect, test } from 'vitest';
import { estimateBytes } from '../../src/main/machine/estimate.ts';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { totalOf } from '../../src/shared/memory.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { encodeNpy } from '../../src/shared/tensor-saving.ts';
import { orSkip } from '../support/available.ts';
import { json, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { dense, makeNode, onnx, randomTensor, stockOutputs, WEIGHT, X } from '../support/graphs.ts';
import { openHost, openLender } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { eventually, requester } from '../support/network.ts';
import { LONG, REFERENCE } from '../support/reference.ts';
import { HYBRIDS, tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { tinyLlama } from '../support/tiny-llama.ts';
import { VIRTUAL_NPU_PROVIDER, virtualNpu, type NpuPlan } from '../support/virtual-npu.ts';
import { catalogLibrary } from '../support/windows-libraries.ts';

beforeEach(async (context) => void (await orSkip(context, () => virtualNpu())));

async function withNpu(plan: NpuPlan, flags: object, graph = dense()) {
  const npu = virtualNpu(plan);
  const host = await openHost({ provider_library: [npu.library], ...flags });
  await host.call('add', { source: folderWith({ 'm.onnx': graph }, 'm') });
  /** The stage, after a run whose outputs are checked. */
  const run = async (input = X) => {
    const { outputs, stages } = await host.call('run', { model: 'm', inputs: [input] });
    expect(difference(outputs, await stockOutputs(graph, [input]))).toBeLessThan(1e-5);
    return stages[0];
  };
  return { ...host, npu, run, unload: () => host.call('unload', { model: 'm' }) };
}

test('a stage is admitted, and what was compiled is used again until the driver changes', async () => {
  const { run, unload, npu, status, call, home } = await withNpu(
    { compile_mib: 600 },
    { device: 'npu' },
  );
  const admitted = {
    device: 'npu',
    provider: VIRTUAL_NPU_PROVIDER,
    node_counts: { [VIRTUAL_NPU_PROVIDER]: 2 },
    fraction_on_target: 1,
    weight_fraction_on_target: 1,
    verified: 'cpu',
    rewrites: expect.arrayContaining(['fixed shapes']),
  };
  expect(await run()).toMatchObject(admitted);
  const { memory, hardware } = await status();
  expect(hardware!.devices).toContainEqual(
    expect.objectContaining({
      type: 'npu',
      vendor: 'Stagecoach',
      name: 'Virtual NPU',
      driver: '1.0',
      shared_memory: true,
    }),
  );
  expect(memory.reservations).toMatchObject([{ device: 'npu', items: { compile_bytes: 0 } }]);
  expect(memory.limits).toContainEqual(
    expect.objectContaining({ device: 'npu', reserved_bytes: memory.reserved_bytes }),
  );

  const countsAfter = async (plan: NpuPlan) => {
    await unload();
    npu.set(plan);
    expect(await run()).toMatchObject(admitted);
    return [npu.compiles(), npu.reuses(), npu.refusals()];
  };
  // The compile's measured peak is what the next load must have room for.
  await unload();
  await call('config_set', { key: 'npu_memory', value: 600 * MIB });
  await expect(run()).rejects.toMatchObject({
    code: 'budget_exceeds_device',
    remedy: expect.stringContaining('--npu-memory'),
  });
  await call('config_set', { key: 'npu_memory', value: null });
  expect(await countsAfter({})).toEqual([1, 1, 0]);
  expect(await countsAfter({ driver: 2 })).toEqual([2, 1, 0]);
  expect(await countsAfter({ driver: 2, hidden_driver: 3 })).toEqual([3, 1, 1]);

  await call('remove', { model: 'm' });
  expect(fs.readdirSync(home.path('compiled'))).toEqual([]);
});

test('each fault is refused by its code on a named device, and is kept', async () => {
  const { run, npu, status } = await withNpu({}, { device: 'npu' });
  for (const [plan, code, message] of [
    [
      { decline: true },
      'execution_provider_declined_graph',
      /takes 0% of the stage. At least 50% is needed.*1 MatMul/,
    ],
    [
      { wrong_numbers: true },
      'numeric_gate_failed',
      /"y" is off by [\d.,]+% of its largest value. Up to 1% is allowed/,
    ],
    [
      { crash_on_compile: true },
      'no_runnable_device',
      /could not run the graph. The worker \d+ was ended by SIG/,
    ],
  ] as const) {
    npu.set(plan);
    const refusal = {
      code,
      message: expect.stringMatching(message),
      remedy: expect.stringMatching(/another device/),
    };
    await expect(run()).rejects.toMatchObject(refusal);
    expect(await status()).toMatchObject({
      stages: [],
      memory: { reserved_bytes: 0 },
      models: [{ refusals: [{ ...refusal, stage: 'graph', device: 'npu' }] }],
    });
  }
});

test('a partial placement is judged by weight, against a threshold that the owner can pin', async () => {
  const nodes = [
    makeNode('MatMul', ['x', 'w'], ['a']),
    makeNode('Sin', ['a'], ['b']),
    makeNode('Sin', ['b'], ['c']),
    makeNode('Einsum', ['c', 'v'], ['y'], { equation: 0n }),
  ];
  Object.assign(nodes[3].attribute[0], { type: 3, i: undefined, s: Buffer.from('ij,jk->ik') });
  for (const node of nodes) node.name = '';
  const weights = [WEIGHT, randomTensor('v', [64, 16])].map(inlineTensor);
  const graph = onnx(
    { x: ['float32', ['rows', 64]] },
    { y: ['float32', ['rows', 16]] },
    nodes,
    weights,
  );
  const { run, home } = await withNpu({}, {}, graph);
  await json(home.folder, 'pin', 'm', 'npu');
  expect(await run()).toMatchObject({
    device: 'npu',
    fraction_on_target: 0.25,
    weight_fraction_on_target: 0.8,
    fallback_ops: { Sin: 2, Einsum: 1 },
  });
  await json(home.folder, 'pin', 'm', 'npu', '--min-fraction', '0.9');
  await expect(run()).rejects.toMatchObject({ code: 'execution_provider_declined_graph' });
});

describe('auto', () => {
  test('takes the faster device, and does not time them again', async () => {
    const { run, unload, npu } = await withNpu({ run_delay_ms: 300 }, {});
    expect(await run()).toMatchObject({ device: 'cpu', refusals: [] });
    const runs = npu.runs();
    expect(runs).toBeGreaterThan(1);
    await unload();
    expect(await run()).toMatchObject({ device: 'cpu' });
    expect(npu.runs()).toBe(runs);
  });

  test('remembers a refusal over a restart, until the driver changes', async () => {
    const { run, npu, close, home } = await withNpu({ wrong_numbers: true }, {});
    const refused = { device: 'cpu', refusals: [{ device: 'npu', code: 'numeric_gate_failed' }] };
    expect(await run()).toMatchObject(refused);
    await close();
    const { call } = await openHost({ provider_library: [npu.library] }, { home });
    const stage = async () => (await call('run', { model: 'm', inputs: [X] })).stages[0];
    expect(await stage()).toMatchObject(refused);
    expect(npu.compiles()).toBe(1);
    npu.set({ driver: 2 });
    await call('devices', { refresh: true });
    // With no room on the CPU, a sound NPU wins whatever its speed.
    await call('config_set', { key: 'cpu_memory', value: 0 });
    expect(await stage()).toMatchObject({ device: 'npu' });
  });
});

function stageGraph(stage: object) {
  const edges = [
    { from: 'input.x', to: 'only.x' },
    { from: 'only.y', to: 'output.y' },
  ];
  return folderWith({
    'm.onnx': dense(),
    'stagecoach.json': {
      version: 1,
      name: 'm',
      stages: { only: { graph: 'm.onnx', ...stage } },
      edges,
    },
  });
}

test("the manifest's shape is compiled first, others as they come, and the rest run on the next device", async () => {
  const { run, npu, call, status } = await withNpu({}, {});
  await call('add', {
    source: stageGraph({ devices: ['npu', 'cpu'], shapes: { rows: 3 } }),
    name: 'm',
  });
  await call('load', { model: 'm' });
  for (const rows of [3, 1, 2, 1, 4, 5]) await run(randomTensor('x', [rows, 64]));
  expect(npu.compiles()).toBe(3);
  const { stages, memory } = await status();
  expect(stages.map(({ device, runs }) => [device, runs])).toEqual([
    ['npu', 1],
    ['npu', 2],
    ['npu', 1],
    ['cpu', 2],
  ]);
  expect(memory.reservations).toHaveLength(4);
  await call('unload', { model: 'm' });
  expect((await status()).memory.reserved_bytes).toBe(0);
});

test("a loan makes way for the owner's stage on the NPU, and for its variant", async () => {
  const requester = await openHost({ memory: '1m' });
  const { call, status } = await openLender(requester, {
    provider_library: [virtualNpu().library],
  });
  await requester.call('add', {
    source: stageGraph({ devices: ['cpu'] }),
    name: 'theirs',
    private: false,
  });
  await call('add', { source: stageGraph({ devices: ['npu', 'cpu'] }) });
  // Each limit holds the owner's stages on the NPU, and the loan only if the newest is on the CPU.
  for (const [rows, limit] of [
    [1, '580m'],
    [2, '1090m'],
  ] as const) {
    await call('config_set', { key: 'memory', value: limit });
    await expect
      .poll(() => requester.call('run', { model: 'theirs', inputs: [X] }), { timeout: 60_000 })
      .toBeDefined();
    expect((await status()).stages).toContainEqual(expect.objectContaining({ lent: true }));
    await call('run', { model: 'm', inputs: [randomTensor('x', [rows, 64])] });
    expect((await status()).stages).toMatchObject(Array(rows).fill({ device: 'npu', lent: false }));
  }
});

test.each([{ lose_at_run: 3 }, { crash_at_run: 3 }])(
  'with %j, the request pauses and the stage moves on',
  async (plan) => {
    const { run, call } = await withNpu(plan, {});
    await call('add', { source: stageGraph({ devices: ['npu', 'cpu'] }), name: 'm' });
    expect(await run()).toMatchObject({ device: 'npu' });
    expect(await run()).toMatchObject({ device: 'cpu' });
    expect((await call('models', {}))[0].refusals).toMatchObject([{ code: 'device_lost' }]);
  },
);

test("a decoder gives transformers' tokens, also when the device is lost on the way", async () => {
  const { npu, call, greedy, status } = await withNpu(
    {},
    { device: 'npu', context: 512, parallel: 1 },
  );
  await call('add', { source: tinyLlama(), quantize: 'none' });
  await call('load', { model: 'tiny' });
  const gateRuns = npu.runs();
  expect(await greedy('tiny', LONG.prompt_ids, 24)).toEqual(LONG.output_ids);
  const [{ device, weight_fraction_on_target: fraction }] = (await status()).stages;
  expect([device, fraction! > 0.8]).toEqual(['npu', true]);

  await call('unload', { model: 'tiny' });
  npu.set({ lose_at_run: gateRuns + Math.round(0.8 * (npu.runs() - gateRuns)) });
  const [{ pid }] = (await call('load', { model: 'tiny' })).stages;
  npu.set({});
  expect(await greedy('tiny', LONG.prompt_ids, 24)).toEqual(LONG.output_ids);
  expect((await status()).stages).toMatchObject([
    { device: 'npu', pid: expect.toSatisfy((other) => other !== pid) },
  ]);
});

test.each(['qwen3_5', 'lfm2'] as const)("%s gives transformers' tokens", async (variant) => {
  const { call, greedy, status } = await withNpu({}, { device: 'npu', context: 512, parallel: 1 });
  const source = folderWith(tinyCheckpoint(HYBRIDS[variant]));
  await call('add', { source, name: 'hybrid', quantize: 'none' });
  const { prompt_ids: prompt, output_ids: answer } = REFERENCE.hybrids[variant].at(-1)!;
  expect(await greedy('hybrid', prompt, answer.length)).toEqual(answer);
  expect((await status()).stages).toMatchObject([{ device: 'npu', verified: 'cpu' }]);
});

test("a lender's NPU passes the spot check of a requester's CPU", async () => {
  const a = await requester({ spot_check: 100, context: 512, parallel: 1 });
  await openLender(a, { device: 'npu', provider_library: [virtualNpu().library] });
  await eventually(() => a.host.network.peers()[0].devices).toHaveLength(2);
  expect(await a.greedy('tiny', LONG.prompt_ids, 24)).toEqual(LONG.output_ids);
  await eventually(() => a.status()).toMatchObject({
    routes: [{ stages: [{ device: 'cpu' }, { device: 'npu' }, { device: 'cpu' }] }],
    peers: [{ checks_passed: 1, ban: null }],
  });
});

test("layers that fit on neither of a lender's devices are spread over both", async () => {
  const a = await requester({ max_layers: 0, context: 1024, parallel: 64 });
  const { manifest } = await a.host.store.model('tiny');
  const cpuBytes = estimateBytes(manifest, { start: 1, end: 5, context: 1024, slots: 64 });
  const b = await openLender(a, {
    cpu_memory: String(cpuBytes + MIB),
    provider_library: [virtualNpu().library],
  });
  const [npu] = (await b.call('devices', {})).devices.filter(({ type }) => type === 'npu');
  const part = { start: 1, end: 4, context: 1024, slots: 64 };
  const spec = b.host.stages.specFor(await a.host.store.model('tiny'), part, {}, { name: 'a' });
  await b.call('config_set', {
    key: 'npu_memory',
    value: String(totalOf(spec.chargeOn(npu).items) + MIB),
  });
  expect(await a.greedy('tiny', LONG.prompt_ids, 24)).toEqual(LONG.output_ids);
  expect((await b.status()).stages.map(({ device }) => device).sort()).toEqual(['cpu', 'npu']);
});

test('a precompiled graph is checked against its example outputs, or shown as unverified', async () => {
  const { run, call, home } = await withNpu({}, { device: 'npu' });
  await run();
  const compiled = fs
    .readdirSync(home.path('compiled'), { recursive: true, encoding: 'utf8' })
    .find((file) => file.endsWith('.onnx'))!;
  const graph = fs.readFileSync(home.path('compiled', compiled));
  const [y] = await stockOutputs(dense(), [X]);
  const add = (example?: typeof y) => {
    const folder = stageGraph(
      example ? { example_inputs: 'in.npz', example_outputs: 'out.npz' } : {},
    );
    fs.writeFileSync(path.join(folder, 'm.onnx'), graph);
    for (const [file, tensor] of [
      ['in.npz', X],
      ['out.npz', example ?? y],
    ] as const) {
      fs.writeFileSync(
        path.join(folder, file),
        zipSync({ [`${tensor.name}.npy`]: Buffer.concat(encodeNpy(tensor)) }),
      );
    }
    return call('add', { source: folder, name: 'm' });
  };
  await add();
  expect(await run()).toMatchObject({ device: 'npu', verified: 'unverified' });
  await add(y);
  expect(await run()).toMatchObject({ device: 'npu', verified: 'example' });
  await add(randomTensor('y', [2, 64]));
  await expect(run()).rejects.toMatchObject({ code: 'numeric_gate_failed' });
});

test('doctor tests each device, and a library that crashes costs only itself', async () => {
  const [wrong, crashing] = [
    virtualNpu({ wrong_numbers: true }),
    virtualNpu({ crash_on_load: true }),
  ];
  const home = newFolder();
  const report = await json(
    home,
    'doctor',
    '--provider-library',
    crashing.library,
    '--provider-library',
    wrong.library,
  );
  const measured = {
    passed: true,
    error: expect.any(Number),
    run_ms: expect.any(Number),
    peak_rss_bytes: expect.any(Number),
  };
  expect(report).toMatchObject({
    devices: [
      {
        type: 'cpu',
        checks: [
          { model: 'graph', ...measured },
          { model: 'decoder', ...measured },
        ],
      },
      {
        type: 'npu',
        checks: [
          { passed: false, refusal: { code: 'numeric_gate_failed' }, fallback_ops: { Conv: 1 } },
          { passed: false },
        ],
      },
    ],
    problems: [{ source: crashing.library, code: 'worker_failed' }],
  });
  expect(fs.readFileSync(path.join(home, 'doctor.txt'), 'utf8')).toMatch(
    /Virtual NPU.*REFUSED \(numeric_gate_failed\)/s,
  );
  expect(fs.readdirSync(path.join(home, 'blobs'))).toEqual([]);
});

test("the catalog's provider is fetched only when the owner asks, and runs stages after an update too", async () => {
  const [first, updated] = [virtualNpu().library, virtualNpu().library];
  const catalog = catalogLibrary([{ name: VIRTUAL_NPU_PROVIDER, library: first, stepMs: 300 }]);
  const home = newFolder();
  const command = (...words: string[]) =>
    stagecoach(home, words, { env: { STAGECOACH_WINDOWS_ML: catalog.library } });
  expect((await command('devices')).stdout).toContain(`${VIRTUAL_NPU_PROVIDER} can be installed`);
  expect(catalog.downloads()).toBe(0);
  const { stdout, stderr } = await command('devices', 'install', 'virtualnpu');
  expect([stdout, stderr]).toEqual([
    expect.stringContaining('NPU  Virtual NPU'),
    expect.stringMatching(/Installing .*: (25|50|75)%/),
  ]);
  await command('add', folderWith({ 'm.onnx': dense() }, 'm'));
  await command('config', 'set', 'device', 'npu');
  catalog.move(first, updated);
  expect(JSON.parse((await command('load', 'm', '--json')).stdout).stages).toMatchObject([
    { device: 'npu' },
  ]);
  expect(catalog.downloads()).toBe(1);
});

// A first compile for the virtual NPU, which is made slow, goes on while the CPU answers.
import fs from 'node:fs';
import path from 'node:path';
import { beforeEach, expect, test, vi } from 'vitest';
import { SESSION_LIFETIME_MS } from '../../src/main/host/shard/shard.ts';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import type { Part } from '../../src/main/models/part.ts';
import type { Progress } from '../../src/shared/status.ts';
import { orSkip } from '../support/available.ts';
import { json, stagecoach } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import {
  dense,
  makeNode,
  npuFirst,
  onnx,
  randomTensor,
  stockOutputs,
  X,
} from '../support/graphs.ts';
import { homeWithTiny, openHost, openLender, type TestHost } from '../support/host.ts';
import { difference } from '../support/in-stages.ts';
import { LONG } from '../support/reference.ts';
import { virtualNpu, type NpuPlan } from '../support/virtual-npu.ts';

beforeEach(async (context) => void (await orSkip(context, () => virtualNpu())));

/** No test waits this long, so whatever answers has not waited for the compile. */
const ENDLESS = { compile_delay_ms: 1_000_000 };
const SLOW = { compile_delay_ms: 1_000 };
const IMPATIENT = { quickCompileMs: 100 };
const LIMIT = { timeout: 90_000 };

/** The devices of a host's stages, and what it is compiling. */
function watching({ status }: TestHost) {
  return expect.poll(async () => {
    const { stages, compiles } = await status();
    return { devices: stages.map(({ device }) => device), compiles };
  }, LIMIT);
}

async function withGraph(plan: NpuPlan, flags = {}, options: Parameters<typeof openHost>[1] = {}) {
  const npu = virtualNpu(plan);
  const host = await openHost(
    { provider_library: [npu.library], ...flags },
    { waits: IMPATIENT, ...options },
  );
  await host.call('add', { source: npuFirst() });
  /** The device, after a run whose outputs are checked. */
  const run = async (input = X) => {
    const { outputs, stages } = await host.call('run', { model: 'm', inputs: [input] });
    expect(difference(outputs, await stockOutputs(dense(), [input]))).toBeLessThan(1e-5);
    return stages[0].device;
  };
  return { ...host, npu, run };
}

const COMPILING = {
  model: 'm',
  devices: ['npu'],
  state: 'running',
  progress: { text: 'Compiling m for Virtual NPU' },
};

test('the CPU answers during a compile, which every face shows and an unload ends', async () => {
  const host = await withGraph(ENDLESS);
  expect(await host.run()).toBe('cpu');
  await watching(host).toMatchObject({ devices: ['cpu'], compiles: [COMPILING] });
  expect(await host.run()).toBe('cpu');
  for (const words of [['status'], ['load', 'm']])
    expect((await stagecoach(host.home.folder, words)).stdout).toContain(
      'In the background: Compiling m for Virtual NPU',
    );
  await host.call('unload', { model: 'm' });
  expect(await host.status()).toMatchObject({
    compiles: [],
    memory: { reserved_bytes: 0 },
    models: [{ refusals: [] }],
  });
});

test("releasing a compile's memory ends it, and leaves the model loaded and kept", async () => {
  const host = await withGraph(ENDLESS);
  await host.call('load', { model: 'm', keep: true });
  await watching(host).toMatchObject({ compiles: [COMPILING] });
  const { id } = (await host.status()).memory.reservations.find(({ device }) => device === 'npu')!;
  await host.call('release', { reservation: id });
  expect(await host.status()).toMatchObject({
    compiles: [],
    models: [{ kept: true }],
    memory: { reservations: [{ device: 'cpu' }] },
  });
});

test('the stage moves when it is compiled, and the next load goes straight there', async () => {
  const host = await withGraph(SLOW);
  const { run, call, status, npu } = host;
  expect(await run()).toBe('cpu');
  await watching(host).toEqual({ devices: ['npu'], compiles: [] });
  expect(await run()).toBe('npu');
  await expect
    .poll(async () => (await status()).memory.reservations)
    .toMatchObject([{ device: 'npu' }]);

  const compiles = npu.compiles();
  await call('unload', { model: 'm' });
  expect([await run(), npu.compiles()]).toEqual(['npu', compiles]);

  const other = randomTensor('x', [5, 64]);
  await run(other);
  await watching(host).toEqual({ devices: ['npu', 'npu'], compiles: [] });
  await run(other);
  expect((await status()).stages.map(({ runs }) => runs)).toEqual([1, 1]);
});

test('a device that fails in the background is refused, and the CPU goes on', async () => {
  const host = await withGraph({ ...SLOW, wrong_numbers: true });
  const { stages } = await host.call('run', { model: 'm', inputs: [X] });
  expect(stages).toMatchObject([{ device: 'cpu', refusals: [] }]);
  await watching(host).toEqual({ devices: ['cpu'], compiles: [] });
  expect((await host.status()).stages).toMatchObject([
    { pid: stages[0].pid, refusals: [{ device: 'npu', code: 'numeric_gate_failed' }] },
  ]);
});

test('a compile gives its memory back when asked, outlasts an idle model, and starts again', async () => {
  const host = await withGraph(ENDLESS);
  const { run, call, status, npu } = host;
  await run();
  await watching(host).toMatchObject({ compiles: [COMPILING] });
  const { reservations } = (await status()).memory;
  await call('config_set', {
    key: 'memory',
    value: Math.max(...reservations.map(({ bytes }) => bytes)),
  });
  await watching(host).toMatchObject({
    devices: ['cpu'],
    compiles: [{ state: 'waiting', progress: { text: expect.stringMatching(/of memory/) } }],
  });
  expect(await run()).toBe('cpu');
  npu.set(SLOW);
  await host.host.routes.unloadUnused(0);
  await watching(host).toEqual({ devices: [], compiles: [] });
  expect(await run()).toBe('npu');
});

test('a compile that was stopped leaves nothing behind once the next has begun', async () => {
  const host = await withGraph(ENDLESS);
  const entries = () =>
    fs
      .readdirSync(host.home.path('compiled'), { recursive: true, encoding: 'utf8' })
      .filter((name) => name.split(path.sep).length === 4);
  await host.run();
  await expect.poll(host.npu.compiles, LIMIT).toBeGreaterThan(0);
  await host.call('unload', { model: 'm' });
  expect(entries()).not.toEqual([]);
  host.npu.set({});
  await host.run();
  await watching(host).toEqual({ devices: ['npu'], compiles: [] });
  expect(entries()).toHaveLength(1);
});

test('a command without a host answers on the CPU, and its `load` waits for the compile', async () => {
  const home = newFolder();
  const npu = virtualNpu(ENDLESS);
  await json(home, 'config', 'set', 'provider_library', npu.library);
  await json(home, 'add', npuFirst());
  const input = folderWith({ 'x.json': [Array(64).fill(1)] });
  const words = ['run', 'm', '--input', `${input}/x.json`, '--output', newFolder(), '--json'];
  const first = await stagecoach(home, words);
  expect(JSON.parse(first.stdout).stages).toMatchObject([{ device: 'cpu' }]);
  expect(first.stderr).toContain('"stagecoach load m" does that');

  npu.set({ compile_delay_ms: 3_000 });
  const loaded = await stagecoach(home, ['load', 'm', '--json']);
  expect(loaded.stderr).toContain('Compiling m for Virtual NPU');
  expect(JSON.parse(loaded.stdout)).toMatchObject({ stages: [{ device: 'npu' }], compiles: [] });
  expect(JSON.parse((await stagecoach(home, words)).stdout).stages).toMatchObject([
    { device: 'npu' },
  ]);
});

/** With more weights than a request ever waits for. */
async function withLargeGraph(plan: NpuPlan, flags = {}) {
  const npu = virtualNpu(plan);
  const host = await openHost({ provider_library: [npu.library], device: 'npu', ...flags });
  const weight = inlineTensor(randomTensor('w', [64, 270_000]));
  const product = [makeNode('MatMul', ['x', 'w'], ['y'])];
  const ports = [{ x: ['float32', [1, 64]] }, { y: ['float32', [1, 270_000]] }] as const;
  await host.call('add', {
    source: folderWith({ 'm.onnx': onnx(...ports, product, [weight]) }, 'm'),
  });
  const inputs = [randomTensor('x', [1, 64])];
  const run = async () => (await host.call('run', { model: 'm', inputs })).stages[0].device;
  return { ...host, npu, run };
}

test("the CPU answers during a named device's long compile, which a load waits for", async () => {
  const { run, call } = await withLargeGraph(SLOW);
  expect(await run()).toBe('cpu');
  expect(await call('load', { model: 'm' })).toMatchObject({
    stages: [{ device: 'npu' }],
    compiles: [],
  });
});

test('if the named device then refuses the stage, the CPU does not go on', async () => {
  const { run, call, npu } = await withLargeGraph({ ...SLOW, wrong_numbers: true });
  const refusal = { code: 'numeric_gate_failed' };
  await expect(call('load', { model: 'm' })).rejects.toMatchObject(refusal);
  expect(npu.compiles()).toBe(1);
  await expect(run()).rejects.toMatchObject(refusal);
});

test('with no memory for the CPU, it does not stand in for a named device', async () => {
  expect(await (await withLargeGraph({}, { cpu_memory: '0' })).run()).toBe('npu');
});

test("a named device's compile of a small stage is waited for, with progress, beyond the deadline of other calls", async () => {
  const { call } = await withGraph(
    { compile_delay_ms: 6_000 },
    { device: 'npu' },
    { waits: { ...IMPATIENT, callMs: 5_000 } },
  );
  const steps: Progress[] = [];
  const { stages } = await call(
    'load',
    { model: 'm' },
    { onEvent: (event) => event.type === 'progress' && steps.push(event.progress) },
  );
  expect(stages).toMatchObject([{ device: 'npu' }]);
  expect(steps).toContainEqual(expect.objectContaining(COMPILING.progress));
});

test('where the CPU has no room, the request waits for the compile', async () => {
  const { run } = await withGraph(SLOW, { cpu_memory: '0' });
  expect(await run()).toBe('npu');
});

test('a compile that never ends is given up, and is not remembered', async () => {
  const host = await withGraph(ENDLESS, {}, { waits: { ...IMPATIENT, compileMs: 3_000 } });
  await host.run();
  await watching(host).toEqual({ devices: ['cpu'], compiles: [] });
  expect((await host.status()).models).toMatchObject([{ refusals: [] }]);
});

test("the first release's refusal for slowness is forgotten, and its others are kept", async () => {
  const npu = virtualNpu({ wrong_numbers: true });
  const flags = { provider_library: [npu.library] };
  const waits = { quickCompileMs: 60_000 };
  const { call, home, close } = await openHost(flags, { waits });
  await call('add', { source: folderWith({ 'm.onnx': dense() }, 'm') });
  await call('load', { model: 'm' });
  await close();
  const file = home.path('findings.json');
  const refusalsWith = async (change: object) => {
    const withChange = (key: string, value: object) =>
      key === 'refusal' ? { ...value, ...change } : value;
    fs.writeFileSync(file, JSON.stringify(JSON.parse(fs.readFileSync(file, 'utf8'), withChange)));
    const next = await openHost(flags, { home, waits });
    const [{ refusals }] = await next.call('models', {});
    const before = npu.runs();
    await next.call('load', { model: 'm' });
    await next.close();
    return { refusals: refusals.length, wasTried: npu.runs() > before };
  };
  expect(await refusalsWith({})).toEqual({ refusals: 1, wasTried: false });
  const message =
    'The NPU (VirtualNpuExecutionProvider) could not run the graph. The worker 4242 was stopped. No reply to "load" came within 300 s.';
  expect(await refusalsWith({ code: 'no_runnable_device', message })).toEqual({
    refusals: 0,
    wasTried: true,
  });
});

test("a lender's CPU answers during its compile, which ends with the loan", async () => {
  const requester = await openHost({ memory: '1m' });
  const flags = { provider_library: [virtualNpu(ENDLESS).library] };
  const lender = await openLender(requester, flags, { waits: IMPATIENT });
  await requester.call('add', { source: npuFirst(), private: false });
  await expect
    .poll(() => requester.call('run', { model: 'm', inputs: [X] }), LIMIT)
    .toMatchObject({ stages: [{ device: 'cpu', peer: { name: 'lender' } }] });
  await watching(lender).toMatchObject({ compiles: [{ state: 'running', lent: true }] });
  await lender.call('pause', { minutes: 1 });
  await expect
    .poll(lender.status, LIMIT)
    .toMatchObject({ compiles: [], memory: { reserved_bytes: 0 } });
});

test('a lent stage moves in a pause after its compile', async () => {
  const requester = await openHost({ memory: '1m' });
  const flags = { provider_library: [virtualNpu(SLOW).library] };
  const lender = await openLender(requester, flags, { waits: IMPATIENT });
  await requester.call('add', { source: npuFirst(), private: false });
  const run = () => expect.poll(() => requester.call('run', { model: 'm', inputs: [X] }), LIMIT);
  await run().toMatchObject({ stages: [{ device: 'cpu' }] });
  await watching(lender).toEqual({ devices: [], compiles: [] });
  const { outputs, stages } = await requester.call('run', { model: 'm', inputs: [X] });
  expect(stages).toMatchObject([{ device: 'npu', peer: { name: 'lender' } }]);
  expect(difference(outputs, await stockOutputs(dense(), [X]))).toBeLessThan(1e-5);
});

/** The virtual NPU computes on the CPU, and more slowly, so it wins only by times that are known already. */
async function letNpuWin({ host }: TestHost, part: Part) {
  await host.hardware.list();
  const spec = host.stages.specFor(await host.store.model('tiny'), part);
  for (const device of host.hardware.devices)
    spec.note(device, { run_ms: device.type === 'npu' ? 1 : 100 });
}

test('a shard moves after its compile, once it has no session left', async () => {
  const library = virtualNpu({ compile_delay_ms: 200 }).library;
  const flags = { provider_library: [library], context: 64, parallel: 1 };
  const host = await openHost(flags, { home: await homeWithTiny(), waits: IMPATIENT });
  await letNpuWin(host, { start: 2, end: 3, context: 64, slots: 1 });
  await host.call('config_set', { key: 'shard', value: 'tiny:1-1' });
  const keeper = host.host.shard;
  const { shard } = await keeper.load();
  const session = { client: 'a', name: 's', starts: true };
  const hidden = new Float32Array(shard.model.manifest.hidden_size).fill(1);
  await shard.forward(session, hidden, (result) => result, new AbortController().signal);
  await watching(host).toEqual({ devices: ['cpu'], compiles: [] });
  await keeper.tend();
  expect(keeper.loaded).toBe(shard);

  const later = vi
    .spyOn(performance, 'now')
    .mockReturnValue(performance.now() + SESSION_LIFETIME_MS);
  const expiring = shard.expireSessions();
  later.mockRestore();
  await expiring;
  await keeper.tend();
  await watching(host).toEqual({ devices: ['npu'], compiles: [] });
});

test("a decoder moves under answers that never pause, and each has transformers' tokens", async () => {
  const flags = {
    provider_library: [virtualNpu({ compile_delay_ms: 300 }).library],
    context: 512,
    parallel: 2,
  };
  const host = await openHost(flags, { home: await homeWithTiny(), waits: IMPATIENT });
  const { blocks } = (await host.host.store.model('tiny')).manifest;
  await letNpuWin(host, { start: 0, end: blocks.length, context: 512, slots: 2 });

  const devices = new Set<string>();
  const keepAsking = async () => {
    while (!devices.has('npu')) {
      const body = {
        model: 'tiny',
        input_ids: LONG.prompt_ids,
        max_tokens: 24,
        temperature: 0,
        ignore_eos: true,
      };
      const { output_ids: tokens, route } = await host.call('chat', body);
      expect(tokens).toEqual(LONG.output_ids);
      if (route[0]) devices.add(route[0].device);
    }
  };
  await Promise.all([keepAsking(), keepAsking(), keepAsking()]);
  expect([...devices]).toEqual(['cpu', 'npu']);
  expect(await host.greedy('tiny', LONG.prompt_ids, 24)).toEqual(LONG.output_ids);
  await watching(host).toEqual({ devices: ['npu'], compiles: [] });
});

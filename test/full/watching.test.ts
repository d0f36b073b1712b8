import fs from 'node:fs';
import path from 'node:path';
import { describe, expect, test, vi } from 'vitest';
import type { Host } from '../../src/main/host.ts';
import { LocalStage } from '../../src/main/stages/local-stage.ts';
import type { Settings } from '../../src/shared/settings.ts';
import { CLI, isAlive, json, serve } from '../support/cli.ts';
import { folderWith, newFolder, ROOT, SAMPLE } from '../support/folders.ts';
import { dense, plain, slowGraph, slowInputs, stockOutputs, X } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';
import { LONG } from '../support/reference.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

const NPU = ['VitisAIExecutionProvider', 'CPUExecutionProvider'];
const expected = plain(await stockOutputs(dense(), [X]));

async function hostWithOutsideWorker(plan: object, flags: Partial<Settings> = {}, waits = {}) {
  const planFile = path.join(newFolder(), 'plan.json');
  const setPlan = (next: object) => fs.writeFileSync(planFile, JSON.stringify(next));
  setPlan(plan);
  const worker = {
    worker: process.execPath,
    worker_arg: [path.join(ROOT, 'test/support/outside-worker.js'), '--plan', planFile],
  };
  const host = await openHost({ ...worker, ...flags }, { waits });
  await host.call('add', { source: folderWith({ 'dense.onnx': dense() }, 'dense') });
  return { ...host, setPlan, run: () => host.call('run', { model: 'dense', inputs: [X] }) };
}

const runs = vi.spyOn(LocalStage.prototype, 'run');

/** Signals the host's worker once it has been given a run, and waits for its end. */
async function signalInRun(host: Host, signal: NodeJS.Signals) {
  const running = () => host.stages.list().find((stage) => runs.mock.contexts.includes(stage));
  await expect.poll(running).toBeDefined();
  const stage = running()!;
  await stage.refresh();
  process.kill(stage.figures().pid, signal);
  await stage.failure;
  return stage.figures().pid;
}

describe('an outside worker that speaks only version 1', () => {
  test('runs a graph with external weights, and its outputs pass as it names them', async () => {
    const { run, setPlan } = await hostWithOutsideWorker({});
    const { outputs, stages } = await run();
    expect(plain(outputs)).toEqual(expected);
    expect(stages).toMatchObject([{ device: 'cpu', fraction_on_target: null, runs: 1 }]);
    setPlan({ rename: 'out0' });
    expect((await run()).outputs[0].name).toBe('out0');
  });

  test('runs a language model, unsplit', async () => {
    const { call, greedy, status } = await hostWithOutsideWorker({}, { stages: 3 });
    await call('add', { source: tinyLlama(), quantize: 'none' });
    expect(await greedy('tiny', LONG.prompt_ids, 24)).toEqual(LONG.output_ids);
    expect((await status()).stages).toMatchObject([{ layers: [0, 6] }]);
  });

  test('may be "stagecoach worker" itself', async () => {
    const flags = ['--worker', process.execPath, '--worker-arg', CLI, '--worker-arg', 'worker'];
    const { stages } = await json(
      newFolder(),
      'run',
      SAMPLE,
      '--input',
      path.join(SAMPLE, 'picture.npy'),
      '--output',
      newFolder(),
      ...flags,
    );
    expect(stages.map((stage) => stage.fraction_on_target)).toEqual([1, 1, 1, 1]);
  });

  test('is kept after an error reply', async () => {
    const { run, setPlan } = await hostWithOutsideWorker({});
    const { pid } = (await run()).stages[0];
    setPlan({ run: 'err' });
    await expect(run()).rejects.toThrow('not today');
    setPlan({});
    expect((await run()).stages[0].pid).toBe(pid);
  });
});

describe('a failing worker gives a clear error with the end of its log, and is replaced', () => {
  test.each([
    [{ run: 'crash' }, /exited with code 7.*last words before crash/s],
    [{ load: 'crash' }, /exited with code 7.*last words before crash/s],
    [{ run: 'hang' }, /No reply to "run" came within 5 s.*last words before hang/s],
    [{ run: 'garbage' }, /header is not JSON.*last words before garbage/s],
    [{ run: 'huge header' }, /of header, over the limit of 1048576.*last words/s],
    [{ run: 'huge tensor' }, /of tensors, over the limit of 2147483648.*last words/s],
    [{ hello: 'wrong' }, /exited with code 3.*wrong token.*outside worker starting/s],
    [{ hello: 'never' }, /No hello came within 5 s.*outside worker starting/s],
  ])('%j', async (plan, message) => {
    const { run, setPlan, status, host } = await hostWithOutsideWorker(
      plan,
      {},
      { callMs: 5000, helloMs: 5000 },
    );
    const tries = vi.spyOn(host.placer, 'stagesFor');
    await expect(run()).rejects.toMatchObject({
      code: 'worker_failed',
      message: expect.stringMatching(message),
    });
    // A wait that has run out is not sat through again.
    if (/within/.test(message.source)) expect(tries.mock.calls.length).toBeLessThan(3);
    else expect(tries.mock.calls.length).toBeGreaterThan(3);
    await expect.poll(async () => (await status()).memory.reserved_bytes).toBe(0);
    setPlan({});
    expect(plain((await run()).outputs)).toEqual(expected);
  });

  test('a wrong hello closes that connection alone', async () => {
    const { run } = await hostWithOutsideWorker({ hello: 'wrong, then right' });
    expect(plain((await run()).outputs)).toEqual(expected);
  });

  test('a command that does not exist is named', async () => {
    const { run, status } = await hostWithOutsideWorker({}, { worker: 'no-such-worker' });
    await expect(run()).rejects.toThrow(/"no-such-worker" could not be started/);
    expect((await status()).memory.reserved_bytes).toBe(0);
  });

  test('one that will not close is killed, and only then is its memory returned', async () => {
    const { run, call, status } = await hostWithOutsideWorker(
      { close: 'hang' },
      {},
      { closeMs: 1000 },
    );
    const { pid } = (await run()).stages[0];
    const unloading = call('unload', { model: 'dense' });
    expect((await status()).memory.reserved_bytes).toBeGreaterThan(0);
    await unloading;
    expect(isAlive(pid)).toBe(false);
    expect((await status()).memory.reserved_bytes).toBe(0);
  });

  test.for([
    ['SIGKILL', /was ended by SIGKILL/],
    ['SIGSTOP', /did not respond/],
  ] as const)('our own, after %s in the middle of a run', async ([signal, message], { skip }) => {
    skip(process.platform === 'win32', 'Windows has no such signals');
    const { call, host } = await openHost({}, { waits: { silenceMs: 4000 } });
    await call('add', { source: folderWith({ 'slow.onnx': slowGraph() }, 'slow') });
    const endless = call('run', { model: 'slow', inputs: slowInputs(2 ** 50) });
    endless.catch(() => {});
    // A run is tried on four workers.
    await signalInRun(host, 'SIGKILL');
    await signalInRun(host, signal);
    await signalInRun(host, 'SIGKILL');
    const pid = await signalInRun(host, signal);
    await expect(endless).rejects.toThrow(message);
    const { outputs, stages } = await call('run', { model: 'slow', inputs: slowInputs(1) });
    expect(plain(outputs)[0].values).toEqual([3]);
    expect(stages[0].pid).not.toBe(pid);
    expect(isAlive(pid)).toBe(false);
  });
});

test("a route fails with its dead worker's error, not with that of the stages closed after it", async () => {
  const { call, host } = await openHost({}, { waits: { closeMs: 500 } });
  const stages = { busy: { graph: 'slow.onnx' }, waiting: { graph: 'dense.onnx' } };
  const edges = [
    ['input.n', 'busy.n'],
    ['input.x', 'busy.x'],
    ['input.rows', 'waiting.x'],
    ['busy.y', 'output.y'],
  ].map(([from, to]) => ({ from, to }));
  const files = {
    'slow.onnx': slowGraph(),
    'dense.onnx': dense(),
    'stagecoach.json': { version: 1, stages, edges },
  };
  await call('add', { source: folderWith(files, 'two') });
  const endless = call('run', {
    model: 'two',
    inputs: [...slowInputs(2 ** 50), { ...X, name: 'rows' }],
  });
  endless.catch(() => {});
  const idle = () => host.stages.list().find((stage) => stage.status().runs === 1);
  let pid = 0;
  for (let worker = 0; worker < 4; worker++) {
    await expect.poll(idle, { timeout: 30_000 }).toBeDefined();
    const stage = idle()!;
    process.kill((pid = stage.figures().pid), 'SIGKILL');
    await stage.failure;
  }
  await expect(endless).rejects.toThrow(`The worker ${pid} `);
});

test('a lower limit unloads no more than it must, even when a worker is slow to close', async () => {
  const { call, status } = await hostWithOutsideWorker({ close: 'hang' }, {}, { closeMs: 1500 });
  for (const name of ['dense', 'b', 'c']) {
    await call('add', { source: folderWith({ 'm.onnx': dense() }), name });
    await call('load', { model: name });
  }
  await call('config_set', { key: 'memory', value: (await status()).memory.reserved_bytes - 1 });
  expect((await status()).stages.map(({ model }) => model)).toEqual(['b', 'c']);
});

test('workers exit when their host is killed, and the home opens again', async () => {
  const home = newFolder();
  const host = await serve(home);
  await json(home, 'add', SAMPLE);
  const { stages } = await json(home, 'load', 'find-edges');
  expect(stages.filter(({ pid }) => isAlive(pid))).toHaveLength(4);
  await host.stop('SIGKILL');
  await expect.poll(() => stages.filter(({ pid }) => isAlive(pid))).toEqual([]);
  expect((await json(home, 'status')).stages).toEqual([]);
});

describe('the gate', () => {
  test('admits an accelerator that takes the graph and agrees with the CPU', async () => {
    const { run, status } = await hostWithOutsideWorker({ providers: NPU, fraction: 0.9 });
    expect((await run()).stages).toMatchObject([
      { device: 'npu', provider: NPU[0], fraction_on_target: 0.9 },
    ]);
    expect((await status()).memory.reservations).toMatchObject([{ device: 'npu' }]);
  });

  const refusals = [
    [{ fraction: 0.2 }, 'execution_provider_declined_graph'],
    [{}, 'execution_provider_declined_graph'],
    [{ fraction: 1, wrongNumbers: true }, 'numeric_gate_failed'],
    [{ providers: ['CPUExecutionProvider'] }, 'no_runnable_device'],
  ] as const;

  test.each(refusals)('refuses %j for a named device', async (plan, code) => {
    const { run } = await hostWithOutsideWorker({ providers: NPU, ...plan }, { device: 'npu' });
    await expect(run()).rejects.toMatchObject({ code });
  });

  test('moves on to the CPU under auto, and keeps the reason', async () => {
    const { run } = await hostWithOutsideWorker({
      providers: NPU,
      fraction: 1,
      wrongNumbers: true,
    });
    const { outputs, stages } = await run();
    expect(plain(outputs)).toEqual(expected);
    expect(stages[0]).toMatchObject({
      device: 'cpu',
      refusals: [{ device: 'npu', code: 'numeric_gate_failed' }, { device: 'gpu' }],
    });
  });
});

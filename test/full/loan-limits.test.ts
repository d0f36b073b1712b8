import { spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { Home } from '../../src/main/home/home.ts';
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { RemoteStage } from '../../src/main/network/loans/remote-stage.ts';
import { WorkBook } from '../../src/main/network/loans/work-book.ts';
import { figuresSchema, toldFigures } from '../../src/main/network/methods.ts';
import { fromPeer, PeerError, toPeer } from '../../src/main/network/peer-errors.ts';
import { DialBack } from '../../src/main/stages/dial-back.ts';
import * as diallerAccount from '../../src/main/stages/dialler-account.ts';
import { StagecoachError } from '../../src/shared/errors.ts';
import { GIB, MIB } from '../../src/shared/sizes.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { isAlive } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { dense, makeNode, onnx, plain, slowGraph, slowInputs, X } from '../support/graphs.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { frame } from '../support/wire.js';

async function lease(requester: TestHost, name: string, graph?: Uint8Array) {
  const source = graph && folderWith({ 'm.onnx': graph });
  if (source) await requester.call('add', { source, name, private: false });
  const [lender] = await requester.lenders();
  const model = await requester.host.store.model(name);
  const part = { start: 0, end: model.manifest.blocks.length, context: 64, slots: 1 };
  return new RemoteStage(lender, model, part, { report() {}, isKept: () => false }).open();
}

const constant = (name: string, values: number[]) =>
  inlineTensor(tensorOf(name, 'int64', [values.length], values));
const ONE = tensorOf('x', 'float32', [1], [1]);

/** Fills so many MiB in one operation. */
const burst = onnx({ x: ['float32', [1]], shape: ['int64', [2]] }, { y: ['float32', null] }, [
  makeNode('Expand', ['x', 'shape'], ['wide']),
  makeNode('ReduceMax', ['wide'], ['y']),
]);
const filling = (mib: number) => [ONE, tensorOf('shape', 'int64', [2], [mib, MIB / 4])];

/** Its load multiplies constant matrices, so many times. */
function folding(side: number, products: number) {
  const nodes = Array.from({ length: products }, (_, index) =>
    makeNode('MatMul', [`m${index}`, 'm0'], [`m${index + 1}`]),
  );
  return onnx(
    { x: ['float32', [1]] },
    { y: ['float32', null] },
    [
      makeNode('ConstantOfShape', ['shape'], ['m0']),
      ...nodes,
      makeNode('ReduceMax', [`m${products}`], ['most']),
      makeNode('Add', ['most', 'x'], ['y']),
    ],
    [constant('shape', [side, side])],
  );
}

describe("a lender's errors", () => {
  test('cross a link as a code and numbers, and no text that a peer adds is shown', () => {
    const missing = Object.assign(new Error('open /home/ann/x'), { code: 'ENOENT' });
    const odd = StagecoachError.fromBody({ code: '/home/ann', message: '/home/ann' });
    expect([missing, odd, new PeerError('layer_limit', 5, 3)].map(toPeer)).toEqual([
      { code: 'file_unreadable', numbers: [] },
      { code: 'internal_error', numbers: [] },
      { code: 'lease_refused', reason: 'layer_limit', numbers: [5, 3] },
    ]);
    expect(fromPeer(toPeer(new PeerError('layer_limit', 5, 3))).message).toMatch(/5 layers.* 3\./);
    for (const body of [
      'Visit me',
      { code: 'Visit me', message: 'Visit me', remedy: 'Visit me' },
      { code: 'lease_refused', reason: 'layer_limit', numbers: ['Visit me'] },
      { code: 'constructor', reason: 'constructor' },
    ])
      expect(JSON.stringify(fromPeer(body).toBody())).not.toMatch(/Visit|undefined|constructor/);
  });

  test("keep their text for its own log, and a device's refusal keeps it too", async () => {
    const lines: string[] = [];
    const a = await openHost();
    const b = await openLender(a, {}, { log: (line) => lines.push(line) });
    const stage = await lease(a, 'm', dense());
    const wrong = await stage.run([{ ...X, name: 'other' }]).catch((error) => error);
    expect([wrong.code, wrong.message]).toEqual([
      'runtime_error',
      'On the peer "lender": ONNX Runtime could not load or run the graph.',
    ]);
    expect(lines.join('\n')).toMatch(/failed with runtime_error\. ONNX Runtime failed: .*other/);

    const refusal = { device: 'npu', code: 'no_runnable_device', message: '/ann', remedy: '/ann' };
    const told = toldFigures({ ...b.host.stages.list()[0].figures(), refusals: [refusal] });
    expect(JSON.stringify(told)).not.toMatch('/ann');
    expect(figuresSchema.parse(told).refusals[0].message).toMatch(/No device/);

    const unreadable = new Error(`EIO: read '${b.home.folder}'`);
    vi.spyOn(b.host.store, 'pin').mockRejectedValueOnce(unreadable);
    const refused = await lease(a, 'm').catch((error) => error);
    expect(refused.message).toBe('On the peer "lender": Something unexpected went wrong there.');
    expect(lines.at(-1)).toContain(b.home.folder);
  });
});

test('`lend_run_seconds` ends a run that was cancelled, and a load that folds constants', async () => {
  const a = await openHost();
  const b = await openLender(a, { threads: 1 });
  const stage = await lease(a, 'slow', slowGraph());
  // One node, which the runtime can't interrupt: 10^13 steps over 16 MiB.
  const endless = onnx(
    { x: ['float32', [1]] },
    { y: ['float32', null] },
    [
      makeNode('Expand', ['x', 'shape'], ['wide']),
      makeNode('MaxPool', ['wide'], ['y'], { kernel_shape: [1024n, 1024n] }),
    ],
    [constant('shape', [1, 1, 2048, 2048])],
  );
  const stuck = await lease(a, 'endless', endless);
  await b.call('config_set', { key: 'lend_run_seconds', value: 2 });
  const tooLong = { code: 'run_too_long', message: expect.stringMatching(/over 2 s/) };

  const leaving = AbortSignal.timeout(700);
  await expect(stuck.run([ONE], leaving)).rejects.toThrow();
  await expect(lease(a, 'folding', folding(2048, 400))).rejects.toMatchObject(tooLong);
  expect(await stuck.failure).toMatchObject(tooLong);
  await expect.poll(() => isAlive(stuck.status().pid)).toBe(false);
  // The time between runs does not count.
  await b.call('config_set', { key: 'lend_run_seconds', value: 30 });
  expect(plain(await stage.run(slowInputs(1)))[0].values).toEqual([3]);
});

test.skipIf(process.platform === 'darwin')(
  'the system holds a lent worker to its reservation, which grows only as far as memory is free',
  async () => {
    const a = await openHost();
    const b = await openLender(a, { memory: '300m' });
    const { ledger } = b.host;
    const refusal = { code: 'budget_exceeds_device', message: expect.stringMatching(/300 MiB/) };
    const peakBytes = async () => (await b.status()).stages[0].peak_rss_bytes;
    // The runtime leaves to the run what it can't fold at load.
    const folded = await lease(a, 'folding', folding(12_000, 0));
    await expect(folded.run([ONE])).rejects.toMatchObject(refusal);
    expect(await peakBytes()).toBeLessThan(300 * MIB);
    await b.host.lending.lender.endAll('in_use');
    await expect.poll(() => ledger.reservedBytes).toBe(0);

    const stage = await lease(a, 'burst', burst);
    const firstBytes = ledger.reservedBytes;
    await expect(stage.run(filling(1900))).rejects.toMatchObject(refusal);
    expect(await peakBytes()).toBeLessThan(300 * MIB);
    expect(ledger.reservedBytes).toBe(firstBytes);

    // The ledger would allow it now, but the PC has none to spare.
    await b.call('config_set', { key: 'memory', value: '2g' });
    b.pc.availableBytes = GIB + 200 * MIB;
    await expect(stage.run(filling(500))).rejects.toMatchObject({ code: refusal.code });
    b.pc.availableBytes = 8 * GIB;
    expect(plain(await stage.run(filling(500)))[0].values).toEqual([1]);
    expect(ledger.reservedBytes).toBeGreaterThan(await peakBytes());
    expect(ledger.reservedBytes).toBeLessThan(GIB);
  },
);

test("a host whose workers die at their start says so, and doesn't lend until one starts", async () => {
  const plan = path.join(newFolder(), 'plan.json');
  fs.writeFileSync(plan, '{"load": "crash"}');
  const a = await openHost();
  const script = path.join(import.meta.dirname, '../support/outside-worker.js');
  const b = await openLender(a, { worker: process.execPath, worker_arg: [script, '--plan', plan] });
  await expect(lease(a, 'm', dense())).rejects.toMatchObject({
    code: 'worker_failed',
    message: 'On the peer "lender": Its worker died or froze.',
  });
  const readiness = await fetch(`${b.url}/readiness`);
  expect([readiness.status, await readiness.json()]).toMatchObject([
    503,
    { healthy: false, error: { message: expect.stringMatching(/exited with code 7/) } },
  ]);
  await expect.poll(() => a.lenders()).toEqual([]);
  expect((await b.status()).contributing_reason).toMatch(/Workers don't start.*code 7/);

  fs.writeFileSync(plan, '{}');
  await expect.poll(() => a.lenders(), { timeout: 60_000 }).toHaveLength(1);
  await expect.poll(async () => (await fetch(`${b.url}/readiness`)).status).toBe(200);
});

// Only root can start a process of another account.
test.skipIf(process.geteuid?.() !== 0)(
  "another account that has read an outside worker's token can't take its place",
  async () => {
    const dialBack = new DialBack(diallerAccount);
    onTestFinished(() => dialBack.close());
    const port = await dialBack.listen();
    const dial = (name: string, uid: number) => {
      const body = { token: dialBack.token, available_providers: [name] };
      const script = `exec 3<>/dev/tcp/127.0.0.1/${port}; cat >&3; exec cat <&3`;
      const child = spawn('bash', ['-c', script], { uid, cwd: '/' });
      onTestFinished(() => void child.kill());
      child.stdin.end(frame({ op: 'hello', body }));
      return child;
    };
    await once(dial('stranger', 65534), 'exit');
    expect(dialBack.lastRefusal).toMatch(/another account/);
    dial('owner', 0);
    expect((await dialBack.greeted).hello.available_providers).toEqual(['owner']);
  },
);

describe('bookkeeping', () => {
  test('that was cut short is set aside, and a pause that may be lost holds until it is ended', async () => {
    const home = new Home(newFolder());
    for (const name of ['work.json', 'lending.json']) fs.writeFileSync(home.path(name), '{"p');
    const first = await openHost({ contribute: 'always' }, { home });
    await first.call('network_create', {});
    expect(home.notices.list().map(({ text }) => text)).toEqual([
      expect.stringMatching(/lending\.json.*paused/),
      expect.stringMatching(/work\.json/),
    ]);
    await first.close();
    const { status, call } = await openHost({ contribute: 'always' }, { home });
    expect((await status()).contributing_reason).toMatch(/paused/);
    await call('pause', { minutes: 0 });
    expect((await status()).contributing).toBe(true);
  });

  test('loses no work in a crash, and counts none twice', () => {
    vi.useFakeTimers();
    onTestFinished(() => void vi.useRealTimers());
    const home = new Home(newFolder());
    const open = () => new WorkBook(home, () => {});
    const [killed, work] = [open(), { tokens: 5, runs: 1, compute_s: 2 }];
    killed.count('a'.repeat(64), 'given', work);
    vi.advanceTimersByTime(1);
    const stale = fs.readFileSync(home.path('work.journal'));
    killed.save();
    killed.count('a'.repeat(64), 'given', work);
    vi.advanceTimersByTime(1);
    fs.appendFileSync(home.path('work.journal'), '["aa');
    expect(open().status().given).toEqual({ tokens: 10, runs: 2, compute_s: 4 });
    fs.writeFileSync(home.path('work.journal'), stale);
    expect(open().status().given.tokens).toBe(10);
  });
});

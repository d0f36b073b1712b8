import { spawn } from 'node:child_process';
import { once } from 'node:events';
import net from 'node:net';
import path from 'node:path';
import { text } from 'node:stream/consumers';
import { describe, expect, onTestFinished, test } from 'vitest';
import { composeGraph } from '../src/main/models/compose.ts';
import { layoutOf } from '../src/main/models/part.ts';
import { CREDIT } from '../src/shared/protocol/responder.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { DTYPES, type Tensor } from '../src/shared/tensor.ts';
import { CLI } from './support/cli.ts';
import { folderWith } from './support/folders.ts';
import {
  dense,
  externalTensor,
  slowGraph,
  slowInputs,
  stockOutputs,
  WEIGHT,
  X,
} from './support/graphs.ts';
import { openHost } from './support/host.ts';
import { MEDIUM, SHORT } from './support/reference.ts';
import { tinyLlama } from './support/tiny-llama.ts';
import { frame, readFrames } from './support/wire.js';

const onWire = (tensor: Tensor) => ({ ...tensor, dtype: DTYPES[tensor.dtype].numpy });
const fileOf = (graph: Uint8Array) => path.join(folderWith({ 'graph.onnx': graph }), 'graph.onnx');

/** Plays a host of someone else's for `stagecoach worker`. */
async function startWorker() {
  const server = net.createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address() as net.AddressInfo;
  const child = spawn(process.execPath, [
    CLI,
    'worker',
    '--host',
    '127.0.0.1',
    '--port',
    `${port}`,
    '--token',
    'abc',
  ]);
  onTestFinished(() => void child.kill('SIGKILL'));
  const exited = once(child, 'exit');
  const [socket] = await once(server, 'connection');
  server.close();
  const frames = readFrames(socket);
  const next = async () => (await frames.next()).value;
  const send = (fields: object) => socket.write(frame(fields));
  const ask = (fields: object) => (send(fields), next());
  return { child, socket, exited, log: text(child.stderr), hello: await next(), send, next, ask };
}

describe('version 1', () => {
  test('a worker says hello, loads, runs, reports and closes', async () => {
    const { hello, ask, exited, child } = await startWorker();
    expect(hello).toMatchObject({
      op: 'hello',
      version: 1,
      body: { token: 'abc', pid: child.pid, protocol_versions: [1, 2] },
    });
    expect(hello.body.available_providers).toContain('CPUExecutionProvider');

    const load = await ask({
      op: 'load',
      body: { graph_path: fileOf(dense()), ep: 'cpu', profile: true },
      tensors: [onWire(X)],
    });
    expect(load.body).toMatchObject({
      ep: 'cpu',
      node_counts: { CPUExecutionProvider: 2 },
      total_nodes: 2,
      target_nodes: 2,
      fraction_on_target: 1,
      inputs: [{ name: 'x', type: 'tensor(float)', shape: ['rows', 64] }],
    });
    const run = await ask({ op: 'run', tensors: [onWire(X)] });
    expect(run).toMatchObject({
      isJson: true,
      body: { runs: 1 },
      tensors: (await stockOutputs(dense(), [X])).map(onWire),
    });

    const { body: stats } = await ask({ op: 'stats' });
    expect(stats).toMatchObject({ runs: 1, report: load.body });
    expect(stats.rss_bytes).toBeGreaterThan(20e6);
    expect(stats.peak_rss_bytes).toBeGreaterThanOrEqual(stats.rss_bytes);
    expect((await ask({ op: 'close' })).op).toBe('ok');
    expect(await exited).toEqual([0, null]);
  });

  test('a worker lives on after each error', async () => {
    const { ask } = await startWorker();
    const refusal = async (fields: object) => {
      const { op, body } = await ask(fields);
      expect(op).toBe('err');
      return body.message;
    };
    const graphPath = fileOf(dense());
    expect(await refusal({ op: 'run' })).toMatch(/No graph is loaded/);
    expect(await refusal({ op: 'dance' })).toMatch(/"dance" is unknown/);
    expect(await refusal({ op: 'load', body: { graph_path: `${graphPath}.missing` } })).toMatch(
      /\.missing/,
    );
    expect(await refusal({ op: 'load', body: { graph_path: graphPath, ep: 'abacus' } })).toMatch(
      /"abacus"/,
    );
    await ask({ op: 'load', body: { graph_path: graphPath } });
    expect(await refusal({ op: 'run', tensors: [onWire({ ...X, name: 'z' })] })).toMatch(/z/);
    const empty = await ask({
      op: 'run',
      tensors: [onWire(tensorOf('x', 'float32', [0, 64], []))],
    });
    expect(empty.tensors[0].shape).toEqual([0, 64]);
  });

  test('artifact_files must list the weights that a graph reads', async () => {
    const { ask } = await startWorker();
    const folder = folderWith({
      'g.onnx': dense(externalTensor(WEIGHT, 'w.bin')),
      'w.bin': WEIGHT.data,
    });
    const [graph, weights] = ['g.onnx', 'w.bin'].map((name) => path.join(folder, name));
    expect(
      (await ask({ op: 'load', body: { graph_path: graph, artifact_files: [graph] } })).body
        .message,
    ).toMatch(/"w.bin"/);
    expect(
      (await ask({ op: 'load', body: { graph_path: graph, artifact_files: [graph, weights] } })).op,
    ).toBe('ok');
  });

  test('an oversized frame gets an error that names the limit', async () => {
    const { socket, next, exited } = await startWorker();
    socket.write(Uint8Array.of(0xff, 0xff, 0xff, 0xff));
    expect(await next()).toMatchObject({
      op: 'err',
      body: { code: 'bad_frame', message: expect.stringMatching(/limit of 1048576/) },
    });
    expect(await exited).toEqual([1, null]);
  });

  test('a worker that is turned away blames its token', async () => {
    const { socket, exited, log } = await startWorker();
    socket.destroy();
    expect(await exited).toEqual([1, null]);
    expect(await log).toMatch(/--token/);
  });
});

describe('version 2', () => {
  test('a run can be cancelled, stats are answered meanwhile, and a lost host ends a run', async () => {
    const { ask, send, next, socket, exited } = await startWorker();
    await ask({ version: 2, id: 1, op: 'load', body: { graph_path: fileOf(slowGraph()) } });
    const endless = { version: 2, op: 'run', tensors: slowInputs(2 ** 50).map(onWire) };
    send({ ...endless, id: 2 });
    expect(await ask({ version: 2, id: 3, op: 'stats' })).toMatchObject({
      id: 3,
      op: 'ok',
      isJson: false,
    });
    send({ version: 2, id: 2, op: 'cancel' });
    expect(await next()).toMatchObject({ id: 2, op: 'err', body: { code: 'cancelled' } });
    expect(
      (await ask({ version: 2, id: 4, op: 'run', tensors: slowInputs(2).map(onWire) })).op,
    ).toBe('ok');

    send({ ...endless, id: 5 });
    await ask({ version: 2, id: 6, op: 'stats' });
    socket.destroy();
    await exited;
  });

  test('outputs hold credit until they are acknowledged, and a stale acknowledgement changes nothing', async () => {
    const { ask, send, next } = await startWorker();
    const { generation } = await ask({
      version: 2,
      id: 0,
      op: 'load',
      body: { graph_path: fileOf(dense()) },
    });
    const run = (id: number) => ({ version: 2, id, epoch: 4, op: 'run', tensors: [onWire(X)] });
    for (let id = 1; id <= CREDIT.replies; id++)
      expect(await ask(run(id))).toMatchObject({ id, epoch: 4, generation });
    send(run(100));
    send({ version: 2, op: 'ack', id: 1, epoch: 3, generation });
    send({ version: 2, op: 'ack', id: 1, epoch: 4, generation: generation + 1 });
    for (let id = 200; id < 250; id++) {
      expect(await ask({ version: 2, id, op: 'stats' })).toMatchObject({
        id,
        body: { runs: CREDIT.replies },
      });
    }
    send({ version: 2, op: 'ack', id: 1, epoch: 4, generation });
    expect(await next()).toMatchObject({ id: 100, op: 'ok' });
  });

  test.each([true, false])('sequences append, rewind and batch (in place: %s)', async (inPlace) => {
    const { host, call } = await openHost();
    await call('add', { source: tinyLlama(), quantize: 'none' });
    const { manifest } = await host.store.model('tiny');
    const part = { start: 0, end: manifest.blocks.length, context: 64, slots: 2 };
    const graph = await composeGraph(host.store.blobs, manifest, part);
    const { state, ...layout } = layoutOf(manifest, part)!;
    // Keys and values need not state their kind.
    const caches = state.map((tensor) => ({ ...tensor, kind: undefined }));
    const decoder = { ...layout, caches, in_place: inPlace, batches: inPlace };

    const worker = await startWorker();
    let id = 0;
    const ask = async (op: string, body: object, more = {}) =>
      (await worker.ask({ version: 2, id: ++id, op, body, ...more })).body;
    const sampling = {
      temperature: 0,
      top_k: 0,
      top_p: 1,
      min_p: 0,
      repetition_penalty: 1,
      seen: [],
      bias: [],
      draw: 0,
    };
    const step = (epoch: number, ...steps: [string, number, number[]][]) =>
      ask(
        'run',
        {
          steps: steps.map(([sequence, position, ids]) => ({
            sequence,
            position,
            length: ids.length,
            sampling,
          })),
        },
        {
          epoch,
          tensors: steps.map(([, , ids], index) =>
            onWire(tensorOf(`${index}/input_ids`, 'int64', [1, ids.length], ids)),
          ),
        },
      );
    const tensors = [
      { name: 'stagecoach.graph', dtype: '|u1', shape: [graph.length], data: graph },
    ];
    await ask('load', { weights_dir: host.store.blobs.folder, decoder }, { tensors });

    await ask('claim', { sequence: 'a' });
    await ask('claim', { sequence: 'b' });
    expect((await ask('claim', { sequence: 'c' })).code).toBe('no_free_slot');
    const [a, b] = [SHORT.output_ids, MEDIUM.output_ids];
    expect((await step(0, ['a', 0, SHORT.prompt_ids], ['b', 0, MEDIUM.prompt_ids])).tokens).toEqual(
      [a[0], b[0]],
    );
    for (let index = 0; index < 8; index++) {
      const { tokens } = await step(0, ['b', 40 + index, [b[index]]], ['a', 5 + index, [a[index]]]);
      expect(tokens).toEqual([b[index + 1], a[index + 1]]);
    }
    // A wrong turn, and then back to where it began.
    await step(1, ['a', 7, [9, 9, 9]]);
    expect((await step(1, ['a', 7, a.slice(2, 4)])).tokens).toEqual([a[4]]);
    expect((await step(1, ['a', 10, [1]])).message).toMatch(/starts at 10; its sequence ends at 9/);
    expect((await step(0, ['a', 9, [1]])).code).toBe('stale_epoch');
    expect((await step(1, ['b', 48, Array(17).fill(1)])).code).toBe('context_exceeded');

    await ask('release', { sequence: 'b' });
    await ask('claim', { sequence: 'c' });
    expect((await step(0, ['c', 0, SHORT.prompt_ids])).tokens).toEqual([a[0]]);
  });
});

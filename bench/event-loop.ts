import { fork } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { createInterface } from 'node:readline';
import type { Readable } from 'node:stream';
import { create, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { Home } from '../src/main/home/home.ts';
import { makeNode } from '../src/main/models/nodes.ts';
import { declare } from '../src/main/models/ports.ts';
import { packagePath } from '../src/main/programs/installation.ts';
import type { Bridge } from '../src/shared/bridge.ts';
import { httpBridge } from '../src/shared/http-bridge.ts';
import { DTYPES } from '../src/shared/tensor.ts';
import { ignore } from '../src/shared/waiting.ts';
import { atMost, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { SMOLLM2_360M, writeRandomCheckpoint } from './random-checkpoint.ts';

const TARGET_MS = 100;
const PROMPT_TOKENS = 2048;
const NEW_TOKENS = 64;
/** Five nodes and a weight in each. An unfused export of a large decoder has about as many. */
const GRAPH_LAYERS = 4000;
const WIDTH = 64;

function writeGraph(file: string): void {
  const type = DTYPES.float32.onnx;
  const layers = Array.from({ length: GRAPH_LAYERS }, (_, layer) => layer);
  const named = (layer: number, name: string): string => `/model/layers.${layer}/${name}_output_0`;
  const graph = {
    name: 'deep',
    input: [declare(named(-1, 'Add'), type, [1, WIDTH])],
    output: [declare(named(GRAPH_LAYERS - 1, 'Add'), type, [1, WIDTH])],
    node: layers.flatMap((layer) => {
      const own = (name: string): string => named(layer, name);
      const input = named(layer - 1, 'Add');
      return [
        makeNode('MatMul', [input, own('weight')], [own('MatMul')]),
        makeNode('Tanh', [own('MatMul')], [own('Tanh')]),
        makeNode('Softsign', [own('MatMul')], [own('Softsign')]),
        makeNode('Mul', [own('Tanh'), own('Softsign')], [own('Mul')]),
        makeNode('Add', [input, own('Mul')], [own('Add')]),
      ];
    }),
    initializer: layers.map((layer) => ({
      name: named(layer, 'weight'),
      dataType: type,
      dims: [BigInt(WIDTH), BigInt(WIDTH)],
      // Each differs, or the store would keep only one.
      rawData: new Uint8Array(new Float32Array(WIDTH * WIDTH).fill(layer / 1e7).buffer),
    })),
  };
  const model = create(ModelProtoSchema, { irVersion: 9n, opsetImport: [{ version: 18n }], graph });
  fs.writeFileSync(file, toBinary(ModelProtoSchema, model));
}

async function generate(url: string): Promise<void> {
  const body = JSON.stringify({
    model: 'checkpoint',
    input_ids: Array.from({ length: PROMPT_TOKENS }, (_, index) => index),
    max_tokens: NEW_TOKENS,
    ignore_eos: true,
    stream: true,
  });
  const response = await fetch(`${url}/v1/completions`, { method: 'POST', body });
  const events = await response.text();
  if (!events.includes(`"completion_tokens":${NEW_TOKENS}`)) throw new Error(events.slice(-1000));
}

function stepsIn(folder: string, call: Bridge, url: string): [string, () => Promise<unknown>][] {
  const graph = `a graph of ${5 * GRAPH_LAYERS} nodes`;
  return [
    [
      'the import of a checkpoint',
      () => call('add', { source: path.join(folder, 'checkpoint'), name: 'checkpoint' }),
    ],
    ['its first load', () => call('load', { model: 'checkpoint' })],
    [`a generation from ${PROMPT_TOKENS} tokens`, () => generate(url)],
    [`the import of ${graph}`, () => call('add', { source: path.join(folder, 'deep.onnx') })],
    [
      "that graph's first load, in two stages",
      // One stage would take the stored graph as it is. Two are composed.
      async () => {
        await call('config_set', { key: 'stages', value: 2 });
        await call('load', { model: 'deep' });
      },
    ],
  ];
}

/** Takes a new host through the steps, while a client watches its status as a window does. */
async function stallsOfOneHost(folder: string, threads: number): Promise<[string, number][]> {
  const home = new Home(path.join(folder, 'home'));
  const flags = ['--home', home.folder, '--port', '0', '--threads', String(threads), '--json'];
  const host = fork(packagePath('dist/main/cli/main.js'), ['serve', ...flags], {
    execArgv: [`--import=${new URL('report-stalls.js', import.meta.url).href}`],
    stdio: ['ignore', 'pipe', 'ignore', 'ipc'],
  });
  const exited = once(host, 'exit');
  const longestStallMs = async (): Promise<number> => {
    host.send('report');
    return (await once(host, 'message'))[0] as number;
  };
  try {
    const [line] = (await once(createInterface(host.stdout as Readable), 'line')) as [string];
    const { url } = JSON.parse(line) as { url: string };
    const call = httpBridge(url, home.identity().owner_token);
    await call('status', {});
    call('watch', {}).catch(ignore);
    await longestStallMs();
    const stalls: [string, number][] = [];
    for (const [name, step] of stepsIn(folder, call, url)) {
      console.error(`Measuring stalls in ${name}`);
      await step();
      stalls.push([name, await longestStallMs()]);
    }
    return stalls;
  } finally {
    host.kill();
    await exited;
    fs.rmSync(home.folder, { recursive: true });
  }
}

/** The longest stall of a real `serve`'s event loop in each kind of work, over all rounds. */
export async function measureEventLoop(
  folder: string,
  { rounds, threads }: Options,
): Promise<Measured> {
  writeRandomCheckpoint(path.join(folder, 'checkpoint'), SMOLLM2_360M);
  writeGraph(path.join(folder, 'deep.onnx'));
  const longest = new Map<string, number>();
  for (let round = 0; round < rounds; round++) {
    for (const [name, stallMs] of await stallsOfOneHost(folder, threads)) {
      longest.set(name, Math.max(stallMs, longest.get(name) ?? 0));
    }
  }
  return {
    comparisons: [],
    targets: [...longest].map(([name, stallMs]) =>
      atMost(`The host's longest stall in ${name}, ms`, stallMs, TARGET_MS),
    ),
  };
}

import { fork } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import { Home } from '../src/main/home/home.ts';
import { composeGraph } from '../src/main/models/compose.ts';
import { layoutOf } from '../src/main/models/part.ts';
import { Store } from '../src/main/models/store.ts';
import type { Engine } from './engine.ts';
import type { StockReply, StockRequest } from './stock-main.ts';

/** onnxruntime-node's own binding in a process of its own, on the graph that our worker loads. */
export async function startStockBinding(
  home: string,
  model: string,
  threads: number,
): Promise<Engine> {
  const store = new Store(new Home(home));
  const { manifest } = await store.model(model);
  const whole = { start: 0, end: manifest.blocks.length, context: 0, slots: 1 };
  const layout = layoutOf(manifest, whole);
  if (!layout) throw new Error(`${model} is no language model`);
  const graphPath = store.blobs.pathOf('whole.onnx');
  fs.writeFileSync(graphPath, await composeGraph(store.blobs, manifest, whole));

  const child = fork(new URL('stock-main.ts', import.meta.url), {
    env: { ...process.env, ORT_DISABLE_TELEMETRY: '1' },
  });
  const exited = once(child, 'exit');
  let peakBytes = 0;
  return {
    async generate(trial) {
      child.send({ graphPath, threads, layout, trial } satisfies StockRequest);
      const died = exited.then(() => Promise.reject(new Error('The stock binding died')));
      const [reply] = (await Promise.race([once(child, 'message'), died])) as [StockReply];
      peakBytes = reply.peakBytes;
      return reply;
    },
    peakBytes: () => Promise.resolve(peakBytes),
    async close() {
      child.kill();
      await exited;
    },
  };
}

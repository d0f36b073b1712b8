import fs from 'node:fs';
import { Home } from '../../src/main/home/home.ts';
import { composeGraph } from '../../src/main/models/compose.ts';
import { layoutOf } from '../../src/main/models/part.ts';
import { Store } from '../../src/main/models/store.ts';
import { packagePath } from '../../src/main/programs/installation.ts';
import { startChild, type Child } from '../child.ts';
import type { StockOptions } from './stock-main.ts';

export const STOCK_BINDING = 'the stock binding';

/** onnxruntime-node's own binding in a process of its own, on the graph that our worker loads. */
export async function startStockProcess(
  home: string,
  model: string,
  threads: number,
): Promise<Child> {
  const store = new Store(new Home(home));
  const { manifest } = await store.model(model);
  const whole = { start: 0, end: manifest.blocks.length, context: 0, slots: 1 };
  const layout = layoutOf(manifest, whole);
  if (!layout) throw new Error(`${model} is no language model`);
  const graphPath = store.blobs.pathOf(`${model}.onnx`);
  fs.writeFileSync(graphPath, await composeGraph(store.blobs, manifest, whole));
  const options = JSON.stringify({ graphPath, threads, layout } satisfies StockOptions);
  const main = packagePath('bench/peers/stock-main.ts');
  return startChild(process.execPath, [...process.execArgv, main, options]);
}

// Qualcomm's own compiler, on a whole model at the default settings. Nothing is run: its simulator
// would take minutes for a token. test/full/qualcomm.test.ts checks the numbers of one layer.
import fs from 'node:fs';
import path from 'node:path';
import { Home } from '../src/main/home/home.ts';
import { composeFor } from '../src/main/models/lower/for-device.ts';
import { blobsOfBlocks, totalBytes } from '../src/main/models/manifest.ts';
import { Store } from '../src/main/models/store.ts';
import { DEFAULT_CONTEXT } from '../src/main/placement/demand.ts';
import { sum } from '../src/shared/lists.ts';
import { MIB } from '../src/shared/sizes.ts';
import { peakRssBytes } from '../src/worker/loaded-stage.ts';
import {
  compileTogether,
  deviceGraphsOf,
  LEFT_IN_A_LAYER,
  openCompiler,
  QWEN3_1700M,
} from '../test/support/qualcomm.ts';
import { vendorPlugin } from '../test/support/vendor-plugins.ts';
import { atLeast, atMost, type Measured } from './figures.ts';
import { writeRandomCheckpoint } from './random-checkpoint.ts';
import { MODEL, stagecoach } from './stagecoach-engine.ts';

/** A context that held the weights once for each graph would come to 2. */
const MOST_COPIES = 1.2;

export async function measureQualcomm(folder: string): Promise<Measured> {
  const library = await vendorPlugin('qnn');
  const [checkpoint, home] = [path.join(folder, 'checkpoint'), path.join(folder, 'home')];
  writeRandomCheckpoint(checkpoint, QWEN3_1700M);
  stagecoach(home, ['add', checkpoint, '--name', MODEL]);
  fs.rmSync(checkpoint, { recursive: true });

  const store = new Store(new Home(home));
  const { manifest } = await store.model(MODEL);
  const part = { start: 0, end: manifest.blocks.length, context: DEFAULT_CONTEXT, slots: 1 };
  const compiler = await openCompiler(library, store.blobs.folder);
  const composed = await composeFor(store.blobs, manifest, part, compiler.settings.device.info);
  const segments = deviceGraphsOf(composed);
  const before = process.cpuUsage();
  const results = [];
  for (const graphs of segments) {
    console.error(`Compiling segment ${results.length + 1} of ${segments.length}`);
    const own = fs.mkdtempSync(path.join(folder, 'compiled-'));
    results.push(await compileTogether(compiler, graphs, own));
    fs.rmSync(own, { recursive: true });
  }
  const { user, system } = process.cpuUsage(before);

  const taken = results
    .flatMap(({ placements }) => placements)
    .filter(
      (placement) =>
        placement.weight_fraction_on_target === 1 &&
        Object.keys(placement.fallback_ops).every((operator) => operator in LEFT_IN_A_LAYER),
    );
  const contextBytes = sum(results.map((result) => result.contextBytes));
  const layerBytes = totalBytes(blobsOfBlocks(manifest.blocks.slice(1, -1)));
  return {
    comparisons: [],
    targets: [
      atLeast('Graphs that it takes but for attention', taken.length, segments.flat().length),
      atMost("The contexts' size, against the layers'", contextBytes / layerBytes, MOST_COPIES),
    ],
    facts: [
      { name: 'The contexts, MiB', value: contextBytes / MIB },
      { name: 'Processor time, s', value: (user + system) / 1e6 },
      { name: 'Peak memory, MiB', value: peakRssBytes() / MIB },
    ],
  };
}

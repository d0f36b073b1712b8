import { createHash, randomBytes } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';
import { create, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { makeNode } from '../src/main/models/nodes.ts';
import { declare } from '../src/main/models/ports.ts';
import { sum } from '../src/shared/lists.ts';
import { externalFields } from '../src/shared/onnx/walk.ts';
import { MIB } from '../src/shared/sizes.ts';
import { byteCount, DTYPES } from '../src/shared/tensor.ts';
import { atMost, compare, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { stagecoach } from './stagecoach-engine.ts';

/** 80 weights of 64 MiB make 5 GiB. */
const LAYERS = 80;
const WIDTH = 4096;
const WEIGHT_BYTES = byteCount('float32', [WIDTH, WIDTH]);

function writeModel(folder: string): void {
  const layers = Array.from({ length: LAYERS }, (_, layer) => layer);
  const type = DTYPES.float32.onnx;
  const graph = {
    name: 'large',
    input: [declare('h0', type, [1, WIDTH])],
    output: [declare(`h${LAYERS}`, type, [1, WIDTH])],
    node: layers.map((layer) => makeNode('MatMul', [`h${layer}`, `w${layer}`], [`h${layer + 1}`])),
    initializer: layers.map((layer) => ({
      name: `w${layer}`,
      dataType: type,
      dims: [BigInt(WIDTH), BigInt(WIDTH)],
      ...externalFields('weights.bin', layer * WEIGHT_BYTES, WEIGHT_BYTES),
    })),
  };
  const model = create(ModelProtoSchema, { irVersion: 9n, opsetImport: [{ version: 18n }], graph });
  fs.writeFileSync(path.join(folder, 'large.onnx'), toBinary(ModelProtoSchema, model));
  const weight = randomBytes(WEIGHT_BYTES);
  for (const layer of layers) {
    // Each differs, or the store would keep only one.
    weight.writeUInt32LE(layer);
    fs.appendFileSync(path.join(folder, 'weights.bin'), weight, { flush: true });
  }
}

/** In one pass, and without waiting for the disk, which an import does. */
export function copyAndHash(source: string, target: string): void {
  const [from, to] = [fs.openSync(source, 'r'), fs.openSync(target, 'w')];
  const hash = createHash('sha256');
  const buffer = Buffer.allocUnsafe(4 * MIB);
  for (let length = fs.readSync(from, buffer); length > 0; length = fs.readSync(from, buffer)) {
    hash.update(buffer.subarray(0, length));
    fs.writeSync(to, buffer, 0, length);
  }
  hash.digest();
  for (const descriptor of [from, to]) fs.closeSync(descriptor);
}

export function secondsFor(work: () => unknown): number {
  const startMs = performance.now();
  work();
  return (performance.now() - startMs) / 1000;
}

/** The most memory that an import may take, whatever the model's size. */
export const IMPORT_MIB = 600;

/** Runs `add`, and returns the sum of its processes' peak bytes. */
export function addWatched(home: string, words: readonly string[]): number {
  const peaks = `${home}.peaks`;
  fs.mkdirSync(peaks);
  stagecoach(home, ['add', ...words], {
    NODE_OPTIONS: `--import=${new URL('report-peak.js', import.meta.url).href}`,
    BENCH_PEAKS: peaks,
  });
  const lastOf = (name: string): number =>
    Number(fs.readFileSync(path.join(peaks, name), 'utf8').trim().split('\n').at(-1));
  return sum(fs.readdirSync(peaks).map(lastOf));
}

/** Importing a 5 GiB model with external data, against copying and hashing its weights. */
export function measureImport(folder: string, { rounds }: Options): Measured {
  console.error('Measuring an import of 5 GiB');
  writeModel(folder);
  const [ours, baseline, peaks]: [number[], number[], number[]] = [[], [], []];
  const scratch = path.join(folder, 'round');
  while (ours.length < rounds) {
    fs.mkdirSync(scratch);
    baseline.push(
      secondsFor(() => copyAndHash(path.join(folder, 'weights.bin'), path.join(scratch, 'copy'))),
    );
    fs.rmSync(path.join(scratch, 'copy'));
    const words = [path.join(folder, 'large.onnx')];
    ours.push(secondsFor(() => peaks.push(addWatched(path.join(scratch, 'home'), words) / MIB)));
    fs.rmSync(scratch, { recursive: true });
  }
  const time = compare('Import of 5 GiB, s', 'copy and hash', ours, baseline);
  return {
    comparisons: [time],
    targets: [
      atMost('Import of 5 GiB, against copying and hashing it', time.ratio, 3),
      atMost('Peak memory of that import, MiB', Math.max(...peaks), IMPORT_MIB),
    ],
  };
}

// Example inputs and a small graph for the tests of quantising.
import path from 'node:path';
import { composeModel } from '../../src/main/models/compose.ts';
import { graphOf } from '../../src/main/models/ports.ts';
import { encodeNpy } from '../../src/shared/tensor-saving.ts';
import { numbersOf, tensorOf } from '../../src/shared/tensor-values.ts';
import { folderWith } from './folders.ts';
import { longs, nodes, weight } from './graph-text.ts';
import { onnx, randomTensor } from './graphs.ts';
import type { TestHost } from './host.ts';

const SUBJECTS = [
  'The committee',
  'My old neighbour',
  'A storm from the west',
  'Nobody',
  'This function',
];
const DEEDS = [
  'refused to pay the bill',
  'has closed the road to the harbour since Tuesday, and 40 people are waiting',
  'returns null',
  'was praised for the best apple pie in town!',
  'may be the reason why the price of copper rose by 12.5% in March',
  'can explain how proteins fold?',
  'left',
];

export const SENTENCES = DEEDS.flatMap((deed) => SUBJECTS.map((subject) => `${subject} ${deed}`));

/** A .npy file that stacks seeded examples of one shape. */
export function stackOf(count: number, shape: number[], factor = 1) {
  const values = numbersOf(randomTensor('', [count, ...shape], 5)).map((value) => value * factor);
  const stack = encodeNpy(tensorOf('', 'float32', [count, ...shape], values));
  return path.join(folderWith({ 'examples.npy': Buffer.concat(stack) }), 'examples.npy');
}

/** The whole graph of a stored model, with its large weights in the store's folder. */
export async function storedGraph({ host }: TestHost, name: string) {
  const { manifest } = await host.store.model(name);
  const whole = { start: 0, end: manifest.blocks.length };
  return graphOf(await composeModel(host.store.blobs, manifest, whole));
}

export const PICTURE = [3, 16, 16];

/** A convolution, a pool and a classifier. */
export const smallCnn = () =>
  onnx(
    { x: ['float32', [1, ...PICTURE]] },
    { y: ['float32', [1, 10]] },
    nodes(
      `filtered = Conv x filters shift
       active = Relu filtered
       pooled = MaxPool active
       flat = Reshape pooled row
       y = Gemm flat matrix bias`,
      { pooled: { kernel_shape: [2n, 2n], strides: [2n, 2n] } },
    ),
    [
      ...[weight('filters', 8, 3, 3, 3), weight('shift', 8), longs('row', [1, 392])],
      ...[weight('matrix', 392, 10), weight('bias', 10)],
    ],
  );

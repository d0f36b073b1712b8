import { expect, test } from 'vitest';
import { checkNumbers, checkPlacement, deviationOf } from '../src/main/stages/gate.ts';
import { deviceOf } from '../src/shared/devices.ts';
import type { LoadReport } from '../src/shared/protocol/messages.ts';
import { PROVIDERS } from '../src/shared/protocol/providers.ts';
import { tensorOf } from '../src/shared/tensor-values.ts';
import { json, stagecoach } from './support/cli.ts';
import { folderWith, newFolder } from './support/folders.ts';
import { dense } from './support/graphs.ts';

const GPU = deviceOf(PROVIDERS.find(({ ep }) => ep === 'dml')!);

const place = (ofNodes: number | null, ofWeights: number | null, least: number) => () =>
  checkPlacement(
    GPU,
    {
      fraction_on_target: ofNodes,
      weight_fraction_on_target: ofWeights,
      fallback_ops: { Det: 1, Sin: 2 },
    } as unknown as LoadReport,
    least,
  );

test.each([
  [0.75, 0.2, 0.5, 'only 20% of the stage by weight (75% of its operations). At least 50% is'],
  [0.49999, null, 0.5, "only 49.9% of the stage's operations. At least 50% is needed."],
  [0.25, null, 0.29, 'At least 29% is needed. Operations that it leaves to the CPU: 2 Sin, 1 Det.'],
  [0, 0, 0, 'The GPU (DmlExecutionProvider) takes 0% of the stage. Operations'],
  [null, null, 0.5, 'does not say how much of the stage it takes.'],
])(
  'a placement of %s by nodes and %s by weight is refused at %s',
  (nodes, weights, least, text) => {
    expect(place(nodes, weights, least)).toThrow(text);
  },
);

test('a lower threshold is offered only where it would help', () => {
  const offer = { remedy: expect.stringContaining('Least placement') };
  expect(place(0.25, null, 0.5)).toThrow(expect.objectContaining(offer));
  expect(place(0.25, null, 0.25)).not.toThrow();
  expect(place(0, 0, 0.5)).toThrow(expect.not.objectContaining(offer));
  expect(place(null, null, 0.5)).toThrow(expect.not.objectContaining(offer));
});

test('a threshold is pinned as a percentage or a fraction, and a bare 90 is explained', async () => {
  const home = newFolder();
  await json(home, 'add', folderWith({ 'm.onnx': dense() }, 'm'));
  const pin = (least: string) => stagecoach(home, ['pin', 'm', 'gpu', '--min-fraction', least]);
  expect((await pin('57%')).stdout).toBe('graph: gpu, with at least 57% on it\n');
  expect((await pin('0.9')).stdout).toBe('graph: gpu, with at least 90% on it\n');
  expect((await pin('90')).stderr).toContain('such as 90% or 0.9');
  expect((await json(home, 'models'))[0].pins.graph.min_fraction_on_target).toBe(0.9);
});

const compare = (got: number[], wanted: number[]) => () => {
  const [output, reference] = [got, wanted].map((values) =>
    tensorOf('y', 'float32', [values.length], values),
  );
  checkNumbers(GPU, deviationOf([output], [reference]), 0.01);
};

test.each([
  [[30, 2], [1, 2], '"y" is off by 1,450% of its largest value. Up to 1% is allowed.'],
  [[100, 1.0001], [100, 0], 'off by 1.01% of'],
  [[NaN, 2], [1, 2], 'nowhere near'],
  [[1, 0], [0, 0], 'nowhere near'],
  [[1], [1, 2], 'gives wrong results: the output "y" is'],
])('the outputs %j are refused where the CPU gives %j', (got, wanted, text) => {
  expect(compare(got, wanted)).toThrow(text);
});

test("outputs within the tolerance pass, and so do the CPU's own infinities", () => {
  expect(compare([100, 0.5, -Infinity], [100, 0, -Infinity])).not.toThrow();
});

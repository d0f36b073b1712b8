import fs from 'node:fs';
import path from 'node:path';
import { portsOfGraph } from '../../src/main/models/ports.ts';
import { decodeOnnxTensor } from '../../src/main/models/tensor-files.ts';
import type { Bridge } from '../../src/shared/bridge.ts';
import { readModelFile } from '../../src/shared/onnx/model-file.ts';
import { valuesOf } from '../../src/shared/tensor-values.ts';
import type { Tensor } from '../../src/shared/tensor.ts';
import { stockOutputs } from './graphs.ts';

/** Control flow, scalars, empty tensors and every element type: always in the sample. */
const ALWAYS =
  /^test_(if|loop11|scan9_sum|range_int32_type_negative_delta_expanded|shape_example|size|constantofshape_int_shape_zero|reduce_sum_empty_set|slice_start_out_of_bounds|max_(u?int\d+|float\d+)|bitwise_and_i16_3d|bitwise_not_3d|not_2d|cast_FLOAT_to_FLOAT16)$/;
const ONE_IN = 50;

/** The cases of ONNX's backend test data whose inputs and outputs the stage protocol can carry. */
export function backendCases(data: string, all: boolean) {
  const folders = ['node', 'simple', 'pytorch-converted', 'pytorch-operator'].flatMap((group) =>
    fs
      .readdirSync(path.join(data, group))
      .sort()
      .map((name) => path.join(data, group, name)),
  );
  return folders
    .filter((folder, index) => all || index % ONE_IN === 0 || ALWAYS.test(path.basename(folder)))
    .filter((folder) => fs.existsSync(path.join(folder, 'model.onnx')))
    .map((folder) => {
      const { inputs, outputs } = portsOfGraph(readModelFile(path.join(folder, 'model.onnx')));
      return {
        folder,
        inputs: inputs.filter(({ optional }) => !optional),
        outputs,
        dtypes: [...inputs, ...outputs].map(({ dtype }) => dtype),
      };
    })
    .filter(({ dtypes }) => !dtypes.includes(null));
}

/** With the tolerances of ONNX's own runner. */
function checkOutputs(actual: readonly Tensor[], expected: readonly Tensor[]) {
  expected.forEach((wanted, index) => {
    const got = actual[index];
    if (got.dtype !== wanted.dtype || got.shape.join() !== wanted.shape.join())
      throw new Error(`output ${index} has another type or shape`);
    const values = valuesOf(got);
    const isNear = (value, position) =>
      Object.is(value, values[position]) ||
      (wanted.dtype.startsWith('float') &&
        Math.abs(value - Number(values[position])) <= 1e-7 + 1e-3 * Math.abs(value));
    if (![...valuesOf(wanted)].every(isNear)) throw new Error(`output ${index} has other values`);
  });
}

/** Runs a case as `stagecoach run` does. A failure counts against us only if the stock binding passes. */
export async function judge(
  call: Bridge,
  { folder, inputs, outputs }: ReturnType<typeof backendCases>[number],
) {
  const model = path.join(folder, 'model.onnx');
  const fileOf = (side: string, index: number) =>
    path.join(folder, 'test_data_set_0', `${side}_${index}.pb`);
  const read = (side: string, ports: typeof inputs) =>
    ports.map(({ name }, index) => ({
      ...decodeOnnxTensor(fs.readFileSync(fileOf(side, index))),
      name,
    }));
  const reasonOf = (outcome: Promise<readonly Tensor[]>) =>
    outcome
      .then((tensors) => checkOutputs(tensors, read('output', outputs)))
      .then(() => '', String);

  const files = inputs.map((_, index) => ({ name: '', file: fileOf('input', index) }));
  const reason = await reasonOf(
    call('run', { model, path: model, inputs: files }).then((result) => result.outputs),
  );
  if (reason === '') return { verdict: 'passed', reason };
  const stockReason = await reasonOf(stockOutputs(model, read('input', inputs)));
  return { verdict: stockReason === '' ? 'failed' : 'fails in the runtime too', reason };
}

import fs from 'node:fs';
import type { Parameters, Result } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { Tensor, TensorInfo } from '../../shared/tensor.ts';
import { checkInputs, runTarget } from '../engine/run-graph.ts';
import type { Model } from '../models/manifest.ts';
import { namesTarget, targetNamed, wholeOf, type Target } from '../models/target.ts';
import { readTensorFile } from '../models/tensor-files.ts';
import { ownModelsOf } from './add.ts';
import type { Call, Handler } from './services.ts';

type Inputs = Parameters<'run'>['inputs'];

/** Imports a model for the length of `work`, without keeping it. */
export async function withModelAt<Value>(
  { host, signal, onProgress }: Call,
  wanted: { source: string; asGraph?: boolean },
  work: (model: Model) => Promise<Value>,
): Promise<Value> {
  const request = { ...wanted, graphs: ownModelsOf(host.store) };
  const { id, unpin } = await host.importer.import(request, signal, onProgress);
  try {
    const manifest = await host.store.manifest(id);
    return await work({ id, name: wanted.source, manifest, isPrivate: true });
  } finally {
    await host.routes.unload(wanted.source, 'if_idle');
    unpin();
    await host.sweep();
  }
}

export const runModel: Handler<'run'> = async (call, { model: name, path, inputs }) => {
  const { store, library } = call.host;
  const looksLikePath =
    path !== undefined && (fs.existsSync(path) || /[\\/]|\.(onnx|zip)$/i.test(name));
  if (!looksLikePath) await library.borrowTarget(name, call.signal);
  if (!looksLikePath || (await namesTarget(store, name)))
    return runOnce(call, await targetNamed(store, name), inputs);
  return withModelAt(call, { source: path, asGraph: true }, (model) =>
    runOnce(call, wholeOf(model), inputs),
  );
};

async function runOnce(call: Call, target: Target, given: Inputs): Promise<Result<'run'>> {
  const inputs = await readInputs(target.inputs, given);
  checkInputs(target.inputs, inputs);
  return call.host.routes.use(target.model, call, async (route) => {
    const outputs = await runTarget(route, target, inputs, call.signal);
    return { outputs, stages: await route.freshStatus() };
  });
}

/** Reads the files, and gives each tensor without a name the graph's next unfed input. */
export async function readInputs(
  declared: readonly TensorInfo[],
  given: Inputs,
): Promise<Tensor[]> {
  const tensors: Tensor[] = [];
  const isFed = (name: string): boolean =>
    [...given, ...tensors].some((input) => input.name === name);
  const nextName = (): string => declared.find(({ name }) => !isFed(name))?.name ?? '';
  // Files that name their own tensors go first, so that the unnamed ones get what is left.
  const holdsNames = (input: Inputs[number]): number =>
    Number('file' in input && /\.npz$/i.test(input.file));
  for (const input of given.toSorted((a, b) => holdsNames(b) - holdsNames(a))) {
    const dtypeFor = (name: string): TensorInfo['dtype'] | undefined =>
      declared.find((info) => info.name === (input.name || name || nextName()))?.dtype;
    const read = 'file' in input ? await readTensorFile(input.file, { dtypeFor }) : [input];
    const chosen =
      input.name !== '' && read.length > 1 ? read.filter(({ name }) => name === input.name) : read;
    for (const tensor of chosen) {
      // numpy.savez calls the arrays that it was given without names arr_0, arr_1 and so on.
      const isUnnamed =
        /^(arr_\d+)?$/.test(tensor.name) && !declared.some(({ name }) => name === tensor.name);
      // As in ONNX's test data, .pb files feed the inputs in order. One that names another input is refused.
      const goesByPlace = input.name === '' && 'file' in input && /\.pb$/i.test(input.file);
      if (
        goesByPlace &&
        tensor.name !== nextName() &&
        declared.some(({ name }) => name === tensor.name)
      ) {
        const message = `"${input.file}" holds the input "${tensor.name}", but stands in the place of "${nextName()}".`;
        throw new StagecoachError(
          'invalid_request',
          message,
          'Change the order, or give it as NAME=FILE.',
        );
      }
      tensors.push({
        ...tensor,
        name: input.name || (isUnnamed || goesByPlace ? nextName() : tensor.name),
      });
    }
  }
  return tensors;
}

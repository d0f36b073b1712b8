import { StagecoachError } from '../../shared/errors.ts';
import { at } from '../../shared/lists.ts';
import { describeTensor, findTensor, type Tensor, type TensorInfo } from '../../shared/tensor.ts';
import { ignore } from '../../shared/waiting.ts';
import type { GraphManifest } from '../models/manifest.ts';
import { namedStageOf, portsOf, type Part } from '../models/part.ts';
import type { Target } from '../models/target.ts';
import { canFeed, splitEnd } from '../models/wiring.ts';
import type { Route } from '../placement/route.ts';

export function checkInputs(declared: readonly TensorInfo[], inputs: readonly Tensor[]): void {
  const remedy = `The inputs are: ${declared.map((info) => `${info.name} ${describeTensor(info)}`).join(', ') || 'none'}.`;
  const invalid = (message: string): StagecoachError =>
    new StagecoachError('invalid_request', message, remedy);
  for (const input of inputs) {
    const info = declared.find(({ name }) => name === input.name);
    if (!info && input.name === '') throw invalid('There are too many inputs.');
    if (!info) throw invalid(`The model has no input "${input.name}".`);
    if (inputs.find(({ name }) => name === input.name) !== input)
      throw invalid(`The input "${input.name}" is given twice.`);
    if (!canFeed({ ...input, shape: [...input.shape] }, info)) {
      throw invalid(
        `The input "${input.name}" is ${describeTensor(input)}, not ${describeTensor(info)}.`,
      );
    }
  }
  const missing = declared.find(
    ({ name, optional }) => !optional && !inputs.some((input) => input.name === name),
  );
  if (missing) throw invalid(`The input "${missing.name}" is missing.`);
}

/** Where a tensor comes from: an output of the stage with this index, or without an index, the request. */
interface Source {
  readonly index: number | undefined;
  readonly name: string;
}

/** The source of a stage's input, or without an index, of an output of the model. Undefined if it has none. */
function sourceOf(
  route: Route,
  manifest: GraphManifest,
  index: number | undefined,
  name: string,
): Source | undefined {
  const parts = route.stages.map(({ part }) => part);
  const found = (place: number): number | undefined => (place < 0 ? undefined : place);
  if (!('edges' in manifest)) {
    const gives = (part: Part): boolean =>
      portsOf(manifest, part).outputs.some((port) => port.name === name);
    return { index: found(parts.slice(0, index).findLastIndex(gives)), name };
  }
  const names = parts.map((part) => namedStageOf(manifest, part)?.name);
  const end = `${index === undefined ? 'output' : (names[index] ?? '')}.${name}`;
  const edge = manifest.edges.find(({ to }) => to === end);
  if (!edge) return undefined;
  const { stage, tensor } = splitEnd(edge.from);
  return { index: found(names.indexOf(stage)), name: tensor };
}

/** Runs a whole graph, or the one stage of it that the target names. */
export async function runTarget(
  route: Route,
  { model, stage: index }: Target,
  inputs: readonly Tensor[],
  signal: AbortSignal,
): Promise<readonly Tensor[]> {
  if (index === undefined) return runGraph(route, model.manifest, inputs, signal);
  return route.run(at(route.stages, index), inputs, signal);
}

/** Runs each stage as soon as its inputs exist, so independent branches run at the same time. */
export async function runGraph(
  route: Route,
  manifest: GraphManifest,
  inputs: readonly Tensor[],
  signal: AbortSignal,
): Promise<readonly Tensor[]> {
  const results: Promise<readonly Tensor[]>[] = [];
  const gather = async (
    index: number | undefined,
    ports: readonly TensorInfo[],
  ): Promise<Tensor[]> => {
    const tensors: Tensor[] = [];
    for (const { name, optional } of ports) {
      const source = sourceOf(route, manifest, index, name);
      const offered = source?.index === undefined ? inputs : ((await results[source.index]) ?? []);
      if (!source || (optional && !offered.some((tensor) => tensor.name === source.name))) continue;
      tensors.push({ ...findTensor(offered, source.name), name });
    }
    return tensors;
  };
  for (const [index, stage] of route.stages.entries()) {
    // Its task runs it, on what the others have found.
    if (namedStageOf(manifest, stage.part)?.for_each) {
      results.push(Promise.resolve([]));
      continue;
    }
    const gathered = gather(index, portsOf(manifest, stage.part).inputs);
    const result = gathered.then((tensors) => route.run(stage, tensors, signal));
    result.catch(ignore);
    results.push(result);
  }
  const [whole, ...others] = await Promise.all(results);
  // An outside worker's outputs pass as it names them.
  if (!('edges' in manifest) && whole && others.length === 0) return whole;
  return gather(undefined, manifest.outputs);
}

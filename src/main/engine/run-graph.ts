import { StagecoachError } from '../../shared/errors.ts';
import { describeTensor, findTensor, type Tensor, type TensorInfo } from '../../shared/tensor.ts';
import { ignore, unlessAborted } from '../../shared/waiting.ts';
import type { GraphManifest } from '../models/manifest.ts';
import { namedStageOf, portsOf } from '../models/part.ts';
import type { Target } from '../models/target.ts';
import { canFeed, splitEnd } from '../models/wiring.ts';
import type { Route } from '../placement/route.ts';

export function checkInputs(declared: readonly TensorInfo[], inputs: readonly Tensor[]): void {
  const remedy = `The inputs are: ${declared.map((info) => `${info.name} ${describeTensor(info)}`).join(', ') || 'none'}.`;
  const invalid = (message: string): StagecoachError =>
    new StagecoachError('invalid_request', message, remedy);
  for (const input of inputs) {
    const info = declared.find(({ name }) => name === input.name);
    if (!info)
      throw invalid(
        input.name === ''
          ? 'There are too many inputs.'
          : `The model has no input "${input.name}".`,
      );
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

/** Where a tensor comes from: a leg's output, or with no leg, the request. */
interface Source {
  readonly leg: number | undefined;
  readonly name: string;
}

/** The source of a leg's input, or with no leg, of the model's output. Undefined if it has none. */
function sourceOf(
  route: Route,
  manifest: GraphManifest,
  leg: number | undefined,
  name: string,
): Source | undefined {
  const parts = route.legs.map(({ part }) => part);
  const found = (index: number): number | undefined => (index < 0 ? undefined : index);
  if (manifest.kind === 'graph') {
    const earlier = parts.slice(0, leg);
    return {
      leg: found(
        earlier.findLastIndex((part) =>
          portsOf(manifest, part).outputs.some((port) => port.name === name),
        ),
      ),
      name,
    };
  }
  const names = parts.map((part) => namedStageOf(manifest, part)?.name);
  const end = `${leg === undefined ? 'output' : (names[leg] ?? '')}.${name}`;
  const edge = manifest.edges.find(({ to }) => to === end);
  if (!edge) return undefined;
  const { stage, tensor } = splitEnd(edge.from);
  return { leg: found(names.indexOf(stage)), name: tensor };
}

export function runTarget(
  route: Route,
  { model, stage }: Target,
  inputs: readonly Tensor[],
  signal: AbortSignal,
): Promise<readonly Tensor[]> {
  return stage === undefined
    ? runGraph(route, model.manifest, inputs, signal)
    : runLeg(route, stage, inputs, signal);
}

async function runLeg(
  route: Route,
  leg: number,
  inputs: readonly Tensor[],
  signal: AbortSignal,
): Promise<readonly Tensor[]> {
  const stage = await unlessAborted(route.stage(leg, inputs), signal);
  return stage.run(inputs, signal);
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
    leg: number | undefined,
    ports: readonly TensorInfo[],
  ): Promise<Tensor[]> => {
    const tensors: Tensor[] = [];
    for (const { name, optional } of ports) {
      const source = sourceOf(route, manifest, leg, name);
      const offered = source?.leg === undefined ? inputs : ((await results[source.leg]) ?? []);
      if (!source || (optional && !offered.some((tensor) => tensor.name === source.name))) continue;
      tensors.push({ ...findTensor(offered, source.name), name });
    }
    return tensors;
  };
  for (const [leg, { part }] of route.legs.entries()) {
    const result = gather(leg, portsOf(manifest, part).inputs).then((tensors) =>
      runLeg(route, leg, tensors, signal),
    );
    result.catch(ignore);
    results.push(result);
  }
  const [whole, ...others] = await Promise.all(results);
  // An outside worker's outputs pass as it names them.
  if (manifest.kind === 'graph' && whole && others.length === 0) return whole;
  return gather(undefined, manifest.outputs);
}

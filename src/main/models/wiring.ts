import { StagecoachError } from '../../shared/errors.ts';
import { describeTensor, type TensorInfo } from '../../shared/tensor.ts';
import type { Edge } from './manifest.ts';

export interface StagePorts {
  readonly name: string;
  readonly inputs: readonly TensorInfo[];
  readonly outputs: readonly TensorInfo[];
}

interface Wiring {
  /** The stages' names, each after those that feed it. */
  readonly order: string[];
  readonly inputs: TensorInfo[];
  readonly outputs: TensorInfo[];
}

export function invalidManifest(reason: string, remedy = 'Correct the manifest.'): StagecoachError {
  return new StagecoachError(
    'manifest_invalid',
    `The stage graph is not valid: ${reason}.`,
    remedy,
  );
}

/** Splits `STAGE.TENSOR` at its first dot. */
export function splitEnd(end: string): { stage: string; tensor: string } {
  const dot = end.indexOf('.');
  if (dot < 1 || dot === end.length - 1)
    throw invalidManifest(`the end "${end}" is not STAGE.TENSOR`);
  return { stage: end.slice(0, dot), tensor: end.slice(dot + 1) };
}

/** Whether a tensor of one description could be a tensor of the other. */
export function canFeed(from: TensorInfo, to: TensorInfo): boolean {
  if (from.dtype && to.dtype && from.dtype !== to.dtype) return false;
  if (!from.shape || !to.shape) return true;
  const differs = (size: unknown, axis: number): boolean =>
    typeof size === 'number' && typeof to.shape?.[axis] === 'number' && size !== to.shape[axis];
  return from.shape.length === to.shape.length && !from.shape.some(differs);
}

/** Checks a stage graph's edges against its stages, and finds the whole graph's own tensors. */
export function checkWiring(stages: readonly StagePorts[], edges: readonly Edge[]): Wiring {
  const inputs = new Map<string, TensorInfo>();
  const outputs: TensorInfo[] = [];
  const fed = new Set<string>();
  const [takerAt, giverAt] = [portFinder(stages, 'inputs'), portFinder(stages, 'outputs')];
  for (const { from, to } of edges) {
    if (fed.has(to)) throw invalidManifest(`two edges lead to "${to}"`);
    fed.add(to);
    const source = splitEnd(from);
    const target = splitEnd(to);
    const taken = target.stage === 'output' ? undefined : takerAt(to);
    const given = source.stage === 'input' ? inputs.get(source.tensor) : giverAt(from);
    if (given && taken && !canFeed(given, taken)) {
      const what = given.dtype === taken.dtype ? 'shape' : 'type';
      throw invalidManifest(
        `the ${what} of "${from}", ${describeTensor(given)}, does not match "${to}", ${describeTensor(taken)}`,
      );
    }
    const { dtype = null, shape = null } = given ?? taken ?? {};
    if (source.stage === 'input') inputs.set(source.tensor, { name: source.tensor, dtype, shape });
    if (!taken) outputs.push({ name: target.tensor, dtype, shape });
  }
  for (const stage of stages) {
    const unfed = stage.inputs.find(
      ({ name, optional }) => !optional && !fed.has(`${stage.name}.${name}`),
    );
    if (unfed) throw invalidManifest(`no edge feeds the input "${stage.name}.${unfed.name}"`);
  }
  const order = runOrder(stages, edges);
  if (outputs.length === 0) throw invalidManifest('no edge leads to "output"');
  return { order, inputs: [...inputs.values()], outputs };
}

type Side = 'inputs' | 'outputs';

function portFinder(stages: readonly StagePorts[], side: Side): (end: string) => TensorInfo {
  const ports = new Map<string, TensorInfo>();
  for (const stage of stages)
    for (const port of stage[side]) ports.set(`${stage.name}.${port.name}`, port);
  return (end) => ports.get(end) ?? refuseEnd(stages, end, side);
}

function refuseEnd(stages: readonly StagePorts[], end: string, side: Side): never {
  const { stage: stageName } = splitEnd(end);
  const names = (items: readonly { name: string }[]): string =>
    items.map(({ name }) => name).join(', ');
  const stage = stages.find(({ name }) => name === stageName);
  if (!stage)
    throw invalidManifest(`"${end}" names an unknown stage`, `The stages are: ${names(stages)}.`);
  throw invalidManifest(
    `"${end}" names an unknown tensor`,
    `The ${side} of ${stageName} are: ${names(stage[side])}.`,
  );
}

function runOrder(stages: readonly StagePorts[], edges: readonly Edge[]): string[] {
  const feeders = new Map(stages.map(({ name }) => [name, new Set<string>()]));
  for (const { from, to } of edges) feeders.get(splitEnd(to).stage)?.add(splitEnd(from).stage);
  const order = new Set<string>();
  const visit = (name: string, path: readonly string[]): void => {
    if (name === 'input' || order.has(name)) return;
    if (path.includes(name)) {
      const cycle = [name, ...path.slice(path.indexOf(name)).reverse()];
      throw invalidManifest(
        `its edges form a cycle, ${cycle.join(' → ')}`,
        'Loop over a stage from a script instead.',
      );
    }
    const longer = [...path, name];
    for (const feeder of feeders.get(name) ?? []) visit(feeder, longer);
    order.add(name);
  };
  for (const { name } of stages) visit(name, []);
  return [...order];
}
